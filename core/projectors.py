"""Public API: the built-in projector networks."""

from core.models.projectors import DnCNN, GatedResNet, ResNet, UNet

__all__ = ["DnCNN", "GatedResNet", "ResNet", "UNet"]

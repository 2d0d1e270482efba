"""`pass_features`: a projector's last hidden features are added to the next projector's first hidden features."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from core.utils.errors import InputError


def find_edge_convolutions(projector: nn.Module) -> tuple[nn.Conv2d, nn.Conv2d]:
    """Return the convolution from the image to the features, and the one from the features to the image."""
    layers = [module for module in projector.modules() if isinstance(module, nn.Conv2d)]
    first = min(layers, key=lambda layer: layer.in_channels, default=None)
    last = min(reversed(layers), key=lambda layer: layer.out_channels, default=None)
    if first is None or last is None or first is last or first.out_channels != last.in_channels:
        raise InputError(
            "pass_features needs a projector with an nn.Conv2d from the image to C channels, and another from C "
            f"channels to the image; {type(projector).__name__} has no such pair"
        )
    return first, last


def bind_features(projector: nn.Module) -> Callable[..., tuple[Tensor, Tensor]]:
    """Return a function from an image and received features to the projector's output and its last hidden features."""
    first, last = find_edge_convolutions(projector)
    has_hooks = projector._forward_hooks or projector._forward_pre_hooks
    is_sequential = type(projector).forward is nn.Sequential.forward and not has_hooks
    if is_sequential and (layers := list(projector._modules.values()))[0] is first and layers[-1] is last:
        return partial(_apply_sequential, projector)
    return partial(_apply_with_hooks, projector, first, last)


def _apply_sequential(projector: Any, image: Tensor, received: Tensor | None) -> tuple[Tensor, Tensor]:
    """Apply an `nn.Sequential` layer by layer, which unlike temporary hooks can be compiled."""
    first, *hidden, last = projector
    features = first(image) if received is None else first(image) + received
    for layer in hidden:
        features = layer(features)
    return last(features), features


def _apply_with_hooks(
    projector: nn.Module, first: nn.Module, last: nn.Module, image: Tensor, received: Tensor | None, /, **context: Any
) -> tuple[Tensor, Tensor]:
    features: list[Tensor] = []
    with (
        first.register_forward_hook(lambda _, __, output: output if received is None else output + received),
        last.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])),
    ):
        return projector(image, **context), features[-1]

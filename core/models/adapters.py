"""Adapters for plugin projectors: one-channel networks on multi-channel images, and denoisers that take a σ.

deepinv is never imported. Its denoisers are recognized by their signature and their base class's name.
"""

import inspect
import math
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from core.utils.instantiation import has_parameter, instantiate
from core.utils.shape import GRAY

INITIAL_SIGMA = 0.05
STEP_PARAMETER = "step"
_NOISE_LEVEL_NAME = re.compile(r"\w*(sigma|std|level|thresh|strength)\w*|noise|ths")


def list_extra_parameters(target: Any) -> list[inspect.Parameter]:
    """Return the parameters of `forward` that follow the image. `target` is a module or its class."""
    try:
        parameters = list(inspect.signature(target.forward).parameters.values())
    except (AttributeError, TypeError, ValueError):  # a factory function, or a compiled method
        return []
    return parameters[2 if isinstance(target, type) else 1 :]


def find_sigma_parameter(target: Any) -> str | None:
    """Return the parameter of `target.forward` that takes a denoiser's noise level, or None for another projector.

    In a subclass of deepinv's `Denoiser` that is `sigma` or else the first after the image. In any other class it must
    be required, and be named like a noise level.
    """
    parameters = list_extra_parameters(target)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name != STEP_PARAMETER]
    if not (parameter := next((p for p in named if p.name == "sigma"), named[0] if named else None)):
        return None
    base_classes = (target if isinstance(target, type) else type(target)).__mro__[1:]
    is_required = parameter.default is parameter.empty and _NOISE_LEVEL_NAME.fullmatch(parameter.name)
    return parameter.name if is_required or any(base.__name__ == "Denoiser" for base in base_classes) else None


def instantiate_projector(
    target: Any, layers: int, channels: int, image_channels: int, residual: bool, arguments: dict[str, Any]
) -> nn.Module:
    """Build a projector from a class, function or module. One that takes no `image_channels` is applied per channel."""
    if find_sigma_parameter(target) and not requires_sizes(target):
        channel_arguments = dict.fromkeys(("image_channels", "in_channels", "out_channels"), image_channels)
        return DenoiserAdapter(instantiate(target, channel_arguments, arguments), residual)
    is_multichannel = isinstance(target, nn.Module) or has_parameter(target, "image_channels")
    arguments = {"image_channels": image_channels} | arguments if is_multichannel else arguments
    projector = target if isinstance(target, nn.Module) else target(layers, channels, **arguments)
    if find_sigma_parameter(projector):
        projector, is_multichannel = DenoiserAdapter(projector, residual), is_multichannel or not requires_sizes(target)
    return projector if is_multichannel or image_channels == GRAY else PerChannelAdapter(projector)


def requires_sizes(target: Any) -> bool:
    """Return whether `target` is a class whose constructor begins with a required `layers` and `channels`."""
    parameters = list(inspect.signature(target).parameters.values())[:2] if isinstance(target, type) else []
    return [p.name for p in parameters if p.default is p.empty] == ["layers", "channels"]


class PerChannelAdapter(nn.Module):
    def __init__(self, projector: nn.Module) -> None:
        super().__init__()
        self.grey = projector  # the name is a key in stored weights

    def forward(self, image: Tensor, /, **context: Any) -> Tensor:
        def split_channels(tensor: Tensor) -> Tensor:
            if tensor.shape == image.shape:
                return tensor.reshape(-1, 1, *image.shape[2:])
            return tensor.repeat_interleave(image.shape[1], dim=0) if tensor.shape[:1] == image.shape[:1] else tensor

        context = tree_map_only(Tensor, split_channels, context) if context else context
        return self.grey(split_channels(image), **context).reshape(image.shape)


class DenoiserAdapter(nn.Module):
    """D(x, σ), with a learned σ unless the algorithm passes one. If `residual`, it returns D(x, σ) − x."""

    def __init__(self, denoiser: nn.Module, residual: bool) -> None:
        super().__init__()
        self.denoiser, self.residual = denoiser, residual
        self.sigma_parameter = find_sigma_parameter(denoiser) or "sigma"
        self.log_sigma = nn.Parameter(torch.tensor(math.log(INITIAL_SIGMA)))

    def forward(self, image: Tensor, /, **context: Any) -> Tensor:
        denoised = self.denoiser(image, **{self.sigma_parameter: self.log_sigma.exp().expand(image.shape[0])} | context)
        return denoised - image if self.residual else denoised  # the network adds x back

"""DnCNN passes whose weights are cast and folded for all steps at once, which takes a third of the operations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from core.models import convolutions
from core.models.projectors import DnCNN, HiddenLayer

Layer = Callable[[Tensor], Tensor]


def build_fused_passes(projectors: Sequence[DnCNN], bf16: bool) -> list[Layer]:
    """Return, for each projector, a function that applies its current weights."""
    layers: list[list[Any]] = [list(projector) for projector in projectors]
    dtype = torch.bfloat16 if bf16 else layers[0][0].weight.dtype
    first_weights = _cast_weights([first.weight for first, *_ in layers], dtype)
    first_biases = _cast_weights([first.bias for first, *_ in layers], dtype)
    last_weights = _cast_weights([last.weight for *_, last in layers], dtype)
    hidden = _fuse_hidden_layers([layer for step_layers in layers for layer in step_layers[2:-1]], dtype)
    depth = len(hidden) // len(projectors)

    def apply(step: int, image: Tensor) -> Tensor:
        features = convolutions.convolve_from_image(image.to(dtype), first_weights[step], first_biases[step]).relu_()
        for layer in hidden[step * depth : (step + 1) * depth]:
            features = layer(features).relu_()
        return convolutions.convolve_to_image(features, last_weights[step])

    return [partial(apply, step) for step in range(len(projectors))]


def _cast_weights(weights: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    return weights if weights[0].dtype == dtype else torch.cat(weights).to(dtype).chunk(len(weights))


def _fuse_hidden_layers(layers: list[HiddenLayer], dtype: torch.dtype) -> list[Layer]:
    """Return, for each layer, a function that applies its convolution and BatchNorm."""
    if not layers:
        return []
    weights, norms = [layer.conv.weight for layer in layers], [layer.norm for layer in layers]
    if norms[0].training:
        return [partial(_apply_conv_norm, *pair) for pair in zip(_cast_weights(weights, dtype), norms, strict=True)]
    folded, biases = (tensor.to(dtype).chunk(len(layers)) for tensor in fold_batch_norm(layers))
    return [partial(functional.conv2d, weight=w, bias=b, padding=1) for w, b in zip(folded, biases, strict=True)]


def fold_batch_norm(layers: Sequence[HiddenLayer]) -> tuple[Tensor, Tensor]:
    """Return the concatenated weights and biases of convolutions that include the layers' evaluation-mode BatchNorm."""
    gain, shift, mean, variance = (
        torch.cat([getattr(layer.norm, name) for layer in layers])
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    gain = gain * (variance + layers[0].norm.eps).rsqrt()
    return torch.cat([layer.conv.weight for layer in layers]) * gain.view(-1, 1, 1, 1), shift - mean * gain


def _apply_conv_norm(weight: Tensor, norm: Layer, features: Tensor) -> Tensor:
    return norm(functional.conv2d(features, weight, padding=1))

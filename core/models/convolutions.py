"""A projector's first and last 3×3 convolution, on channels-last feature maps.

On a GPU they use cuDNN. On a CPU, oneDNN pads a single output channel to sixteen, so a convolution to one channel is
computed as a matrix product: the last layer's forward pass, and the first layer's backward pass.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

MIN_ELEMENT_COUNT = 2**18  # in a batch's feature maps. Below it, the extra calls cost more than the padding


def _should_use_matmul(maps: Tensor, channel_factor: int) -> bool:
    # An exported network must accept any batch size and device.
    return maps.is_cpu and not torch.compiler.is_exporting() and maps.numel() * channel_factor >= MIN_ELEMENT_COUNT


def convolve_from_image(image: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if weight.shape[1] == 1 and _should_use_matmul(image, len(weight)):
        return _InputConvFunction.apply(image, weight, bias)
    return functional.conv2d(image, weight, bias, padding=1)


def convolve_to_image(features: Tensor, weight: Tensor) -> Tensor:
    if weight.shape[0] == 1 and _should_use_matmul(features, 1):
        return _OutputConvFunction.apply(features, weight)
    return functional.conv2d(features, weight, padding=1)


def _compute_gradients(gradient: Tensor, x: Tensor, weight: Tensor, mask: list[bool]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of a convolution's input, weight and bias, where `mask` is True."""
    one, zero = [1, 1], [0, 0]
    return torch.ops.aten.convolution_backward(gradient, x, weight, [len(weight)], one, one, one, False, zero, 1, mask)


def _convolve_by_matmul(features: Tensor, taps: Tensor) -> Tensor:
    """Compute conv(C→1) for `taps` of shape (9, C): nine maps from one product, then their shifted sum in fp32."""
    batch, channels, height, width = features.shape
    maps = taps @ features.permute(0, 2, 3, 1).reshape(-1, channels).T
    top, middle, bottom = maps.to(torch.promote_types(maps.dtype, torch.float32)).view(3, 3, batch, height, width)
    middle[:, :, 1:].add_(top[:, :, :-1])
    middle[:, :, :-1].add_(bottom[:, :, 1:])
    left, center, right = middle
    center[:, :, 1:].add_(left[:, :, :-1])
    center[:, :, :-1].add_(right[:, :, 1:])
    return center.unsqueeze(1).clone()


class _InputConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(image, weight)
        return functional.conv2d(image, weight, bias, padding=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        image, weight = ctx.saved_tensors
        _, weight_gradient, bias_gradient = _compute_gradients(gradient, image, weight, [False, True, True])
        return _convolve_by_matmul(gradient, weight.flatten(1).T.flip(0)), weight_gradient, bias_gradient


class _OutputConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(features, weight)
        return _convolve_by_matmul(features, weight[0].flatten(1).T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        features, weight = ctx.saved_tensors
        # Give the one-channel gradient channels-last strides, which the features' gradient inherits.
        gradient = gradient.to(features.dtype).reshape(len(features), *features.shape[2:], 1).permute(0, 3, 1, 2)
        feature_gradient = _compute_gradients(gradient, features, weight, [True, False, False])[0]
        # With input and output swapped, this is the flipped weight gradient of a convolution from one channel.
        swapped = _compute_gradients(features, gradient, weight.transpose(0, 1), [False, True, False])[1]
        return feature_gradient, swapped.flip(2, 3).transpose(0, 1)


def _apply_cpu_autocast(*tensors: Tensor) -> list[Tensor]:
    """Cast explicitly, because autocast does not apply to the custom backward passes."""
    is_enabled = tensors[0].is_cpu and torch.is_autocast_enabled("cpu")
    return [tensor.to(torch.get_autocast_dtype("cpu")) if is_enabled else tensor for tensor in tensors]


class InputConv(nn.Conv2d):
    def __init__(self, image_channels: int, channels: int) -> None:
        super().__init__(image_channels, channels, 3, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        assert self.bias is not None
        return convolve_from_image(*_apply_cpu_autocast(input, self.weight, self.bias))


class OutputConv(nn.Conv2d):
    def __init__(self, channels: int, image_channels: int) -> None:
        super().__init__(channels, image_channels, 3, padding=1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return convolve_to_image(*_apply_cpu_autocast(input, self.weight))

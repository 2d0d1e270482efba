"""Projectors: networks from (batch, image channels, height, width) to the same shape."""

import itertools
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from core.config.unet_widths import compute_unet_widths
from core.models.convolutions import InputConv, OutputConv


class HiddenLayer(nn.Module):
    """Convolution, BatchNorm and ReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels, eps=1e-4, momentum=0.95)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x)).relu_()


class DnCNN(nn.Sequential):
    """conv(1→C) + ReLU, then `layers` × [conv(C→C) + BatchNorm + ReLU], then conv(C→1)."""

    def __init__(self, layers: int, channels: int, *, image_channels: int = 1) -> None:
        super().__init__(
            nn.Conv2d(image_channels, channels, 3, padding=1),
            nn.ReLU(inplace=True),
            *(HiddenLayer(channels) for _ in range(layers)),
            nn.Conv2d(channels, image_channels, 3, padding=1, bias=False),
        )
        self.channels = channels


class Residual(nn.Sequential):
    def forward(self, h: Tensor) -> Tensor:
        return h + super().forward(h)


def _build_blocks(layers: int, channels: int) -> nn.Sequential:
    """Build h ← h + conv(ReLU(conv(h))) for every two `layers`, and h ← h + conv(ReLU(h)) for an odd one."""
    conv = partial(nn.Conv2d, channels, channels, 3, padding=1)
    pairs = (Residual(conv(), nn.ReLU(inplace=True), conv()) for _ in range(layers // 2))
    return nn.Sequential(*pairs, *(Residual(nn.ReLU(), conv()) for _ in range(layers % 2)))


def _add_edge_layers(body: nn.Sequential, channels: int, image_channels: int) -> list[nn.Module]:
    """Return conv(1→C), the layers of `body` and conv(C→1), with zero biases and zero-mean input filters.

    Default biases and an image's mean far exceed its detail. Without BatchNorm they would saturate most ReLUs.
    """
    first, last = InputConv(image_channels, channels), OutputConv(channels, image_channels)
    with torch.no_grad():
        first.weight.sub_(first.weight.mean((1, 2, 3), keepdim=True)).mul_(2)
        for layer in (first, *body.modules()):
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                layer.bias.zero_()
    return [first, *body, last]


class ResNet(nn.Sequential):
    """conv(1→C), residual blocks of `layers` convolutions in total, then conv(C→1). It has no BatchNorm."""

    def __init__(self, layers: int, channels: int, *, image_channels: int = 1) -> None:
        super().__init__(*_add_edge_layers(_build_blocks(layers, channels), channels, image_channels))


class GatedBlock(nn.Module):
    """h ← h + conv(a·sigmoid(G|a|)), with a = conv(h). The matrix G gates each feature by all magnitudes."""

    GATE_SCALE = 20  # compensates for the small magnitude of the features

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.analyse, self.synthesise = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.gate = nn.Conv2d(channels, channels, 1)

    def forward(self, h: Tensor) -> Tensor:
        a, (weight, bias) = self.analyse(h), (self.GATE_SCALE * parameter for parameter in self.gate.parameters())
        return h + self.synthesise(a * functional.conv2d(a.abs(), weight, bias).sigmoid_())


class GatedResNet(nn.Sequential):
    """A ResNet whose blocks have a gate in place of their ReLU."""

    def __init__(self, layers: int, channels: int, *, image_channels: int = 1) -> None:
        blocks = *(GatedBlock(channels) for _ in range(layers // 2)), *_build_blocks(layers % 2, channels)
        super().__init__(*_add_edge_layers(nn.Sequential(*blocks), channels, image_channels))


class _HalfResolutionBlock(nn.Module):
    """h ← h + up(inner(down(h))), where `inner` works at half the resolution."""

    def __init__(self, channels: int, inner: nn.Module, inner_channels: int) -> None:
        super().__init__()
        self.down, self.inner = nn.Conv2d(channels, inner_channels, 2, stride=2, bias=False), inner
        self.up = nn.ConvTranspose2d(inner_channels, channels, 2, stride=2, bias=False)

    def forward(self, h: Tensor) -> Tensor:
        height, width = h.shape[2:]
        if not (height % 2 or width % 2):
            return h + self.up(self.inner(self.down(h)))
        padded = functional.pad(h, (0, width % 2, 0, height % 2))
        return h + self.up(self.inner(self.down(padded)))[:, :, :height, :width]


class UNet(nn.Sequential):
    """A ResNet at each of `depth` + 1 resolutions. Each halving multiplies the channels by `growth`."""

    def __init__(
        self, layers: int, channels: int, depth: int = 2, growth: float = 1.5, *, image_channels: int = 1
    ) -> None:
        widths = compute_unet_widths(channels, depth, growth)
        encoder_layers = layers // 4 * 2  # whole residual blocks. The decoder has the remaining layers
        body = _build_blocks(layers, widths[-1])
        for width, inner_width in reversed(list(itertools.pairwise(widths))):
            encoder, decoder = (_build_blocks(count, width) for count in (encoder_layers, layers - encoder_layers))
            body = nn.Sequential(*encoder, _HalfResolutionBlock(width, body, inner_width), *decoder)
        super().__init__(*_add_edge_layers(body, channels, image_channels))

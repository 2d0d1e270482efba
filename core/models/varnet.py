"""E2E-VarNet (Sriram et al., 2020): gradient steps on all coil images, with coil maps that a U-Net estimates."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from core.data.scan_masks import get_center_slice
from core.measurement.operators.scan import ScanOperator, compute_centered_fft, compute_rss
from core.models.algorithms import Algorithm, DataFidelity, Projection
from core.models.backends import DEFAULT_OPTIONS, build_passes
from core.utils.shape import COMPLEX

MIN_SIZE_MULTIPLE = 16


def _add_activation(convolution: nn.Module, channels: int) -> list[nn.Module]:
    """Add instance normalization, as a GroupNorm because that keeps the channels-last layout, and a leaky ReLU."""
    return [convolution, nn.GroupNorm(channels, channels, affine=False), nn.LeakyReLU(0.2, inplace=True)]


def _build_block(in_channels: int, channels: int) -> nn.Sequential:
    first, second = (nn.Conv2d(count, channels, 3, padding=1, bias=False) for count in (in_channels, channels))
    return nn.Sequential(*_add_activation(first, channels), *_add_activation(second, channels))


class NormalizedUNet(nn.Module):
    """A U-Net with `layers` poolings that each double the channels. It sees each plane with mean 0 and variance 1."""

    def __init__(self, layers: int, channels: int, *, image_channels: int = COMPLEX) -> None:
        super().__init__()
        widths = [channels * 2**level for level in range(layers + 1)]
        self.encoders = nn.ModuleList(map(_build_block, [image_channels, *widths], widths))
        self.upsamplers, self.decoders = nn.ModuleList(), nn.ModuleList()
        for width in widths[-2::-1]:
            upsample = nn.ConvTranspose2d(2 * width, width, 2, stride=2, bias=False)
            self.upsamplers.append(nn.Sequential(*_add_activation(upsample, width)))
            self.decoders.append(_build_block(2 * width, width))
        self.output = nn.Conv2d(channels, image_channels, 1)

    def forward(self, image: Tensor) -> Tensor:
        variance, mean = torch.var_mean(image, (2, 3), keepdim=True)
        std, (height, width), cell_size = (variance + 1e-20).sqrt(), image.shape[2:], 2 ** len(self.decoders)
        # The coarsest level needs more than one pixel to be normalized.
        rows, columns = (
            max(-size % max(MIN_SIZE_MULTIPLE, cell_size), 2 * cell_size - size) for size in (height, width)
        )
        top, left = rows // 2, columns // 2
        h = functional.pad((image - mean) / std, (left, columns - left, top, rows - top))
        skipped: list[Tensor] = []
        for encoder in self.encoders:
            skipped.append(h := encoder(functional.avg_pool2d(h, 2) if skipped else h))
        for upsampler, decoder, features in zip(self.upsamplers, self.decoders, skipped[-2::-1], strict=True):
            h = decoder(torch.cat([upsampler(h), features], dim=1))
        return self.output(h)[:, :, top : top + height, left : left + width] * std + mean


class VarNetProjector(NormalizedUNet):
    """VarNet subtracts its U-Net's output, and `residual` adds a projector's."""

    def forward(self, image: Tensor) -> Tensor:
        return -super().forward(image)


class VarNet(Algorithm):
    """cⁱ⁺¹ = cⁱ − ηᵢ FᴴM(Fcⁱ − y) + S(P(Sᴴcⁱ) − Sᴴcⁱ) for coil images c, projections P and learned maps S.

    It starts from the zero-filled coil images. The real part of each iterate is their root sum of squares.
    """

    def __init__(self, steps: int, map_layers: int = 4, map_channels: int = 8) -> None:
        super().__init__(steps)
        self.eta = nn.Parameter(torch.ones(steps))
        self.map_network = NormalizedUNet(map_layers, map_channels)
        self.map_network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.options = DEFAULT_OPTIONS  # for `map_network`

    def estimate_maps(self, kspace: Tensor, center_size: tuple[int, int]) -> Tensor:
        """Return maps for masked `kspace` (batch, coils, height, width), from its fully sampled center."""
        (height, width), center = kspace.shape[2:], torch.zeros_like(kspace)
        region = ..., get_center_slice(height, center_size[0] or height), get_center_slice(width, center_size[1])
        center[region] = kspace[region]
        planes = torch.view_as_real(compute_centered_fft(center, inverse=True)).flatten(0, 1).permute(0, 3, 1, 2)
        (apply,) = build_passes([self.map_network], self.options, pass_features=False)
        maps = torch.view_as_complex(apply(planes).permute(0, 2, 3, 1).contiguous()).view_as(kspace)
        return maps / compute_rss(maps).unsqueeze(1)

    def forward(self, x: Tensor, data: DataFidelity, projections: Sequence[Projection]) -> Iterator[Tensor]:
        operator = data.operator
        assert isinstance(operator, ScanOperator)
        kspace = operator.fill_kspace(data.y)
        maps, zero_filled = self.estimate_maps(kspace, operator.center_size), compute_centered_fft(kspace, inverse=True)
        # FᴴMF is a circular convolution, so it needs no shifts; and for whole columns, no FFT along them.
        dims, mask = (-1,) if len(operator.mask) == 1 else (-2, -1), torch.fft.ifftshift(operator.mask)
        images, conjugate_maps = zero_filled, maps.conj().resolve_conj()
        for step, (eta, project) in enumerate(zip(self.eta, projections, strict=True)):
            combined = (images * conjugate_maps).sum(1, keepdim=True)
            x = torch.cat([combined.real, combined.imag], dim=1).flatten(1)
            correction = torch.complex(*(project(x) - x).unflatten(1, operator.image_shape).chunk(2, dim=1))
            if step:  # the zero-filled images have no residual
                measured = torch.fft.ifftn(torch.fft.fftn(images, dim=dims) * mask, dim=dims)
                images = images - eta * (measured - zero_filled)
            images = images + maps * correction
            yield functional.pad(compute_rss(images).flatten(1), (0, operator.image_shape.pixel_count))

"""The operator of one slice of a measured scan, with the coil images from which its output is formed."""

import numpy as np
import torch
from torch import Tensor

from core.data.scan_masks import ScanMask, get_center_slice
from core.measurement.operators.base import Operator
from core.measurement.operators.mri import build_masked_operator
from core.utils.shape import COMPLEX, Shape

MIN_MAP_ROWS = 24  # of k-space, from which coil maps are estimated if the mask samples whole columns


def compute_centered_fft(values: Tensor, inverse: bool = False, dims: tuple[int, ...] = (-2, -1)) -> Tensor:
    transform = torch.fft.ifftn if inverse else torch.fft.fftn
    return torch.fft.fftshift(transform(torch.fft.ifftshift(values, dims), dim=dims, norm="ortho"), dims)


def compute_rss(coil_images: Tensor) -> Tensor:
    """Return the root sum of squares over the axis of coils, −3. Its gradient is finite at 0."""
    return (torch.view_as_real(coil_images).square().sum(-4).sum(-1) + 1e-20).sqrt()


def estimate_maps(kspace: Tensor, mask: ScanMask) -> Tensor:
    """Return low-resolution coil images divided by their root sum of squares, from the center of `kspace`."""
    windows, (height, width) = [], mask.center_size
    for length, count in zip(kspace.shape[-2:], (height or max(width, MIN_MAP_ROWS), width), strict=True):
        windows.append(window := np.zeros(length, np.float32))
        window[get_center_slice(length, min(length, count))] = np.hanning(min(length, count) + 2)[1:-1]
    images = compute_centered_fft(kspace * torch.from_numpy(np.outer(*windows)).to(kspace.device), inverse=True)
    return images / compute_rss(images).unsqueeze(-3)


class ScanOperator(Operator):
    """y_c = M F(S_c x) for a centered `mask`, and `maps` (coils, height, width) whose root sum of squares is 1.

    `maps` is None for a single coil.
    """

    is_complex = True
    points: Tensor  # the flat indices of the samples in centered k-space, in the order of `y`
    mask: Tensor  # (1 or height, width)
    maps: Tensor | None

    def __init__(self, height: int, mask: ScanMask, maps: Tensor | None) -> None:
        super().__init__(shape := Shape(COMPLEX, height, mask.is_sampled.shape[1]))
        self.center_size = mask.center_size
        in_fft_order = np.fft.ifftshift(np.broadcast_to(mask.is_sampled, shape[1:]))
        self.sense = build_masked_operator(shape, in_fft_order, None if maps is None else maps[None])
        points = np.fft.ifftshift(np.arange(shape.pixel_count).reshape(shape[1:]))[in_fft_order]
        self.register_constants(points=torch.from_numpy(points), mask=torch.tensor(mask.is_sampled), maps=maps)

    def forward(self, x: Tensor) -> Tensor:
        return self.sense(x)

    def adjoint(self, v: Tensor) -> Tensor:
        return self.sense.adjoint(v)

    def apply_normal(self, x: Tensor) -> Tensor:
        return self.sense.apply_normal(x)

    def pinv(self, v: Tensor, ridge: Tensor | float) -> Tensor:
        return self.sense.pinv(v, ridge)

    def sample_kspace(self, kspace: Tensor) -> Tensor:
        """Return `y` (batch, m) for centered `kspace` (batch, coils, height, width)."""
        samples = kspace.flatten(2)[:, :, self.points]
        return torch.cat([samples.real, samples.imag], dim=1).flatten(1)

    def fill_kspace(self, y: Tensor) -> Tensor:
        """Invert `sample_kspace`, with zeros at the points that are not sampled."""
        samples = torch.complex(*y.chunk(2, dim=1)).unflatten(1, (-1, len(self.points)))
        kspace = samples.new_zeros(*samples.shape[:2], self.image_shape.pixel_count)
        return kspace.scatter(2, self.points.expand_as(samples), samples).unflatten(2, self.image_shape[1:])

    def compute_magnitudes(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the root sum of squares (batch, height, width) of k-space that is `y` where sampled, and else FSx."""
        images = torch.complex(*x.unflatten(1, self.image_shape).chunk(2, dim=1))
        corrections = compute_centered_fft(self.fill_kspace(y - self(x)), inverse=True)
        return compute_rss(corrections + (images if self.maps is None else images * self.maps))

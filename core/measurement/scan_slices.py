"""From one slice of raw k-space to a network's input and its target, by fastMRI's protocol."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.config.settings import Settings
from core.data.coils import simulate_coil_maps
from core.data.scan_masks import ScanMask, draw_column_mask
from core.measurement import sizes
from core.measurement.operators.scan import ScanOperator, compute_centered_fft, compute_rss, estimate_maps


class MeasuredSlice(NamedTuple):
    """`y` is divided by `scale`, the maximum of the zero-filled image. The images are in the units of the k-space."""

    operator: ScanOperator
    y: Tensor  # (1, m)
    scale: Tensor
    target: Tensor  # (height, width): the cropped root sum of squares of all of the k-space
    zero_filled: Tensor

    def crop_output(self, magnitudes: Tensor) -> Tensor:
        """Convert images (..., height, width) on the operator's grid to the size and the units of `target`."""
        return crop_center(magnitudes, self.target.shape) * self.scale

    def compute_output(self, x: Tensor) -> Tensor:
        """Return the scored images for the complex estimates `x` (batch, n)."""
        return self.crop_output(self.operator.compute_magnitudes(x, self.y))

    def compute_mse(self, x: Tensor) -> Tensor:
        return (self.compute_output(x) - self.target).square().mean((1, 2))


def crop_center(images: Tensor, size: Sequence[int]) -> Tensor:
    top, left = (images.shape[-2] - size[0]) // 2, (images.shape[-1] - size[1]) // 2
    return images[..., top : top + size[0], left : left + size[1]]


@torch.no_grad()
def measure_slice(kspace: Tensor, mask: ScanMask, target_size: Sequence[int], unit: float = 1.0) -> MeasuredSlice:
    """Mask centered `kspace` (coils, height, width), after dividing it by `unit`.

    Under a mask of whole columns, each row of the image is a problem of its own. The rows outside the target, which
    readout oversampling adds, are then dropped.
    """
    profiles = compute_centered_fft(kspace / unit, inverse=True, dims=(-2,))
    if len(mask.is_sampled) == 1:
        profiles = crop_center(profiles, (target_size[0], profiles.shape[-1]))
    target = crop_center(compute_rss(compute_centered_fft(profiles, inverse=True, dims=(-1,))), target_size)
    masked = compute_centered_fft(profiles, dims=(-2,)) * torch.tensor(mask.is_sampled, device=kspace.device)
    zero_filled = crop_center(compute_rss(compute_centered_fft(masked, inverse=True)), target_size)
    masked /= (scale := zero_filled.max())
    maps = estimate_maps(masked, mask) if len(kspace) > 1 else None
    operator = ScanOperator(masked.shape[1], mask, maps).to(kspace.device)
    return MeasuredSlice(operator, operator.sample_kspace(masked[None]), scale, target, zero_filled)


def remove_padding(mask: ScanMask, acquired_columns: Sequence[int]) -> ScanMask:
    """Mark the columns of zero padding as not sampled, as fastMRI does."""
    columns, (start, stop) = np.arange(mask.is_sampled.shape[1]), acquired_columns
    is_sampled = mask.is_sampled & (columns >= start) & (columns < stop)
    return mask._replace(is_sampled=is_sampled) if is_sampled.any() else mask


def build_nominal_operator(settings: Settings) -> ScanOperator:
    """Return an operator of the target's size with simulated coils, on which a network is built, probed and counted."""
    (_, height, width), coil_count = settings.shape, sizes.get_coil_count(settings)
    mask = draw_column_mask("random", width, 1 / settings.rate, max(2 / width, settings.rate / 3), [0])
    maps = torch.from_numpy(simulate_coil_maps(coil_count, height, width)) if coil_count > 1 else None
    return ScanOperator(height, mask, maps)

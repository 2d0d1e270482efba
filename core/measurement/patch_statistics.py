"""The mean and covariance of training patches, and their stationary approximation."""

from collections.abc import Iterator

import torch
from torch import Tensor

from core.measurement.operators.transforms import build_dct_basis
from core.utils.shape import COLOR, Shape

CHUNK_SIZE = 2048
MAX_PATCHES_PER_PIXEL = 30  # a dense covariance gains little from more patches than this times n


class PatchStatistics:
    """The stationary prior has independent DCT coefficients, with their standard deviations `stds` in `x`."""

    def __init__(self, x: Tensor, shape: Shape) -> None:
        self.x, self.shape, self.mean = x, shape, x.mean(0)
        # A DCT across color channels separates luminance from chrominance. Real and imaginary channels are not mixed.
        channel_basis = build_dct_basis(COLOR) if shape.channels == COLOR else torch.eye(shape.channels)
        self._bases = [basis.to(x.device) for basis in (channel_basis, *map(build_dct_basis, shape[1:]))]
        self.stds = (
            torch.stack([self.apply_dct(rows).square().sum(0) for rows in self.iterate_centered()]).sum(0).sqrt()
        )

    def iterate_centered(self) -> Iterator[Tensor]:
        """Yield chunks of rows whose outer products sum to the sample covariance."""
        return ((rows - self.mean) / len(self.x) ** 0.5 for rows in self.x.split(CHUNK_SIZE))

    def apply_dct(self, rows: Tensor, inverse: bool = False) -> Tensor:
        channel, vertical, horizontal = ((basis.T if inverse else basis).to(rows.dtype) for basis in self._bases)
        mixed = channel @ rows.reshape(-1, self.shape.channels, self.shape.pixel_count)
        return (vertical @ mixed.view(-1, *self.shape) @ horizontal.T).flatten(1)


def estimate_covariance(x: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    """Return the mean and the n×n covariance of `x`, shrunk toward the stationary prior by n / (n + patches)."""
    statistics = PatchStatistics(x[:: -(-len(x) // (MAX_PATCHES_PER_PIXEL * shape.n))], shape)
    prior_weight = shape.n / (shape.n + len(statistics.x))
    covariance = statistics.apply_dct(statistics.stds.square().diag(), inverse=True)
    covariance = prior_weight * statistics.apply_dct(covariance.T, inverse=True)
    for rows in statistics.iterate_centered():
        covariance.addmm_(rows.T, rows, alpha=1 - prior_weight)
    return statistics.mean, covariance

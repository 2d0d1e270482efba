"""Matrix-free operators that subsample the pixels or a fast transform of them."""

import numpy as np
import torch
from torch import Tensor

from core.data import matrices
from core.measurement.operators.base import Operator
from core.utils.shape import Size


class Selection(Operator):
    """Selects the entries at the indices `rows`, so AAᵀ = I."""

    rows: Tensor

    def __init__(self, size: Size, rows: np.ndarray) -> None:
        super().__init__(size)
        self.register_constants(rows=torch.from_numpy(rows))

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.rows)

    def adjoint(self, v: Tensor) -> Tensor:
        return v.new_zeros(v.shape[0], self.image_shape.n).index_copy(1, self.rows, v)

    def pinv(self, v: Tensor, ridge: Tensor | float) -> Tensor:
        return self.adjoint(v / (1 + ridge))


class Inpainting(Selection):
    def __init__(self, size: Size, rate: float, mask: np.ndarray | None = None) -> None:
        super().__init__(size, matrices.sample_inpainting_pixels(size, rate) if mask is None else np.flatnonzero(mask))


def build_dct_basis(size: int) -> Tensor:
    """Return the orthonormal DCT-II matrix, with one row per frequency."""
    index = np.arange(size)
    basis = np.cos(np.pi * np.outer(index, index + 0.5) / size) * np.sqrt(np.where(index, 2, 1) / size)[:, None]
    return torch.tensor(basis, dtype=torch.float32)


class DCT(Selection):
    """Rows of the orthonormal 2-D DCT-II, applied one axis at a time as C X Cᵀ."""

    down: Tensor  # the vertical basis
    across: Tensor  # the horizontal basis

    def __init__(self, size: Size, rate: float) -> None:
        super().__init__(size, matrices.sample_dct_rows(size, rate))
        vertical, horizontal = map(build_dct_basis, self.image_shape[1:])
        self.register_constants(down=vertical, across=horizontal)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward((self.down @ x.unflatten(1, (self.size, -1)) @ self.across.T).flatten(1))

    def adjoint(self, v: Tensor) -> Tensor:
        return (self.down.T @ super().adjoint(v).unflatten(1, (self.size, -1)) @ self.across).flatten(1)


class Fourier(Operator):
    """Samples the orthonormal 2-D DFT of a real image at whole lines or at `mask`: real parts, then imaginary parts."""

    is_complex = True
    points: Tensor
    coverage: Tensor

    def __init__(self, size: Size, rate: float, mask: np.ndarray | None = None) -> None:
        super().__init__(size, rate)
        mask = matrices.build_fourier_mask(size, rate) if mask is None else mask
        # The DFT of a real image is conjugate-symmetric, so AᵀA is diagonal in frequency, with entries 0, ½ and 1.
        coverage = (1 + np.roll(mask[::-1, ::-1], 1, axis=(0, 1))[mask]) / 2
        self.register_constants(
            points=torch.from_numpy(np.flatnonzero(mask)), coverage=torch.tensor(coverage, dtype=torch.float32)
        )

    def forward(self, x: Tensor) -> Tensor:
        points = torch.fft.fft2(x.unflatten(1, (self.size, -1)), norm="ortho").flatten(1).index_select(1, self.points)
        return torch.cat([points.real, points.imag], dim=1)

    def adjoint(self, v: Tensor) -> Tensor:
        return self._to_image(v, 1.0)

    def pinv(self, v: Tensor, ridge: Tensor | float) -> Tensor:
        return self._to_image(v, 1 / (self.coverage + ridge))

    def _to_image(self, v: Tensor, weights: Tensor | float) -> Tensor:
        points = torch.complex(*v.chunk(2, dim=1)) * weights
        spectrum = points.new_zeros(v.shape[0], self.image_shape.n).index_copy(1, self.points, points)
        return torch.fft.ifft2(spectrum.unflatten(1, (self.size, -1)), norm="ortho").real.flatten(1)

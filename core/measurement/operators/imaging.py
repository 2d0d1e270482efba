"""Blur and downsampling, which are defined for an image of any size."""

import math

import numpy as np
import torch
from torch import Tensor

from core.data.kernels import build_blur_kernel
from core.measurement.operators.base import Operator
from core.utils.shape import Shape, Size, to_shape


class Blur(Operator):
    """Circular convolution, by FFT. `kernel` is a file, or the width of a Gaussian with standard deviation `sigma`."""

    spectrum: Tensor

    def __init__(
        self, size: Size, rate: float | None = None, sigma: float = 1.6, kernel: int | str | None = None
    ) -> None:
        super().__init__(size)
        self.kernel = build_blur_kernel(sigma, kernel)
        self.scale = float(np.abs(np.fft.fft2(self.kernel, np.multiply(self.kernel.shape, 8).tolist())).max())
        self._set_spectrum()

    def _set_spectrum(self) -> None:
        wrapped = np.zeros(sizes := self.image_shape[1:])
        rows, columns = ((np.arange(k) - k // 2) % size for k, size in zip(self.kernel.shape, sizes, strict=True))
        np.add.at(wrapped, np.ix_(rows, columns), self.kernel / self.scale)
        self.register_constants(spectrum=torch.from_numpy(np.fft.rfft2(wrapped).astype(np.complex64)))

    def _filter(self, rows: Tensor, spectrum: Tensor) -> Tensor:
        sizes = self.image_shape[1:]
        return torch.fft.irfft2(torch.fft.rfft2(rows.unflatten(1, sizes)) * spectrum, sizes).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        return self._filter(x, self.spectrum)

    def adjoint(self, v: Tensor) -> Tensor:
        return self._filter(v, self.spectrum.conj_physical())

    def pinv(self, v: Tensor, ridge: Tensor | float) -> Tensor:
        return self._filter(v, self.spectrum.conj_physical() / (self.spectrum.abs().square() + ridge))

    def resize(self, shape: Shape) -> Operator:
        resized = Blur(shape)
        resized.kernel, resized.scale = self.kernel, self.scale
        resized._set_spectrum()
        return resized


def build_bicubic_matrix(input_size: int, output_size: int, step: float) -> Tensor:
    """Return the matrix of MATLAB's bicubic `imresize` along one axis. `step` is in input pixels per output pixel."""
    stretch = max(1.0, step)  # antialiasing widens the kernel
    centers = (np.arange(output_size)[:, None] + 0.5) * step - 0.5
    taps = np.floor(centers - 2 * stretch).astype(int) + np.arange(math.ceil(4 * stretch) + 2)
    d = np.abs(taps - centers) / stretch
    weights = np.where(d <= 1, (1.5 * d - 2.5) * d * d + 1, np.where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0))
    mirrored = np.minimum(taps % (2 * input_size), (-1 - taps) % (2 * input_size))
    matrix = np.zeros((output_size, input_size))
    np.add.at(matrix, (np.arange(output_size)[:, None], mirrored), weights / weights.sum(1, keepdims=True))
    return torch.tensor(matrix, dtype=torch.float32)


class Downsample(Operator):
    """Antialiased bicubic downsampling to ⌈size / factor⌉, as R X Cᵀ. It is multiplied by `factor`, so ‖A‖ ≈ 1."""

    down: Tensor  # R
    across: Tensor  # C
    down_vectors: Tensor  # the eigenvectors of RRᵀ
    across_vectors: Tensor
    gram_values: Tensor

    def __init__(self, size: Size, rate: float | None = None, factor: int = 2) -> None:
        super().__init__(size)
        self.factor, self.scale = factor, 1 / factor
        down, across = (factor**0.5 * build_bicubic_matrix(n, -(-n // factor), factor) for n in to_shape(size)[1:])
        vertical, horizontal = (torch.linalg.eigh(matrix @ matrix.T) for matrix in (down, across))
        self.measured_size = len(down), len(across)
        self.register_constants(
            down=down,
            across=across,
            down_vectors=vertical.eigenvectors.contiguous(),
            across_vectors=horizontal.eigenvectors.contiguous(),
            gram_values=vertical.eigenvalues.outer(horizontal.eigenvalues),
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.down @ x.unflatten(1, self.image_shape[1:]) @ self.across.T).flatten(1)

    def adjoint(self, v: Tensor) -> Tensor:
        return (self.down.T @ v.unflatten(1, self.measured_size) @ self.across).flatten(1)

    def pinv(self, v: Tensor, ridge: Tensor | float) -> Tensor:
        coefficients = self.down_vectors.T @ v.unflatten(1, self.measured_size) @ self.across_vectors
        return self.adjoint(
            (self.down_vectors @ (coefficients / (self.gram_values + ridge)) @ self.across_vectors.T).flatten(1)
        )

    def resize(self, shape: Shape) -> Operator:
        return Downsample(shape, factor=self.factor)


def upsample_bicubic(operator: Operator, y: Tensor) -> Tensor:
    """Interpolate the measurements of a `Downsample`, possibly applied per channel, to images of shape (batch, n)."""
    plane = next(module for module in operator.modules() if isinstance(module, Downsample))
    sizes = zip(plane.measured_size, plane.image_shape[1:], strict=True)
    down, across = (build_bicubic_matrix(small, large, 1 / plane.factor).to(y.device) for small, large in sizes)
    return (down @ (plane.scale * y).reshape(-1, *plane.measured_size) @ across.T).reshape(len(y), -1)

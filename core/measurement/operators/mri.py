"""Cartesian single-coil and multi-coil MRI: y_c = M F (S_c x), computed by FFT."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from core.measurement.operators.base import Operator, apply_linear_map
from core.measurement.operators.solvers import LinearMap, solve_chebyshev
from core.utils.errors import InputError
from core.utils.shape import COMPLEX, Shape

MAX_LINE_FRACTION = 0.7  # below this fraction of sampled lines, `_LineSampledMultiCoil` is faster
CPU_CHUNK_VALUES = 2**17  # coil image values that fit in a CPU's cache


def _compute_centering(shape: Shape) -> Tensor:
    """Return the per-frequency factor that makes the DFT orthonormal and moves the origin to the image center."""
    vertical, horizontal = (np.fft.fftfreq(size) * (size // 2) for size in shape[1:])
    factors = np.exp(2j * np.pi * np.add.outer(vertical, horizontal)) / shape.pixel_count**0.5
    return torch.from_numpy(factors.astype(np.complex64).ravel())


class MultiCoil(Operator):
    """Samples the centered orthonormal DFT of each coil image: all real parts, then all imaginary parts.

    `points` (1 or batch, samples) holds flat k-space indices in FFT order, padded with −1. `maps` holds the coil
    sensitivities (1 or batch, coils, height, width), or is None for one uniform coil.
    """

    is_complex = True
    points: Tensor
    phases: Tensor
    window: Tensor  # multiplies (real, imaginary) pairs, to mask and conjugate a spectrum in one pass
    maps: Tensor | None

    def __init__(self, shape: Shape, points: Tensor, maps: Tensor | None, centering: Tensor | None = None) -> None:
        super().__init__(shape)
        indices = points.clamp(min=0)[:, None]
        phases = (_compute_centering(shape) if centering is None else centering)[indices] * (points >= 0)[:, None]
        weights = phases.real.new_zeros(len(points), 1, shape.pixel_count)
        weights = weights.scatter_add_(2, indices, phases.abs().square()).unflatten(2, shape[1:])
        self.register_constants(points=indices, phases=phases, window=torch.stack([weights, -weights], -1), maps=maps)
        self.spectrum_size = shape.pixel_count  # the number of frequencies that `_transform` computes

    def forward(self, x: Tensor) -> Tensor:
        return apply_linear_map(x, self._add_chunking(self._forward_chunk), self._add_chunking(self._adjoint_chunk))

    def adjoint(self, v: Tensor) -> Tensor:
        return apply_linear_map(v, self._add_chunking(self._adjoint_chunk), self._add_chunking(self._forward_chunk))

    def apply_normal(self, x: Tensor) -> Tensor:
        """Return AᵀAx by masking k-space, which avoids gathering and scattering the samples."""
        apply = self._add_chunking(self._normal_chunk)
        return apply_linear_map(x, apply, apply)

    def pinv(self, v: Tensor, ridge: Tensor | float) -> Tensor:
        """Return (AᵀA + ridge·I)⁻¹Aᵀv, which is the smaller system because n < m with several coils."""
        if self.maps is None and self.image_shape.channels == COMPLEX:  # AAᵀ = I
            return self.adjoint(v / (1 + ridge))
        return solve_chebyshev(self.apply_normal, self.adjoint(v), ridge)

    def _add_chunking(self, apply: Callable[[Tensor, slice], Tensor]) -> LinearMap:
        def apply_in_chunks(rows: Tensor) -> Tensor:
            if not rows.is_cpu or torch.compiler.is_exporting():
                return apply(rows, slice(None))
            coil_count = 1 if self.maps is None else self.maps.shape[1]
            chunk_size = max(1, CPU_CHUNK_VALUES // (self.image_shape.pixel_count * coil_count))
            chunks = (slice(start, start + chunk_size) for start in range(0, len(rows), chunk_size))
            return torch.cat([apply(rows[chunk], chunk) for chunk in chunks])

        return apply_in_chunks

    def _slice_buffers(self, chunk: slice) -> list[Any]:
        buffers = self.points, self.phases, self.window, self.maps
        return [buffer if buffer is None or len(buffer) == 1 else buffer[chunk] for buffer in buffers]

    def _forward_chunk(self, x: Tensor, chunk: slice) -> Tensor:
        points, phases, _, maps = self._slice_buffers(chunk)
        spectra = self._transform(self._to_image(x), maps).flatten(2)
        samples = spectra.gather(2, points.expand(*spectra.shape[:2], -1)).mul_(phases)
        return torch.cat([samples.real, samples.imag], dim=1).flatten(1)

    def _adjoint_chunk(self, v: Tensor, chunk: slice) -> Tensor:
        """Compute Aᴴv as conj(Aᵀ conj(v)), which avoids conjugating the maps."""
        (points, phases, _, maps), (real, imaginary) = self._slice_buffers(chunk), v.chunk(2, dim=1)
        samples = torch.complex(real, -imaginary).unflatten(1, (-1, points.shape[2])).mul_(phases)
        spectra = samples.new_zeros(*samples.shape[:2], self.spectrum_size)
        spectra.scatter_add_(2, points.expand_as(samples), samples)
        return self._to_conjugate_rows(self._transform_transposed(spectra, maps))

    def _normal_chunk(self, x: Tensor, chunk: slice) -> Tensor:
        *_, window, maps = self._slice_buffers(chunk)
        return self._to_conjugate_rows(self._filter(self._to_image(x), window, maps))

    def _to_image(self, x: Tensor) -> Tensor:
        planes = x.unflatten(1, self.image_shape)
        return torch.complex(*planes.chunk(2, dim=1)) if self.image_shape.channels == COMPLEX else planes

    def _to_conjugate_rows(self, image: Tensor) -> Tensor:
        real, imaginary = image.flatten(1, 2).unbind(-1)
        return torch.cat([real, -imaginary], dim=1) if self.image_shape.channels == COMPLEX else real

    def _filter(self, image: Tensor, window: Tensor, maps: Tensor | None) -> Tensor:
        return _filter_in_kspace(torch.fft.fft2, image, window, maps)

    def _transform(self, image: Tensor, maps: Tensor | None) -> Tensor:
        return torch.fft.fft2(image if maps is None else image * maps)

    def _transform_transposed(self, spectra: Tensor, maps: Tensor | None) -> Tensor:
        return _combine_coils(torch.fft.fft2(spectra.unflatten(2, self.image_shape[1:])), maps)


def _combine_coils(images: Tensor, maps: Tensor | None) -> Tensor:
    """Return the sum of `images` times `maps` over the coils, as real values of shape (batch, height, width, 2)."""
    return torch.view_as_real(images if maps is None else images.mul_(maps)).sum(1)


def _filter_in_kspace(fft: LinearMap, image: Tensor, window: Tensor, maps: Tensor | None) -> Tensor:
    spectra = fft(image if maps is None else image * maps)
    return _combine_coils(fft(torch.view_as_complex(torch.view_as_real(spectra) * window)), maps)


class _LineSampledMultiCoil(MultiCoil):
    """For a mask that omits whole rows or columns: the second 1-D FFT runs only along the sampled lines."""

    lines: Tensor

    def __init__(self, shape: Shape, mask: np.ndarray, maps: Tensor | None) -> None:
        super().__init__(shape, torch.from_numpy(np.flatnonzero(mask))[None], maps)
        self.is_transposed = bool(mask.any(1).mean() < mask.any(0).mean())  # so that the lines are always columns
        rows, columns = np.nonzero(mask)[:: -1 if self.is_transposed else 1]
        lines, line_indices = np.unique(columns, return_inverse=True)
        self.line_length, self.column_count = mask.T.shape if self.is_transposed else mask.shape
        self.spectrum_size = len(lines) * self.line_length
        self.has_full_lines = len(rows) == self.spectrum_size  # if so, AᵀA needs no FFT along the lines
        window = self.window.transpose(2, 3) if self.is_transposed else self.window
        self.register_constants(
            lines=torch.from_numpy(lines),
            points=torch.from_numpy(line_indices * self.line_length + rows)[None, None],
            window=(self.line_length * window[:, :, :1] if self.has_full_lines else window).contiguous(),
            maps=maps.mT.contiguous() if maps is not None and self.is_transposed else maps,
        )

    def _filter(self, image: Tensor, window: Tensor, maps: Tensor | None) -> Tensor:
        fft = torch.fft.fft if self.has_full_lines else torch.fft.fft2
        image = _filter_in_kspace(fft, image.mT.contiguous() if self.is_transposed else image, window, maps)
        return image.transpose(1, 2) if self.is_transposed else image

    def _transform(self, image: Tensor, maps: Tensor | None) -> Tensor:
        image = image.mT.contiguous() if self.is_transposed else image
        spectra = torch.fft.fft(image if maps is None else image * maps)
        return torch.fft.fft(spectra.gather(3, self.lines.expand(*spectra.shape[:3], -1)).mT.contiguous())

    def _transform_transposed(self, spectra: Tensor, maps: Tensor | None) -> Tensor:
        lines = torch.fft.fft(spectra.unflatten(2, (-1, self.line_length))).mT
        padded = lines.new_zeros(*lines.shape[:3], self.column_count).scatter_(3, self.lines.expand_as(lines), lines)
        image = _combine_coils(torch.fft.fft(padded), maps)
        return image.transpose(1, 2) if self.is_transposed else image


def build_multicoil_operator(shape: Shape, mask: np.ndarray, maps: np.ndarray | None) -> MultiCoil:
    """Build an operator that applies the same `mask` and `maps` to every image. `maps` is scaled so that ‖A‖ ≤ 1."""
    scale = 1.0 if maps is None else float(np.linalg.norm(maps, axis=0).max())
    scaled_maps = None if maps is None else torch.from_numpy(np.ascontiguousarray(maps / scale, np.complex64))[None]
    operator = build_masked_operator(shape, mask, scaled_maps)
    operator.scale = scale
    return operator


def build_masked_operator(shape: Shape, mask: np.ndarray, maps: Tensor | None) -> MultiCoil:
    """Build the faster operator for `mask`, which is in FFT order, and `maps` of shape (1, coils, height, width)."""
    if min(mask.any(0).mean(), mask.any(1).mean()) < MAX_LINE_FRACTION:
        return _LineSampledMultiCoil(shape, mask, maps)
    return MultiCoil(shape, torch.from_numpy(np.flatnonzero(mask))[None], maps)


class PerImageOperator(Operator):
    """MRI with a mask or coil maps per image. They are appended to each row of `y` as side info, and batched with it.

    `masks` is (1 or images, height, width) and `maps` is (1 or images, coils, height, width); either may be a memmap.
    Image i uses `maps[map_indices[i]]`, or by default `maps[i]`. Low-resolution maps are interpolated.
    """

    is_complex = True
    centering: Tensor

    def __init__(
        self, shape: Shape, masks: np.ndarray, maps: np.ndarray | None, map_indices: np.ndarray | None = None
    ) -> None:
        super().__init__(shape)
        self.masks, self.maps, self.map_indices = masks, maps, map_indices
        self.max_point_count = max(int(mask.sum()) for mask in masks)
        self.register_constants(centering=_compute_centering(shape))

    def forward(self, x: Tensor) -> Tensor:
        raise InputError("this run has a mask or coil maps per image; pass them to `reconstruct` as mask and coils")

    def get_side_info(self, image_indices: np.ndarray) -> Tensor:
        points = np.full((len(image_indices), self.max_point_count), -1, np.float32)  # exact for indices up to 2²⁴
        for row, mask in zip(points, self.masks[image_indices % len(self.masks)], strict=True):
            row[: mask.sum()] = np.flatnonzero(mask)
        columns = [points]
        if self.maps is not None:
            indices = image_indices % len(self.maps) if self.map_indices is None else self.map_indices[image_indices]
            maps = np.array(self.maps[indices], np.complex64, order="C")
            maps /= np.linalg.norm(maps, axis=1).max(axis=(1, 2)).clip(1e-30)[:, None, None, None]
            columns.append(maps.view(np.float32).reshape(len(image_indices), -1))
        return torch.from_numpy(np.hstack(columns)).to(self.centering.device)

    def bind_side_info(self, side_info: Tensor) -> Operator:
        points, maps = side_info[:, : self.max_point_count].long(), None
        if self.maps is not None:
            pairs = side_info[:, self.max_point_count :].unflatten(1, (*self.maps.shape[1:], 2))
            maps = resize_maps(torch.complex(*pairs.unbind(-1)), self.image_shape)
        return MultiCoil(self.image_shape, points, maps, self.centering)

    def extract_side_info(self, y: Tensor) -> Tensor:
        return y[:, 2 * self.max_point_count * (1 if self.maps is None else self.maps.shape[1]) :]

    def unpack_measurements(self, y: Tensor) -> tuple[Operator, Tensor]:
        side_info = self.extract_side_info(y)
        return self.bind_side_info(side_info), y[:, : y.shape[1] - side_info.shape[1]]


def resize_maps(maps: Tensor, shape: Shape) -> Tensor:
    """Interpolate `maps` (batch, coils, height, width) to `shape`, and renormalize their root sum of squares to 1."""
    if maps.shape[2:] == shape[1:]:
        return maps
    maps = torch.complex(*(functional.interpolate(part, shape[1:], mode="bilinear") for part in (maps.real, maps.imag)))
    return maps * (maps.real.square() + maps.imag.square()).sum(1, keepdim=True).clamp(min=1e-12).rsqrt()

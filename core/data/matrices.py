"""Build and read measurement matrices, in NumPy. `core.measurement.operators` applies them."""

import math
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import numpy as np

from core.config.ct_geometry import count_detectors, count_views
from core.config.registry import OPERATORS, USE_MASK
from core.data.readers.arrays import is_sparse, read_array
from core.utils.errors import InputError
from core.utils.shape import Size, to_shape

MAX_ENTRIES = 2**28  # stored entries of one matrix: 1 GiB in float32

Matrix = Any  # a NumPy array or a SciPy sparse array


def ceil_fraction(fraction: float, count: int) -> int:
    """Return ⌈fraction · count⌉ in exact arithmetic. In floating point, 0.07 · 100 would round up to 8."""
    return math.ceil(Fraction(str(fraction)) * count)


def count_rows(matrix: str, size: Size, sampling_rate: float) -> int:
    """Return m, the number of real measurements of one real channel."""
    sampling_unit, shape = OPERATORS.get_metadata(matrix).sampling_unit, to_shape(size)
    if sampling_unit == "views":
        return count_views(size, sampling_rate) * count_detectors(size)
    if sampling_unit == "lines":
        return ceil_fraction(sampling_rate, shape.height) * 2 * shape.width
    return ceil_fraction(sampling_rate, shape.pixel_count)


def count_stored_entries(matrix: str, size: Size, sampling_rate: float) -> int:
    """Count the entries that a built-in matrix keeps in memory."""
    is_dense = OPERATORS.get_metadata(matrix).storage == "dense"
    return count_rows(matrix, size, sampling_rate) * to_shape(size).pixel_count if is_dense else 0


def build_gaussian_matrix(size: Size, sampling_rate: float) -> np.ndarray:
    m = ceil_fraction(sampling_rate, n := to_shape(size).pixel_count)
    return np.random.default_rng(0).normal(0, 1 / math.sqrt(m), (m, n))


def select_low_frequencies(size: Size, count: int) -> np.ndarray:
    """Return `count` flat DCT indices: the largest square corner, then the next row, then the next column."""
    _, height, width = to_shape(size)
    if height != width:  # a corner with the image's aspect ratio
        return np.maximum.outer(np.arange(height) * width, np.arange(width) * height).argsort(None, "stable")[:count]
    corner, indices = math.isqrt(count), np.arange(height * width).reshape(height, width)
    return np.r_[indices[: corner + 1, :corner].ravel(), indices[:corner, corner : corner + 1].ravel()][:count]


def sample_dct_rows(size: Size, sampling_rate: float) -> np.ndarray:
    m = ceil_fraction(sampling_rate, n := to_shape(size).pixel_count)
    return _sample_indices(select_low_frequencies(size, min(m, ceil_fraction(0.1, n))), m, n)


def build_fourier_mask(size: Size, sampling_rate: float) -> np.ndarray:
    """Mark whole rows of k-space, in FFT order. A third are the lowest frequencies, and the rest are random."""
    _, height, width = to_shape(size)
    mask, count = np.zeros((height, width), dtype=bool), ceil_fraction(sampling_rate, height)
    center = np.argsort(np.abs(np.fft.fftfreq(height)), kind="stable")[: math.ceil(count / 3)]
    mask[_sample_indices(center, count, height)] = True
    return mask


def sample_inpainting_pixels(size: Size, sampling_rate: float) -> np.ndarray:
    n = to_shape(size).pixel_count
    return _sample_indices(np.empty(0, dtype=int), ceil_fraction(sampling_rate, n), n)


def _sample_indices(fixed: np.ndarray, count: int, total: int) -> np.ndarray:
    """Return `count` sorted indices below `total`: all of `fixed`, and a random choice of the others."""
    others = np.random.default_rng(0).choice(np.setdiff1d(np.arange(total), fixed), count - len(fixed), replace=False)
    return np.sort(np.concatenate([fixed, others]))


def read_matrix(path: Path | str, width: int | None = None) -> Matrix:
    """Read and validate a matrix for images of `width` (default: square images). A sparse matrix stays sparse."""
    matrix = read_array(path, lambda array: _is_wide(array) and array.shape[0] > 1, "matrix of numbers", _is_wide)
    n = matrix.shape[-1] if matrix.ndim == 2 and matrix.shape[0] else 0
    if not n or (n % width if width else math.isqrt(n) ** 2 != n):
        hint = f". {USE_MASK}" if is_mask_like(matrix) else ""
        raise InputError(f"{path} has shape {matrix.shape}; expected (m, size × width), a column for each pixel{hint}")
    with np.errstate(over="ignore"):
        matrix = values = matrix.astype(np.complex64 if matrix.dtype.kind == "c" else np.float32)
    if is_sparse(matrix):
        matrix = matrix.tocsr()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        values = matrix.data
    if not np.isfinite(values).all():
        raise InputError(f"{path} holds NaN or infinite values")
    if not values.any():
        raise InputError(f"{path} is all zero")
    return matrix if is_sparse(matrix) else np.ascontiguousarray(matrix)


def _is_wide(array: Matrix) -> bool:
    """Return whether `array` has the columns for a 4×4 image. MATLAB's vectors have two axes too."""
    return len(array.shape) > 1 and array.shape[1] >= 16


def is_mask_like(matrix: Matrix) -> bool:
    """Return whether `matrix` is square and binary, with more nonzero entries than a pixel selection would have."""
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        return False
    entries = matrix.data if is_sparse(matrix) else matrix[matrix != 0]
    return len(entries) > matrix.shape[0] and bool((entries == entries[0]).all())


def convert_to_row_major(matrix: Matrix, width: int | None = None) -> Matrix:
    """Permute the columns from column-major pixel order, as in MATLAB's x(:), to row-major order."""
    return matrix[:, np.arange(matrix.shape[1]).reshape(width or math.isqrt(matrix.shape[1]), -1).T.ravel()]


def write_matrix(file: IO[bytes], matrix: Matrix) -> None:
    from scipy import sparse

    (sparse.save_npz if is_sparse(matrix) else np.save)(file, matrix)

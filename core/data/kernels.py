"""Build or read the kernel of `matrix = "blur"`."""

import math

import numpy as np

from core.data.readers.arrays import read_array
from core.utils.errors import InputError

MAX_KERNEL_SIZE = 255


def build_blur_kernel(sigma: float, kernel: int | str | None) -> np.ndarray:
    """Return the array in the file `kernel`, or a Gaussian of sum 1 and width `kernel` (default: ±3 `sigma`)."""
    if isinstance(kernel, str):
        array = np.asarray(read_array(kernel, lambda array: len(array.shape) == 2, "blur kernel"))
        if array.ndim != 2 or array.dtype.kind not in "buif" or max(array.shape) > MAX_KERNEL_SIZE:
            expected = f"real numbers of shape (height, width), each at most {MAX_KERNEL_SIZE}"
            raise InputError(f"matrix.kernel = {kernel} is {array.dtype} of shape {array.shape}; expected {expected}")
        if not (np.isfinite(array).all() and array.any()):
            raise InputError(f"matrix.kernel = {kernel} is all zero, or holds NaN or infinite values")
        return np.ascontiguousarray(array, np.float64)
    if not 0 < sigma <= MAX_KERNEL_SIZE // 6:
        raise InputError(f"matrix.sigma = {sigma} must lie in (0, {MAX_KERNEL_SIZE // 6}] pixels")
    size = 2 * math.ceil(3 * sigma) + 1 if kernel is None else kernel
    if type(size) is not int or size not in range(1, MAX_KERNEL_SIZE + 1, 2):
        raise InputError(f"matrix.kernel = {kernel} must be an array file, or an odd width up to {MAX_KERNEL_SIZE}")
    profile = np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2)
    return np.outer(profile, profile) / profile.sum() ** 2

"""Read a sampling mask: the pixels, or the points of k-space, that are measured."""

from pathlib import Path

import numpy as np

from core.data.images import read_single_image
from core.data.readers.arrays import ARRAY_SUFFIXES, is_sparse, read_array, split_array_path
from core.utils.errors import InputError

MIN_MASK_SIZE, MAX_MASK_SIZE = 4, 1024


def read_masks(source: Path | str, matrix: str, centered: bool | None = None, size: int | None = None) -> np.ndarray:
    """Return booleans of shape (1 or images, height, width). For "fourier", the zero frequency is at index 0.

    `size` is the height of a mask that only marks columns, which is otherwise square.
    """
    path = split_array_path(source)[0]
    if path.name.lower().endswith(ARRAY_SUFFIXES):
        values = read_array(source, lambda array: max(array.shape, default=0) >= MIN_MASK_SIZE, "mask")
        values = values.toarray() if is_sparse(values) else values
    else:
        values = read_single_image(path)
    lengths = [length for length in values.shape if length != 1]
    shape: tuple[int, ...] = (1, 1, 1, *lengths)[-3:]  # a vector marks columns, as in NumPy broadcasting
    if len(lengths) == 1 and values.shape[-1] == 1:  # a column vector marks rows
        shape = (1, lengths[0], 1)
    elif values.ndim == 3 and values.shape[1] == 1 and len(lengths) > 1:  # one vector per image
        shape = values.shape
    has_valid_size = all(length == 1 or MIN_MASK_SIZE <= length <= MAX_MASK_SIZE for length in shape[1:])
    if not (has_valid_size and 1 <= len(lengths) <= (3 if matrix == "fourier" else 2)):
        raise InputError(
            f"mask {path} has shape {values.shape}; expected (height, width), one row or column of it, "
            f"or for fourier (images, height, width), with sizes from {MIN_MASK_SIZE} to {MAX_MASK_SIZE}"
        )
    count, height, width = shape
    full_shape = count, (size or width) if height == 1 else height, height if width == 1 else width
    masks = np.broadcast_to(_binarize_mask(values, path).reshape(shape), full_shape)
    if not (is_nonempty := masks.any(axis=(1, 2))).all():
        raise InputError(f"mask {path} is all zero for image {is_nonempty.argmin()}")
    if matrix == "fourier" and (_is_centered(masks[0], path) if centered is None else centered):
        masks = np.fft.ifftshift(masks, (1, 2))
    return np.ascontiguousarray(masks)


def _binarize_mask(values: np.ndarray, path: Path) -> np.ndarray:
    """Threshold at half the maximum. A few intermediate values are allowed, since JPEG and resizing blur edges."""
    values = np.abs(values if values.dtype.kind in "cf" else values.astype(np.float32))
    if not (np.isfinite(values).all() and values.any()):
        raise InputError(f"mask {path} is all zero, or holds NaN or infinite values")
    relative = values / values.max()
    if (fraction := np.mean(np.abs(relative - 0.5) < 0.25)) > 0.05:
        raise InputError(f"mask {path} must be binary, but {fraction:.0%} of it is between 0 and {values.max():g}")
    return relative > 0.5


def _is_centered(mask: np.ndarray, path: Path) -> bool:
    """Return whether the zero frequency is at the center, assuming that sampling is densest around it."""
    shifted = np.fft.ifftshift(mask)
    if np.array_equal(shifted, mask):
        return False
    for divisor in (8, 16, 32):
        corner = np.ix_(*(np.abs(np.fft.fftfreq(size, 1 / size)) <= max(1, size // divisor) for size in mask.shape))
        if abs(density_difference := shifted[corner].mean() - mask[corner].mean()) > 0.3:
            return bool(density_difference > 0)
    raise InputError(f"mask {path} is as dense at its center as at its corner; set centred = true or false")

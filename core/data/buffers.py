"""Collect many decoded arrays in slices of one buffer, which is memory-mapped if it is large."""

from pathlib import Path

import numpy as np

from core.data.disk_arrays import allocate_array


def allocate_buffers(byte_counts: np.ndarray, temp_directory: Path | None) -> list[np.ndarray]:
    return np.split(allocate_array((int(byte_counts.sum()),), np.uint8, temp_directory), byte_counts.cumsum()[:-1])


def copy_to_buffer(array: np.ndarray, buffer: np.ndarray) -> np.ndarray:
    """Return a copy of `array` that is a view of the start of `buffer`."""
    (view := buffer[: array.nbytes].view(array.dtype).reshape(array.shape))[...] = array
    return view

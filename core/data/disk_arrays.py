"""Allocate and load arrays that may be larger than memory."""

import math
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

MAX_IN_MEMORY_BYTES = 2**29  # larger arrays are memory-mapped


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike, temp_directory: Path | None) -> np.ndarray:
    """Return zeros. A large array is backed by an anonymous file in `temp_directory` (default: the system's)."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= MAX_IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile(dir=temp_directory) as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def load_npz_member(path: Path, archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Load one array of an uncompressed .npz. NumPy maps only .npy files, so a large one is mapped by its offset."""
    with archive.open(member := archive.getinfo(f"{name}.npy")) as stream:
        if member.file_size <= MAX_IN_MEMORY_BYTES:
            return np.lib.format.read_array(stream)
        np.lib.format.read_magic(stream)
        (shape, _, dtype), npy_header_bytes = np.lib.format.read_array_header_1_0(stream), stream.tell()
    # A ZIP local header has 30 fixed bytes, the last four being the lengths of the name and extra field that follow.
    zip_header_bytes = 30 + int(np.fromfile(path, "<u2", 2, offset=member.header_offset + 26).sum())
    return np.memmap(path, dtype, "r", member.header_offset + zip_header_bytes + npy_header_bytes, shape)

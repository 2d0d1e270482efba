"""Read the named arrays of NumPy, HDF5, MATLAB and BART files. A path that ends in `#name` selects one."""

import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from core.data.readers import bart, hdf5, matlab
from core.data.readers.contents import wrap_read_errors
from core.utils.errors import InputError

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".mrd")
ARRAY_SUFFIXES = (".npy", ".npz", ".mat", *HDF5_SUFFIXES, ".cfl")
MAX_UNPACKED_BYTES, MAX_ARRAY_ENTRIES = 2**32, 2**28
_HEADER_LOCK = threading.Lock()  # NumPy parses headers with `ast`, which is not thread-safe in Python 3.11

Array = Any  # a sparse array, or an object with `shape` and `dtype` whose slices are NumPy arrays
Predicate = Callable[[Array], bool]


def is_sparse(array: Array) -> bool:
    return hasattr(array, "nnz")  # avoids importing scipy.sparse


def split_array_path(source: Path | str) -> tuple[Path, str | None]:
    """Split "path#name" into the path and the array name."""
    path, separator, name = str(source).rpartition("#")
    return (Path(path), name.lstrip("/")) if separator and not Path(source).exists() else (Path(source), None)


def load_array(path: Path) -> np.ndarray:
    """Memory-map an .npy file. Pickled objects are rejected."""
    with wrap_read_errors(path), _HEADER_LOCK:
        return np.lib.format.open_memmap(path, mode="r")


def select_array(path: Path, arrays: Mapping[str, Array], name: str | None, matches: list[str]) -> str | None:
    """Return `name`, or else the only name in `matches`, or None if it is empty."""
    if ("" in arrays or name is None) and len(matches) <= 1:  # "" is the key in a single-array format
        return matches[0] if matches else None
    if name in arrays:
        return name
    listing = ", ".join(f"{key} {tuple(array.shape)}" for key, array in list(arrays.items())[:20]) or "none"
    cause = f"has no array {name}. Its numeric arrays:" if name else "holds several arrays:"
    raise InputError(f'{path} {cause} {listing}. End the path with "#{next(iter(matches), "NAME")}" to choose')


def read_array(source: Path | str, predicate: Predicate, description: str, fallback: Predicate | None = None) -> Array:
    """Load the array that `source` names, or else the only match of `predicate`, or of `fallback` if there is none.

    `description` names the array's purpose in error messages.
    """
    path, name = split_array_path(source)
    with wrap_read_errors(path), open_arrays(path) as arrays:
        match_lists = ([key for key, array in arrays.items() if test(array)] for test in (predicate, fallback) if test)
        if (name := select_array(path, arrays, name, next(filter(None, match_lists), []))) is None:
            raise InputError(f"{path} holds no {description}")
        if max((array := arrays[name]).size, 0, *array.shape) > MAX_ARRAY_ENTRIES:
            raise InputError(f"{path} is too large for memory: shape {array.shape}, over {MAX_ARRAY_ENTRIES:,} entries")
        return array if is_sparse(array) else np.array(array[...])


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, Array]]:
    """Yield the numeric arrays by name. Only .npz files and MATLAB files before v7.3 are loaded whole."""
    suffix = path.suffix.lower()
    with ExitStack() as stack:
        if suffix == ".npz":
            arrays = _load_npz(path)
        elif suffix in (".npy", ".cfl"):
            arrays = {"": load_array(path) if suffix == ".npy" else bart.load_cfl(path)}
        else:
            import h5py

            if suffix == ".mat" and not h5py.is_hdf5(path):
                arrays = matlab.load_legacy_arrays(path)
            elif suffix in HDF5_SUFFIXES or not path.exists() or h5py.is_hdf5(path):
                file = stack.enter_context(h5py.File(path, "r", locking=False, rdcc_nbytes=2**27))
                arrays = dict(hdf5.iter_datasets(file, is_matlab=suffix == ".mat"))
            else:
                raise InputError(f"{path} is not an array file; expected one of {', '.join(ARRAY_SUFFIXES)}")
        yield {name: array for name, array in arrays.items() if array.dtype.kind in "buifc"}


def _load_npz(path: Path) -> dict[str, Array]:
    with zipfile.ZipFile(path) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > MAX_UNPACKED_BYTES:
            raise InputError(f"{path} is too large for memory: {size:,} bytes unpacked, over {MAX_UNPACKED_BYTES:,}")
    with _HEADER_LOCK, np.load(path) as arrays:
        if {"format", "shape", "data"} <= arrays.keys():
            from scipy import sparse

            return {"": sparse.load_npz(path)}
        return dict(arrays)

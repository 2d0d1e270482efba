"""Parse the key `axes`, which names each axis of an array, and read single slices by those names."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from core.data.readers.arrays import Array
from core.utils.errors import InputError, format_unknown_choice

AXIS_NAMES = ("slice", "complex", "coil", "rgb", "kz", "ky", "kx", "y", "x")  # in the order of a slice's axes

Axes = Sequence[str]  # one of AXIS_NAMES for each axis of an array


def list_long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length != 1]


def name_axes(shape: Sequence[int], **indices: int | None) -> list[str]:
    """Name the axes at `indices`, such as y=0. All other axes are slice axes."""
    names = {index: name for name, index in indices.items()}
    return [names.get(axis, "slice") for axis in range(len(shape))]


def format_axes(names: Axes, shape: Sequence[int]) -> str:
    """Return the grid setting that selects `names`."""
    return f'axes = "{" ".join(names[axis] for axis in list_long_axes(shape))}"'


def parse_axes(text: str, path: Path, array: Array) -> list[str]:
    """Return a name for each axis of `array`. `text` may omit all axes of length 1."""
    given, shape, prefix = text.lower().replace(",", " ").split(), tuple(array.shape), f'axes = "{text}"'
    if unknown := [name for name in given if name not in AXIS_NAMES]:
        raise InputError(f"{prefix}: {format_unknown_choice('axis', unknown[0], AXIS_NAMES)}")
    counts = Counter(name for name in given if name != "slice")
    spatial_names = counts.keys() - {"complex", "coil", "rgb"}
    if spatial_names not in ({"y", "x"}, {"ky", "kx"}, {"kz", "ky", "kx"}) or max(counts.values()) > 1:
        raise InputError(f"{prefix} must name y and x for images, or ky and kx for k-space, and repeat only slice")
    indices = range(len(shape)) if len(given) == len(shape) else list_long_axes(shape)
    if len(given) != len(indices):
        raise InputError(f"{prefix} names {len(given)} axes, but {path} has shape {shape}")
    names = [dict(zip(indices, given, strict=True)).get(axis, "slice") for axis in range(len(shape))]
    lengths, is_real = dict(zip(names, shape, strict=True)), array.dtype.kind != "c"
    expected = None
    if "rgb" in lengths and (lengths["rgb"] not in (3, 4) or len(counts) > 3 or "ky" in counts or not is_real):
        expected = "an rgb axis of length 3 or 4, in real images without coils"
    elif "complex" in lengths and (lengths["complex"] != 2 or not is_real):
        expected = "a complex axis of length 2, in a real array"
    elif "ky" in lengths and is_real and "complex" not in lengths and shape[-1] % 2:
        expected = "complex values, a complex axis, or real and imaginary parts that alternate along the last axis"
    if expected:
        raise InputError(f"{prefix}, but {path} holds {array.dtype} of shape {shape}; expected {expected}")
    return names


class InterleavedArray:
    """A complex view of a real array whose last axis alternates between real and imaginary parts."""

    def __init__(self, array: Array) -> None:
        self.array, self.shape = array, (*array.shape[:-1], array.shape[-1] // 2)
        self.dtype = np.result_type(array.dtype, np.complex64)

    def __getitem__(self, index: Any) -> np.ndarray:
        *leading, last = (..., slice(None)) if index is ... else index
        stored = self.array[... if index is ... else (*leading, slice(None))]
        return (stored[..., ::2] + np.complex64(1j) * stored[..., 1::2])[..., last]


class SliceReader:
    """Reads one index of the slice axes, as ([coil or rgb,] [kz,] height, width)."""

    def __init__(self, array: Array, names: Axes) -> None:
        is_interleaved = "ky" in names and "complex" not in names and array.dtype.kind != "c"
        self.array, self.names = InterleavedArray(array) if is_interleaved else array, names
        self.lengths = dict(zip(names, self.array.shape, strict=True))
        self.slice_shape = [length for name, length in zip(names, self.array.shape, strict=True) if name == "slice"]
        self.slice_count = math.prod(self.slice_shape)
        self.size = (self.lengths.get("y") or self.lengths["ky"], self.lengths.get("x") or self.lengths["kx"])
        self.is_complex = "complex" in names or self.array.dtype.kind == "c"

    @cached_property
    def _source(self) -> Array:
        """The array, loaded whole if its slices are strided: HDF5 would reread the whole dataset for each one."""
        names = [self.names[axis] for axis in list_long_axes(self.array.shape)]
        names = names[::-1] if getattr(self.array, "is_column_major", False) else names
        first_spatial = next((index for index, name in enumerate(names) if name in AXIS_NAMES[4:]), 0)
        return self.array[...] if "slice" in names[first_spatial:] else self.array

    def read_slice(self, index: int, coils: slice = slice(None)) -> np.ndarray:
        indices = iter(np.unravel_index(index, self.slice_shape) if self.slice_shape else ())
        ranges = (coils if name == "coil" else slice(None) for name in self.names)
        key = tuple(int(next(indices)) if n == "slice" else item for n, item in zip(self.names, ranges, strict=True))
        order = np.argsort([AXIS_NAMES.index(name) for name in self.names if name != "slice"])
        values = np.array(self._source[key]).transpose(order)
        return values[0] + np.complex64(1j) * values[1] if "complex" in self.names else values

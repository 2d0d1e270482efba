"""Read an array of images: one image or a stack, in gray, RGB or complex values."""

from pathlib import Path

import numpy as np

from core.data.readers import kspace_evidence
from core.data.readers.arrays import Array
from core.data.readers.axes import SliceReader, format_axes, list_long_axes, name_axes
from core.data.readers.contents import FileContents, convert_samples
from core.utils.errors import InputError

MIN_STACK_LENGTH = 4  # a shorter first axis is no image axis
MIN_GRADIENT_RATIO = 1.5  # of the mean gradient along the slice axis to that along any other axis
PROBE_SIZE = 32  # of the central cube in which values are examined


def build_contents(reader: SliceReader) -> FileContents:
    def read_image(index: int) -> np.ndarray:
        pixels = reader.read_slice(index)
        return convert_samples(np.moveaxis(pixels, 0, -1)) if "rgb" in reader.names else pixels

    category = "complex images" if reader.is_complex else None
    return FileContents([reader.size] * reader.slice_count, read_image, is_complex=reader.is_complex, category=category)


def infer_image_axes(path: Path, array: Array, slice_axis: int | None) -> list[str]:
    shape, color_axis, stack_axis = tuple(array.shape), None, None
    axes, is_complex = list_long_axes(shape), array.dtype.kind == "c"
    if is_complex:
        _reject_kspace(path, array)
    elif len(axes) > 2 and shape[axes[-1]] in (3, 4) and slice_axis not in (axes[-1], -1):
        color_axis = axes.pop()
    elif len(axes) == 4 and shape[axes[1]] == 3:
        color_axis = axes.pop(1)
    if len(axes) > 3:
        raise InputError(
            f"{path} has shape {shape}, with more than 3 spatial axes; name each one, "
            'as in axes = "slice slice y x", "slice coil y x" or "slice y x complex"'
        )
    if len(axes) == 3:
        stack_axis = _infer_slice_axis(path, array, axes) if slice_axis is None else slice_axis % len(shape)
        if stack_axis not in axes or (slice_axis or 0) >= len(shape):
            raise InputError(f"slice_axis = {slice_axis}, but {path} has shape {shape}; expected one of {axes}")
        axes.remove(stack_axis)
    names = name_axes(shape, y=axes[0], x=axes[1], rgb=color_axis)
    if slice_axis is None and stack_axis is not None and shape[stack_axis] == 2 and array.dtype.kind == "f":
        values = np.asarray(array[...])
        if values.min() < -0.1 * values.max():
            setting = format_axes(name_axes(shape, y=axes[0], x=axes[1], complex=stack_axis), shape)
            raise InputError(
                f"{path} has shape {shape} and signed values; set {setting} for real and imaginary parts, "
                f"or slice_axis = {stack_axis} for two images"
            )
    return names


def _reject_kspace(path: Path, array: Array) -> None:
    """Raise InputError if an array that is not named as k-space has the values of k-space."""
    if kspace_evidence.is_kspace(array, frequency_axes := kspace_evidence.find_frequency_axes(array)):
        shape, (rows, columns) = tuple(array.shape), frequency_axes[-2:]
        kspace_setting = format_axes(name_axes(shape, ky=rows, kx=columns), shape)
        hint = " (with coil for a coil axis)" if "slice" in kspace_setting else ""
        raise InputError(
            f"{path} has shape {shape} and peaks as k-space does; set {kspace_setting}{hint} for k-space, "
            f"or {format_axes(name_axes(shape, y=rows, x=columns), shape)} for images"
        )


def _infer_slice_axis(path: Path, array: Array, axes: list[int]) -> int:
    """Choose the first or last of `axes`: images are often square, and adjacent slices differ more than pixels do."""
    first, middle, last = (array.shape[axis] for axis in axes)
    by_shape = 0 if first != middle == last or first < MIN_STACK_LENGTH else 2 if first == middle != last else None
    starts = [max(0, (length - PROBE_SIZE) // 2) for length in array.shape]
    center = np.array(array[tuple(slice(start, start + PROBE_SIZE) for start in starts)], dtype=np.complex64)
    slopes = [np.nan_to_num(np.abs(np.diff(center, axis=axis))).mean() for axis in axes]
    by_values = next((i for i in (0, 2) if slopes[i] > MIN_GRADIENT_RATIO * max(slopes[1], slopes[2 - i])), None)
    choice = by_shape if by_values is None else by_values
    if choice is None or (by_shape, by_values) == (0, 2):
        raise InputError(
            f"{path} has shape {tuple(array.shape)}, and its slice axis is ambiguous; "
            f"set slice_axis = {axes[0]} for (slices, height, width), or {axes[2]} for (height, width, slices)"
        )
    return axes[choice]

"""Name the axes of k-space that is stored as a plain array, and center it."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from core.data.espirit import centered_fft
from core.data.readers import bart
from core.data.readers import kspace_evidence as evidence
from core.data.readers.arrays import HDF5_SUFFIXES, Array
from core.data.readers.axes import InterleavedArray, format_axes, list_long_axes, name_axes
from core.data.readers.contents import KSpaceVolume
from core.utils.errors import InputError

FFTSHIFT_AXES = {"none": (False, False), "y": (True, False), "x": (False, True), "both": (True, True)}


def allows_fastmri_layout(path: Path, array: Array) -> bool:
    return path.suffix.lower() in HDF5_SUFFIXES and array.dtype.kind == "c" and len(array.shape) in (3, 4)


def get_fastmri_axes(array: Array) -> list[str]:
    return ["slice", "coil", "ky", "kx"] if len(array.shape) == 4 else ["slice", "ky", "kx"]


def infer_kspace_axes(
    path: Path, array: Array, map_shapes: Collection[tuple[int, ...]], slice_axis: int | None
) -> list[str]:
    """Find the frequency axes by their values, and tell coils from slices by the file or by the format's convention.

    `map_shapes` holds the shapes of the coil maps in the same file.
    """
    stored_shape, is_real = tuple(array.shape), array.dtype.kind != "c"
    prefix = f"{path} holds {array.dtype} k-space of shape {stored_shape}"
    if is_real and not (stored_shape[-1] == 2 or (len(stored_shape) == 4 and stored_shape[-1] % 2 == 0)):
        raise InputError(f'{prefix}; name its axes, as in axes = "slice complex ky kx"')
    values = InterleavedArray(array) if is_real else array
    shape, frequency_axes = tuple(values.shape), evidence.find_frequency_axes(values)
    last_axes = [len(shape) - 2, len(shape) - 1]
    is_fastmri = allows_fastmri_layout(path, array) and set(frequency_axes) <= set(last_axes)
    if is_fastmri and (len(frequency_axes) == 2 or min(shape[-2:]) >= shape[-3]):
        frequency_axes = last_axes
    if len(frequency_axes) != 2 or (is_real and len(shape) - 1 in frequency_axes):
        example = "coil kz ky kx" if len(frequency_axes) > 2 else "slice coil ky kx"
        raise InputError(f'{prefix}, of which {len(frequency_axes)} axes peak; name its axes, as in axes = "{example}"')

    def build_names(coil_axis: int | None) -> list[str]:
        complex_axis = len(shape) - 1 if is_real and shape[-1] == 1 else None
        return name_axes(shape, ky=frequency_axes[0], kx=frequency_axes[1], coil=coil_axis, complex=complex_axis)

    others = [axis for axis in list_long_axes(shape) if axis not in frequency_axes]
    candidates: list[int | None] = [*others[::-1], *[None] * (len(others) < 2)]  # for the coil axis
    if slice_axis is not None:
        candidates = [axis for axis in candidates if axis != slice_axis % len(shape)]
    if len(others) == 1 and shape in map_shapes and slice_axis is None:
        candidates = [others[0]]
    elif is_fastmri and len(candidates) > 1:
        candidates = [1 if len(shape) == 4 else None]
    elif len(shape) - (stored_shape[-1] == 2) == 4 and frequency_axes[0] > 0 and path.suffix.lower() != ".mat":
        # Row-major volumes have their slices first, as in fastMRI and Calgary-Campinas.
        candidates = [next((axis for axis in candidates if axis != 0), None)]
    if len(candidates) > 1:
        settings = " or ".join(format_axes(build_names(axis), stored_shape) for axis in candidates)
        raise InputError(f"{prefix}, and its coil axis is ambiguous; set {settings}")
    return build_names(candidates[0])


def infer_bart_axes(path: Path, array: Array, slice_axis: int | None) -> list[str]:
    """Name the axes by BART's convention. Its header does not say whether the values are k-space or images."""
    shape = array.shape
    spatial_axes = [axis for axis in list_long_axes(shape) if axis in bart.SPATIAL_AXES]
    frequency_axes = evidence.find_frequency_axes(array, spatial_axes)
    is_kspace = evidence.is_kspace(array, frequency_axes)
    axes = frequency_axes.copy() if is_kspace else spatial_axes.copy()
    for axis in set(spatial_axes) - {*axes, slice_axis}:
        if shape[axis] < evidence.MIN_AXIS_LENGTH:  # too short to show a peak
            setting = format_axes(name_axes(shape, ky=axes[0], kx=axes[1], kz=axis, coil=bart.COIL_AXIS), shape)
            raise InputError(f"{path} has shape {shape}; set {setting} for a 3-D scan, or slice_axis = {axis}")
    if len(axes) < 2:
        raise InputError(f"{path} has shape {shape}; expected at least 2 of BART's 3 spatial axes, or set axes")
    depth_axis = axes.pop(slice_axis if slice_axis in axes else 2) if len(axes) == 3 else None
    coil_axis = bart.COIL_AXIS if bart.COIL_AXIS in list_long_axes(shape) else None
    kspace_names = name_axes(shape, ky=axes[0], kx=axes[1], kz=depth_axis, coil=coil_axis)
    image_names = name_axes(shape, y=axes[0], x=axes[1], coil=coil_axis)
    if len(frequency_axes) == 1:
        raise InputError(
            f"{path} has shape {shape}, and only axis {frequency_axes[0]} peaks as k-space does; set "
            f"{format_axes(image_names, shape)} for images, or {format_axes(kspace_names, shape)} for Cartesian k-space"
        )
    return kspace_names if is_kspace else image_names


def center_volume(
    path: Path, volume: KSpaceVolume, fftshift: str | None, has_convention: bool
) -> tuple[KSpaceVolume, list[str]]:
    """Move the zero frequency and the image's origin to the center, judging by the middle slice. Also return notes.

    If `has_convention`, the format's images are centered unless the values contradict that.
    """
    kspace, notes = volume.read_kspace(volume.slice_count // 2), []
    corner_axes = [axis for axis in (-2, -1) if (peak := evidence.find_peak(kspace, axis)) and peak.is_at_corner]
    if corner_axes:
        notes.append("the zero frequency is moved from the corner to the center")
    if fftshift is None:
        magnitude = np.linalg.norm(centered_fft(kspace, inverse=True), axis=0)
        verdicts = [evidence.is_swapped(magnitude, axis) for axis in (0, 1)]
        if all(verdicts):
            fftshift = "both"
            notes.append('the image is centered with fftshift = "both"')
        elif any(verdicts):
            name = "y" if verdicts[0] else "x"
            raise InputError(
                f'{path}: the image\'s halves seem swapped along {name}; set fftshift = "{name}", "both" or "none"'
            )
        elif verdicts == [None, None] and (corner_axes or not has_convention):
            raise InputError(
                f'{path}: the image\'s origin is ambiguous; set fftshift = "none" for a centered FFT, or "both"'
            )
    return shift_volume(volume, fftshift, corner_axes), notes


def shift_volume(volume: KSpaceVolume, fftshift: str | None, corner_axes: Collection[int] = ()) -> KSpaceVolume:
    """Center the zero frequency along `corner_axes`, and apply `fftshift` to the image by a phase ramp."""
    is_shifted, axes = FFTSHIFT_AXES[fftshift or "none"], tuple(corner_axes)
    if not (axes or any(is_shifted)):
        return volume
    cycles = [
        flag * (n // 2) * (np.arange(n) - n // 2) / n for n, flag in zip(volume.encoded_size, is_shifted, strict=True)
    ]
    ramp = np.exp(2j * np.pi * np.add.outer(*cycles)).astype(np.complex64)

    def center(values: np.ndarray) -> np.ndarray:
        return np.fft.fftshift(values, axes) if axes else values

    return volume._replace(
        read_kspace=lambda index: center(volume.read_kspace(index)) * ramp,
        read_sampling=lambda index: center(volume.read_sampling(index)),
        read_first_coil=None,
        fftshift=fftshift,
    )

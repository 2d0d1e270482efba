"""Choose the array of a file that `data` means, and read it as images or as k-space."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from core.data.readers import bart, kspace, kspace_layout, stacks
from core.data.readers.arrays import Array, is_sparse, open_arrays, select_array
from core.data.readers.axes import Axes, SliceReader, format_axes, list_long_axes, parse_axes
from core.data.readers.contents import FileContents, KSpaceVolume, ReadOptions, format_items
from core.utils.errors import InputError

MIN_IMAGE_SIZE = 4
TARGET_NAMES = ("reconstruction_rss", "reconstruction_esc")  # fastMRI's
_KSPACE_NAME = re.compile(r"(?<![a-z])(k[-_]?space|ksp|kdata)(?![^/]*(/|mask|traj))", re.I)
_MASK_NAME = re.compile(r"mask[^/]*$", re.I)
_MAPS_NAME = re.compile(r"(?<![a-z])(sens|s?maps|mps|csm)[^/]*$", re.I)
_IMAGE_NAME = re.compile(r"(?<![a-z])(im|imgs?|images?|rec|recon\w*|rss|target|gt|truth|ref\w*)(?![a-z])[^/]*$", re.I)
_LODOPAB_SINOGRAM_FILE = re.compile(r"^observation_(train|validation|test|challenge)_\d+$")
_SINOGRAM_FILE = re.compile(rf"{_LODOPAB_SINOGRAM_FILE.pattern}|(?<![a-z])sino(grams?)?(?![a-z])", re.I)


@contextmanager
def open_array_file(path: Path, options: ReadOptions) -> Iterator[FileContents]:
    with open_arrays(path) as arrays:
        if (name := select_array(path, arrays, options.array, _list_candidates(path, arrays))) is None:
            yield FileContents([], np.empty)
            return
        if not _is_image_like(array := arrays[name]):
            raise InputError(f"{path} holds {array.dtype} of shape {tuple(array.shape)}, not images")
        names, notes = _name_axes(path, arrays, name, options)
        reader = SliceReader(array, names)
        unread = [key for key in arrays if key != name and (_is_image_like(arrays[key]) or _MASK_NAME.search(key))]
        if unread and options.array is None:
            notes.insert(0, f"only {name} is read, not {format_items(unread)}")
        if "ky" in names or "coil" in names:
            volume, volume_notes = _build_volume(path, arrays, name, reader, options)
            yield kspace.build_contents(path, volume, notes + volume_notes, is_kspace="ky" in names)
        else:
            kinds = ["sinogram"] * reader.slice_count if _SINOGRAM_FILE.search(path.stem) else []
            yield stacks.build_contents(reader)._replace(notes=notes, auxiliary_kinds=kinds)


def _is_image_like(array: Array) -> bool:
    return not is_sparse(array) and sum(length >= MIN_IMAGE_SIZE for length in array.shape) >= 2


def _list_candidates(path: Path, arrays: Mapping[str, Array]) -> list[str]:
    """List the arrays that `data` can mean. Masks and coil maps count only if the file holds nothing else."""
    if "kspace" in arrays and kspace_layout.allows_fastmri_layout(path, arrays["kspace"]):
        return ["kspace"]
    names = [name for name, array in arrays.items() if _is_image_like(array)]
    names = [name for name in names if not (_MASK_NAME.search(name) or _MAPS_NAME.search(name))] or names
    others = [name for name in names if not _KSPACE_NAME.search(name)]
    is_reconstruction = len(others) == 1 and _IMAGE_NAME.search(others[0]) and arrays[others[0]].dtype.kind != "c"
    return others if is_reconstruction else names


def _name_axes(path: Path, arrays: Mapping[str, Array], name: str, options: ReadOptions) -> tuple[Axes, list[str]]:
    """Return the names of the axes, from `axes`, the file's metadata or its values, and notes on what was inferred."""
    array, slice_axis = arrays[name], options.slice_axis
    shape = tuple(array.shape)
    if options.axes:
        names = parse_axes(options.axes, path, array)
    elif bart.is_bart_file(path):
        names = kspace_layout.infer_bart_axes(path, array, slice_axis)
    elif _LODOPAB_SINOGRAM_FILE.match(path.stem) and len(shape) == 3 and slice_axis is None:
        names = ["slice", "y", "x"]
    elif not _KSPACE_NAME.search(name):
        names = stacks.infer_image_axes(path, array, slice_axis)
    elif _has_scanner_header(array) and kspace_layout.allows_fastmri_layout(path, array):
        names = kspace_layout.get_fastmri_axes(array)
    else:
        map_shapes = [tuple(maps.shape) for key, maps in arrays.items() if _MAPS_NAME.search(key)]
        names = kspace_layout.infer_kspace_axes(path, array, map_shapes, slice_axis)
    stack_axes = [axis for axis in list_long_axes(shape) if names[axis] in ("slice", "kz")]
    if (
        slice_axis is not None
        and stack_axes
        and (slice_axis >= len(shape) or slice_axis % len(shape) not in stack_axes)
    ):
        raise InputError(f"slice_axis = {slice_axis}, but {path} has shape {shape} and {format_axes(names, shape)}")
    is_inferred = not options.axes and ("ky" in names or len(list_long_axes(shape)) > 2 + (slice_axis is not None))
    notes = [f"read as {format_axes(names, shape)}"] * is_inferred
    if "ky" in names and "complex" not in names and array.dtype.kind != "c":
        notes.append("real and imaginary parts alternate along the last axis")
    return names, notes


def _has_scanner_header(array: Array) -> bool:
    return hasattr(array, "dataset") and "ismrmrd_header" in array.dataset.file


def _build_volume(
    path: Path, arrays: Mapping[str, Array], name: str, reader: SliceReader, options: ReadOptions
) -> tuple[KSpaceVolume, list[str]]:
    """Add fastMRI's metadata where the file has it, and center the volume."""
    volume, array = kspace.build_volume(reader), arrays[name]
    attributes = array.dataset.file.attrs if hasattr(array, "dataset") else {}
    target = next((arrays[key] for key in TARGET_NAMES if key in arrays), None)
    height, width = map(min, volume.encoded_size, volume.encoded_size if target is None else target.shape[-2:])
    volume = volume._replace(
        target_size=(height, width),
        mask=arrays["mask"][...] if "mask" in arrays and not is_sparse(arrays["mask"]) else None,
        peak=float(attributes["max"]) if "max" in attributes else None,
        patient=str(attributes["patient_id"]) if "patient_id" in attributes else None,
    )
    is_fastmri = kspace_layout.allows_fastmri_layout(path, array) and list(reader.names[-2:]) == ["ky", "kx"]
    if "ky" not in reader.names:
        return volume, []
    if is_fastmri and (target is not None or _has_scanner_header(array)):
        return kspace_layout.shift_volume(volume, options.fftshift), []
    return kspace_layout.center_volume(path, volume, options.fftshift, is_fastmri or bart.is_bart_file(path))

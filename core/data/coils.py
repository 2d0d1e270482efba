"""Simulate, read and stack the sensitivity maps of MRI coils."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from core.data.disk_arrays import allocate_array
from core.data.readers import bart, ismrmrd_raw
from core.data.readers.arrays import load_array, read_array, split_array_path
from core.data.readers.contents import wrap_read_errors
from core.utils.errors import InputError


class ImageCoilMaps(NamedTuple):
    """Coil maps estimated from the data files. The image with index i has `maps[rows[i]]`."""

    maps: np.ndarray
    rows: np.ndarray

    @classmethod
    def from_image_indices(cls, maps: np.ndarray, image_indices: np.ndarray) -> "ImageCoilMaps":
        rows = np.zeros(image_indices.max() + 1, dtype=int)
        rows[image_indices] = np.arange(len(image_indices))
        return cls(maps, rows)


def simulate_coil_maps(coil_count: int, height: int, width: int) -> np.ndarray:
    """Simulate straight wires on a ring around the image: magnitude falls as 1/distance, phase follows the angle."""
    positions = np.add.outer(1j * np.linspace(-1, 1, height), np.linspace(-1, 1, width))
    wires = 1.5 * np.exp(2j * np.pi * np.arange(coil_count) / coil_count)[:, None, None]
    maps = wires / (wires - positions)
    return (maps / np.linalg.norm(maps, axis=0)).astype(np.complex64)


def read_coil_maps(source: Path | str) -> np.ndarray:
    """Read maps as (1 or images, coils, height, width). An .npy file is memory-mapped, so it has no size limit."""
    path = split_array_path(source)[0]
    if not path.is_file():
        raise InputError(f"coils = {source}: no such file; expected a coil count or a file of coil maps")
    if bart.is_bart_file(path):
        maps = _load_bart_maps(path)
    elif path.suffix.lower() == ".npy":
        maps = load_array(path)
    else:
        maps = read_array(source, lambda array: len(array.shape) >= 3, "coil maps")
        if maps.ndim >= 3 and ismrmrd_raw.find_group_names(path):  # its k-space is read with the readout along the rows
            maps = maps.swapaxes(-1, -2)
    if maps.ndim not in (3, 4) or maps.dtype.kind not in "fc" or maps.shape[-3] > min(128, *maps.shape[-2:]):
        hint = "; move the coil axis to the front" if maps.ndim > 2 and maps.shape[-1] < maps.shape[-3] else ""
        raise InputError(
            f"{path} holds {maps.dtype} of shape {maps.shape}; "
            f"expected maps of (coils, height, width) or (images, coils, height, width){hint}"
        )
    return maps[None] if maps.ndim == 3 else maps


def _load_bart_maps(path: Path) -> np.ndarray:
    """Reorder BART's axes to (images, coils, height, width), with the images in the order in which `data` has them."""
    with wrap_read_errors(path):
        maps = bart.load_cfl(path)
    shape = maps.shape + (1,) * (bart.MAP_SET_AXIS + 1 - maps.ndim)
    if (set_count := shape[bart.MAP_SET_AXIS]) > 1:
        raise InputError(f"{path} holds {set_count} sets of maps; expected 1, as `bart ecalib -m1` estimates")
    plane_axes = sorted(sorted(bart.SPATIAL_AXES, key=lambda axis: shape[axis] == 1)[:2])
    maps = np.moveaxis(maps.reshape(shape), (bart.COIL_AXIS, *plane_axes), (-3, -2, -1))
    return maps.reshape(-1, *maps.shape[-3:])


def validate_coil_maps(maps: np.ndarray, name: object) -> None:
    for index, image_maps in enumerate(maps):
        if not (np.isfinite(image_maps).all() and image_maps.any()):
            raise InputError(f"{name}: the coil maps{f' of image {index}' if len(maps) > 1 else ''} are NaN or all 0")


def stack_coil_maps(per_image: Sequence[np.ndarray | None], temp_directory: Path | None = None) -> np.ndarray | None:
    """Stack each image's maps, zero-padded to the largest coil count. Return None if no image has maps."""
    if not (present := [maps for maps in per_image if maps is not None]):
        return None
    if len(present) < len(per_image):
        raise InputError(f"only {len(present)} of {len(per_image)} images are multi-coil; expected all or none")
    stack = allocate_array((len(present), *max(maps.shape for maps in present)), np.complex64, temp_directory)
    for target, maps in zip(stack, present, strict=True):
        target[: len(maps)] = maps
    return stack

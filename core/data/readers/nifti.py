"""Read NIfTI and MGH volumes with nibabel, as slices that are oriented by the affine."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from core.data.readers.contents import FileContents
from core.utils.errors import InputError

SUFFIXES = (".nii", ".nii.gz", ".mgz")
PLANE_NAMES = ("sagittal", "coronal", "axial")  # by the axis of RAS coordinates that is normal to the plane
MIN_THICKNESS_RATIO = 2  # of the voxel size along the slice axis to that along the others
LABEL_INTENT = 1002
# The names that BIDS, dcm2niix and segmentation benchmarks give to images that are no magnitudes.
_AUXILIARY_NAMES = {
    "NIfTI label image": re.compile(r"[_-](d?seg|mask)\.", re.I),
    "NIfTI phase image": re.compile(r"_part-phase_|_(ph|phase[12]?|phasediff)\.", re.I),
    "NIfTI real-part image": re.compile(r"_part-real_|_real\.", re.I),
    "NIfTI imaginary-part image": re.compile(r"_part-imag_|_imaginary\.", re.I),
}


@contextmanager
def open_nifti(path: Path, slice_axis: int | None) -> Iterator[FileContents]:
    """Slice each time point along the stored axis `slice_axis`, or else along the one that the header implies."""
    import nibabel

    scan: Any = nibabel.load(path)
    if (dtype := scan.get_data_dtype()).kind not in "buifc":
        raise InputError(f"{path} holds {dtype}, not gray images")
    shape = [*map(int, scan.shape), 1, 1][: max(3, len(scan.shape))]
    if slice_axis is not None and slice_axis > 2:
        raise InputError(f"slice_axis = {slice_axis}, but the spatial axes of {path} are 0, 1 and 2")
    orientation = nibabel.io_orientation(scan.affine) if np.isfinite(scan.affine).all() else np.full((3, 2), np.nan)
    if np.isnan(orientation).any():  # a singular affine
        orientation = np.array([[0, 1], [1, 1], [2, 1]])
    world_axes, code = orientation[:, 0].astype(int).tolist(), "".join(nibabel.orientations.ornt2axcodes(orientation))
    axis = _find_slice_axis(scan.header, shape, world_axes) if slice_axis is None else slice_axis % 3
    # Axes in RAS order keep their directions, since a mirrored slice is still the same image.
    is_permuted = world_axes != [0, 1, 2]
    plane_axes = sorted({0, 1, 2} - {axis}, key=world_axes.__getitem__)
    row_step, column_step, slice_step = (int(orientation[i, 1]) if is_permuted else 1 for i in (*plane_axes, axis))
    counts = [shape[axis], *shape[3:]]
    is_seekable = axis == 2 and len(scan.shape) > 2 and path.suffix.lower() == ".nii"
    get_volume = cache(lambda: scan.dataobj if is_seekable else np.asanyarray(scan.dataobj).reshape(shape))

    def read_image(index: int) -> np.ndarray:
        depth, *time_indices = map(int, np.unravel_index(index, counts, order="F"))
        key = (range(shape[axis])[::slice_step][depth] if i == axis else slice(None) for i in range(3))
        pixels = np.array(get_volume()[*key, *time_indices])
        return (pixels.T if plane_axes[0] > plane_axes[1] else pixels)[::row_step, ::column_step]

    shapes = [tuple(shape[i] for i in plane_axes)] * math.prod(counts)
    kind = next((kind for kind, pattern in _AUXILIARY_NAMES.items() if pattern.search(path.name)), None)
    if "intent_code" in scan.header and scan.header["intent_code"] == LABEL_INTENT:
        kind = "NIfTI label image"
    conversion = f"reoriented from {code} to RAS" if is_permuted else f"as stored in {code} orientation"
    notes, kinds = [f"{PLANE_NAMES[world_axes[axis]]} slices, {conversion}"], [kind] * len(shapes)
    yield FileContents(shapes, read_image, True, is_complex=dtype.kind == "c", notes=notes, auxiliary_kinds=kinds)


def _find_slice_axis(header: Any, shape: list[int], world_axes: list[int]) -> int:
    """Return a singleton axis, the header's slice axis, the axis of thick slices, or else that of axial slices."""
    if 1 in shape[:3]:
        return shape.index(1)
    if hasattr(header, "get_dim_info") and (axis := header.get_dim_info()[2]) is not None:
        return int(axis)
    _, second, first = np.argsort(sizes := header.get_zooms()[:3])
    return int(first) if sizes[first] >= MIN_THICKNESS_RATIO * sizes[second] > 0 else world_axes.index(2)

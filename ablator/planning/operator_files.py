"""Read users' matrices, masks and coil maps once, and freeze them under a hash of their contents."""

import hashlib
import logging
import math
from functools import cache
from typing import NamedTuple

import numpy as np

from ablator.schema.hashing import compute_digest
from ablator.schema.records import Values
from ablator.storage.atomic_files import get_file_stamp, is_intact, open_atomic, read_json, write_json
from ablator.storage.workspace import Workspace
from core.config.keys import FASTMRI, KEYS
from core.config.registry import USE_MASK
from core.data import coils, matrices
from core.data.images import ImageFile
from core.data.masks import read_masks
from core.data.readers.arrays import split_array_path
from core.utils.errors import InputError


class OperatorFile(NamedTuple):
    source: str  # the name of the frozen copy
    height: int
    width: int
    length: float  # the row count of a matrix, the mean point count of a mask, or the coil count
    image_count: int  # more than 1 for a stack of masks, or if each image has its own maps
    is_complex: bool = False
    is_mask_like: bool = False


class OperatorFileCache:
    def __init__(self, workspace: Workspace, dry_run: bool) -> None:
        self.workspace, self.dry_run = workspace, dry_run
        self._get_matrix, self._get_mask = cache(self._read_matrix), cache(self._read_mask)
        self._get_coil_maps = cache(self._read_coil_maps)
        self._log_once = cache(logging.getLogger("ablator").warning)

    def get_files(self, settings: Values) -> dict[str, OperatorFile]:
        """Return the files in `settings` by key. A file determines a `size` or `width` that `settings` lacks."""
        keys = (key for key in ("matrix", "mask", "coils") if settings.get(key) and KEYS[key].is_path(settings[key]))
        return {key: self._get_file(key, settings) for key in keys}

    def _get_file(self, key: str, settings: Values) -> OperatorFile:
        if key == "matrix":
            return self._get_matrix(settings[key], settings.get("width"))
        if key == "mask":
            size = None if settings["protocol"] == FASTMRI else settings.get("size")
            return self._get_mask(settings[key], settings["matrix"], settings.get("centred"), size)
        return self._get_coil_maps(settings[key])

    def _read_matrix(self, path: str, width: int | None) -> OperatorFile:
        row_count, column_count = (matrix := matrices.read_matrix(str(self.workspace.root / path), width)).shape
        width, flags = width or math.isqrt(column_count), (matrix.dtype.kind == "c", matrices.is_mask_like(matrix))
        return OperatorFile(self._freeze_array(matrix), column_count // width, width, row_count, 1, *flags)

    def _read_mask(self, path: str, matrix: str, centered: bool | None, size: int | None) -> OperatorFile:
        masks = read_masks(str(self.workspace.root / path), matrix, centered, size)
        image_count, height, width = masks.shape
        source = self._freeze_array(masks if image_count > 1 else masks[0])
        return OperatorFile(source, height, width, int(masks.sum()) / image_count, image_count, matrix == "fourier")

    def _read_coil_maps(self, path: str) -> OperatorFile:
        """Read and freeze the maps. They may be large, so the result is cached on disk until the file changes."""
        path = str(self.workspace.root / path)
        stamps = map(get_file_stamp, ImageFile(split_array_path(path)[0]).source_paths)
        cache_key = compute_digest(["coil maps", path, *stamps])
        index_file = self.workspace.get_cache_path("classes", f"{cache_key}.json")
        if (cached := read_json(index_file)) and is_intact(self.workspace.get_source_path(cached[0])):
            return OperatorFile(*cached)
        image_count, coil_count, height, width = (maps := coils.read_coil_maps(path)).shape
        coils.validate_coil_maps(maps, path)
        file = OperatorFile(self._freeze_array(np.ascontiguousarray(maps)), height, width, coil_count, image_count)
        if not self.dry_run:
            index_file.parent.mkdir(parents=True, exist_ok=True)
            write_json(index_file, file)
        return file

    def infer_settings(self, settings: Values, chosen: Values) -> Values:
        """Return the size, width and rate that the files imply. The grid's `chosen` values must agree."""
        dimensions = {key: chosen.get(key) for key in ("size", "width")}
        inferred: Values = {}
        for key, file in self.get_files(settings | dimensions).items():
            name, n, shape = settings[key], file.height * file.width, f"{file.height}×{file.width}"
            if file.is_mask_like and dimensions["size"] != file.height:
                raise InputError(
                    f"{name} is {file.length}×{n} and holds only two values, like a mask. {USE_MASK}. "
                    f"If it is a matrix for {shape} images, set size = {file.height}"
                )
            if not 4 <= min(file.height, file.width) <= max(file.height, file.width) <= 1024:
                raise InputError(f"{name} is for {shape} images, but size and width must lie between 4 and 1024")
            if settings["protocol"] != FASTMRI:  # there a mask has the size of the k-space, not of the images
                for dimension, expected in (("size", file.height), ("width", file.width)):
                    if (actual := dimensions[dimension] or expected) != expected:
                        raise InputError(f"{dimension} = {actual} contradicts {name}, which is for {shape} images")
                dimensions = {"size": file.height, "width": file.width}
                inferred |= {"size": file.height, "width": None if file.width == file.height else file.width}
            if key != "coils":
                if abs(chosen.get("rate", file.length / n) * n - file.length) >= 1:
                    fraction = f"{file.length:.10g} of {n}, or {file.length / n:.6g}"
                    raise InputError(f"rate = {chosen['rate']} contradicts {name}, which measures {fraction}")
                inferred["rate"] = file.length / n
        return inferred

    def check_image_count(self, settings: Values, count: int) -> None:
        """Check the stacks in `settings` against `count` images (0 if unknown). Masks of another count are a pool."""
        for key, file in self.get_files(settings).items():
            prefix, entry_count = f"{key} = {settings[key]}", file.image_count
            if entry_count > 1 and settings["crop"] != "whole":
                raise InputError(f'{settings[key]} has a {key} entry for each image, which needs crop = "whole"')
            if entry_count in (1, count) or not count:
                continue
            if key != "mask":
                raise InputError(f"{prefix} is for {entry_count:,} images, and there are {count:,}")
            if file.width < file.height == entry_count:
                raise InputError(
                    f"{prefix} has shape {entry_count, file.height, file.width}; "
                    "expected (masks, height, width), so move the axis of the masks to the front"
                )
            usage = f"image i has mask i mod {entry_count}" if entry_count < count else f"the first {count:,} are used"
            self._log_once(f"{prefix} is a pool of {entry_count:,} masks for {count:,} images: {usage}")

    def _freeze_array(self, matrix: matrices.Matrix) -> str:
        is_dense = isinstance(matrix, np.ndarray)
        arrays = [matrix] if is_dense else [matrix.data, matrix.indices.astype("<i8"), matrix.indptr.astype("<i8")]
        digest = compute_digest([matrix.shape, *(hashlib.sha256(array.data).hexdigest() for array in arrays)])
        path = self.workspace.get_source_path(digest + (".npy" if is_dense else ".npz"))
        if not self.dry_run and not is_intact(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with open_atomic(path) as file:
                matrices.write_matrix(file, matrix)
        return path.name

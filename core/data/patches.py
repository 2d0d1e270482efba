"""A dataset of patches with its split, stored in the dtype of the source images."""

import hashlib
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from core.data.coils import ImageCoilMaps
from core.data.crops import split_tiles
from core.data.disk_arrays import load_npz_member
from core.data.splits import SPLIT_FRACTIONS
from core.utils.shape import Shape


@dataclass(frozen=True, eq=False)
class Patches:
    """The field names are the member names of the stored .npz file."""

    pixels: np.ndarray  # (patches, height, width) or (patches, channels, height, width)
    low: float  # the value that is normalized to 0
    peak: float  # the value that is normalized to 1
    train: np.ndarray  # indices into `pixels`, as are `val` and `test`
    val: np.ndarray
    test: np.ndarray
    test_groups: np.ndarray | None = None  # the group of each test patch's subject
    origins: np.ndarray | None = None  # the index of each patch's image, among all source images
    maps: np.ndarray | None = None  # each patch's coil maps, if the files are multi-coil

    @property
    def coil_maps(self) -> ImageCoilMaps | None:
        image_indices = self.get_image_indices(np.arange(len(self.pixels)))
        return None if self.maps is None else ImageCoilMaps.from_image_indices(self.maps, image_indices)

    def get_image_indices(self, patch_indices: np.ndarray) -> np.ndarray:
        return patch_indices if self.origins is None else self.origins[patch_indices]

    def subsample_training_set(self, budget: int) -> "Patches":
        """Reduce the training set to its fraction of `budget` patches. A smaller set is a subset of a larger one."""
        if (count := max(1, round(SPLIT_FRACTIONS[0] * budget))) >= len(self.train):
            return self
        subsets = np.sort(np.random.default_rng(0).permutation(self.train)[:count]), self.val, self.test
        kept = np.sort(np.concatenate(subsets))
        train, val, test = (np.searchsorted(kept, subset) for subset in subsets)
        origins, maps = (None if array is None else array[kept] for array in (self.origins, self.maps))
        return replace(self, pixels=self.pixels[kept], train=train, val=val, test=test, origins=origins, maps=maps)

    def split_blocks(self, shape: Shape, blocks: int) -> "Patches":
        """Split each crop into patches of `shape`, which the indices list in squares of `blocks` × `blocks`.

        A patch's index, and therefore its noise, does not depend on `blocks`.
        """
        if (grid_size := self.pixels.shape[-2] // shape.height) == 1:
            return self
        count = grid_size**2
        order = split_tiles(np.arange(count).reshape(grid_size, grid_size), blocks, blocks).ravel()
        train, val, test = ((subset[:, None] * count + order).ravel() for subset in (self.train, self.val, self.test))
        groups = None if self.test_groups is None else self.test_groups.repeat(count)
        pixels = np.concatenate([split_tiles(crop, *shape[1:]) for crop in self.pixels])
        return Patches(pixels, self.low, self.peak, train, val, test, groups)

    def get_normalized_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return the patches at `indices` as float32 rows, with `low` at 0 and `peak` at 1, without clipping."""
        rows = np.array(self.pixels[indices], np.float32, order="C").reshape(len(indices), -1)
        rows -= self.low
        rows /= self.peak - self.low
        return rows

    def compute_digest(self) -> str:
        hasher = hashlib.sha256(repr((self.pixels.shape, self.pixels.dtype.name, self.low, self.peak)).encode())
        hasher.update(np.ascontiguousarray(self.pixels).data)
        if self.maps is not None:
            hasher.update(np.ascontiguousarray(self.maps).data)
        for subset in (self.train, self.val, self.test):
            hasher.update(np.append(subset, -1).astype("<i8").data)
        return hasher.hexdigest()[:16]

    def save(self, file: IO[bytes]) -> None:
        np.savez(file, **{name: value for name, value in vars(self).items() if value is not None})

    @classmethod
    def load(cls, path: Path) -> "Patches":
        with zipfile.ZipFile(path) as archive:
            names = (name.removesuffix(".npy") for name in archive.namelist())
            arrays: dict[str, Any] = {name: load_npz_member(path, archive, name) for name in names}
        return cls(low=float(arrays.pop("low")), peak=float(arrays.pop("peak")), **arrays)

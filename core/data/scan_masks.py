"""Sampling masks for centered k-space: those that fastMRI draws (Zbontar et al., 2018), and those of a file."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from core.config.keys import DRAWN_MASKS
from core.config.settings import Settings
from core.data.masks import read_masks
from core.utils.errors import InputError

MIN_CENTER_SIZE = 2  # fully sampled lines along each axis, from which coil maps are estimated
SIMULATED_MASK_COUNT = 1024  # drawn for simulated measurements


class ScanMask(NamedTuple):
    is_sampled: np.ndarray  # (height, width), or (1, width) if it samples whole columns
    center_size: tuple[int, int]  # of the fully sampled center; its height is 0 for whole columns

    @classmethod
    def from_array(cls, is_sampled: np.ndarray) -> "ScanMask":
        """Find the fully sampled center of `is_sampled` (1 or height, width), by growing it along each axis in turn."""
        is_sampled = is_sampled[:1] if (is_sampled == is_sampled[:1]).all() else is_sampled

        def is_full(size: Sequence[int]) -> bool:
            fits = all(length <= limit for length, limit in zip(size, is_sampled.shape, strict=True))
            return fits and bool(is_sampled[tuple(map(get_center_slice, is_sampled.shape, size))].all())

        size, previous = (1, int(is_full((1, 1)))), None
        while size[1] and size != previous:
            previous = size
            for step in ((1, 0), (0, 1)):
                size = grown if is_full(grown := (size[0] + step[0], size[1] + step[1])) else size
        return cls(is_sampled, (size[0] if len(is_sampled) > 1 else 0, size[1]))

    def check_center(self, name: str) -> None:
        height, width = self.center_size
        if min(height or width, width) < MIN_CENTER_SIZE:
            raise InputError(
                f"coil maps need a fully sampled center of at least {MIN_CENTER_SIZE} lines, and {name} has "
                f"{min(height or width, width)}"
            )


def get_center_slice(length: int, count: int) -> slice:
    start = (length - count + 1) // 2
    return slice(start, start + count)


def draw_column_mask(
    kind: str, width: int, acceleration: float, center_fraction: float, seed: Sequence[int]
) -> ScanMask:
    """Return the mask that fastMRI's function of that `kind` gives for `seed`."""
    generator, center_count = np.random.RandomState(list(seed)), round(width * center_fraction)
    outer_count, columns = width / acceleration - center_count, np.zeros(width, bool)
    if kind == "random":
        columns = generator.uniform(size=width) < outer_count / max(1, width - center_count)
    elif kind == "equispaced":  # the center is additional, so more than 1/acceleration is sampled
        columns[generator.randint(round(acceleration)) :: round(acceleration)] = True
    elif outer_count > 0:
        spacing = acceleration * (width - center_count) / (width - center_count * acceleration)
        columns[np.arange(generator.randint(round(spacing)), width - 1, spacing).round().astype(int)] = True
    columns[get_center_slice(width, center_count)] = True
    return ScanMask(columns[None], (0, center_count))


class MaskSource:
    """The masks of a run: drawn for each width, or picked from the masks in a file."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.pool = settings, []
        if settings.mask and settings.mask not in DRAWN_MASKS:
            masks = np.fft.fftshift(read_masks(settings.mask, "fourier", settings.centred), (1, 2))
            self.pool = list(map(ScanMask.from_array, masks))

    def draw_mask(self, width: int, seed: Sequence[int]) -> ScanMask:
        if self.pool:
            return self.pool[zlib.crc32(np.array(seed, "<u4").data) % len(self.pool)]
        kind, acceleration, fraction = self.settings.mask, self.settings.acceleration, self.settings.center_fraction
        assert kind and acceleration and fraction
        return draw_column_mask(kind, width, acceleration, fraction, seed)

    def get_volume_mask(self, width: int, file_name: str) -> ScanMask:
        """Return the mask of a validation or test volume, which its file's name seeds."""
        return self.draw_mask(width, list(map(ord, file_name)))

    def check_volume(self, name: str, encoded_size: Sequence[int], coil_count: int) -> None:
        """Raise InputError unless every mask applies to the volume `name`."""
        height, width = encoded_size
        key = "mask" if self.pool else "center_fraction"
        for mask in self.pool or [self.get_volume_mask(width, name)]:
            if mask.is_sampled.shape not in ((1, width), (height, width)):
                size = "×".join(str(length) for length in mask.is_sampled.shape if length > 1)
                raise InputError(f"the mask has size {size}, but the k-space of {name} is {height}×{width}")
            if coil_count > 1 or not mask.is_sampled.any():
                mask.check_center(f"{name} under this {key}")


def draw_simulated_masks(settings: Settings) -> np.ndarray:
    """Return a pool of masks (masks, height, width) in FFT order, for measurements that are simulated from images."""
    source, (_, height, width) = MaskSource(settings), settings.shape
    columns = np.stack([source.draw_mask(width, [i]).is_sampled for i in range(SIMULATED_MASK_COUNT)])
    return np.broadcast_to(np.fft.ifftshift(columns, 2), (len(columns), height, width))

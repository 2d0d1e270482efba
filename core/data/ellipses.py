"""`data = "random ellipses"`: the phantoms of DIVal's ellipse dataset (Leuschner et al.), generated from its seeds."""

import hashlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from core.config.keys import KEYS, RANDOM_ELLIPSES
from core.config.settings import Settings
from core.data.copies import compute_thumbnail
from core.data.disk_arrays import allocate_array
from core.data.fingerprints import Fingerprints
from core.data.patch_extraction import MAX_VALUE_COUNT, DatasetSummary, ExtractedDataset
from core.data.patches import Patches
from core.data.splits import SPLIT_FRACTIONS, SPLIT_NAMES, get_test_group
from core.utils.errors import InputError

SPLIT_SEEDS = (42, 2, 1)  # DIVal's, for train, val and test
MAX_HELD_OUT_COUNT = 100  # published scores are of the first 100 test images
MEAN_ELLIPSE_COUNT, MAX_ELLIPSE_COUNT = 40, 70
_UNSUPPORTED_KEYS = ("colour", "phase", "blocks", "split", "subject", "slice_axis", "axes", "fftshift", "low", "peak")


def generate_phantoms(seed: int, height: int, width: int) -> Iterator[np.ndarray]:
    """Yield images that span [0, 1]. The order of the draws is DIVal's, so a seed gives the same ellipses."""
    rng, count = np.random.RandomState(seed), MAX_ELLIPSE_COUNT
    rows, columns = np.linspace(-1, 1, height), np.linspace(-1, 1, width)
    while True:
        values, semi_axes = rng.uniform(-0.4, 1, count), 0.2 * rng.exponential(1, (2, count))
        centers, angles = rng.uniform(-0.9, 0.9, (2, count)), rng.uniform(0, 2 * np.pi, count)
        (a, b), cos, sin = semi_axes, np.cos(angles), np.sin(angles)
        extents = np.hypot(a * cos, b * sin), np.hypot(a * sin, b * cos)
        (tops, bottoms), (lefts, rights) = (
            grid.searchsorted([center - extent, center + extent])
            for grid, center, extent in zip((rows, columns), centers, extents, strict=True)
        )
        image = np.zeros((height, width), np.float32)
        for i in range(min(rng.poisson(MEAN_ELLIPSE_COUNT), count)):
            box = slice(tops[i], bottoms[i]), slice(lefts[i], rights[i])
            p, q = rows[box[0], None] - centers[0, i], columns[box[1]] - centers[1, i]
            along, across = cos[i] / a[i] * p + sin[i] / a[i] * q, cos[i] / b[i] * q - sin[i] / b[i] * p
            image[box] += np.float32(values[i]) * (along**2 + across**2 <= 1)
        image[image != 0] -= image.min()  # the background stays 0
        if image.max() > 0:  # the ellipses can miss every pixel of a tiny image
            yield image / image.max()


def count_phantoms(patch_count: int) -> list[int]:
    """Return the image counts of train, val and test: the usual fractions, with a limit on the last two."""
    train, *held_out = (max(1, round(fraction * patch_count)) for fraction in SPLIT_FRACTIONS)
    return [train, *(min(count, MAX_HELD_OUT_COUNT) for count in held_out)]


def generate_dataset(settings: Settings, temp_directory: Path | None = None) -> ExtractedDataset:
    """Return whole phantoms of `settings.shape`. Each is its own subject, and each split has its own seed."""
    for key in _UNSUPPORTED_KEYS:
        if (value := getattr(settings, key)) not in (KEYS[key].default, KEYS[key].legacy_value):
            raise InputError(f"these are whole gray images in [0, 1] with a fixed split; omit {key} = {value}")
    if settings.crop == "centre":
        raise InputError('these are generated at `size`, so crop = "centre" has nothing to crop; omit it')
    counts, shape = count_phantoms(settings.patches), settings.shape
    if sum(counts) * shape.n > MAX_VALUE_COUNT:
        raise InputError(f"{sum(counts):,} images of {shape} are too many; set patches = {MAX_VALUE_COUNT // shape.n}")
    pixels = allocate_array((sum(counts), *shape[1:]), np.dtype(np.float32), temp_directory)
    train, val, test = subsets = np.split(np.arange(len(pixels)), np.cumsum(counts[:-1]))
    rows = []
    for name, seed, indices in zip(SPLIT_NAMES, SPLIT_SEEDS, subsets, strict=True):
        for number, image in enumerate(islice(generate_phantoms(seed, *shape[1:]), len(indices))):
            pixels[indices[number]] = image
            if name != "test":
                digest = hashlib.sha256(image.tobytes()).digest()
                rows.append((f"{RANDOM_ELLIPSES}/{name}/{number}", digest, compute_thumbnail(image)))
    summary = DatasetSummary(
        files={}, found=len(pixels), shape=list(shape[1:]), images=counts, subjects=counts, told_by=[],
        is_split_by_name=False, left_out={}, padded=0, padding=[], low=0.0, peak=1.0, coils=0, notes=[],
    )  # fmt: skip
    groups = np.array([get_test_group((RANDOM_ELLIPSES, number)) for number in range(len(test))])
    patches = Patches(pixels, 0.0, 1.0, train, val, test, groups)
    return ExtractedDataset(patches, summary, Fingerprints.from_rows(rows))

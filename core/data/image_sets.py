"""Write and read a test set of whole images, stored in one .npz file."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from core.config.settings import Settings
from core.data import TEST_GROUP_COUNT
from core.data.buffers import allocate_buffers, copy_to_buffer
from core.data.channels import describe_resampling, get_color_mode, prepare_image
from core.data.coils import ImageCoilMaps, stack_coil_maps
from core.data.copies import compute_thumbnail, find_copies
from core.data.fingerprints import Fingerprints
from core.data.images import DecodedImage, ImageInfo, list_data, map_images, select_reader_values
from core.data.similarity import compute_signature
from core.data.subjects import find_subjects
from core.data.units import TrainingRange, get_image_units, resolve_ranges
from core.data.value_range import clip_extremes, find_blank_images
from core.utils.errors import InputError
from core.utils.shape import COMPLEX
from core.utils.text import escape_undecodable

MAX_IMAGE_COUNT, MAX_VALUE_COUNT = 25_000, 2**33
_RANGE_REMEDY = "set the test's own `peak`, and `low` if it is not 0"


class ImageSetManifest(NamedTuple):
    """The field names are stored as JSON keys."""

    digest: str  # hash of the stored arrays
    content: str  # hash of the source images, before cropping, and of the test's own range
    names: list[str]
    found: int  # image count, including the blank images that were dropped
    sides: list[tuple[int, ...]]  # (height, width) of each image
    coils: int  # 0 if there are no coil maps
    notes: Sequence[str] = ()  # lines for `plan`, on what was skipped, inferred or converted

    @property
    def pixel_count(self) -> int:
        return sum(height * width for height, width in self.sides)


class ImageSetEntry(NamedTuple):
    name: str
    source_index: int  # among all source images, including blank ones
    group: int  # the test group of its subject
    low: float
    peak: float


def get_display_names(images: Sequence[ImageInfo]) -> list[str]:
    """Return the names without file suffixes, unless that makes two of them equal."""
    stems = [image.name.replace(image.file.path.name, image.file.path.stem) for image in images]
    return stems if len(set(stems)) == len(stems) else [image.name for image in images]


def write_image_set(
    file: IO[bytes] | None, settings: Settings, training: TrainingRange | None, temp_directory: Path | None = None
) -> tuple[ImageSetManifest, Fingerprints]:
    """Write `settings.data` to `file`, or nothing in a dry run. Its `low` and `peak` are the test's own."""
    if settings.low and settings.shape.channels == COMPLEX:
        raise InputError(f"low = {settings.low:g}, but the magnitude of a complex image starts at 0; omit `low`")
    images, notes = list_data(settings.data, **select_reader_values(vars(settings)))
    shapes = (settings.shape[1:] if settings.crop == "whole" else image.read_shape() for image in images)
    value_counts = settings.shape.channels * np.array([height * width for height, width in shapes])
    for count, limit, unit in (
        (len(images), MAX_IMAGE_COUNT, "images"),
        (value_counts.sum(), MAX_VALUE_COUNT, "values"),
    ):
        if count > limit:
            raise InputError(f"data has {count:,} {unit}; a test set has at most {limit:,}")
    buffers = allocate_buffers(4 * value_counts, temp_directory)

    def process_image(i: int, decoded: DecodedImage) -> tuple[Any, ...]:
        image = prepare_image(decoded, settings)
        pixels = copy_to_buffer(image.pixels.reshape(-1, *image.pixels.shape[-2:]), buffers[i])
        signature, thumbnail = compute_signature(image.gray), compute_thumbnail(clip_extremes(image.gray, image.stats))
        return pixels, image.stats, image.digest, signature, thumbnail, get_image_units(image, decoded.info), image.maps

    processed = map_images(images, process_image, get_color_mode(settings))
    pixels, stats, digests, signatures, thumbnails, units, maps = zip(*processed, strict=True)
    if not len(kept := np.flatnonzero(~find_blank_images(stats))):
        raise InputError(f"all {len(images):,} images of data are constant")
    ranges = resolve_ranges([units[i] for i in kept], training, settings.low, settings.peak, _RANGE_REMEDY)
    copies = kept[find_copies(np.stack(thumbnails)[kept])]
    subjects = find_subjects(images, [0] * len(images), digests, np.stack(signatures), copies, None).labels
    groups = {subject: index % TEST_GROUP_COUNT for index, subject in enumerate(dict.fromkeys(subjects))}
    names = np.array(get_display_names(images))[kept]
    arrays: dict[str, Any] = {str(index): pixels[i] for index, i in enumerate(kept)}
    rows = [(i, groups[subjects[i]], *value_range) for i, value_range in zip(kept, ranges, strict=True)]
    arrays |= {"names": names, "about": np.array(rows, float)}
    if (stacked_maps := stack_coil_maps([maps[i] for i in kept], temp_directory)) is not None:
        arrays["maps"] = stacked_maps
    hasher = hashlib.sha256()
    for array in arrays.values():
        hasher.update(repr((array.shape, array.dtype.str)).encode())
        hasher.update(np.ascontiguousarray(array).view(np.uint8).data)
    if file:
        np.savez(file, **arrays)
    explicit_range = b"" if settings.low is None and settings.peak is None else repr(ranges[0]).encode()
    content = hashlib.sha256(b"".join(digests) + explicit_range).hexdigest()[:16]
    sizes, coil_count = [pixels[i].shape[1:] for i in kept], 0 if stacked_maps is None else stacked_maps.shape[1]
    notes += describe_resampling((images[i].read_shape() for i in kept), settings) if settings.crop == "whole" else []
    notes += [f"left out {len(images) - len(kept):,} blank"] if len(kept) < len(images) else []
    converted = (item for item in dict.fromkeys(ranges) if training and item != training[:2])
    notes += [f"values of {low:g} to {peak:g} are converted to the training range" for low, peak in converted]
    notes += ["each k-space volume is divided by its own maximum"] if any(image.is_scaled for image in images) else []
    escaped_names = list(map(escape_undecodable, names.tolist()))
    manifest = ImageSetManifest(hasher.hexdigest()[:16], content, escaped_names, len(images), sizes, coil_count, notes)
    return manifest, Fingerprints.from_rows((images[i].name, digests[i], thumbnails[i]) for i in kept)


class ImageSet:
    def __init__(self, path: Path) -> None:
        self.path = path
        with np.load(path) as arrays:
            rows = zip(map(escape_undecodable, arrays["names"].tolist()), arrays["about"].tolist(), strict=True)
            self.entries = [ImageSetEntry(name, int(i), int(group), low, peak) for name, (i, group, low, peak) in rows]
            indices = np.array([entry.source_index for entry in self.entries])
            self.coil_maps = ImageCoilMaps.from_image_indices(arrays["maps"], indices) if "maps" in arrays else None

    def iter_pixels(self) -> Iterator[np.ndarray]:
        """Yield each image as (channels, height, width)."""
        with np.load(self.path) as arrays:
            yield from (arrays[str(index)] for index in range(len(self.entries)))

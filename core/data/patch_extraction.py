"""Extract patches from the images of `data`, and split them into training, validation and test sets."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from core.config.settings import Settings
from core.data import named_splits, splits, value_range
from core.data.buffers import allocate_buffers, copy_to_buffer
from core.data.channels import PreparedImage, describe_resampling, get_color_mode, prepare_image
from core.data.coils import stack_coil_maps
from core.data.copies import compute_thumbnail, find_copies
from core.data.crops import center_crop, split_tiles
from core.data.disk_arrays import allocate_array
from core.data.espirit import COIL_MAP_SIZE
from core.data.fingerprints import Fingerprints
from core.data.images import DecodedImage, ImageInfo, list_data, map_images, select_reader_values
from core.data.patches import Patches
from core.data.similarity import NO_LINKS, compute_signature
from core.data.subjects import find_subjects, validate_subject_count
from core.utils.errors import InputError
from core.utils.shape import COMPLEX, Shape

MAX_VALUE_COUNT = 2**36
EXTRACTION_VERSION = 5  # part of the patch cache's key: increment it when the same files would give other patches


class DatasetSummary(TypedDict):
    """What `plan` prints about a dataset. The keys and the strings in the values are stored as JSON."""

    files: dict[str, int]  # file count by suffix
    found: int  # image count
    shape: list[int]  # of the first image that is used
    images: list[int]  # train, val and test counts
    subjects: list[int]  # train, val and test counts
    told_by: list[str]  # the criteria that grouped images into subjects
    is_split_by_name: bool
    left_out: dict[str, int]  # count by reason
    padded: int  # count of images with untagged padding
    padding: list[float]  # the distinct padding values
    low: float
    peak: float
    coils: int  # the largest coil count, or 0 if there are no coil maps
    notes: list[str]  # lines on what was skipped, inferred or converted
    volumes: NotRequired[list[int]]  # train, val and test counts, only under fastMRI's protocol


class ExtractedDataset(NamedTuple):
    patches: Patches
    summary: DatasetSummary
    fingerprints: Fingerprints  # of the images that were used, except those in a directory named test


class _ImagePatches(NamedTuple):
    """One image's patches, with the properties of the whole image that scaling and splitting need."""

    patches: np.ndarray
    shape: tuple[int, ...]
    stats: value_range.IntensityStats
    digest: bytes
    signature: np.ndarray
    thumbnail: np.ndarray
    padding: float | None
    maps: np.ndarray | None


def extract_patches(settings: Settings, temp_directory: Path | None = None) -> tuple[Patches, DatasetSummary]:
    return extract_dataset(settings, temp_directory)[:2]


def extract_dataset(settings: Settings, temp_directory: Path | None = None) -> ExtractedDataset:
    """Read, crop and split `settings.data`. Arrays that are too large for memory are mapped in `temp_directory`.

    Each crop is a square of `settings.blocks` × `settings.blocks` patches.
    """
    images, notes = list_data(settings.data, **select_reader_values(vars(settings)))
    is_by_subject = settings.split == "photo"
    predefined = named_splits.find_predefined_splits([image.file for image in images]) if is_by_subject else None
    split_labels = np.array(predefined or [0] * len(images))
    quotas, small_count = _allocate_quotas(images, split_labels, settings)
    crop_size = _get_crop_shape(settings) if settings.width or settings.blocks > 1 else f"size = {settings.size}"
    used = np.flatnonzero(quotas)  # indices into `images`, parallel to `items`
    items = _read_patches([images[i] for i in used], quotas[used], settings, temp_directory)

    is_blank = np.array([not len(item.patches) for item in items], dtype=bool)
    if settings.crop != "centre":
        is_blank |= value_range.find_blank_images([item.stats for item in items])
    used, items = used[~is_blank], [items[i] for i in np.flatnonzero(~is_blank)]
    if not items:
        raise InputError(f"no patches: every image is constant or smaller than {crop_size}")

    digests, signatures = [item.digest for item in items], np.stack([item.signature for item in items])
    labels = split_labels[used].tolist()
    copies = (
        find_copies(np.stack([item.thumbnail for item in items]))
        if is_by_subject and not settings.subject
        else NO_LINKS
    )
    used_images = [images[i] for i in used]
    subjects, criteria = find_subjects(used_images, labels, digests, signatures, copies, settings.subject)
    kept = splits.select_leak_free_images(subjects, labels)
    used, items, subjects = used[kept], [items[i] for i in kept], [subjects[i] for i in kept]
    item_labels = split_labels[used]
    if predefined:
        item_labels, split_notes = named_splits.derive_missing_split(item_labels, subjects, set(predefined))
        notes += split_notes
    item_indices = np.repeat(np.arange(len(items)), [len(item.patches) for item in items])  # one per patch

    def split_patches(indices: np.ndarray) -> list[np.ndarray]:
        if settings.split == "patch":
            subsets = splits.split_by_patch(len(indices))
        elif predefined:
            subsets = splits.split_by_label(item_labels[item_indices[indices]])
        else:
            present = np.unique(item_indices[indices])
            validate_subject_count([subjects[i] for i in present], [images[i] for i in used[present]], criteria)
            subsets = splits.split_by_group([subjects[i] for i in item_indices[indices]])
        return [indices[subset] for subset in subsets]

    subsets, stats = split_patches(np.arange(len(item_indices))), [item.stats for item in items]
    low, peak = value_range.compute_range(stats, settings.low, settings.peak)
    if peak <= low:
        raise InputError(f"low = {low:g} and peak = {peak:g}; set `low` below `peak`")
    if low and settings.shape.channels == COMPLEX:
        raise InputError(f"low = {low:g}, but the magnitude of a complex image starts at 0; omit `low`")
    pixels = _concatenate_patches(items, low, peak, temp_directory)
    maps = stack_coil_maps([item.maps for item in items], temp_directory)
    # Outliers are dropped after splitting, so that they move no other patch, unless a split becomes empty.
    is_outlier = value_range.find_outliers(pixels, subsets[0], stats, low, peak)
    subsets = [subset[~is_outlier[subset]] for subset in subsets]
    if not all(map(len, subsets)):
        subsets = split_patches(np.flatnonzero(~is_outlier))

    padding_values = [item.padding for item in items if item.padding is not None]
    dropped_counts = {
        "with a value far outside the range": int(is_outlier.sum()),
        "blank": int(is_blank.sum()),
        f"smaller than {crop_size}": small_count,
        "whose subject is also on a later side": len(labels) - len(kept),
    }
    summary = DatasetSummary(
        files=dict(Counter(_get_file_type(path) for path in {image.file.path for image in images}).most_common()),
        found=len(images),
        shape=list(items[0].shape),
        images=[len(set(item_indices[subset])) for subset in subsets],
        subjects=[len({subjects[i] for i in set(item_indices[subset])}) for subset in subsets],
        told_by=criteria,
        is_split_by_name=bool(predefined),
        left_out={reason: count for reason, count in dropped_counts.items() if count},
        padded=len(padding_values),
        padding=sorted(set(padding_values)),
        low=low,
        peak=peak,
        coils=0 if maps is None else maps.shape[1],
        notes=notes + describe_resampling((item.shape for item in items), settings),
    )
    train, val, test = subsets
    test_groups = np.array([splits.get_test_group(subjects[i]) for i in item_indices[test]])
    patches = Patches(pixels, low, peak, train, val, test, test_groups, used[item_indices], maps)
    protected = (i for i in range(len(items)) if split_labels[used[i]] != splits.TEST)
    rows = ((images[used[i]].name, items[i].digest, items[i].thumbnail) for i in protected)
    return ExtractedDataset(patches, summary, Fingerprints.from_rows(rows))


def _get_file_type(path: Path) -> str:
    suffix = path.suffix.lower()
    return {".gz": ".nii.gz"}.get(suffix, suffix) if suffix[1:2].isalpha() else "DICOM"


def _concatenate_patches(items: Sequence[_ImagePatches], low: float, peak: float, directory: Path | None) -> np.ndarray:
    """Concatenate in a common dtype. If bit depths are mixed, rescale 8-bit images to span `low` to `peak`."""
    is_mixed, scale = len({item.stats.is_8_bit for item in items}) > 1, np.float32((peak - low) / 255)
    dtype = np.result_type(*{item.patches.dtype for item in items}, np.float32 if is_mixed else np.bool_)
    ends = np.cumsum([len(item.patches) for item in items])
    pixels = allocate_array((int(ends[-1]), *items[0].patches.shape[1:]), dtype, directory)
    for item, target in zip(items, np.split(pixels, ends[:-1]), strict=True):
        target[...] = item.patches * scale + low if is_mixed and item.stats.is_8_bit else item.patches
    return pixels


def _allocate_quotas(images: Sequence[ImageInfo], labels: np.ndarray, settings: Settings) -> tuple[np.ndarray, int]:
    """Return each image's crop count and the count of too small images. Each predefined split has its own budget."""
    quotas, small_count = np.zeros(len(images), dtype=int), 0
    for label, fraction in enumerate(named_splits.get_budget_fractions(labels)):
        members = np.flatnonzero(labels == label)
        budget = max(1, int(fraction * settings.patches) // settings.blocks**2)
        quotas[members] = _distribute_budget([images[i] for i in members.tolist()], budget, settings)
        if settings.crop == "tiles":
            small_count += min(len(members), budget) - int(np.count_nonzero(quotas[members]))
    if (count := int(quotas.sum()) * settings.blocks**2) > (max_count := MAX_VALUE_COUNT // settings.shape.n):
        raise InputError(f"{count:,} patches of {settings.shape} are too many; set patches = {max_count}")
    return quotas, small_count


def _distribute_budget(images: Sequence[ImageInfo], budget: int, settings: Settings) -> np.ndarray:
    if settings.crop == "centre":  # 3 × 3 patches from each of the first images
        return np.clip(budget - 9 * np.arange(len(images)), 0, 9)
    capacities, quotas = np.zeros((2, len(images)), dtype=int)
    crop_size = _get_crop_shape(settings)[1:]
    for i in _select_evenly(len(images), budget):
        capacities[i] = 1 if settings.crop == "whole" else math.prod(np.floor_divide(images[i].read_shape(), crop_size))
    # All images contribute equally, and the larger ones make up for those that reach their capacity.
    while (remaining := budget - quotas.sum()) and len(available := np.flatnonzero(quotas < capacities)):
        selected = available[_select_evenly(len(available), remaining)]
        quotas[selected] = np.minimum(capacities[selected], quotas[selected] + remaining // len(selected))
    return quotas


def _select_evenly(count: int, max_count: int) -> np.ndarray:
    return np.arange(count) if count <= max_count else np.arange(max_count) * count // max_count


def _get_crop_shape(settings: Settings) -> Shape:
    channels, height, width = settings.shape
    return Shape(channels, settings.blocks * height, settings.blocks * width)


def _read_patches(
    images: Sequence[ImageInfo], quotas: np.ndarray, settings: Settings, temp_directory: Path | None
) -> list[_ImagePatches]:
    """Decode and crop `images`. Patches (at most 4 bytes per value) and maps go into slices of one byte buffer."""
    keeps_maps = settings.crop == "whole" and settings.phase == "measured"
    coil_counts = np.array([image.coil_count * (keeps_maps and image.coil_count > 1) for image in images], dtype=int)
    sizes = np.stack([4 * quotas * _get_crop_shape(settings).n, 8 * coil_counts * COIL_MAP_SIZE**2], axis=1).ravel()
    buffers = allocate_buffers(sizes, temp_directory)

    def process_image(i: int, decoded: DecodedImage) -> _ImagePatches:
        image = prepare_image(decoded, settings)
        clipped = value_range.clip_extremes(image.gray, image.stats)
        patches = copy_to_buffer(_crop_patches(image, quotas[i], settings), buffers[2 * i])
        maps = copy_to_buffer(image.maps, buffers[2 * i + 1]) if keeps_maps and image.maps is not None else None
        signature, thumbnail = compute_signature(clipped), compute_thumbnail(clipped)
        return _ImagePatches(
            patches, clipped.shape, image.stats, image.digest, signature, thumbnail, image.padding, maps
        )

    return map_images(images, process_image, get_color_mode(settings))


def _crop_patches(image: PreparedImage, quota: int, settings: Settings) -> np.ndarray:
    """Return up to `quota` tiles: the central 3 × 3, or a random choice of those without a constant block."""
    (channels, height, width), pixels = _get_crop_shape(settings), image.pixels
    if settings.crop == "centre":
        return split_tiles(center_crop(pixels, 3 * height, 3 * width), height, width)[:quota]
    cropped = center_crop(pixels, pixels.shape[-2] // height * height, pixels.shape[-1] // width * width)
    tiles = split_tiles(cropped, height, width)
    blocks = tiles.reshape(len(tiles), channels, settings.blocks, settings.size, settings.blocks, settings.shape.width)
    candidates = np.flatnonzero((blocks != blocks[..., :1, :, :1]).any(axis=(1, 3, 5)).all(axis=(1, 2)))
    return tiles[np.sort(np.random.default_rng(list(image.digest[:4])).permutation(candidates)[:quota])]

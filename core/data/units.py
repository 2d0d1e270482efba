"""Choose the (low, peak) that normalizes test images and scans, or reject values in other units than training's."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from core.config.settings import Settings
from core.data.channels import PreparedImage, get_color_mode, prepare_image
from core.data.images import DecodedImage, ImageInfo, map_images
from core.data.patches import Patches
from core.data.value_range import OUTLIER_MARGIN, IntensityStats, compute_range, compute_stats, find_blank_images
from core.utils.errors import InputError
from core.utils.shape import COMPLEX

Range = tuple[float, float]  # (low, peak)

FULL_SCALES = (1.0, 255.0, 65535.0)  # the white levels of float, 8-bit and 16-bit images
# Bounds on a span, as a multiple of the training span. The lower one rejects 12-bit values after 16-bit training.
MIN_SPAN_RATIO, MAX_SPAN_RATIO = 0.1, 3.0
MIN_IMAGE_SPAN_RATIO = 0.005  # for one image among others that fit: a dark slice passes, a factor of 255 does not
MIN_FULL_SCALE_RATIO, MAX_FULL_SCALE_RATIO = 0.3, 1.5  # of a peak to its white level; 14-bit values reach only 0.25
MIN_SIGNED_FRACTION = 0.2  # if more of the training span is negative, values that are never negative were shifted
MAX_MEASUREMENT_RATIO = 14.0  # between RMS values; below 16, the smallest ratio of two common bit depths
SAMPLED_PATCH_COUNT = 512


class TrainingRange(NamedTuple):
    """The field order is stored in the patch cache."""

    low: float
    peak: float
    data_low: float  # the extremes of the training patches, which the keys `low` and `peak` do not affect
    data_peak: float
    has_explicit_peak: bool


class ImageUnits(NamedTuple):
    name: str
    stats: IntensityStats  # with measured extremes, for 8-bit images too
    white_level: float | None  # that of its type; None for physical or arbitrary units
    is_self_scaled: bool  # `white_level` is certain: 8-bit, or divided by its volume's maximum


def measure_training_range(patches: Patches, settings: Settings) -> TrainingRange:
    if settings.low is None and settings.peak is None:
        return TrainingRange(patches.low, patches.peak, patches.low, patches.peak, False)
    pixels = patches.pixels[patches.train[:: len(patches.train) // SAMPLED_PATCH_COUNT + 1]]
    stats = compute_stats(np.linalg.norm(pixels, axis=1) if pixels.shape[1:-2] == (COMPLEX,) else pixels)
    return TrainingRange(patches.low, patches.peak, min(0.0, stats.low), stats.peak, settings.peak is not None)


def get_image_units(image: PreparedImage, info: ImageInfo) -> ImageUnits:
    stats = image.stats
    if stats.is_8_bit:
        return ImageUnits(info.name, stats._replace(peak=float(image.gray.max()), is_8_bit=False), 255.0, True)
    if info.is_scaled:
        return ImageUnits(info.name, stats, 1.0, True)
    if info.is_scan:
        return ImageUnits(info.name, stats, None, False)
    # The readers return floats for 16-bit color, and for 16-bit Netpbm files.
    is_16_bit = image.gray.dtype == np.uint16 or info.file.path.suffix.lower() in (".png", ".pgm", ".ppm")
    return ImageUnits(info.name, stats, 65535.0 if is_16_bit else 1.0 if image.gray.dtype.kind == "f" else None, False)


def resolve_ranges(
    images: Sequence[ImageUnits],
    training: TrainingRange | None,
    low: float | None = None,
    peak: float | None = None,
    remedy: str = "rescale it to the training images' units",
) -> list[Range]:
    """Return each image's (low, peak). Images of one type are judged together, since a single one may be dark.

    An explicit `low` or `peak` is not checked against `training`, which is None in a dry run on uncached data.
    """
    if low is not None or peak is not None or training is None:
        low, peak = compute_range([image.stats for image in images], low, peak)
        if peak <= low:
            raise InputError(f"low = {low:g} and peak = {peak:g}; set `low` below `peak`")
        return [(low, peak)] * len(images)
    groups = defaultdict(list)
    for image in images:
        groups[image.white_level, image.is_self_scaled].append(image)
    ranges = {key: _resolve_group_range(group, training, remedy) for key, group in groups.items()}
    return [ranges[image.white_level, image.is_self_scaled] for image in images]


def read_inference_ranges(images: Sequence[ImageInfo], settings: Settings, patches: Patches) -> list[Range]:
    """Decode `images`, and return the range of each for a run that has `settings` and was trained on `patches`."""

    def read_units(_: int, decoded: DecodedImage) -> ImageUnits:
        return get_image_units(prepare_image(decoded, settings), decoded.info)

    units = map_images(images, read_units, get_color_mode(settings))
    is_blank = find_blank_images([image.stats for image in units])  # a test set drops these, so they cannot fail it
    units = [
        item._replace(stats=item.stats._replace(std=0)) if blank else item
        for item, blank in zip(units, is_blank, strict=True)
    ]
    return resolve_ranges(units, measure_training_range(patches, settings))


def _resolve_group_range(images: Sequence[ImageUnits], training: TrainingRange, remedy: str) -> Range:
    first, values = images[0], compute_range([image.stats for image in images], None, None)
    is_fitting = _fits_range(values, training[:2]) or _fits_range(values, training[2:4])
    if first.white_level and first.is_self_scaled:
        is_windowed = is_fitting and training.has_explicit_peak and training.peak <= first.white_level
        return training[:2] if is_windowed else (0.0, first.white_level)
    training_level = next((level for level in FULL_SCALES if _fills_scale(training[:2], level)), None)
    if is_fitting or not any(image.stats.std for image in images):
        factor = 1.0
    elif training_level and first.white_level and _fills_scale(values, first.white_level):
        factor = first.white_level / training_level
    else:
        subject = first.name if len(images) == 1 else f"{first.name} and {len(images) - 1:,} more images"
        raise InputError(f"{_describe_mismatch(subject, values, training)}; {remedy}")
    for image in images:
        span = (image.stats.peak - min(0.0, image.stats.low)) / (values[1] - values[0] or 1)
        if image.stats.std and not MIN_IMAGE_SPAN_RATIO <= span <= 1 / MIN_IMAGE_SPAN_RATIO:
            mismatch = _describe_mismatch(image.name, image.stats[:2], training)
            raise InputError(f"{mismatch}, and those beside it {values[0]:g} to {values[1]:g}; use one unit for all")
    return training.low * factor, training.peak * factor


def _fits_range(values: Range, reference: Range) -> bool:
    (low, peak), span = values, reference[1] - reference[0]
    max_ratio = MAX_FULL_SCALE_RATIO if reference[1] in FULL_SCALES else MAX_SPAN_RATIO
    is_shifted = low < reference[0] - OUTLIER_MARGIN * span or (low >= 0 and reference[0] < -MIN_SIGNED_FRACTION * span)
    return not is_shifted and peak - low >= MIN_SPAN_RATIO * span and peak <= reference[0] + max_ratio * span


def _fills_scale(values: Range, white_level: float) -> bool:
    """Return whether `values` span black to white. Resampling and noise can overshoot both a little."""
    low, peak = np.divide(values, white_level)
    return bool(low > -MIN_SIGNED_FRACTION * peak and MIN_FULL_SCALE_RATIO <= peak <= MAX_FULL_SCALE_RATIO)


def _describe_mismatch(subject: str, values: Range, training: TrainingRange) -> str:
    return (
        f"the values of {subject} span {values[0]:g} to {values[1]:g}, "
        f"but the training images span {training.low:g} to {training.peak:g}"
    )


def check_measurement_range(y: np.ndarray, validation_y: np.ndarray, name: str, patches: Patches) -> None:
    """Reject normalized raw measurements `y` whose RMS is far from that of the run's `validation_y`."""
    ratio = float(np.sqrt(np.mean(np.square(y, dtype=float)) / np.mean(np.square(validation_y, dtype=float))))
    if ratio and not 1 / MAX_MEASUREMENT_RATIO <= ratio <= MAX_MEASUREMENT_RATIO:
        peak = patches.low + ratio * (patches.peak - patches.low)
        raise InputError(
            f"{name} measures an image of about {patches.low:g} to {peak:.3g}, but the training images span "
            f"{patches.low:g} to {patches.peak:g}; rescale it to their units"
        )

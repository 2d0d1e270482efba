"""Compute the value range (`low`, `peak`) that is normalized to [0, 1], and detect blank images and outliers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from core.utils.shape import COMPLEX

PIXEL_TRIM_FRACTION, IMAGE_TRIM_FRACTION = 1e-4, 0.01  # the extremes that the range ignores; at least one of each
MIN_RELATIVE_STD = 0.05  # an image below this fraction of the median standard deviation is blank
OUTLIER_MARGIN = 0.5  # distance outside the range, as a fraction of peak - low
MAX_OUTLIER_FRACTION = 0.05  # if more patches exceed the margin, they are valid data


class IntensityStats(NamedTuple):
    low: float  # the trimmed minimum of one image
    peak: float  # its trimmed maximum
    std: float
    is_8_bit: bool


def compute_stats(image: np.ndarray) -> IntensityStats:
    std = float(image[:: len(image) // 256 + 1].std(dtype=float) or image.std(dtype=float))
    if image.dtype == np.uint8:
        return IntensityStats(0, 255, std, True)
    trim = min(max(1, int(PIXEL_TRIM_FRACTION * image.size)), (image.size - 1) // 2)
    low, peak = np.partition(image, [trim, image.size - 1 - trim], axis=None)[[trim, -1 - trim]]
    if low == peak:  # the trimmed pixels are the only content, such as a point source
        low, peak = image.min(), image.max()
    return IntensityStats(float(low), float(peak), std, False)


def clip_extremes(image: np.ndarray, stats: IntensityStats) -> np.ndarray:
    """Clip to the trimmed range, since a hot pixel would dominate any measure of similarity."""
    return image if stats.is_8_bit else image.clip(stats.low, stats.peak)


def find_blank_images(stats: Sequence[IntensityStats]) -> np.ndarray:
    """Flag the images that are nearly constant for their bit depth. They would inflate PSNR by tens of dB."""
    stds, is_8_bit = np.array([image.std for image in stats]), np.array([image.is_8_bit for image in stats], bool)
    is_blank = stds == 0
    for group in (is_8_bit & ~is_blank, ~is_8_bit & ~is_blank):
        if group.any():
            is_blank[group] = stds[group] < MIN_RELATIVE_STD * np.median(stds[group])
    return is_blank


def compute_range(stats: Sequence[IntensityStats], low: float | None, peak: float | None) -> tuple[float, float]:
    """Fill in `low` and `peak` where None: 0 and 255 for 8-bit data, else min(0, minimum) and maximum, trimmed."""
    images = [image for image in stats if not image.is_8_bit] or stats[:1]
    trim = min(max(1, int(IMAGE_TRIM_FRACTION * len(images))), (len(images) - 1) // 2)
    low = min(0.0, sorted(image.low for image in images)[trim]) if low is None else low
    peak = float(sorted(image.peak for image in images)[-1 - trim]) if peak is None else peak
    return low, peak


def find_outliers(
    patches: np.ndarray, train: np.ndarray, stats: Sequence[IntensityStats], low: float, peak: float
) -> np.ndarray:
    """Flag patches with a value far outside the range. In the MSE, one hot pixel outweighs hundreds of patches.

    A `low` or `peak` that is narrower than the data's range flags only patches among the indices `train`.
    """
    rows = patches.reshape(len(patches), -1)
    minima, maxima = rows.min(1), rows.max(1)
    if patches.shape[1:-2] == (COMPLEX,):  # real and imaginary parts have either sign
        minima, maxima = np.zeros(len(rows)), np.maximum(maxima, -minima)

    def exceeds_margin(low: float, peak: float) -> np.ndarray:
        return (minima < low - OUTLIER_MARGIN * (peak - low)) | (maxima > peak + OUTLIER_MARGIN * (peak - low))

    data_low, data_peak = compute_range(stats, None, None)
    is_outlier = exceeds_margin(min(low, data_low), max(peak, data_peak))
    is_outlier &= is_outlier.sum() <= max(MAX_OUTLIER_FRACTION * len(rows), len(rows) > 3)  # 4 patches may lose 1
    if (is_training_outlier := exceeds_margin(low, peak)[train]).mean() <= MAX_OUTLIER_FRACTION:
        is_outlier[train] |= is_training_outlier
    return is_outlier

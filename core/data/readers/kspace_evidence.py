"""Tests on the values of an array, for what no metadata states: which axes are frequencies, and where the origin is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from core.data.readers.arrays import Array

MIN_AXIS_LENGTH = 8
MIN_PEAK_FRACTION = 0.7  # of a frequency axis's energy, in the quarter of the axis around its peak
MIN_PEAK_RATIO = 20  # of the peak's energy to the median
MIN_SEAM_RATIO = 2  # of the jump at the image's seam to the largest jump between other adjacent lines
MIN_OBJECT_RATIO = 2.5  # of the magnitude at the image's center to that at its border


class Peak(NamedTuple):
    offset: int  # from the center
    is_at_corner: bool
    is_exact: bool  # it is at the center, or falls off on both sides of index 0 or of an index next to the center


def find_peak(values: np.ndarray, axis: int) -> Peak | None:
    """Locate the zero frequency along `axis`, or return None if the energy is not concentrated as in k-space."""
    if (length := values.shape[axis]) < MIN_AXIS_LENGTH:
        return None
    energy = np.square(np.abs(np.moveaxis(values, axis, 0)), dtype=float).reshape(length, -1).sum(1)
    index, radius, median = int(energy.argmax()), length // 8, np.median(energy)
    peak_energy = energy.take(range(index - radius, index + radius + 1), mode="wrap").sum()
    if not (peak_energy > MIN_PEAK_FRACTION * energy.sum() and energy[index] > MIN_PEAK_RATIO * median):
        return None
    is_two_sided = energy.take([index - 1, index + 1], mode="wrap").min() > median
    is_exact = index == length // 2 or bool(is_two_sided and (index == 0 or abs(index - length // 2) == 1))
    return Peak(index - length // 2, min(index, length - index) <= radius, is_exact)


def find_frequency_axes(array: Array, axes: Sequence[int] | None = None) -> list[int]:
    """Return those of `axes` (default: all) that peak as k-space does, judging by lines through center and corner."""
    peaks = {}
    for axis in axes or range(len(array.shape)):
        key = [slice(None, None, 1 if other == axis else max(1, n // 2)) for other, n in enumerate(array.shape)]
        if array.shape[axis] >= MIN_AXIS_LENGTH and (peak := find_peak(np.asarray(array[tuple(key)]), axis)):
            peaks[axis] = peak
    if len(peaks) > 2 and not axes:  # a few coils can hold most of the energy, so an outer axis must peak exactly
        outer = min((min(peaks), max(peaks)), key=array.shape.__getitem__)
        return [axis for axis, peak in peaks.items() if axis != outer or peak.is_exact]
    return list(peaks)


def is_kspace(array: Array, frequency_axes: Sequence[int]) -> bool:
    """Return whether the array's energy is more concentrated than its transform's. A small object's is not."""
    if len(frequency_axes) < 2:
        return False
    key = tuple(slice(None) if axis in frequency_axes[-2:] else n // 2 for axis, n in enumerate(array.shape))
    plane = np.asarray(array[key], complex)
    return bool(np.abs(plane).sum() <= np.abs(np.fft.fft2(plane, norm="ortho")).sum())


def is_swapped(magnitude: np.ndarray, axis: int) -> bool | None:
    """Return whether the halves of an image along `axis` are swapped, or None if neither order is more plausible.

    An object that fills the field of view has a seam at the border. A smaller one has a dark border.
    """
    lines = np.moveaxis(magnitude, axis, 0)
    if (center := len(lines) // 2) < 2:
        return None
    jumps = np.abs(lines - np.roll(lines, 1, 0)).mean(1)
    if (largest := int(jumps.argmax())) in (0, center) and jumps[largest] > MIN_SEAM_RATIO * np.sort(jumps)[-2]:
        return largest == center
    border_level, center_level = lines[[0, -1]].mean(), lines[[center - 1, center]].mean()
    if max(border_level, center_level) > MIN_OBJECT_RATIO * min(border_level, center_level):
        return bool(border_level > center_level)
    return None


def compute_missing_fraction(is_sampled: np.ndarray) -> float:
    """Return the fraction of zeros in the ellipse that spans the samples.

    Zero padding, partial Fourier sampling and an elliptical filter leave that ellipse full.
    """
    if is_sampled.all() or not is_sampled.any():
        return 0.0
    spans = [np.flatnonzero(np.moveaxis(is_sampled, axis, 0).any(tuple(range(1, is_sampled.ndim))))[[0, -1]]
             for axis in range(is_sampled.ndim)]  # fmt: skip
    box = is_sampled[tuple(slice(first, last + 1) for first, last in spans)]
    offsets = np.ix_(*((2 * np.arange(length) + 1) / length - 1 for length in box.shape))
    return float(1 - box[sum(offset**2 for offset in offsets) <= 1].mean())

"""Turn fully sampled Cartesian k-space of any format into coil-combined images and coil maps."""

from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from core.data.crops import resize_image
from core.data.espirit import centered_fft, estimate_coil_maps
from core.data.readers.axes import SliceReader
from core.data.readers.contents import COIL_IMAGES, COLOR_MODE, KSPACE, FileContents, KSpaceVolume
from core.data.readers.kspace_evidence import compute_missing_fraction, find_peak
from core.utils.errors import InputError

MAX_MISSING_FRACTION = 0.1  # quantized samples and synthetic phantoms have some exact zeros
MAX_PEAK_OFFSET = 9  # samples from the center; ESPIRiT's calibration region ends at 12


def build_volume(reader: SliceReader) -> KSpaceVolume:
    """Return the volume of k-space or of coil images. A 3-D scan is transformed along kz, which gives its slices."""
    coil_count, depth = reader.lengths.get("coil", 1), reader.lengths.get("kz", 1)

    @lru_cache(1)
    def read_block(index: int) -> tuple[np.ndarray, np.ndarray]:
        block: np.ndarray = reader.read_slice(index).reshape(coil_count, depth, *reader.size)
        if "ky" not in reader.lengths:
            return centered_fft(block), np.ones(reader.size, bool)
        if depth == 1:
            return block, np.asarray(block[:, 0].any(0))
        return centered_fft(block, inverse=True, axes=(1,)), np.asarray(block.any(0))

    def read_first_coil(index: int) -> np.ndarray:
        return reader.read_slice(index, slice(1)).reshape(-1, *reader.size)[0]

    return KSpaceVolume(
        reader.slice_count * depth, coil_count, reader.size, reader.size,
        read_kspace=lambda index: read_block(index // depth)[0][:, index % depth],
        read_sampling=lambda index: read_block(index // depth)[1],
        read_first_coil=read_first_coil if depth == 1 and "ky" in reader.lengths else None,
    )  # fmt: skip


def build_contents(path: Path, volume: KSpaceVolume, notes: Sequence[str], is_kspace: bool = True) -> FileContents:
    """Crop each slice to the volume's target size, and divide it by the volume's maximum."""
    coil_count, (height, width) = volume.coil_count, volume.target_size
    top, left = (volume.encoded_size[0] - height) // 2, (volume.encoded_size[1] - width) // 2
    checked_sampling = None

    @lru_cache(1)
    def read_coil_images(index: int) -> np.ndarray:
        nonlocal checked_sampling
        if (sampling := volume.read_sampling(index)) is not checked_sampling:  # the slices of a 3-D scan share one
            check_fully_sampled(path, checked_sampling := sampling, volume.mask)
        return centered_fft(volume.read_kspace(index), inverse=True)[:, top : top + height, left : left + width]

    @cache
    def read_peak() -> float:
        maxima = (np.linalg.norm(read_coil_images(index), axis=0).max() for index in range(volume.slice_count))
        return float(max(maxima) if volume.peak is None else volume.peak) or 1.0

    @lru_cache(1)
    def read_maps(index: int) -> np.ndarray:
        if not np.isfinite(images := read_coil_images(index)).all():
            raise InputError(f"{path}, slice {index} holds NaN or infinite values")
        return estimate_coil_maps(_center_peak(centered_fft(images)))

    def read_image(index: int) -> np.ndarray:
        """Combine the coils: the root sum of squares as magnitude, and the SENSE combination's phase."""
        peak, images = read_peak(), read_coil_images(index)
        image = (images[0] if coil_count == 1 else np.linalg.norm(images, axis=0)) / peak
        if coil_count == 1 or COLOR_MODE.get() != "complex":
            return image
        return image * np.exp(1j * np.angle((resize_image(read_maps(index), height, width).conj() * images).sum(0)))

    if volume.target_size != volume.encoded_size:
        encoded = "×".join(map(str, volume.encoded_size))
        notes = [*notes, f"the images are cropped from {encoded} to the declared {height}×{width}"]
    return FileContents(
        [(height, width)] * volume.slice_count, read_image, is_scan=True, patient=volume.patient,
        is_complex=True, is_scaled=True, coil_count=coil_count, read_maps=read_maps if coil_count > 1 else None,
        notes=notes, category=KSPACE if is_kspace else COIL_IMAGES, kspace=volume,
    )  # fmt: skip


def _center_peak(kspace: np.ndarray) -> np.ndarray:
    """Shift a distant peak into the calibration region. That phase ramp is common to all coils, so it alters no map."""
    for axis in (-2, -1):
        if (peak := find_peak(kspace, axis)) and abs(peak.offset) > MAX_PEAK_OFFSET:
            kspace = np.roll(kspace, -peak.offset, axis)
    return kspace


def is_undersampled(is_sampled: np.ndarray, mask: np.ndarray | None) -> bool:
    """Return whether k-space has gaps, or as many zeros as the file's `mask`, which may accompany full k-space."""
    is_masked = mask is not None and not mask.all() and 1 > 1 - is_sampled.mean() >= 0.95 * np.mean(mask == 0)
    return bool(is_masked or compute_missing_fraction(is_sampled) > MAX_MISSING_FRACTION)


def check_fully_sampled(path: Path, is_sampled: np.ndarray, mask: np.ndarray | None) -> None:
    if not is_undersampled(is_sampled, mask):
        return
    gaps = f"{1 - is_sampled.mean():.0%} of its points"
    for axis, unit in ((-2, "columns"), (-1, "rows")):
        if is_sampled.ndim == 2 and (lines := is_sampled.any(axis)).mean() < 1.1 * is_sampled.mean():
            gaps = f"{np.count_nonzero(~lines)} of {lines.size} {unit}"
    raise InputError(f"{path} is undersampled: its k-space is zero in {gaps}; data needs fully sampled k-space")

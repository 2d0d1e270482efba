"""Estimate coil maps from k-space by ESPIRiT (Uecker et al., 2014), with SigPy's parameters.

The maps enter the data id, so a change in rounding changes run ids. Each sum here has the order of SigPy's.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from core.utils.errors import InputError

COIL_MAP_SIZE = 48  # height and width of estimated maps, which are smooth enough to be interpolated
MIN_CALIBRATION_SIZE, MAX_CALIBRATION_SIZE = 10, 24  # height and width of the fully sampled center of k-space
KERNEL_SIZE = 6
MIN_SINGULAR_VALUE = 0.02  # of a kernel, relative to the largest
POWER_ITERATION_COUNT = 30
KERNEL_BATCH_VALUES = 2**17  # image-domain values of the kernels that are processed together, to fit in a CPU's cache


def centered_fft(array: np.ndarray, inverse: bool = False, axes: tuple[int, ...] = (-2, -1)) -> np.ndarray:
    """Apply an orthonormal FFT to `axes`, with the origin and the zero frequency at the center."""
    from scipy import fft

    transformed = (fft.ifftn if inverse else fft.fftn)(fft.ifftshift(array, axes), axes=axes, norm="ortho")
    return fft.fftshift(transformed, axes)


def estimate_coil_maps(kspace: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """Return maps of (coils, COIL_MAP_SIZE, COIL_MAP_SIZE) for centered `kspace`, which is sampled at `mask`."""

    def get_center(array: np.ndarray, size: int) -> np.ndarray:
        top, left = (length // 2 - size // 2 for length in array.shape[-2:])
        return array[..., top : top + size, left : left + size]

    sizes = range(min(MAX_CALIBRATION_SIZE, *kspace.shape[1:]) // 2 * 2, MIN_CALIBRATION_SIZE - 1, -2)
    if not (size := next((size for size in sizes if mask is None or get_center(mask, size).all()), None)):
        raise InputError(f"ESPIRiT needs a fully sampled k-space center of size {MIN_CALIBRATION_SIZE}; pass --coils")
    # The phase ramp aligns each low-resolution pixel with the center of the full-resolution pixels that it covers.
    shifts = (((length / COIL_MAP_SIZE - 1) / 2 + length / 2 - length // 2) / length for length in kspace.shape[1:])
    ramp = np.exp(2j * np.pi * np.add.outer(*(shift * (np.arange(size) - size // 2) for shift in shifts)))
    calibration = np.zeros((len(kspace), COIL_MAP_SIZE, COIL_MAP_SIZE), np.complex64)
    get_center(calibration, size)[...] = get_center(kspace, size) * ramp
    if not (peak := np.abs(calibration).max()):
        return np.full_like(calibration, len(kspace) ** -0.5)
    maps = _compute_maps(get_center(calibration / peak, size))
    # The phase reference is coil 0, which is discontinuous where that coil has no signal. Use the principal coil.
    samples = calibration.reshape(len(kspace), -1) / peak
    principal_coil = np.tensordot(np.linalg.eigh(samples @ samples.conj().T)[1][:, -1].conj(), maps, 1)
    return (maps * np.exp(-1j * np.angle(principal_coil))).astype(np.complex64)


def _compute_maps(calibration: np.ndarray) -> np.ndarray:
    return _find_dominant_eigenvectors(_compute_covariances(_compute_kernels(calibration)))


def _compute_kernels(calibration: np.ndarray) -> np.ndarray:
    """Return (kernels, coils, KERNEL_SIZE, KERNEL_SIZE): a basis of the signal in the windows of `calibration`."""
    windows = sliding_window_view(calibration, (KERNEL_SIZE, KERNEL_SIZE), axis=(1, 2)).transpose(1, 2, 0, 3, 4)
    _, values, vectors = np.linalg.svd(windows.reshape(-1, len(calibration) * KERNEL_SIZE**2), full_matrices=False)
    return vectors[values > MIN_SINGULAR_VALUE * values.max()].reshape(-1, *windows.shape[2:])


def _transform_kernels(kernels: np.ndarray) -> np.ndarray:
    """Zero-pad to the maps' size and apply the inverse FFT, axis by axis, so that no row of zeros is transformed."""
    indices = np.arange(KERNEL_SIZE) - KERNEL_SIZE // 2
    for _ in range(2):
        padded = np.zeros((*kernels.shape[:-1], COIL_MAP_SIZE), np.complex64)
        padded[..., indices] = kernels
        kernels = np.fft.ifft(padded, norm="ortho").swapaxes(-1, -2)
    return kernels.swapaxes(-1, -2).reshape(*kernels.shape[:2], -1)


def _compute_covariances(kernels: np.ndarray) -> np.ndarray:
    """Return (pixels, coils, coils): the sum of g gᴴ over the kernels' images g. Pixels are in FFT order, by column."""
    coil_count = kernels.shape[1]
    real, imaginary = np.zeros((2, coil_count, coil_count, COIL_MAP_SIZE**2), np.float32)
    batch_size = max(1, KERNEL_BATCH_VALUES // (coil_count * COIL_MAP_SIZE**2))
    for start in range(0, len(kernels), batch_size):
        images = _transform_kernels(kernels[start : start + batch_size])
        for a, b in zip(np.ascontiguousarray(images.real), np.ascontiguousarray(images.imag), strict=True):
            for i in range(coil_count):  # the upper triangle. A complex product would be fused, and round differently
                real[i, i:] += a[i] * a[i:] + b[i] * b[i:]
                imaginary[i, i + 1 :] += b[i] * a[i + 1 :] - a[i] * b[i + 1 :]
    upper = np.ascontiguousarray((real + np.complex64(1j) * imaginary).transpose(2, 0, 1))
    return (upper + np.triu(upper, 1).conj().swapaxes(1, 2)) * (COIL_MAP_SIZE**2 / KERNEL_SIZE**2)


def _find_dominant_eigenvectors(covariances: np.ndarray) -> np.ndarray:
    """Run the power method at all pixels at once. Return centered maps in which coil 0 is real."""
    vectors = np.ones((*covariances.shape[:2], 1), np.complex64)
    with np.errstate(invalid="ignore", divide="ignore"):
        for _ in range(POWER_ITERATION_COUNT):
            vectors = covariances @ vectors
            vectors /= np.sum(np.abs(vectors) ** 2, axis=1, keepdims=True) ** 0.5
        maps = np.fft.fftshift(vectors.reshape(COIL_MAP_SIZE, COIL_MAP_SIZE, -1), (0, 1)).T
        maps *= np.conj(maps[0] / np.abs(maps[0]))
    return np.nan_to_num(maps)

"""The dimensions of an inverse problem and the limits on them, from its settings. Planning uses this without torch."""

import math

from core.config.keys import DRAWN_MASKS
from core.config.settings import Settings
from core.data import matrices
from core.utils.shape import COLOR

MAX_LINEAR_UNKNOWNS, MAX_LINEAR_MEASUREMENTS = 128**2, 8192
LINEAR_LIMITS = f"channels × height × width ≤ {MAX_LINEAR_UNKNOWNS} and at most {MAX_LINEAR_MEASUREMENTS} measurements"
MAX_PCA_UNKNOWNS, MAX_LEARNED_ENTRIES = 4096, 2**26
MAX_RESIDENT_BYTES = 2**32  # of patches and measurements; larger datasets are streamed from disk


def get_coil_count(settings: Settings) -> int:
    return settings.coils if isinstance(settings.coils, int) else settings.maps_shape[1] if settings.coils else 1


def get_measurement_count(settings: Settings) -> int:
    """Return m, the number of real measurements per patch, summed over channels or coils."""
    shape, is_fourier = settings.shape, settings.matrix == "fourier"
    if settings.mask:
        row_count = round(settings.rate * shape.pixel_count) * (2 if is_fourier else 1)
    else:
        row_count = matrices.count_rows(settings.matrix, shape, settings.rate)
    return row_count * (get_coil_count(settings) if is_fourier and shape.channels != COLOR else shape.channels)


def can_fit_linear(settings: Settings) -> bool:
    """Return whether the linear estimate's m×m and m×n matrices are small enough to allocate."""
    if settings.mask in DRAWN_MASKS or settings.has_scans:
        return False
    return settings.shape.n <= MAX_LINEAR_UNKNOWNS and get_measurement_count(settings) <= MAX_LINEAR_MEASUREMENTS


def estimate_linear_fit_bytes(settings: Settings) -> int:
    """Return the peak size of the linear fit: in fp64, four m×m matrices and two m×n ones; and the fp32 result."""
    m, n = get_measurement_count(settings), settings.shape.n
    return 32 * m * m + 20 * m * n if can_fit_linear(settings) else 0


def estimate_linear_fit_flops(settings: Settings, n_train: int) -> float:
    """Return the FLOPs of the linear fit, nearly all in fp64: the moments, about four trial weights, and the solve."""
    m, n = get_measurement_count(settings), settings.shape.n
    trial_flops = m**3 / 3 + 512 * (2 * m * m + 4 * m * n)
    return n_train * m * (4 * n + m) + 3 * m * m * n + 5 * trial_flops if can_fit_linear(settings) else 0


def estimate_data_bytes(settings: Settings, patch_count: int) -> int:
    """Return the fp32 size of the patches, their measurements and any per-image coil maps."""
    map_values = 2 * math.prod(settings.maps_shape[1:]) if settings.maps_shape[0] > 1 else 0
    return 4 * patch_count * (settings.shape.n + get_measurement_count(settings) + map_values)


def needs_streaming(settings: Settings, patch_count: int) -> bool:
    return settings.has_scans or estimate_data_bytes(settings, patch_count) > MAX_RESIDENT_BYTES

"""Compare the CPU time and the result of our ESPIRiT with SigPy's. Usage: python benchmarks/coil_maps.py"""

import time
from functools import partial
from unittest import mock

import numpy as np
from sigpy.mri.app import EspiritCalib
from skimage.data import shepp_logan_phantom
from threadpoolctl import threadpool_limits

from core.data import espirit
from core.data.coils import simulate_coil_maps

REPEAT_COUNT = 3


def run_sigpy(calibration):
    padding = (espirit.COIL_MAP_SIZE - (size := calibration.shape[1])) // 2
    padded = np.pad(calibration, ((0, 0), (padding, padding), (padding, padding)))
    return EspiritCalib(padded, size, crop=0, max_iter=espirit.POWER_ITERATION_COUNT, show_pbar=False).run()


def measure_cpu_time(function):
    """Return the least CPU time of REPEAT_COUNT calls, and the result."""
    times = []
    for _ in range(REPEAT_COUNT):
        start, result = time.process_time(), function()
        times.append(time.process_time() - start)
    return min(times), result


if __name__ == "__main__":
    image = shepp_logan_phantom()
    for coil_count in (4, 8, 15):
        kspace = espirit.centered_fft(image * simulate_coil_maps(coil_count, *image.shape))
        estimate = partial(espirit.estimate_coil_maps, kspace)
        with threadpool_limits(1, "blas"):
            seconds, maps = measure_cpu_time(estimate)
            with mock.patch.object(espirit, "_compute_maps", run_sigpy):
                sigpy_seconds, sigpy_maps = measure_cpu_time(estimate)
        difference = np.abs(maps - sigpy_maps).max()
        print(f"{coil_count} coils: {seconds:.3f} s, {sigpy_seconds / seconds:.1f}× as fast, difference {difference:g}")

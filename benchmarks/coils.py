"""Time multi-coil MRI's AᵀAx on a batch against SigPy's SENSE, on one CPU thread.

python benchmarks/coils.py
"""

from functools import partial

import numpy as np
import sigpy.mri
import torch

from core.data.coils import simulate_coil_maps
from core.data.matrices import build_fourier_mask
from core.measurement.operators.mri import build_multicoil_operator
from core.training.timing import measure_call_seconds
from core.utils.hardware import reuse_freed_memory
from core.utils.shape import Shape

SIZES = [(64, 64, 8, 16), (230, 180, 8, 8), (256, 256, 8, 8), (320, 320, 15, 4)]  # height, width, coils, batch


def compare_with_sigpy(height: int, width: int, coil_count: int, batch_size: int, has_lines: bool) -> None:
    shape, maps = Shape(2, height, width), simulate_coil_maps(coil_count, height, width)
    mask = build_fourier_mask(shape, 0.25) if has_lines else np.random.default_rng(0).random((height, width)) < 0.25
    operator = build_multicoil_operator(shape, mask, maps)
    sense = sigpy.mri.linop.Sense(maps, weights=np.fft.fftshift(mask).astype(np.float32))
    rows = torch.randn(batch_size, shape.n)
    images = torch.complex(*rows.chunk(2, dim=1)).view(batch_size, height, width).numpy()

    def apply_sigpy() -> np.ndarray:
        return np.stack([sense.N(image) for image in images])

    measure_seconds = partial(measure_call_seconds, device=torch.device("cpu"))
    sigpy_seconds, expected = measure_seconds(apply_sigpy), apply_sigpy().ravel()
    sampling = "lines" if has_lines else "points"
    print(f"{batch_size} of {height}×{width}, {coil_count} coils, {sampling}: {1000 * sigpy_seconds:.0f} ms")
    variants = {"A, then Aᵀ": lambda: operator.adjoint(operator(rows)), "AᵀA": lambda: operator.apply_normal(rows)}
    for name, apply in variants.items():
        actual = torch.complex(*apply().chunk(2, dim=1)).numpy().ravel()
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        print(f"  {name}: {sigpy_seconds / measure_seconds(apply):.1f}× as fast, relative error {error:.0e}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    reuse_freed_memory()  # the allocator setting of a worker, for both implementations
    for has_lines in (True, False):
        for size in SIZES:
            compare_with_sigpy(*size, has_lines)

"""Compare the CPU time and memory of the Radon transform with a sparse matrix and with libraries, on one thread.

python benchmarks/radon.py

torchskradon and deepinv are included if they are installed. Each measurement runs in its own process, on Linux.
"""

import multiprocessing
import resource
import runpy
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import skimage.transform
import torch
from scipy import sparse
from torch import Tensor

from core.config.ct_geometry import count_detectors
from core.measurement.operators import Sparse
from core.measurement.operators.radon import ParallelBeam
from core.utils.hardware import reuse_freed_memory

# The size, the view count, and the views that a competitor is measured on. Its time is then scaled to all views.
GEOMETRIES = [(128, 30, 30), (362, 1000, 40)]
MIN_SECONDS = 0.3

Transform = Callable[[Any], Any]
Projector = tuple[Transform, Transform]  # from a (size, size) tensor to a sinogram, and back


def build_ours(size: int, view_count: int) -> Projector:
    operator = ParallelBeam(size, view_count)
    return lambda image: operator(image.view(1, -1)), operator.adjoint


def build_sparse(size: int, view_count: int) -> Projector:
    """Build the same operator as two CSR matrices, A and Aᵀ."""
    detector_count, pixels, views = count_detectors(size), np.arange(size**2), []
    y, x = np.array(np.divmod(pixels, size)) - (size - 1) / 2
    for angle in np.linspace(0, np.pi, view_count, endpoint=False):
        detector, fraction = np.divmod(x * np.cos(angle) - y * np.sin(angle) + (detector_count - 1) / 2, 1)
        fraction = np.clip((fraction - 0.5) / max(abs(np.cos(angle)), abs(np.sin(angle))) + 0.5, 0, 1)
        indices = np.r_[detector, detector + 1].astype(int), np.tile(pixels, 2)
        views.append(sparse.csr_array((np.r_[1 - fraction, fraction], indices), shape=(detector_count, size**2)))
    operator = Sparse(sparse.vstack(views, format="csr"), size)
    return lambda image: operator(image.view(1, -1)), operator.adjoint


def build_skimage(size: int, view_count: int) -> Projector:
    options = {"theta": np.linspace(0, 180, view_count, endpoint=False), "circle": False}
    backproject = partial(skimage.transform.iradon, output_size=size, filter_name=None, **options)
    return lambda image: skimage.transform.radon(image.numpy(), **options), backproject


def build_torchskradon(size: int, view_count: int) -> Projector:
    library = import_module("torchskradon.functional")
    options = {"theta": torch.arange(view_count) * 180 / view_count, "circle": False}
    backproject = partial(library.skiradon, output_size=size, filter_name=None, **options)
    return lambda image: library.skradon(image[None, None], **options), backproject


def build_deepinv(size: int, view_count: int) -> Projector:
    """Load only the module behind `Tomography`, since the package also needs torchvision and torchmetrics."""
    package = find_spec("deepinv")
    assert package and package.origin
    library = runpy.run_path(str(Path(package.origin).parent / "physics/functional/radon.py"))
    options = {"in_size": size, "theta": torch.arange(view_count) * 180 / view_count, "circle": False}
    project, backproject = library["Radon"](**options), library["IRadon"](**options, use_filter=False)
    return lambda image: project(image[None, None]), partial(backproject, filtering=False)


BUILDERS = {
    "ablator": build_ours, "sparse matrix": build_sparse, "scikit-image": build_skimage,
    "torchskradon": build_torchskradon, "deepinv": build_deepinv,
}  # fmt: skip


def measure_cpu_seconds(transform: Transform, argument: Tensor) -> float:
    """Return the least CPU time of a call."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < MIN_SECONDS:
        start = time.process_time()
        transform(argument)
        times.append(time.process_time() - start)
    return min(times)


def measure_projector(name: str, size: int, view_count: int) -> tuple[float, float, float]:
    """Return the seconds of a projection and of a backprojection, and the bytes that they add to the peak memory."""
    torch.set_num_threads(1)
    reuse_freed_memory()  # the allocator setting of a worker, for every implementation
    project, backproject = BUILDERS[name](8, 4)  # loads the library's code
    backproject(project(torch.rand(8, 8)))
    initial_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    (project, backproject), image = BUILDERS[name](size, view_count), torch.rand(size, size)
    seconds = measure_cpu_seconds(project, image), measure_cpu_seconds(backproject, project(image))
    return *seconds, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_kib)


def compare_projectors(size: int, view_count: int, competitor_view_count: int) -> None:
    print(f"{size}×{size}, {view_count} views")
    for name in (name for name in BUILDERS if name not in ("torchskradon", "deepinv") or find_spec(name)):
        count = view_count if name == "ablator" else competitor_view_count
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            *seconds, peak_bytes = pool.submit(measure_projector, name, size, count).result()
        forward_ms, adjoint_ms = (1000 * value * view_count / count for value in seconds)
        if name == "ablator":
            reference_ms = forward_ms + adjoint_ms
        ratio, memory = (forward_ms + adjoint_ms) / reference_ms, f"{peak_bytes / 1e6:.0f} MB with {count} views"
        print(f"  {name:14} A {forward_ms:.1f} ms, Aᵀ {adjoint_ms:.1f} ms, {ratio:.1f}× the time; {memory}", flush=True)


if __name__ == "__main__":
    for geometry in GEOMETRIES:
        compare_projectors(*geometry)

"""Measure `plan`'s time and a run's peak memory on synthetic volumes with the slice size of fastMRI's knees.

    python benchmarks/scans.py DIRECTORY [VOLUMES [SLICES]]

It measures VOLUMES volumes and ten times as many. Each slice of 15 × 640 × 368 takes 28 MB of disk.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import torch
from scipy.ndimage import zoom

import ablator
from core.config.settings import Settings
from core.data.coils import simulate_coil_maps
from core.data.espirit import centered_fft
from core.evaluation import score
from core.problem import ScanProblem
from core.training import train

KEYS = {"matrix": "fourier", "algorithm": "pgd", "steps": 1, "layers": 0, "channels": 2, "batch_size": 1, "epochs": 1}


def write_volumes(directory: Path, indices: range, slice_count: int) -> None:
    maps = simulate_coil_maps(15, 640, 368)
    directory.mkdir(parents=True, exist_ok=True)
    for index in indices:
        image = zoom(np.random.default_rng(index).random((40, 23), np.float32), 16, order=1)
        kspace = centered_fft(image * maps) + np.float32(1e-6)
        with h5py.File(directory / f"file{index}.h5", "w") as file:
            file["kspace"] = np.broadcast_to(kspace, (slice_count, *kspace.shape))
            file["reconstruction_rss"] = np.broadcast_to(image[160:480, 24:344], (slice_count, 320, 320))
            file["ismrmrd_header"] = "<ismrmrdHeader/>"
            file.attrs.update(max=image.max(), patient_id=str(index))


def measure_training(directory: Path) -> None:
    """Train for an epoch, validate and test, and print the CPU time of a slice and the peak resident memory."""
    settings = Settings(**KEYS, protocol="fastmri", acceleration=4, size=320, data=str(directory / "knee"))
    problem, start = ScanProblem(settings), time.process_time()
    score(train(settings, problem), problem.test)
    seconds = (time.process_time() - start) / sum(scan.slice_count for scan in problem.scan_set.scans)
    print(f"{seconds:.2f} s a slice, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000:.0f} MB")


def measure_scaling(directory: Path, volume_count: int = 4, slice_count: int = 2) -> None:
    grid = directory / "grid.toml"
    for indices in (range(volume_count), range(volume_count, 10 * volume_count)):
        write_volumes(directory / "knee", indices, slice_count)
        grid.write_text(
            "[grid]\n" + "".join(f"{key} = {value!r}\n" for key, value in (KEYS | {"data": "knee"}).items())
        )
        start = time.process_time()
        ablator.Study.preview(grid, db=directory / "results.db")
        print(f"{indices.stop} volumes: plan {time.process_time() - start:.2f} CPU-seconds; training", flush=True)
        subprocess.run([sys.executable, __file__, "--train", str(directory)], check=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "--train":
        measure_training(Path(sys.argv[2]))
    else:
        measure_scaling(Path(sys.argv[1]), *map(int, sys.argv[2:]))

"""Train on simulated scans, and evaluate the network on held-out k-space samples of a real scan.

    python benchmarks/real_scan.py KSPACE.npy BRAINS DIRECTORY

KSPACE is centered, of shape (coils, height, width), and 0 if unsampled. BRAINS is a directory of magnitude images.
The study and the reconstructions (scan.png) are written to DIRECTORY.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import ablator
from core.data.espirit import MAX_CALIBRATION_SIZE, centered_fft, estimate_coil_maps
from core.measurement.operators.mri import build_multicoil_operator, resize_maps
from core.measurement.operators.solvers import solve_cg
from core.utils.shape import Shape

DESIGN = {
    "matrix": "fourier", "phase": "simulated", "crop": "whole", "subject": r"(.*)\d\D*[.\]]", "sigma": 0.01,
    "algorithm": "admm", "steps": 5, "projector": "gated", "layers": 4, "channels": 32, "omega": 0.3,
    "updates": 120, "batch_size": 1,
}  # fmt: skip
RIDGE_WEIGHTS = 10 ** np.arange(-3.5, 0, 0.25)


def select_held_out(sampled: np.ndarray) -> np.ndarray:
    """Select a tenth of the samples, excluding the calibration region of the coil maps."""
    candidates = sampled.copy()
    top, left = (size // 2 - MAX_CALIBRATION_SIZE // 2 for size in sampled.shape)
    candidates[top : top + MAX_CALIBRATION_SIZE, left : left + MAX_CALIBRATION_SIZE] = False
    indices = np.random.default_rng(0).choice(np.flatnonzero(candidates), sampled.sum() // 10, replace=False)
    return np.isin(np.arange(sampled.size), indices).reshape(sampled.shape)


def main(kspace_file: Path, brain_directory: Path, directory: Path) -> None:
    kspace, db = np.load(kspace_file), directory / "results.db"
    held_out = select_held_out(kspace.any(0))
    mask, shape = kspace.any(0) & ~held_out, Shape(2, *held_out.shape)
    directory.mkdir(exist_ok=True)
    np.save(directory / "mask.npy", mask)
    np.save(directory / "kspace.npy", kspace * mask)
    keys = {"data": brain_directory, "mask": directory / "mask.npy", "coils": len(kspace)}
    study = ablator.Study.plan(DESIGN | keys, db=db)
    study.run()
    result = ablator.reconstruct(study.results().run_id[0], directory / "kspace.npy", directory / "network", db=db)
    assert not isinstance(result, list)

    maps = resize_maps(torch.from_numpy(estimate_coil_maps(kspace, mask))[None], shape)[0].numpy()
    operator = build_multicoil_operator(shape, np.fft.ifftshift(mask), maps)
    zero_filled = (centered_fft(kspace * mask, inverse=True) * maps.conj()).sum(0)
    backprojection = torch.tensor(np.stack([zero_filled.real, zero_filled.imag]), dtype=torch.float32).view(1, -1)

    def solve_sense(weight: float) -> np.ndarray:
        real, imaginary = solve_cg(operator.apply_normal, backprojection, weight, 60).view(shape).numpy()
        return (1 + weight) * (real + 1j * imaginary)

    def compute_error(image: np.ndarray) -> float:
        residual = (centered_fft(image * maps) - kspace)[:, held_out]
        return float(np.linalg.norm(residual) / np.linalg.norm(kspace[:, held_out]))

    # CG-SENSE's ridge weight is tuned on the evaluation samples, which biases the comparison in its favor.
    images = {"zero filling": zero_filled, "CG-SENSE": min(map(solve_sense, RIDGE_WEIGHTS), key=compute_error)}
    images["network"] = np.load(result.result_file)
    for name, image in images.items():
        print(f"{name}: {compute_error(image):.1%} relative error on {held_out.sum()} held-out samples")
    montage = np.abs(np.hstack(list(images.values())))
    pixels = (255 * montage / np.quantile(montage, 0.999)).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(directory / "scan.png")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

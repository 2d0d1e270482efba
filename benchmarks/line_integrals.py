"""Score the networks of the `ct` grid on sinograms that their own projector did not compute.

    ablator run ct && python benchmarks/line_integrals.py [--db results.db]

The reference sinograms are line integrals of the bilinearly interpolated test images, by quadrature.
"""

import argparse
import math
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import ablator
from core.data.ellipses import SPLIT_SEEDS, generate_phantoms
from core.evaluation.metrics import compute_psnr_db

IMAGE_COUNT, SAMPLES_PER_PIXEL = 30, 3


def integrate_lines(images: Tensor, angles: np.ndarray, detector_count: int) -> Tensor:
    """Map square `images` (count, side, side) to (count, views, detectors), in pixel units."""
    detectors = torch.arange(detector_count)[:, None] - (detector_count - 1) / 2
    depths = (torch.arange(detector_count * SAMPLES_PER_PIXEL) + 0.5) / SAMPLES_PER_PIXEL - detector_count / 2
    views = []
    for cos, sin in ((math.cos(angle), math.sin(angle)) for angle in angles):
        points = torch.stack([detectors * cos + depths * sin, depths * cos - detectors * sin], -1)
        samples = functional.grid_sample(images[None], points[None] * 2 / images.shape[-1], align_corners=False)
        views.append(samples[0].sum(-1) / SAMPLES_PER_PIXEL)
    return torch.stack(views, 1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", default="results.db")
    db = parser.parse_args().db
    print("| sigma | Largest error of a view | PSNR on radon's sinograms | On line integrals |\n|---|---|---|---|")
    for run_id in ablator.Study("ct", db=db).results().run_id:
        network = ablator.load(run_id, db=db)
        settings, operator = network.settings, network.operator
        phantoms = generate_phantoms(SPLIT_SEEDS[-1], settings.size, settings.size)
        images = torch.from_numpy(np.stack(list(islice(phantoms, IMAGE_COUNT))))
        angles = (np.arange(settings.views) + settings.arguments["matrix.offset"]) * np.pi / settings.views
        reference = integrate_lines(images, angles, operator.raw.detector_count) / operator.scale
        own = operator(x := images.flatten(1)).view_as(reference)
        errors = (own - reference).norm(dim=(0, 2)) / reference.norm(dim=(0, 2))
        noise = torch.randn(own.shape, generator=torch.Generator().manual_seed(0))
        noise *= settings.sigma * own.abs().mean((1, 2), keepdim=True)
        scores = [compute_psnr_db(network((y + noise).flatten(1)).flatten(1), x).mean() for y in (own, reference)]
        print(f"| {settings.sigma:g} | {errors.max():.2%} | {scores[0]:.2f} | {scores[1]:.2f} |")


if __name__ == "__main__":
    main()

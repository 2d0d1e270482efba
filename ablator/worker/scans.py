"""The parts of a run and of an evaluation that differ for measured scans: baselines by slice, and example images."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ablator.schema.records import Spec
from ablator.storage.atomic_files import open_atomic
from ablator.storage.workspace import Workspace, require_cached_input
from core.data.scans import ScanSet
from core.data.splits import TEST
from core.evaluation.baselines import build_baseline
from core.evaluation.volume_scores import SliceMethod, reconstruct_volumes
from core.measurement.scan_problem import ScanProblem
from core.measurement.scan_slices import MeasuredSlice
from core.utils.blocks import SINGLE_BLOCK
from core.utils.rng import use_seed


def select_test_scans(workspace: Workspace, spec: Spec, problem: ScanProblem) -> ScanProblem:
    """Return `problem` with the volumes that the evaluation `spec` scores as its test split."""
    scans = problem.scan_set.select_split(TEST)
    if name := spec["sources"].get("images"):
        scans = list(ScanSet.load(require_cached_input(workspace.get_source_path(name)), workspace.root).scans)
    index = spec["method"].get("only")
    return problem.with_test_scans(scans if index is None else [scans[index]])


def build_slice_baseline(name: str, problem: ScanProblem) -> tuple[SliceMethod, float | None]:
    """Return the baseline and its tuned weight. `adjoint` and `linear` are the zero-filled root sum of squares."""
    if name in ("adjoint", "linear"):
        return lambda measured: measured.zero_filled[None], None
    weight = build_baseline(name, problem, problem.operator)[1]

    def reconstruct_slice(measured: MeasuredSlice) -> Tensor:
        solve = build_baseline(name, problem, measured.operator, weight)[0]
        return measured.compute_output(solve(measured.y, SINGLE_BLOCK))

    return reconstruct_slice, weight


def save_middle_slice(workspace: Workspace, spec: Spec, problem: ScanProblem, method: SliceMethod) -> None:
    """Save the first test volume's middle slice for a figure."""
    estimates, target = next(reconstruct_volumes(lambda measured: method(measured)[-1:], problem.get_split("test")))
    truth, estimate = (images[len(target) // 2].cpu().numpy() for images in (target, estimates[0]))
    with open_atomic(workspace.get_run(spec["id"]).images_file) as file:
        np.savez(file, truth=truth, estimate=estimate)


def collect_examples(
    problem: ScanProblem, split: str, count: int, reconstruct: Callable[[MeasuredSlice], Tensor] | None = None
) -> dict[str, Any]:
    """Return the "truth", "linear" and "estimate" of up to `count` slices, cropped or padded to the run's size."""
    rows = []
    with torch.no_grad(), use_seed(0, problem.device):
        for measured in problem.get_split(split).sample_slices(count):
            images = torch.stack([measured.target, measured.zero_filled])
            images = torch.cat([images, reconstruct(measured)[-1:]]) if reconstruct else images
            height, width = (
                expected - actual for expected, actual in zip(problem.shape[1:], images.shape[1:], strict=True)
            )
            padding = width // 2, width - width // 2, height // 2, height - height // 2
            rows.append(functional.pad(images / measured.target.max(), padding))
    return dict(zip(("truth", "linear", "estimate"), torch.stack(rows, dim=1).cpu().numpy(), strict=False))

"""Scoring a trained run on the test split, and writing its weights, scores and result."""

import copy
import math
import traceback
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ablator.schema.records import CurvePoint, Epoch, Result, Spec, State, TestGroups
from ablator.storage.atomic_files import open_atomic, retry_on_stale_handle
from ablator.storage.directories import RunDirectory
from ablator.worker.checkpoints import save_weights
from ablator.worker.scans import collect_examples
from core.evaluation.scoring import bind_scan_network, measure_costs, score
from core.inference.tiled_inference import to_display_array
from core.measurement.operators.trainable import TrainableOperator, compute_rows
from core.measurement.problem import Problem
from core.measurement.scan_problem import ScanProblem
from core.models.backends import ExecutionOptions
from core.models.unrolled import Unrolled
from core.training import Trainer
from core.utils.errors import InputError
from core.utils.interleaving import release_turn
from core.utils.rng import use_seed

SAMPLE_COUNT = 4  # example reconstructions in scores.npz
MATRIX_ROW_COUNT = 32  # of a learned operator, in scores.npz


def write_result(
    directory: RunDirectory,
    spec: Spec,
    trainer: Trainer,
    device_name: str,
    is_device_shared: bool = False,
    divergence: str | None = None,
) -> Result:
    """Score the best epoch and write the run's files. result.json is written last, as it marks the run finished."""
    network = trainer.load_best_network() if trainer.best_epoch else None
    problem = _select_baseline_problem(trainer.follow_operator() if network else trainer.problem)
    scores: Any = {
        "linear_psnr_db": problem.baseline_psnr_db,
        "linear_kind": "mmse" if problem.has_linear_estimate else "adjoint",
        "train_seconds": trainer.seconds,
        "device": device_name,
        "trained_in": " and ".join(trainer.precisions),
        "device_kind": trainer.device.type,
    }
    note, history = "no epoch had a finite loss and validation error", serialize_history(trainer)
    result = Result(spec=spec, state=State.DIVERGED, note=note, scores=scores, curve=[], history=history)
    if network and (best := trainer.best_epoch):
        step_scores = vars(score(network, problem.test, options=trainer.test_options))
        curve = build_curve(step_scores)
        if all(math.isfinite(value) for point in curve for value in point.values()):
            directory.lease.renew()
            _write_arrays(directory, network, problem, trainer.test_options, step_scores)
            scores |= {name: curve[-1][name] for name in step_scores}
            scores |= {"val_psnr_db": best["val_psnr_db"], "best_epoch": best["epoch"]}
            try:
                scores |= measure_costs(network, problem.test, is_device_shared)
            except Exception:  # a plugin whose cost cannot be measured must not lose its trained run
                traceback.print_exc()
            if (groups := problem.patches.test_groups) is not None:  # patch files of early releases have no groups
                result["test_groups"] = average_by_group(step_scores["psnr_db"][-1].numpy(), groups)
            note = f"the loss became non-finite in epoch {len(trainer.history)}; kept epoch {best['epoch']}"
            result |= {"state": State.DONE, "note": note if trainer.has_diverged else None, "curve": curve}
        else:
            result["note"] = "the test error is not finite"
    if divergence:
        result["note"] = "\n".join(filter(None, [result["note"], divergence]))
    directory.lease.renew()
    if directory.read_result() is None:  # a run that is retrained for its weights keeps its existing scores
        directory.write_result(result)
    return result


def _select_baseline_problem(problem: Problem) -> Problem:
    """Return `problem`, or a copy whose baseline is Aᵀy if memory is short: that must not lose a trained run."""
    try:
        if problem.has_linear_estimate:
            _ = problem.linear_estimate
    except InputError as error:
        print(f"the baseline is Aᵀy, because {error}", flush=True)
        (problem := copy.copy(problem)).has_linear_estimate = False
    return problem


def serialize_history(trainer: Trainer) -> list[Epoch]:
    """Return the epochs and the validation points between them, whose `epoch` is fractional."""
    epochs = sorted(cast(list[dict[str, float]], trainer.history) + trainer.interim.records, key=lambda e: e["epoch"])
    return [cast(Epoch, {name: v if math.isfinite(v) else None for name, v in epoch.items()}) for epoch in epochs]


def build_curve(step_scores: dict[str, Tensor]) -> list[CurvePoint]:
    """Average each metric's (steps, images) tensor over the images."""
    means = {name: values.double().mean(1).tolist() for name, values in step_scores.items()}
    return [{"step": i + 1} | {name: means[name][i] for name in means} for i in range(len(means["mse"]))]


def average_by_group(psnr_db: np.ndarray, groups: np.ndarray) -> TestGroups:
    numbers, inverse_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    means = np.bincount(inverse_indices, weights=psnr_db) / sizes
    return TestGroups(numbers=numbers.tolist(), sizes=sizes.tolist(), psnr_db=means.round(4).tolist())


def _reconstruct_examples(network: Unrolled, problem: Problem, options: ExecutionOptions) -> dict[str, Any]:
    block_grid = network.block_grid
    indices_by_crop = np.arange(len(problem.test.x)).reshape(-1, math.prod(block_grid))
    indices = indices_by_crop[np.unique(np.linspace(0, len(indices_by_crop) - 1, SAMPLE_COUNT).astype(int))].ravel()
    x, y = (values[indices] for values in problem.test)
    with torch.no_grad(), use_seed(0, problem.device):
        samples = {"truth": x, "linear": problem.apply_baseline(y)}
        samples["estimate"] = network.compute_iterates(y, block_grid, options)[-1]
    return {name: to_display_array(network.to_images(s, block_grid)) for name, s in samples.items()}


@retry_on_stale_handle
def _write_arrays(
    directory: RunDirectory,
    network: Unrolled,
    problem: Problem,
    options: ExecutionOptions,
    step_scores: dict[str, Tensor],
) -> None:
    """Write the weights, and scores.npz: the scores per step and patch, and evenly spaced example reconstructions."""
    save_weights(network.state_dict(), directory.weights_file)
    if isinstance(problem, ScanProblem):
        arrays = collect_examples(problem, "test", SAMPLE_COUNT, bind_scan_network(network, options))
    else:
        arrays = _reconstruct_examples(network, problem, options)
    arrays |= {name: values.numpy() for name, values in step_scores.items()}
    if isinstance(network.operator, TrainableOperator):
        rows = compute_rows(network.operator, problem.device, MATRIX_ROW_COUNT)
        arrays["matrix_rows"] = to_display_array(rows.unflatten(1, problem.shape))
    with release_turn(), open_atomic(directory.scores_file) as file:
        np.savez(file, **arrays)

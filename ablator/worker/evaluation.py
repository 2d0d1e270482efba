"""Evaluation of a problem, or of a trained run or a baseline on whole images or on the test patches."""

import itertools
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ablator.schema.records import NETWORK, CurvePoint, Result, Spec, State
from ablator.storage.atomic_files import open_atomic
from ablator.storage.workspace import Workspace
from ablator.worker import frozen_inputs, scans
from ablator.worker.measured_images import MeasuredImages, load_measured_images
from ablator.worker.results import average_by_group, build_curve
from core.config.registry import METRICS
from core.evaluation import baselines, metrics
from core.evaluation.metrics import EXTRA_METRIC_KEY, ExtraMetric
from core.evaluation.plugins import PluginMetric
from core.evaluation.scoring import bind_scan_network, iterate_estimates, score, score_batches
from core.evaluation.volume_scores import SliceMethod, score_volumes
from core.inference.tiled_inference import (
    reconstruct_image,
    to_display_array,
)
from core.measurement.operators import Operator
from core.measurement.problem import Problem
from core.measurement.scan_problem import ScanProblem
from core.models.backends import FUSED_OPTIONS
from core.utils import hardware
from core.utils.blocks import SINGLE_BLOCK, BlockGrid
from core.utils.errors import InputError
from core.utils.psnr import convert_mse_to_psnr
from core.utils.shape import Shape


class _ImageScores(NamedTuple):
    names: list[Any]  # image names, or patch indices
    groups: np.ndarray | None
    by_metric: dict[str, Tensor]  # one value per image
    curve: list[CurvePoint]


_Reconstruct = Callable[[Tensor, BlockGrid], Tensor]


def evaluate_problem(workspace: Workspace, spec: Spec, device: torch.device) -> Result:
    """Compute the metrics that need no training. An infinite value, such as the SNR at sigma = 0, becomes None."""
    settings = frozen_inputs.get_frozen_settings(workspace, spec)
    with frozen_inputs.plugin_context(workspace, spec):
        problem = frozen_inputs.load_problem(workspace, spec, settings, device)
        noiseless_y, noise_std = problem.measure_without_noise(problem.patches.test), problem.noise_std
    scores: Any = {}
    for name in (name for name, metric in METRICS.items() if not metric.needs_training):
        if math.isnan(value := METRICS.load(name)(noiseless_y, noise_std)):
            raise InputError(f"{name} is undefined: every test patch of data = {spec['settings']['data']} is black")
        scores[name] = value if math.isfinite(value) else None
    return Result(spec=spec, state=State.DONE, note=None, scores=scores, curve=[], history=[])


def evaluate_run(workspace: Workspace, spec: Spec, device: torch.device) -> Result:
    """Score `spec["method"]`. The result is DIVERGED if the run diverged or a score is not finite."""
    method, run_spec = spec["method"], None
    result = Result(spec=spec, state=State.DIVERGED, note=None, scores={}, curve=[], history=[])
    if "run" in method:
        if not (run_result := workspace.get_run(method["run"]).read_result()):
            raise InputError(f"run {method['run']} has no result to test; `ablator retry` reruns it and its tests")
        if run_result["state"] == State.DIVERGED:
            return result
        run_settings = frozen_inputs.get_frozen_settings(workspace, run_spec := run_result["spec"])

    hardware.prepare_device(device)
    settings, has_images = frozen_inputs.get_frozen_settings(workspace, spec), "images" in spec["sources"]
    # The run's `blocks` determines the order of the test patches, but does not affect whole images.
    blocks = run_spec["settings"]["blocks"] if run_spec and not has_images else 1
    with frozen_inputs.plugin_context(workspace, spec):
        problem = frozen_inputs.load_problem(workspace, spec, settings.model_copy(update={"blocks": blocks}), device)
        if run_spec and (learned := frozen_inputs.load_trained_operator(workspace, run_spec, run_settings)):
            problem = problem.with_operator(learned.to(device))
        if isinstance(problem, ScanProblem):
            problem, has_images = scans.select_test_scans(workspace, spec, problem), False
        images = load_measured_images(workspace, spec, settings, problem) if has_images else None
    scores: Any = {}
    metric = _load_plugin_metric(workspace, spec) if "metric" in method else None

    if run_spec and method["name"] == NETWORK:
        is_same_problem = frozen_inputs.get_measurement_key(run_spec) == frozen_inputs.get_measurement_key(spec)
        refit = None if is_same_problem else lambda: problem.linear_estimate
        network = frozen_inputs.load_network(workspace, run_spec, run_settings, problem.operator, refit).to(device)

        def bind_network(operator: Operator) -> _Reconstruct:
            network.operator = operator
            return partial(network.reconstruct_blocks, options=FUSED_OPTIONS)

        with frozen_inputs.plugin_context(workspace, run_spec):  # a plugin may import modules or read files lazily
            if isinstance(problem, ScanProblem):
                scored = _score_scans(workspace, spec, problem, bind_scan_network(network, FUSED_OPTIONS), metric)
            elif images:
                scored = _score_images(
                    workspace, spec, images, bind_network, network.block_grid != SINGLE_BLOCK, metric
                )
            else:
                step_scores = vars(score(network, problem.test, options=FUSED_OPTIONS, extra_metric=metric))
                final_scores = {name: values[-1] for name, values in step_scores.items()}
                scored = _label_patch_scores(problem, final_scores, [] if metric else build_curve(step_scores))
    elif isinstance(problem, ScanProblem):
        with frozen_inputs.plugin_context(workspace, spec):
            slice_method, scores["weight"] = scans.build_slice_baseline(method["name"], problem)
            scores |= {"linear_kind": "adjoint"} if method["name"] == "linear" else {}
            scored = _score_scans(workspace, spec, problem, slice_method, metric)
    else:
        with frozen_inputs.plugin_context(workspace, spec):
            build_baseline = cache(partial(baselines.build_baseline, method["name"], problem))
            baseline, scores["weight"] = build_baseline(
                operator := images.first_operator if images else problem.operator
            )
            if method["name"] == "tv":
                print(f"tuned on validation: {problem.tuned_weights['tv iterations']} iterations", flush=True)
            if method["name"] == "linear":
                is_mmse = problem.has_linear_estimate and operator.image_shape == problem.shape
                scores["linear_kind"] = "mmse" if is_mmse else "adjoint"
            if images:
                is_joint = method["name"] == "tv"
                scored = _score_images(workspace, spec, images, lambda each: build_baseline(each)[0], is_joint, metric)
            else:
                batches = iterate_estimates(lambda y: baseline(y, SINGLE_BLOCK), problem.test, problem.chunk_size)
                scored = _label_patch_scores(problem, vars(score_batches(batches, problem.shape, metric)), [])

    for name in (name for name, values in scored.by_metric.items() if not values.isfinite().all()):
        subject = f"the metric {method['metric']}" if name == EXTRA_METRIC_KEY else "the error in this test"
        return {**result, "note": f"{subject} is not finite"}
    scores |= {name: float(values.double().mean()) for name, values in scored.by_metric.items() if name in METRICS}
    columns = ([float(f"{value:.7g}") for value in values.tolist()] for values in scored.by_metric.values())
    result |= {"state": State.DONE, "scores": scores, "curve": scored.curve}
    result["images"] = list(map(list, zip(scored.names, *columns, strict=True)))
    if scored.groups is not None or metric:
        groups = np.zeros(len(scored.names), int) if scored.groups is None else scored.groups
        result["test_groups"] = average_by_group(scored.by_metric["psnr_db"].numpy(), groups)
        if metric:
            values = scored.by_metric[EXTRA_METRIC_KEY].numpy()
            result["test_groups"]["plugin_metric"] = [float(values[groups == i].mean()) for i in np.unique(groups)]
    return result


def _load_plugin_metric(workspace: Workspace, spec: Spec) -> ExtraMetric:
    """Return the metric, which runs among its own frozen files: a run's copy of its module may be another version."""
    with frozen_inputs.plugin_context(workspace, spec):
        metric = PluginMetric(spec["method"]["metric"])

    def apply_metric(estimate: Tensor, truth: Tensor, shape: Shape) -> Tensor:
        with frozen_inputs.plugin_context(workspace, spec):
            return metric(estimate, truth, shape)

    return apply_metric


def _label_patch_scores(problem: Problem, by_metric: dict[str, Tensor], curve: list[CurvePoint]) -> _ImageScores:
    """Name each test patch by its index in the dataset, which is the same for every run."""
    return _ImageScores(problem.patches.test.tolist(), problem.patches.test_groups, by_metric, curve)


def _score_scans(
    workspace: Workspace, spec: Spec, problem: ScanProblem, method: SliceMethod, extra_metric: ExtraMetric | None
) -> _ImageScores:
    """Score each test volume. For a figure there is one, whose middle slice is saved."""
    step_scores = score_volumes(method, split := problem.get_split("test"), extra_metric)
    if "only" in spec["method"]:
        scans.save_middle_slice(workspace, spec, problem, method)
    curve = build_curve(step_scores) if spec["method"]["name"] == NETWORK and not extra_metric else []
    final_scores = {name: values[-1] for name, values in step_scores.items()}
    return _ImageScores([scan.name for scan in split.scans], problem.patches.test_groups, final_scores, curve)


def _score_images(
    workspace: Workspace,
    spec: Spec,
    images: MeasuredImages,
    bind_method: Callable[[Operator], _Reconstruct],
    is_joint: bool,
    extra_metric: ExtraMetric | None,
) -> _ImageScores:
    """Score all images, or score and save the one at index `method["only"]`. `is_joint`: the blocks are coupled."""
    only_index = spec["method"].get("only")
    entries, scores, step_errors = [], [], []
    selected = itertools.islice(images.iterate_from(only_index or 0), None if only_index is None else 1)
    for entry, reference, y, operator in selected:
        estimate, mse_by_step = reconstruct_image(bind_method(operator), y, operator.image_shape, reference, is_joint)
        truth = reference.to_unit_range()
        entries.append(entry)
        scores.append(
            metrics.compute_metrics(estimate.flatten(), truth.flatten(), Shape(*estimate.shape), extra_metric)
        )
        step_errors.append(mse_by_step)
        if only_index is not None:
            with open_atomic(workspace.get_run(spec["id"]).images_file) as file:
                np.savez(file, truth=to_display_array(truth), estimate=to_display_array(estimate))
    mse = torch.stack(step_errors).T  # (steps, images)
    curve = (
        build_curve({"psnr_db": convert_mse_to_psnr(mse), "mse": mse})
        if spec["method"]["name"] == NETWORK and not extra_metric
        else []
    )
    by_metric = {name: torch.stack([image_scores[name] for image_scores in scores]) for name in scores[0]}
    return _ImageScores([e.name for e in entries], np.array([e.group for e in entries]), by_metric, curve)

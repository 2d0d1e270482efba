"""Score whole volumes as fastMRI does: each is divided by its target's maximum, and is then one sample."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from core.evaluation.metrics import EXTRA_METRIC_KEY, ExtraMetric, compute_metrics
from core.measurement.scan_problem import ScanSplit
from core.measurement.scan_slices import MeasuredSlice
from core.utils.hardware import disable_tf32
from core.utils.interleaving import wait_for_device
from core.utils.rng import use_seed
from core.utils.shape import GRAY, Shape

SliceMethod = Callable[[MeasuredSlice], Tensor]  # returns images of shape (stages, height, width)


def reconstruct_volumes(method: SliceMethod, split: ScanSplit) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each volume's estimates (stages, slices, height, width) and its target, whose maximum is 1."""
    for slices in split.iter_volumes():
        with torch.no_grad(), use_seed(0, split.device), disable_tf32():
            estimates, targets = zip(*((method(measured), measured.target) for measured in slices), strict=True)
        peak = (target := torch.stack(targets)).max()
        yield torch.stack(estimates, dim=1).div_(peak), target / peak


def compute_volume_metrics(
    estimates: Tensor, target: Tensor, extra_metric: ExtraMetric | None = None
) -> dict[str, Tensor]:
    """Return each metric, of shape (stages,). SSIM and `extra_metric`, which scores the last stage, average slices."""
    shape = Shape(GRAY, *target.shape[1:])
    by_stage = [compute_metrics(estimate.flatten(), target.flatten(), shape) for estimate in estimates]
    scores = {name: torch.stack([stage[name] for stage in by_stage]) for name in by_stage[0]}
    if extra_metric:
        scores[EXTRA_METRIC_KEY] = extra_metric(estimates[-1].flatten(1), target.flatten(1), shape).mean()[None]
    return scores


def score_volumes(method: SliceMethod, split: ScanSplit, extra_metric: ExtraMetric | None = None) -> dict[str, Tensor]:
    """Return each metric, of shape (stages, volumes)."""
    results = [compute_volume_metrics(*volume, extra_metric) for volume in reconstruct_volumes(method, split)]
    wait_for_device(split.device)
    return {name: torch.stack([result[name] for result in results], dim=1).cpu() for name in results[0]}

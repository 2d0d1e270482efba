"""Evaluate a network on held-out patches."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from core.config.registry import METRICS, list_cost_metrics
from core.evaluation.metrics import ExtraMetric, compute_metrics
from core.evaluation.volume_scores import SliceMethod, reconstruct_volumes, score_volumes
from core.measurement.operators.trainable import TrainableOperator
from core.measurement.problem import Pairs, SplitPairs
from core.measurement.scan_problem import ScanPairs
from core.models.backends import DEFAULT_OPTIONS, ExecutionOptions
from core.models.scan_network import ScanNetwork
from core.models.unrolled import Unrolled
from core.utils.hardware import disable_tf32
from core.utils.interleaving import wait_for_device
from core.utils.psnr import compute_magnitude_mse, compute_mse
from core.utils.rng import use_seed
from core.utils.shape import Shape

# The number of values in one feature tensor of a batch. A CPU is fastest if that tensor fits in its cache.
CPU_BATCH_VALUES, GPU_BATCH_VALUES = 2**20, 2**26


class Scores(SimpleNamespace):
    """An attribute for each metric, such as `psnr_db`, of shape (steps, patches)."""


def choose_batch_size(network: Unrolled, device: torch.device) -> int:
    settings = network.settings
    max_values = CPU_BATCH_VALUES if device.type == "cpu" else GPU_BATCH_VALUES
    block_count = settings.blocks**2  # the blocks of one patch must be in the same batch
    patch_values = block_count * settings.shape.pixel_count * max(settings.channels, settings.steps)
    return block_count * max(1, max_values // patch_values)


def _iterate_batches(network: Unrolled, pairs: Pairs, options: ExecutionOptions) -> Iterator[tuple[Tensor, Tensor]]:
    batch_size = choose_batch_size(network.eval(), pairs.x.device)
    if isinstance(network.operator, TrainableOperator) and isinstance(pairs, SplitPairs):
        pairs = Pairs(pairs.x, pairs.remeasure(network.operator))
    return iterate_estimates(lambda y: network.compute_iterates(y, network.block_grid, options), pairs, batch_size)


def iterate_estimates(
    method: Callable[[Tensor], Tensor], pairs: Pairs, chunk_size: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (estimate, truth) for each chunk. The global RNG is seeded, so that AMP and plugins are deterministic."""
    with torch.no_grad(), use_seed(0, pairs.x.device):
        for x, y in zip(pairs.x.split(chunk_size), pairs.y.split(chunk_size), strict=True):
            yield method(y), x


def bind_scan_network(network: Unrolled, options: ExecutionOptions, steps: slice = slice(None)) -> SliceMethod:
    assert isinstance(network, ScanNetwork)
    return partial(network.eval().reconstruct_slice, options=options, steps=steps)


def compute_final_mse(network: Unrolled, pairs: Pairs, options: ExecutionOptions = DEFAULT_OPTIONS) -> Tensor:
    """Return the MSE of the last iterate for each patch, or for each volume of measured scans."""
    if isinstance(pairs, ScanPairs):
        volumes = reconstruct_volumes(bind_scan_network(network, options, slice(-1, None)), pairs.split)
        return torch.cat([compute_mse(estimates.flatten(1), target.flatten()) for estimates, target in volumes])
    shape, batches = network.operator.image_shape, _iterate_batches(network, pairs, options)
    return torch.cat([compute_magnitude_mse(iterates[-1], x, shape) for iterates, x in batches])


@disable_tf32()
def score_batches(
    batches: Iterator[tuple[Tensor, Tensor]], shape: Shape, extra_metric: ExtraMetric | None = None
) -> Scores:
    results = [compute_metrics(*batch, shape, extra_metric) for batch in batches]
    wait_for_device(results[0]["mse"].device)
    return Scores(**{name: torch.cat([result[name] for result in results], dim=-1).cpu() for name in results[0]})


def score(
    network: Unrolled,
    pairs: Pairs,
    *,
    options: ExecutionOptions = DEFAULT_OPTIONS,
    extra_metric: ExtraMetric | None = None,
) -> Scores:
    """Return every metric for every step and patch. This puts `network` in evaluation mode."""
    if isinstance(pairs, ScanPairs):
        return Scores(**score_volumes(bind_scan_network(network, options), pairs.split, extra_metric))
    return score_batches(_iterate_batches(network, pairs, options), network.operator.image_shape, extra_metric)


def measure_costs(network: Unrolled, pairs: Pairs, is_device_shared: bool = False) -> dict[str, float]:
    """Return the cost metrics, without `inference_ms` if `is_device_shared`: it would include other runs' work."""
    if isinstance(pairs, ScanPairs) and isinstance(network, ScanNetwork):
        with network.bind_slice(measured := next(pairs.split.sample_slices(1))):
            return measure_costs(network, Pairs(measured.target, measured.y), is_device_shared)
    y = pairs.y[: choose_batch_size(network, pairs.x.device)]
    names = [name for name in list_cost_metrics() if not (is_device_shared and name == "inference_ms")]
    with torch.no_grad(), use_seed(0, y.device):
        return {name: METRICS.load(name)(network.eval(), y) for name in names}

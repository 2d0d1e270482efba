"""Estimate a run's FLOPs and memory from its settings and its `NetworkCost`, without torch."""

import bisect
import itertools
import math
from typing import NamedTuple

from core.config.ct_geometry import count_views
from core.config.registry import ALGORITHMS, PROJECTORS, is_matrix_file, is_plugin
from core.config.settings import ResolvedSettings, Settings
from core.config.unet_widths import compute_unet_widths
from core.data import matrices
from core.measurement import sizes
from core.utils.errors import InputError
from core.utils.shape import COMPLEX

TRAINING_FLOP_FACTOR = 3  # a forward and a backward pass, relative to the forward pass
MAX_UPDATES = 2**31 - 1
TUNING_PIXELS, MIN_TUNING_PATCHES = 2**16, 3  # of the validation split, for a baseline's weight
_BASELINE_ITERATIONS, _TUNED_WEIGHT_COUNT = {"tv": 100, "cg": 60}, 6  # typical counts
_NOISELESS_TV_FACTOR = 4  # without noise, the best weight is small and needs more iterations
# The time of one iteration per pixel on a CPU, in FLOPs of a convolution.
_TV_FLOPS, _COIL_FLOPS, _VIEW_FLOPS = 2000, 600, 100
_VARNET_MAP_COUNT = 12  # feature maps that VarNet's U-Net saves at each resolution
_VARNET_COIL_MAP_COUNT, _SCAN_COIL_MAP_COUNT = 6, 4  # real images that each step saves for each coil
_SCAN_SLICE_COUNT = 32  # the memory of prefetching, of a slice's transforms and of a volume's scores, in slices


class NetworkCost(NamedTuple):
    """The size of a network without its operator. FLOPs and activations are those of one patch."""

    forward_flops: int
    pretraining_flops: int  # of pre-training's forward pass; 0 if the projector cannot be pre-trained
    passes: int  # projector calls per step
    weight_count: int
    activation_count: int  # values that are saved for the backward pass
    layers: int  # these two describe the DnCNN of similar depth and width
    channels: int


def needs_counting(settings: Settings) -> bool:
    """Return True if the network has a plugin, whose cost only `count_network_cost` can give."""
    return is_plugin(settings.algorithm) or is_plugin(settings.projector)


def _get_widths(settings: Settings) -> list[int]:
    if settings.projector == "varnet":
        return [settings.channels * 2**level for level in range(settings.layers + 1)]
    if settings.projector != "unet":
        return [settings.channels]
    arguments = PROJECTORS["unet"].argument_defaults | settings.get_arguments("projector")
    return compute_unet_widths(settings.channels, **arguments)


def _count_gates(settings: Settings) -> int:
    return settings.layers // 2 if settings.projector == "gated" else 0


def _count_varnet_level_weights(layers: int, channels: int) -> list[int]:
    """Count the weights of VarNet's U-Net by the resolution of their input, finest first."""
    widths = [channels * 2**level for level in range(layers + 1)]
    encoders = [9 * width * (previous + width) for previous, width in itertools.pairwise([COMPLEX, *widths])]
    decoders = [*(27 * width**2 for width in widths[:-1]), 0]
    upsamplers = [COMPLEX * channels, *(2 * width**2 for width in widths[1:])]  # the first is the output layer
    return list(map(sum, zip(encoders, decoders, upsamplers, strict=True)))


def _count_products(level_weights: list[int], height: int, width: int) -> int:
    levels = enumerate(level_weights)
    return sum(count * math.ceil(height / 2**level) * math.ceil(width / 2**level) for level, count in levels)


def _add_map_network(settings: Settings, cost: NetworkCost) -> NetworkCost:
    """Add the U-Net that VarNet applies to each coil."""
    arguments = ALGORITHMS["varnet"].argument_defaults | settings.get_arguments("algorithm")
    weights = _count_varnet_level_weights(arguments["map_layers"], arguments["map_channels"])
    coil_count, shape = sizes.get_coil_count(settings), settings.shape
    map_channels = _VARNET_MAP_COUNT * 2 * arguments["map_channels"] + _VARNET_COIL_MAP_COUNT * settings.steps
    return cost._replace(
        forward_flops=cost.forward_flops + 2 * coil_count * _count_products(weights, *shape[1:]),
        weight_count=cost.weight_count + sum(weights),
        activation_count=cost.activation_count + coil_count * map_channels * shape.pixel_count,
    )


def _count_level_weights(settings: Settings) -> list[int]:
    """Count one projector's convolution weights at each resolution, finest first."""
    if settings.projector == "varnet":
        return _count_varnet_level_weights(settings.layers, settings.channels)
    widths = _get_widths(settings)
    # The layers into and out of each level: two 3×3 convolutions at the finest, and two 2×2 ones at the others.
    transitions = [
        18 * settings.channels * settings.shape.channels + _count_gates(settings) * settings.channels**2,
        *(8 * finer * coarser for finer, coarser in itertools.pairwise(widths)),
    ]
    return [9 * settings.layers * width**2 + count for width, count in zip(widths, transitions, strict=True)]


def _count_matrix_entries(settings: Settings) -> int:
    if is_matrix_file(settings.matrix):
        return min(sizes.get_measurement_count(settings) * settings.shape.pixel_count, matrices.MAX_ENTRIES)
    return matrices.count_stored_entries(settings.matrix, settings.shape, settings.rate)


def estimate_forward_flops(settings: Settings, passes: int) -> int:
    """Return the FLOPs of a built-in network's projectors for one patch, with `passes` projector calls per step."""
    height, width = (settings.blocks * size for size in settings.shape[1:])
    products = _count_products(_count_level_weights(settings), height, width)
    return round(2 * passes * settings.steps * products / settings.blocks**2)


def estimate_network_cost(settings: Settings) -> NetworkCost:
    """Return the closed form, whose FLOPs are exact for a built-in network. A plugin is priced as a DnCNN."""
    passes = ALGORITHMS.get_metadata(settings.algorithm).projector_passes
    forward_flops = estimate_forward_flops(settings, passes)
    map_count = passes * settings.steps * (2 * (settings.layers + _count_gates(settings)) + 1)  # two for each layer
    map_count = passes * settings.steps * _VARNET_MAP_COUNT if settings.projector == "varnet" else map_count
    map_channels = math.ceil(sum(width / 4**level for level, width in enumerate(_get_widths(settings))))
    cost = NetworkCost(
        forward_flops=forward_flops,
        pretraining_flops=round(forward_flops / settings.steps),
        passes=passes,
        weight_count=settings.steps * sum(_count_level_weights(settings)),
        activation_count=map_count * map_channels * settings.shape.pixel_count,
        layers=settings.layers,
        channels=settings.channels,
    )
    return _add_map_network(settings, cost) if settings.algorithm == "varnet" else cost


def _count_pretraining_flops(settings: ResolvedSettings, cost: NetworkCost, n_train: int) -> int:
    patch_count = settings.count_pretraining_updates(n_train) * settings.pretraining_batch_size
    return TRAINING_FLOP_FACTOR * cost.pretraining_flops * patch_count


def count_budget_updates(settings: ResolvedSettings, cost: NetworkCost) -> int:
    """Return the most updates whose FLOPs, with those of their pre-training, are at most `flop_budget`."""

    def count_flops(updates: int) -> int:
        pretraining_flops = _count_pretraining_flops(settings.model_copy(update={"updates": updates}), cost, 1)
        return pretraining_flops + TRAINING_FLOP_FACTOR * cost.forward_flops * settings.batch_size * updates

    budget, design = settings.flop_budget or 0, f"{settings.algorithm} with {settings.projector}"
    updates = bisect.bisect_right(range(1, MAX_UPDATES + 1), budget, key=count_flops)
    if not updates:
        raise InputError(
            f"flop_budget = {budget:g} buys no update of {design}: with its pre-training, the first takes "
            f"{count_flops(1):.3g} FLOP"
        )
    if updates == MAX_UPDATES:
        raise InputError(
            f"flop_budget = {budget:g} buys over {MAX_UPDATES:,} updates of {design}, whose layers take "
            f"{cost.forward_flops:,} FLOP a patch; lower it, or give `updates`"
        )
    return updates


def estimate_training_flops(settings: ResolvedSettings, cost: NetworkCost, n_train: int, n_val: int) -> float:
    """Return the FLOPs of pretraining, all updates, and the validation after each epoch."""
    epochs = settings.count_updates(n_train) / math.ceil(n_train / settings.batch_size)
    pass_count = TRAINING_FLOP_FACTOR * n_train * epochs + n_val * math.ceil(epochs)
    return _count_pretraining_flops(settings, cost, n_train) + cost.forward_flops * pass_count


def estimate_gpu_update_seconds(settings: ResolvedSettings, cost: NetworkCost) -> float:
    """Return a rough duration on an H100: the arithmetic, plus the latency of each layer's kernels."""
    layer_count = cost.passes * settings.steps * (cost.layers + 2)
    return TRAINING_FLOP_FACTOR * cost.forward_flops * settings.batch_size / 2e14 + 3e-5 * layer_count


def estimate_activation_bytes(settings: ResolvedSettings, cost: NetworkCost, element_size: int = 4) -> int:
    """Return the peak size of the tensors saved for backward, and of four temporary feature maps."""
    shape, m, coil_count = settings.shape, sizes.get_measurement_count(settings), sizes.get_coil_count(settings)
    value_count = cost.activation_count + 4 * cost.channels * shape.pixel_count
    # The data updates stay in fp32, and DeMUN's residual history grows with every step.
    fp32_count = settings.steps * (12 * cost.passes * shape.n + settings.steps * m // 2)
    fp32_count += 10 * coil_count * shape.pixel_count if coil_count > 1 else 0  # five complex images per coil
    if settings.has_scans:  # one slice at a time, with each step's coil images, at up to the size of `maps_shape`
        fp32_count += _SCAN_COIL_MAP_COUNT * settings.steps * coil_count * shape.pixel_count
        size_ratio = max(1, math.prod(settings.maps_shape[2:]) / shape.pixel_count)
        return round((value_count * element_size + 4 * fp32_count) * size_ratio)
    return (value_count * element_size + 4 * fp32_count) * settings.batch_size


def estimate_baseline_flops(name: str, settings: Settings, test_pixel_count: float) -> float:
    """Return the time of tuning and applying the baseline, in FLOPs of a convolution. A plugin counts as TV."""
    if not (iteration_count := _BASELINE_ITERATIONS.get("tv" if is_plugin(name) else name)):
        return 0
    iteration_count *= _NOISELESS_TV_FACTOR if name == "tv" and not settings.nominal_sigma else 1
    pixel_count = (
        _TUNED_WEIGHT_COUNT * max(TUNING_PIXELS, MIN_TUNING_PATCHES * settings.shape.pixel_count) + test_pixel_count
    )
    operator_flops = 4 * _count_matrix_entries(
        settings
    ) / settings.shape.pixel_count + _COIL_FLOPS * sizes.get_coil_count(settings)
    if settings.matrix == "radon":
        operator_flops += _VIEW_FLOPS * count_views(settings.shape, settings.rate) * settings.shape.channels
    return iteration_count * pixel_count * (operator_flops + (name != "cg") * _TV_FLOPS * settings.shape.channels)


def estimate_weight_bytes(settings: Settings, cost: NetworkCost) -> int:
    linear_matrix_count = (settings.start == "linear") + (settings.backprojection == "wiener") + settings.learn_matrix
    return 4 * (cost.weight_count + linear_matrix_count * sizes.get_measurement_count(settings) * settings.shape.n)


def estimate_resident_bytes(settings: Settings, cost: NetworkCost, patch_count: int) -> int:
    """Return a run's memory without activations: weights, optimizer state, raw and normalized data, and matrices."""
    linear_fit_entries = sizes.estimate_linear_fit_bytes(settings) // 4
    matrix_entries = 3 * _count_matrix_entries(settings) + linear_fit_entries  # three copies during construction
    if settings.backprojection == "exact":  # complex matrices in fp32 and fp64, during their decomposition
        matrix_entries += 16 * settings.size * settings.shape.pixel_count
    is_streamed = sizes.needs_streaming(settings, patch_count)
    data_bytes = 0 if is_streamed else 2 * sizes.estimate_data_bytes(settings, patch_count)
    data_bytes += _SCAN_SLICE_COUNT * 8 * math.prod(settings.maps_shape) if settings.has_scans else 0
    return 6 * estimate_weight_bytes(settings, cost) + data_bytes + 4 * matrix_entries

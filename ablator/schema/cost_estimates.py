"""Estimates of a task's FLOP, memory, disk space and run time."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from ablator.schema.labels import parse_device_share
from ablator.schema.records import Kind, Spec, Timing
from ablator.schema.task_ids import is_current
from core.config.keys import select_problem_values
from core.config.registry import is_plugin
from core.config.settings import ResolvedSettings
from core.evaluation import training_cost
from core.evaluation.training_cost import NetworkCost
from core.measurement.sizes import estimate_linear_fit_flops

# (FLOP/s, overhead in seconds per layer and update) by device kind. Used to size jobs until a run has been timed.
DEFAULT_SPEEDS = {"cpu": (5e10, 5e-4), "cuda": (3e13, 3e-4)}
FP64_SPEEDS = {"cpu": 1.5e10, "cuda": 3e11}  # FLOP/s in the linear fit. The GPU's is a guess for a consumer model
EVALUATION_BYTES = 2**30  # the feature maps of one window of a whole image
WORKER_BYTES = 2**29  # Python and torch in an idle worker
MAX_SMALL_FEATURE_MAP_SIZE = 2**20  # elements per batch; the paper's network has 2.5 times as many


class ResourceDemand(NamedTuple):
    """The resources that a set of runs needs. Memory sizes are those of the largest run."""

    run_count: int
    device_bytes: int
    host_bytes: int  # when the device is a GPU
    is_small: bool  # no run can saturate a GPU
    can_interleave: bool = False  # the runs may share a process; plugins may not, as they can have global state
    is_timed: bool = False  # a report shows some run's `inference_ms`, which needs exclusive use of a GPU


def resolve_spec_settings(spec: Spec) -> ResolvedSettings:
    """Build the settings without validation: `plan` validated them, and a matrix file may have a rate above 1."""
    return ResolvedSettings.from_values(spec["settings"], spec.get("maps_shape", (1, 1)))


def get_counted_cost(spec: Spec) -> NetworkCost | None:
    """Return the cost that `plan` counted, which only a network with plugins has."""
    return NetworkCost(**spec["cost"]) if "cost" in spec else None


def get_network_cost(spec: Spec) -> NetworkCost:
    return get_counted_cost(spec) or training_cost.estimate_network_cost(resolve_spec_settings(spec))


def estimate_flop(spec: Spec) -> float:
    if spec["kind"] == Kind.EVALUATE:
        return spec["method"]["flop"] if "method" in spec else 0
    settings, cost = resolve_spec_settings(spec), get_network_cost(spec)
    return training_cost.estimate_training_flops(settings, cost, spec["n_train"], spec["n_val"])


def estimate_peak_bytes(spec: Spec, on_host: bool = False) -> int:
    """Estimate peak memory. `on_host` excludes the activations, which a GPU run keeps on the device."""
    settings, cost = resolve_spec_settings(spec), get_network_cost(spec)
    resident_bytes = training_cost.estimate_resident_bytes(
        settings, cost, spec["n_train"] + spec["n_val"] + spec["n_test"]
    )
    if on_host or spec["kind"] == Kind.EVALUATE:
        return resident_bytes + (EVALUATION_BYTES if "method" in spec else 0)
    return resident_bytes + training_cost.estimate_activation_bytes(settings, cost)


def estimate_demand(specs: list[Spec], timed_runs: Collection[str] = ()) -> ResourceDemand:
    runs = ((resolve_spec_settings(spec), get_network_cost(spec)) for spec in specs if spec["kind"] == Kind.TRAIN)
    feature_map_size = max((s.batch_size * s.shape.pixel_count * cost.channels for s, cost in runs), default=0)
    return ResourceDemand(
        run_count=len(specs),
        device_bytes=max(map(estimate_peak_bytes, specs)),
        host_bytes=max(estimate_peak_bytes(spec, on_host=True) for spec in specs),
        is_small=feature_map_size <= MAX_SMALL_FEATURE_MAP_SIZE,
        can_interleave=all(map(_can_interleave, specs)),
        is_timed=any(spec["id"] in timed_runs for spec in specs),
    )


def _can_interleave(spec: Spec) -> bool:
    has_plugin = any(isinstance(value, str) and is_plugin(value) for value in spec["settings"].values())
    return spec["kind"] == Kind.TRAIN and not has_plugin and is_current(spec)


def estimate_disk_bytes(spec: Spec) -> int:
    """Estimate a finished run's size: weights, three scores per step and test patch, samples, history and log."""
    settings = resolve_spec_settings(spec)
    score_bytes = 4 * 3 * (settings.steps * spec["n_test"] + 4 * settings.shape.n)
    epoch_count = settings.count_updates(spec["n_train"]) * settings.batch_size // spec["n_train"] + 1
    return (
        training_cost.estimate_weight_bytes(settings, get_network_cost(spec)) + score_bytes + 350 * epoch_count + 8000
    )


def _estimate_default_seconds(spec: Spec, device_kind: str) -> float:
    flop_per_second, layer_seconds = DEFAULT_SPEEDS[device_kind]
    seconds = 1 + estimate_flop(spec) / flop_per_second
    if spec["kind"] == Kind.EVALUATE:
        return seconds
    settings, n_train = resolve_spec_settings(spec), spec["n_train"]
    projector_calls = settings.count_updates(n_train) * settings.steps + settings.count_pretraining_updates(n_train)
    return seconds + projector_calls * (get_network_cost(spec).layers + 2) * layer_seconds


def _estimate_fit_seconds(specs: Iterable[Spec], device_kind: str) -> float:
    """Estimate the linear fits of `specs`: one for each problem, and one for each run that learns its matrix."""
    by_problem = {
        (
            spec["data_id"],
            *select_problem_values(spec["settings"]).items(),
            spec["settings"].get("learn_matrix") and spec["id"],
        ): spec
        for spec in specs
        if spec["kind"] == Kind.TRAIN or ("method" in spec and spec["method"]["name"] in ("linear", "tv"))
    }
    flop = sum(estimate_linear_fit_flops(resolve_spec_settings(spec), spec["n_train"]) for spec in by_problem.values())
    return flop / FP64_SPEEDS[device_kind]


def _estimate_effective_flop(spec: Spec) -> float:
    """Add to the FLOP the elementwise passes and data updates, which dominate narrow networks. Fitted on a CPU."""
    settings, cost = resolve_spec_settings(spec), get_network_cost(spec)
    convolutions = cost.channels * (cost.layers * cost.channels + 2)
    if "cost" in spec:  # a plugin takes time even if its layers take next to no FLOP
        min_flops = 18 * cost.passes * settings.steps * settings.shape.pixel_count
        cost = cost._replace(forward_flops=max(cost.forward_flops, min_flops))
    flop = training_cost.estimate_training_flops(settings, cost, spec["n_train"], spec["n_val"])
    return flop * (convolutions + 10 * cost.channels * (cost.layers + 1.5) + 400) / convolutions


def _extract_features(spec: Spec) -> tuple[float, ...]:
    """Return the settings that affect throughput, weighted by their effect. `steps` and `updates` barely do."""
    s, cost = spec["settings"], get_network_cost(spec)
    batch_pixels = s["size"] * (s["width"] or s["size"]) * s["batch_size"]
    sizes = 2 * math.log(cost.channels), math.log(batch_pixels), math.log(cost.layers + 1)
    precision = 3 if s["precision"] == "fp32" else 0
    return *sizes, cost.passes, precision, float(s["recipe"] == "fast"), float(s["matrix"] == "dct")


class TimingModel:
    """A nearest-neighbor model of training time, fitted per device to the runs already timed."""

    def __init__(self, timings: Sequence[Timing]) -> None:
        self.device_kinds = {timing["device"]: timing["device_kind"] for timing in timings}
        self.devices = sorted(self.device_kinds)
        samples: dict[str, dict[tuple[float, ...], list[float]]] = defaultdict(lambda: defaultdict(list))
        for timing in timings:
            seconds_per_flop = timing["train_seconds"] / _estimate_effective_flop(timing["spec"])
            samples[timing["device"]][_extract_features(timing["spec"])].append(seconds_per_flop)

        @cache
        def predict_seconds_per_flop(features: tuple[float, ...], device: str) -> float:
            nearest = min(samples[device], key=lambda other: math.dist(other, features))
            return statistics.median(samples[device][nearest])

        self._predict_seconds_per_flop = predict_seconds_per_flop

    def predict_seconds(self, spec: Spec, device: str) -> float:
        if spec["kind"] == Kind.EVALUATE:
            return _estimate_default_seconds(spec, self.device_kinds[device])
        return _estimate_effective_flop(spec) * self._predict_seconds_per_flop(_extract_features(spec), device)

    def predict_total_seconds(self, specs: Sequence[Spec], device: str) -> float:
        """Predict the time of all `specs` on one `device`, with their evaluations and their shared linear fits."""
        kind = self.device_kinds[device]
        training_seconds = sum(self.predict_seconds(spec, device) for spec in specs if spec["kind"] == Kind.TRAIN)
        evaluation_flop = sum(estimate_flop(spec) for spec in specs if spec["kind"] == Kind.EVALUATE)
        return training_seconds + evaluation_flop / DEFAULT_SPEEDS[kind][0] + _estimate_fit_seconds(specs, kind)

    def predict_seconds_on_kind(self, spec: Spec, kind: str) -> float:
        """Predict for the slowest timed device of `kind` ("cpu" or "cuda"), scaling a shared GPU to exclusive use."""
        devices = [device for device in self.devices if self.device_kinds[device] == kind]
        fit_seconds = _estimate_fit_seconds([spec], kind)  # any job may be the one that fits it
        if spec["kind"] == Kind.EVALUATE or not devices:
            return fit_seconds + _estimate_default_seconds(spec, kind)
        return (
            1
            + fit_seconds
            + max(self.predict_seconds(spec, device) / parse_device_share(device)[1] for device in devices)
        )

"""Run a whole network, a metric or a baseline once for `plan`, in the subprocess that `validation` also uses."""

import hashlib
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ablator.plugins.revisions import list_revisions
from ablator.plugins.validation import Location, enter_plugin
from ablator.schema.records import Values
from ablator.storage.atomic_files import is_intact, open_atomic
from ablator.storage.workspace import Workspace
from core.config.keys import DATA_MAPS, FASTMRI
from core.config.settings import ResolvedSettings
from core.evaluation.network_cost import build_countable_network, count_network_cost, measure_random_patches
from core.evaluation.plugins import PluginBaseline, PluginMetric
from core.measurement.factory import build_operator
from core.models.context import ContextError
from core.training.initial_weights import load_initial_weights, read_weights
from core.utils.errors import InputError
from core.utils.shape import Shape

_CPU = torch.device("cpu")


def _enter_plugins(locations: list[Location]) -> AbstractContextManager[None]:
    if not locations:
        return nullcontext()
    names, directories, file_lists = zip(*locations, strict=True)
    source_files = [name for names in file_lists for name in names]
    return enter_plugin('" with "'.join(names), directories[0], source_files, *directories[1:])


def _build_settings(values: Values) -> ResolvedSettings:
    """Replace coil maps that come from the data, which is not loaded here, by simulated ones."""
    return ResolvedSettings.from_values(
        values | ({"coils": 2} if values["coils"] == DATA_MAPS and values["protocol"] != FASTMRI else {})
    )


def try_network(locations: list[Location], values: Values, init_name: str | None) -> dict[str, Any]:
    """Return the network's "cost" and "revisions", or an "error" that need not recur in a job, as on another device.

    Raise InputError for a fault in `init` or in the projector's keyword arguments.
    """
    settings, is_strict = _build_settings(values), bool(init_name)
    try:
        with _enter_plugins(locations):
            network = build_countable_network(settings, build_operator(settings), _CPU)
            is_strict |= network.projector_signature.takes_context
            if settings.init:
                try:
                    load_initial_weights(network, Path(settings.init))
                except InputError as error:
                    raise InputError(f"init = {init_name}: {error}") from None
            return {"revisions": list_revisions(network), "cost": count_network_cost(network, _CPU)._asdict()}
    except InputError as error:
        if is_strict or isinstance(error, ContextError):
            raise
        return {"error": str(error)}


def freeze_weights(path: str, db: str, dry_run: bool) -> str:
    """Store the weights in `path` under a hash of their values, and return that file's name."""
    weights = {name: value.detach().contiguous().clone() for name, value in read_weights(Path(path)).items()}
    content = safetensors.torch.save(weights)
    target = Workspace(Path(db)).get_source_path(f"{hashlib.sha256(content).hexdigest()[:16]}.safetensors")
    if not dry_run and not is_intact(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(target) as file:
            file.write(content)
    return target.name


def try_metric(locations: list[Location], shape: list[int]) -> bool | None:
    """Apply the metric to images of `shape`, and return whether lower is better, or None if that is unknown."""
    with _enter_plugins(locations):
        return PluginMetric(locations[0][0]).infer_lower_is_better(Shape(*shape))


def try_baseline(locations: list[Location], values: Values) -> None:
    """Apply the baseline `locations[0]` to measurements of the problem `values`."""
    settings = _build_settings(values)
    with _enter_plugins(locations), torch.no_grad():
        operator = build_operator(settings)
        PluginBaseline(locations[0][0])(operator, settings.sigma, 0.01, measure_random_patches(operator, 2, _CPU))

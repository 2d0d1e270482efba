"""Load a task's settings, operator, network and problem from the frozen copies of its inputs."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, chdir, nullcontext
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import safetensors.torch
import torch

from ablator.execution.host_memory import get_usable_memory_bytes
from ablator.plugins.freezing import RESPONSE_KEY
from ablator.plugins.search_path import use_plugin_directories
from ablator.schema.cost_estimates import resolve_spec_settings
from ablator.schema.hashing import compute_digest
from ablator.schema.records import Spec, Values
from ablator.storage.atomic_files import is_intact, retry_on_stale_handle
from ablator.storage.workspace import Workspace, require_cached_input
from ablator.worker.setup_cache import SetupCache
from core.config.keys import drop_legacy_values, is_mask_file, select_problem_values
from core.config.measurement_rules import KERNEL_KEY, NOISE_KEYS
from core.config.registry import is_matrix_file, is_plugin
from core.config.settings import ResolvedSettings, Settings
from core.data.coils import ImageCoilMaps
from core.data.patches import Patches
from core.data.scans import ScanSet
from core.measurement.factory import build_operator
from core.measurement.linear_estimate import LinearEstimate
from core.measurement.operators import Normalized, Operator
from core.measurement.operators.channels import adapt_to_channels
from core.measurement.operators.plugin import PluginOperator, are_responses_close
from core.measurement.operators.trainable import load_learned_operator
from core.measurement.problem import Problem
from core.measurement.scan_problem import ScanProblem
from core.models.factory import build_network
from core.models.unrolled import Unrolled, compute_ridge
from core.utils.errors import InputError

_last_problem: dict[str, Problem] = {}


def _require_source(workspace: Workspace, spec: Spec, key: str) -> str:
    return str(require_cached_input(workspace.get_source_path(spec["sources"][key])))


def get_frozen_settings(workspace: Workspace, spec: Spec) -> ResolvedSettings:
    """Return the settings of `spec`, with the paths of the frozen matrix, mask and coil maps."""
    updates: Values = {}
    if is_matrix_file(spec["settings"]["matrix"]):
        updates["matrix"] = _require_source(workspace, spec, "matrix")
    if is_mask_file(spec["settings"]["mask"]):
        updates |= {"mask": _require_source(workspace, spec, "mask"), "centred": False}
    if "coils" in spec["sources"]:
        updates["coils"] = _require_source(workspace, spec, "coils")
    settings = resolve_spec_settings(spec)
    if KERNEL_KEY in spec["sources"]:
        updates["arguments"] = settings.arguments | {KERNEL_KEY: _require_source(workspace, spec, KERNEL_KEY)}
    if settings.matrix == "radon":  # a network must get the projector that it was trained with
        updates["arguments"] = settings.arguments | {"matrix.version": spec["versions"].get("matrix", 1)}
    return settings.model_copy(update=updates)


def plugin_context(workspace: Workspace, spec: Spec) -> AbstractContextManager[None]:
    """Return the context in which to build and call the plugins of `spec`. Without plugins it changes nothing."""
    if not (directories := list(map(require_cached_input, workspace.list_plugin_directories(spec)))):
        return nullcontext()
    source_files = [path.relative_to(directory) for directory in directories for path in directory.rglob("*.py")]
    return use_plugin_directories(directories, source_files)


def load_operator(
    workspace: Workspace, spec: Spec, settings: Settings, coil_maps: ImageCoilMaps | None = None
) -> Operator:
    """Build the operator. A plugin operator whose response differs from the planned one gets its frozen state."""
    if not is_plugin(settings.matrix):
        return build_operator(settings, coil_maps, load_patches(workspace, spec) if settings.matrix == "pca" else None)
    sampling_rate = spec.get("built_at", settings.rate)
    operator = PluginOperator(settings.matrix, settings.shape, sampling_rate, **settings.get_arguments("matrix"))
    if "built_at" in spec:  # formats 1 and 2 froze only the source code
        with np.load(_require_source(workspace, spec, "matrix")) as state:
            # Only if needed: the state also holds integers that are valid in one process only, such as handles.
            if not are_responses_close(operator.compute_response(), state[RESPONSE_KEY]):
                operator.load_state(state)
            if not are_responses_close(operator.compute_response(), state[RESPONSE_KEY]):
                raise InputError(
                    f'matrix = "{settings.matrix}" no longer computes what it did when run {spec["id"]} was planned. '
                    "Restore the package or file that it uses, or plan the grid again"
                )
    return Normalized(adapt_to_channels(operator, settings.shape.channels))


def require_weights_file(workspace: Workspace, run_id: str) -> Path:
    if not is_intact(path := workspace.get_run(run_id).weights_file):
        problem = "damaged" if path.exists() else "missing: weights stay in the directory where the run was trained"
        raise InputError(f"{path} is {problem}. `ablator retry {run_id[:8]}` trains them again, and keeps the scores")
    return path


def read_weights(workspace: Workspace, run_id: str) -> dict[str, torch.Tensor]:
    return safetensors.torch.load(require_weights_file(workspace, run_id).read_bytes())


def load_trained_operator(workspace: Workspace, run: Spec, settings: Settings) -> Operator | None:
    """Return the operator that `run` learned, or None if its operator is fixed. Call within `plugin_context`."""
    if not (settings.learn_matrix or is_plugin(settings.matrix)):
        return None
    build_initial = partial(load_operator, workspace, run, settings)
    return load_learned_operator(read_weights(workspace, run["id"]), settings.shape, build_initial)


def load_network(
    workspace: Workspace,
    run: Spec,
    settings: Settings,
    operator: Operator,
    refit: Callable[[], LinearEstimate] | None = None,
) -> Unrolled:
    """Load the trained network of `run`, whose frozen settings are `settings`, in eval mode.

    If `operator` differs from the run's, `refit` must return the linear estimate for `operator`.
    """
    weights, linear = read_weights(workspace, run["id"]), None
    fitted = {name: weights.pop(name) for name in ("start.weight", "start.bias", "wiener.weight") if name in weights}
    if fitted:
        matrix = fitted.get("start.weight", fitted.get("wiener.weight"))
        assert matrix is not None
        linear = refit() if refit else LinearEstimate(matrix, fitted.get("start.bias", matrix[0]))
    with plugin_context(workspace, run):
        network = build_network(settings, operator, linear)
    # These entries keep the values that they were just built with.
    rebuilt = ("operator.", *fitted) if refit else tuple(fitted)
    state = {name: value for name, value in weights.items() if not name.startswith(rebuilt)}
    state |= {name: value for name, value in network.state_dict().items() if name.startswith(rebuilt)}
    network.load_state_dict(state)
    network.repeatable = True
    network.passes_step &= "revisions" in run["sources"]  # earlier releases trained a projector without its step
    if settings.backprojection == "exact" and "backprojection" not in run["versions"]:
        network.ridge = compute_ridge(network.settings)  # version 1 was trained with the usual floor
    for directory in workspace.list_plugin_directories(run):
        # A plugin may open a frozen data file in `forward`, which the user calls outside `plugin_context`.
        if any((directory / name).is_file() for name in run.get("reads", ())):
            _call_in_directory(network, directory)
    return network.eval().requires_grad_(False)


def _call_in_directory(module: torch.nn.Module, directory: Path) -> None:
    """Make `directory` the working directory for the duration of each call of `module`."""
    context = chdir(directory)
    module.register_forward_pre_hook(lambda *_: context.__enter__())
    module.register_forward_hook(lambda *_: context.__exit__(), always_call=True)


def load_patches(workspace: Workspace, spec: Spec) -> Patches:
    path = require_cached_input(workspace.get_patches_file(spec["data_id"]))
    try:
        return retry_on_stale_handle(Patches.load)(path)
    except BadZipFile:
        path.unlink()  # `plan` would otherwise trust its unchanged stamp
        raise InputError(f"{path} was damaged; `ablator plan` makes it again") from None


def load_scans(workspace: Workspace, spec: Spec) -> ScanSet:
    return ScanSet.load(require_cached_input(workspace.get_patches_file(spec["data_id"])), workspace.root)


def get_measurement_key(spec: Spec) -> Values:
    """Return the values that determine the noiseless measurements of `spec`, with files named by their hashes."""
    values = drop_legacy_values(select_problem_values(spec["settings"]))
    values = {key: spec["sources"].get(key, value) for key, value in values.items() if key not in NOISE_KEYS}
    values |= {"matrix.version": spec["versions"]["matrix"]} if "matrix" in spec["versions"] else {}
    return values | {"data": spec["data_id"]}


def load_problem(workspace: Workspace, spec: Spec, settings: Settings, device: torch.device) -> Problem:
    """Build the problem. The last one is cached, with its measurements and its linear estimate, for the next task."""
    if settings.has_scans:
        return ScanProblem(settings, load_scans(workspace, spec), device)
    key = compute_digest([get_measurement_key(spec), *(getattr(settings, name) for name in (*NOISE_KEYS, "blocks"))])
    if key not in _last_problem:
        _last_problem.clear()
        patches = load_patches(workspace, spec)
        operator = load_operator(workspace, spec, settings, patches.coil_maps)
        _last_problem[key] = Problem(settings, patches, device, operator, SetupCache(workspace), key)
        if device.type == "cpu":
            _last_problem[key].memory_limit_bytes = get_usable_memory_bytes(os.cpu_count() or 1)
    return _last_problem[key]

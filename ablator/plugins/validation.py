"""Run a plugin for `plan`: read its signature, trace the files that it reads, and validate and freeze an operator.

`PluginFreezer` calls the public functions by name in a subprocess, so that plugin code cannot affect the caller.
"""

import hashlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ablator.plugins.file_tracing import trace_reads
from ablator.plugins.freezing import RESPONSE_KEY, FrozenOperator, Signature
from ablator.plugins.search_path import use_plugin_directories
from ablator.schema.hashing import compute_digest
from ablator.schema.records import Values
from ablator.storage.atomic_files import is_intact, open_atomic, read_json, write_json
from ablator.storage.workspace import Workspace
from core.config.keys import KEYS
from core.config.registry import PROJECTORS
from core.config.settings import ResolvedSettings
from core.evaluation.plugins import PluginBaseline, PluginMetric
from core.measurement.operators import Inpainting
from core.measurement.operators.channels import adapt_to_channels
from core.measurement.operators.physics import Physics, is_physics
from core.measurement.operators.plugin import PluginOperator, are_responses_close
from core.measurement.operators.plugin_checks import validate_operator
from core.models.adapters import STEP_PARAMETER, find_sigma_parameter, requires_sizes
from core.models.context import ProjectorSignature
from core.models.factory import build_algorithm, build_projector
from core.models.feature_passing import bind_features
from core.training.losses import build_distance
from core.utils.errors import InputError
from core.utils.shape import Shape

_SYSTEM_DIRECTORIES = (sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev", "/usr", "/etc")
_RESERVED_PARAMETERS = ("size", "rate", "shape", "image_channels")  # which ablator passes by name
_PRELOADED_MODULES = set(sys.modules)

Location = tuple[str, str, list[str]]  # "module:Name", its directory, and its source files relative to that


@contextmanager
def enter_plugin(plugin: str, directory: str, source_files: list[str], *other_directories: str) -> Iterator[None]:
    """Import `plugin` afresh, and convert any exception to an `InputError` that gives the line in its source."""
    directories = directory, *other_directories
    try:
        with use_plugin_directories(list(map(Path, directories)), map(Path, source_files)):
            yield
    except InputError:
        raise
    except Exception as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(directories)
        ]
        line = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise InputError(f'"{plugin}" failed{line}: {type(error).__name__}: {error}') from None


def read_signature(location: Location, key: str) -> Signature:
    """Return the plugin's parameters, without those that ablator passes to a component of kind `key`."""
    with enter_plugin(*location):
        target = PROJECTORS.load(location[0])
        is_factory = isinstance(target, type) or inspect.isroutine(target)
        has_parameters = is_factory and getattr(target, "__init__", None) is not torch.nn.Module.__init__
        parameters = list(inspect.signature(target).parameters.values()) if has_parameters else []
        is_denoiser = find_sigma_parameter(target) and not requires_sizes(target)
        uses_keywords = is_denoiser or is_physics(target) or any(item.name == "shape" for item in parameters)
    positional_counts = {"algorithm": 1, "distance": 0 if isinstance(target, type) else 2}
    accepts_kwargs = any(item.kind == item.VAR_KEYWORD for item in parameters)
    signature = Signature(defaults={}, required=[], accepts_kwargs=accepts_kwargs)
    for item in parameters[positional_counts.get(key, 0 if uses_keywords else 2) :]:
        if item.name not in _RESERVED_PARAMETERS and item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY):
            signature["defaults"][item.name] = item.default if isinstance(item.default, int | float | str) else None
            signature["required"] += [item.name] if item.default is item.empty else []
    return signature


def _build_and_apply(key: str, plugin: str, settings: ResolvedSettings) -> None:
    """Apply the component as well as building it, because it may read a file or fail only on first use."""
    channels, height, width = settings.shape
    images = torch.rand(2, channels, settings.blocks * height, settings.blocks * width)
    if key == "matrix":
        sampling_rate = settings.rate or KEYS["rate"].default
        PluginOperator(settings.matrix, settings.shape, sampling_rate, **settings.get_arguments(key))
    elif key == "algorithm":
        build_algorithm(settings)
    elif key == "distance":
        build_distance(settings, images.device)(images, images.flip(0)).mean()
    elif key == "metric":
        PluginMetric(plugin)(images.flatten(1), images.flip(0).flatten(1), settings.shape)
    elif key == "baseline":
        operator = adapt_to_channels(Inpainting(settings.shape.plane, 0.5), channels)
        PluginBaseline(plugin)(operator, 0.0, 0.01, operator(images.flatten(1)))
    else:
        projector = build_projector(settings)
        project = bind_features(projector) if settings.pass_features else None
        if (signature := ProjectorSignature.inspect(projector)).requires_context:
            return  # only its algorithm can call it, which `trial_runs` tries
        context = {STEP_PARAMETER: 0} if signature.takes_step else {}
        if project:
            project(images, project(images, None, **context)[1], **context)
        if (shape := projector(images, **context).shape).numel() != images.numel():
            raise ValueError(f"its output has shape {tuple(shape)} for an input of shape {tuple(images.shape)}")


def trace_files(location: Location, key: str, values: Values, is_strict: bool) -> tuple[list[str], list[str]]:
    """Return the data files that the plugin reads, and the other paths whose change invalidates this trace.

    Unless `is_strict`, errors are left for the run or for `freeze_operator` to report.
    """
    directory = Path(location[1])
    with (
        trace_reads({directory / path for path in location[2]}) as read_paths,
        nullcontext() if is_strict else suppress(InputError),
        enter_plugin(*location),
        torch.no_grad(),
    ):
        _build_and_apply(key, location[0], ResolvedSettings.from_values(values))
    resolved = directory.resolve()
    paths = [Path(name) for name in sorted(read_paths) if not name.endswith((".py", ".pyc", ".so"))]
    paths = [directory / path.relative_to(resolved) if path.is_relative_to(resolved) else path for path in paths]
    data_files = [str(path) for path in paths if path.is_file() and _is_user_data(path, directory)]
    modules = [module for name, module in list(sys.modules.items()) if name not in _PRELOADED_MODULES]
    # A file that the plugin failed to open becomes a data file once the user creates it.
    other_files = [path for path in paths if not path.exists() or ("site-packages" in path.parts and path.is_file())]
    return data_files, [*map(str, other_files), *filter(None, (vars(module).get("__file__") for module in modules))]


def _is_user_data(path: Path, directory: Path) -> bool:
    """Return False for a file of the system, of an installed package, or in a hidden directory such as a cache."""
    if "site-packages" in path.parts:
        return False
    if path.is_relative_to(directory):
        return not any(part.startswith(".") for part in path.relative_to(directory).parts[:-1])
    return not (any(map(path.is_relative_to, _SYSTEM_DIRECTORIES)) or any(part.startswith(".") for part in path.parts))


def freeze_operator(location: Location, values: Values, input_hash: str, db: str, dry_run: bool) -> FrozenOperator:
    """Validate the operator and store its state. `input_hash` covers its code and its data files."""
    plugin, settings, workspace = location[0], ResolvedSettings.from_values(values), Workspace(Path(db))
    built_at, arguments = values["rate"] or KEYS["rate"].default, settings.get_arguments("matrix")

    def build_response(sampling_rate: float, state: Any = None) -> tuple[PluginOperator, np.ndarray]:
        with enter_plugin(*location):
            operator = PluginOperator(plugin, settings.shape, sampling_rate, **arguments)
            operator.load_state(state or {})
            validate_operator(operator)
            return operator, operator.compute_response()

    operator, response = build_response(built_at)
    is_unseeded = not are_responses_close(response, build_response(built_at)[1])
    if is_unseeded and not are_responses_close(build_response(built_at, operator.get_state())[1], response):
        raise InputError(f'"{plugin}" differs each time it is built. Keep its random draws in attributes, or seed it')
    uses_rate = True
    with suppress(InputError):
        half_rate_response = build_response(built_at / 2)[1]
        if is_unseeded:  # its responses always differ, so compare the numbers of measurements
            has_fewer_rows = _count_nonzero_rows(half_rate_response) < 0.75 * _count_nonzero_rows(response)
            uses_rate = bool(values["rate"] or has_fewer_rows)
        else:
            uses_rate = not are_responses_close(response, half_rate_response)
    built_at = built_at if uses_rate else KEYS["rate"].default

    # Reuse the file of an earlier plan, and so its run ids, if the response differs only by rounding or by seed.
    identity = [input_hash, [settings.shape, arguments], built_at]
    if isinstance(operator.given, Physics) and operator.given.has_noise:  # earlier releases dropped this noise
        identity.append("noise_model")
    with enter_plugin(*location):
        channels, height, width = operator.image_shape
        is_convolution = operator.resize(Shape(channels, 2 * height, 2 * width)) is not None
    index_file = workspace.get_cache_path("classes", f"{compute_digest(identity)}.json")
    earlier_names = [name for name in read_json(index_file) or [] if is_intact(workspace.get_source_path(name))]
    for name in reversed(earlier_names):
        with np.load(workspace.get_source_path(name)) as state:
            candidate = build_response(built_at, state)[1] if is_unseeded else response
            if are_responses_close(candidate, state[RESPONSE_KEY]):
                response = candidate
                break
    else:
        name = compute_digest([*identity, hashlib.sha256(response.tobytes()).hexdigest()]) + ".npz"
        if not dry_run:
            for path in (index_file, workspace.get_source_path(name)):
                path.parent.mkdir(parents=True, exist_ok=True)
            with open_atomic(workspace.get_source_path(name)) as file:
                np.savez(file, **{**operator.get_state(), RESPONSE_KEY: response})  # type: ignore[arg-type]
            write_json(index_file, [*earlier_names, name])
    return FrozenOperator(
        file_name=name,
        row_count=response.shape[1],
        nonzero_row_count=_count_nonzero_rows(response),
        column_count=operator.image_shape.n,
        built_at=built_at,
        uses_rate=uses_rate,
        is_trainable=bool(operator.trainable_names),
        is_convolution=is_convolution,
    )


def _count_nonzero_rows(response: np.ndarray) -> int:
    """Count the measurements that are not always 0, as they are where an operator multiplies by a mask."""
    return int(response.any(0).sum())

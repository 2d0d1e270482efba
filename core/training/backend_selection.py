"""Chooses a run's precision, recomputation, and the fastest backend that a probe has verified on this device."""

import copy
import importlib.util
import json
import math
import os
import pickle
import signal
import subprocess
import sys
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from core.config.keys import get_parent_key
from core.config.registry import RECIPES, is_plugin
from core.config.settings import ResolvedSettings
from core.evaluation import training_cost
from core.measurement.problem import Pairs
from core.models.backends import FUSED_OPTIONS, Backend, Backends, ExecutionOptions, is_plain_dncnn
from core.models.context import Context
from core.models.kernels.config import KernelConfig
from core.models.unrolled import Unrolled
from core.utils import hardware
from core.utils.cache import Cache, CacheEntry, make_key
from core.utils.errors import InputError, summarize_error
from core.utils.rng import use_seed

MAX_ACTIVATION_FRACTION = 0.7  # of the free memory. Larger activations are recomputed
PROBE_TIMEOUT_SECONDS = 600
PROBE_STEP_COUNT = 2  # the first step differs from the others under `pass_features`
MIN_SECONDS_TO_COMPILE = 60  # of estimated training. A shorter run cannot amortize compilation, so it is not probed
COMPILED_DEVICE_TYPES = ("cuda",)  # on a CPU it gains little, and a timed choice would make runs irreproducible
TRITON_CHANNELS = (16, 32, 64)
MAX_TRITON_ELEMENTS = 2**31 - 1  # in the feature maps of one projector, since the kernels' offsets are 32-bit

_CRASH_RETURN_CODES = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGILL, -signal.SIGFPE}
_default_cache = Cache()


class ProbeRequest(NamedTuple):
    backend: Backend
    settings: ResolvedSettings
    device: torch.device
    bf16: bool
    freezes_batch_norm: bool
    contexts: tuple[Context, ...] = ({},)  # the projector's keyword arguments at the first steps, on the CPU


class _TransientProbeError(Exception):
    """The probe was interrupted or ran out of memory, so its outcome must not be cached."""


def select_options(
    network: Unrolled,
    cost: training_cost.NetworkCost,
    pairs: Pairs,
    memory_bytes: int | None,
    cache: Cache | None,
    inputs_id: str,
) -> tuple[ExecutionOptions, dict[Backend, str]]:
    """Return the options for training on `pairs`, and each failed backend's error. `inputs_id` identifies plugins."""
    settings, device, forced = network.settings, pairs.x.device, _read_forced_backend()
    pass_count, update_count = cost.passes, settings.count_updates(len(pairs.x))
    freezes_batch_norm = RECIPES.load(settings.recipe).FREEZES_BATCH_NORM
    bf16 = settings.precision == "mixed" and hardware.has_native_bf16(device)
    activation_bytes = training_cost.estimate_activation_bytes(settings, cost, 2 if bf16 else 4)
    free_bytes = min(hardware.get_free_bytes(device), memory_bytes or math.inf)
    options = FUSED_OPTIONS._replace(bf16=bf16, recompute=activation_bytes > MAX_ACTIVATION_FRACTION * free_bytes)
    failures = {}

    def try_backend(backend: Backend, backends: Backends) -> ExecutionOptions:
        """Return `options` with `backends`, which add `backend`, if that is correct and faster; else `options`."""
        if forced not in (None, backend):
            return options
        contexts = tuple(network.record_contexts(pairs.y[: settings.batch_size])[:PROBE_STEP_COUNT])
        contexts = tree_map_only(torch.Tensor, torch.Tensor.cpu, contexts)
        request = ProbeRequest(backend, settings, device, bf16, freezes_batch_norm, contexts)
        result = _fetch_probe_result(request, cache or _default_cache, inputs_id)
        if backend == Backend.TRITON and not result["error"]:
            backends = backends._replace(kernel_config=KernelConfig(*result["kernel_config"]))
        candidate = options._replace(backends=backends)
        if error := result["error"] or _check_plugin_algorithm(network, candidate, pairs):
            failures[backend] = error
            return options
        saved_seconds = update_count * settings.steps * pass_count * (result["torch_seconds"] - result["seconds"])
        setup_seconds = result["setup_seconds"] if backend == Backend.COMPILED else 0
        if any(contexts):  # a step index, like any other number, is compiled into each step's own graph
            setup_seconds *= max(1, settings.steps / PROBE_STEP_COUNT)
        return candidate if forced or saved_seconds > setup_seconds else options

    if _supports_triton(network, device, bf16):
        training_backend = Backend.TRITON if freezes_batch_norm else Backend.TORCH
        options = try_backend(Backend.TRITON, Backends(training_backend, Backend.TRITON))
    is_long = update_count * training_cost.estimate_gpu_update_seconds(settings, cost) >= MIN_SECONDS_TO_COMPILE
    may_compile = forced == Backend.COMPILED or (is_long and device.type in COMPILED_DEVICE_TYPES)
    # torch.compile leaves the convolutions to cuDNN, so it cannot beat Triton kernels that beat cuDNN.
    may_compile &= not settings.has_scans  # each width would be compiled anew
    if may_compile and options.backends.training == Backend.TORCH and not options.recompute:
        image_count = settings.batch_size // settings.blocks**2
        compiled = options.backends._replace(training=Backend.COMPILED, compiled_batch_size=image_count)
        options = try_backend(Backend.COMPILED, compiled)
    return options, failures


def _check_plugin_algorithm(network: Unrolled, options: ExecutionOptions, pairs: Pairs) -> str | None:
    """Return the error, if any, of a plugin algorithm under `options`, whose backends have no second derivatives."""
    if not is_plugin(network.settings.algorithm):
        return None
    try:
        clone = copy.deepcopy(network, {id(network.operator): network.operator})
        clone.projectors.train(not RECIPES.load(network.settings.recipe).FREEZES_BATCH_NORM)
        with use_seed(0, pairs.x.device):
            loss = clone.compute_iterates(pairs.y[: network.settings.batch_size], clone.block_grid, options).sum()
            torch.autograd.grad(loss, [p for p in clone.parameters() if p.requires_grad], allow_unused=True)
    except Exception as error:
        return summarize_error(error)
    return None


def _read_forced_backend() -> Backend | None:
    choices = Backend.TORCH, Backend.TRITON, Backend.COMPILED
    if (name := os.environ.get("ABLATOR_BACKEND")) and name not in choices:
        raise InputError(f'ABLATOR_BACKEND must be one of {", ".join(choices)}, not "{name}"')
    return Backend(name) if name else None


def _supports_triton(network: Unrolled, device: torch.device, bf16: bool) -> bool:
    settings = network.settings
    element_count = settings.batch_size * settings.shape.pixel_count * settings.channels * max(4, settings.layers + 1)
    return (
        device.type == "cuda"
        and bf16
        and is_plain_dncnn(network.projectors[0], settings.pass_features)
        and settings.shape.channels == 1
        and settings.layers > 0
        and settings.channels in TRITON_CHANNELS
        and element_count <= MAX_TRITON_ELEMENTS
        and importlib.util.find_spec("triton") is not None
    )


def _fetch_probe_result(request: ProbeRequest, cache: Cache, inputs_id: str) -> CacheEntry:
    settings = request.settings
    shape_keys = {"projector", "layers", "channels", "pass_features", "blocks", "batch_size"}
    values = {name: value for name, value in settings.resolve_values().items() if get_parent_key(name) in shape_keys}
    plugin = (inputs_id, settings.residual) if is_plugin(settings.projector) else None  # `residual` decides its adapter
    mode = request.backend, request.bf16, request.freezes_batch_norm, list(map(sorted, request.contexts))
    key = make_key("probe", mode, values, settings.shape, plugin, hardware.describe_platform(request.device))
    try:
        return cache.get_or_compute(key, lambda: run_probe(request))
    except _TransientProbeError as error:
        return {"error": str(error)}


def run_probe(request: ProbeRequest) -> CacheEntry:
    """Run `core.training.probe` in a child process, so that a faulty kernel cannot crash the run."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-B", "-P", "-m", "core.training.probe"]
    try:
        child = subprocess.run(
            command, input=pickle.dumps(request), env=environment, capture_output=True, timeout=PROBE_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return {"error": f"the probe did not finish in {PROBE_TIMEOUT_SECONDS} s"}
    if child.returncode == 0:
        result = json.loads(child.stdout.splitlines()[-1])
        if "out of memory" in (result["error"] or ""):
            raise _TransientProbeError(result["error"])
        return result
    error = f"the probe ended with status {child.returncode}"
    if child.returncode in _CRASH_RETURN_CODES:
        return {"error": error}
    raise _TransientProbeError(f"{error}: {child.stderr.decode(errors='replace').strip()[-200:]}")

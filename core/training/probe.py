"""A child process that checks one backend against the modules in fp32, and times it against the `torch` backend.

It reads a pickled `ProbeRequest` from standard input, and prints the result as a last line of JSON.
"""

import copy
import json
import math
import pickle
import sys
import time
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from core.models.backends import DEFAULT_OPTIONS, FUSED_OPTIONS, Backend, Backends, ExecutionOptions, build_passes
from core.models.factory import build_projector
from core.models.kernels.config import KernelConfig
from core.training.backend_selection import PROBE_STEP_COUNT, ProbeRequest
from core.training.cuda_graphs import CAPTURERS, Workload
from core.utils import hardware
from core.utils.cache import CacheEntry
from core.utils.errors import summarize_error

TIMED_CALL_COUNT = 30
# A backend's relative error may be ERROR_FACTOR times that of torch's layers at the same precision, plus a floor.
ERROR_FACTOR, BF16_ERROR_FLOOR, FP32_ERROR_FLOOR = 2, 0.02, 2e-4


class BackendError(Exception):
    pass


class _ProbeCase:
    """Projectors with random weights, and random inputs of the run's batch shape."""

    def __init__(self, request: ProbeRequest) -> None:
        settings, device, shape = request.settings, request.device, request.settings.shape
        torch.manual_seed(0)
        self.device = device
        projector, self.pass_features = build_projector(settings), settings.pass_features
        self.projectors = nn.ModuleList(copy.deepcopy(projector) for _ in range(PROBE_STEP_COUNT)).to(device)
        self.weights = [weight for weight in self.projectors.parameters() if weight.requires_grad]
        self.batch_size = settings.batch_size // settings.blocks**2
        size = self.batch_size, shape.height * settings.blocks, shape.width * settings.blocks, shape.channels
        self.images, self.cotangents = (
            [torch.randn(size, device=device).permute(0, 3, 1, 2).requires_grad_() for _ in range(PROBE_STEP_COUNT)]
            for _ in range(2)
        )
        contexts = tree_map_only(Tensor, lambda tensor: tensor.to(device), request.contexts)
        self.contexts = (contexts * PROBE_STEP_COUNT)[:PROBE_STEP_COUNT]
        with torch.no_grad():
            for weight in self.weights:  # a layer that starts at zero would hide errors in the others
                weight.add_(torch.randn_like(weight), alpha=0.01)
            for projector, image, context in zip(self.projectors, self.images, self.contexts, strict=True):
                projector.train()(image.clone(), **context)  # sets BatchNorm's statistics, so no activation vanishes
        for module in self.projectors.modules():
            if isinstance(module, _BatchNorm) and request.freezes_batch_norm:
                module.eval()

    def apply(self, options: ExecutionOptions) -> list[Tensor]:
        """Return each step's output and, if gradients are enabled, the gradients of the images and the weights."""
        outputs, features = [], None
        passes = build_passes(list(self.projectors), options, self.pass_features)
        for apply, image, context in zip(passes, self.images, self.contexts, strict=True):
            apply = partial(apply, **context)
            output, features = apply(image, features) if self.pass_features else (apply(image), None)
            outputs.append(output.reshape(image.shape).float())
        if not torch.is_grad_enabled():
            return outputs
        gradients = torch.autograd.grad(outputs, self.images + self.weights, self.cotangents, materialize_grads=True)
        return [*(output.detach() for output in outputs), *gradients]

    def check_accuracy(self, options: ExecutionOptions) -> None:
        results = map(self.apply, (DEFAULT_OPTIONS, FUSED_OPTIONS._replace(bf16=options.bf16), options))
        floor = BF16_ERROR_FLOOR if options.bf16 else FP32_ERROR_FLOOR
        for expected, baseline, actual in zip(*results, strict=True):
            error, norm = (actual - expected).norm(), expected.norm()
            if not error <= ERROR_FACTOR * (baseline - expected).norm() + floor * norm:
                raise BackendError(f"a tensor of shape {tuple(actual.shape)} has relative error {error / norm:.2g}")

    def time_pass(self, options: ExecutionOptions) -> float:
        """Return the minimum seconds of one projector pass, since other workers on the device can only add time."""
        workload: Workload = partial(self.apply, options)
        if self.device.type in CAPTURERS:
            capturer = CAPTURERS[self.device.type]()
            capturer.warm_up(workload, strict=False)
            workload = capturer.capture(workload)
        durations = []
        for _ in range(TIMED_CALL_COUNT):
            start_time = time.perf_counter()
            workload()
            hardware.synchronize(self.device)
            durations.append(time.perf_counter() - start_time)
        return min(durations) / PROBE_STEP_COUNT


def _tune_kernels(case: _ProbeCase, backends: Backends, bf16: bool) -> KernelConfig:
    """Return the fastest kernel configuration, found by coordinate search."""
    from triton.runtime.errors import OutOfResources

    from core.models.kernels import dncnn

    @cache
    def time_config(config: KernelConfig) -> float:
        try:
            return case.time_pass(ExecutionOptions(bf16, backends._replace(kernel_config=config)))
        except OutOfResources:  # this GPU has too little shared memory for the tiling
            return math.inf

    choices: dict[str, Iterable[Any]] = {"convolution_tiling": range(len(dncnn.CONVOLUTION_TILINGS))}
    if torch.is_grad_enabled():
        choices |= {"gradient_tiling": range(len(dncnn.GRADIENT_TILINGS)), "overlaps_gradients": (False, True)}
    best = KernelConfig()
    for name, values in choices.items():
        best = min((best._replace(**{name: value}) for value in values), key=time_config)
    return best


@hardware.disable_tf32()
def probe_backend(request: ProbeRequest) -> CacheEntry:
    """Return the seconds of one projector pass under that backend and under `torch`. Raise if its results are wrong."""
    hardware.prepare_device(request.device)
    hardware.set_cudnn_autotuning(True)
    case, is_triton = _ProbeCase(request), request.backend == Backend.TRITON
    backends = Backends(request.backend, request.backend, case.batch_size)
    # The Triton kernels cannot train with batch statistics, and then only validate and score.
    with torch.set_grad_enabled(request.freezes_batch_norm or not is_triton):
        if not torch.is_grad_enabled():
            case.projectors.eval()
        config = _tune_kernels(case, backends, request.bf16) if is_triton else KernelConfig()
        options = ExecutionOptions(request.bf16, backends._replace(kernel_config=config))
        start_time = time.perf_counter()
        case.check_accuracy(options)
        result = {"error": None, "setup_seconds": time.perf_counter() - start_time, "kernel_config": config}
        if request.backend == Backend.COMPILED:  # a module that counts its calls would recompile on each
            torch.compiler.set_stance("fail_on_recompile")
        result["seconds"] = case.time_pass(options)
        result["torch_seconds"] = case.time_pass(FUSED_OPTIONS._replace(bf16=request.bf16))
    if is_triton:
        with torch.no_grad():
            for bf16 in (True, False):
                case.check_accuracy(options._replace(bf16=bf16))
    return result


if __name__ == "__main__":
    try:
        outcome = probe_backend(pickle.load(sys.stdin.buffer))
    except Exception as error:
        outcome = {"error": summarize_error(error)}
    print(f"\n{json.dumps(outcome)}", flush=True)

"""Runs training updates as CUDA graphs, after verifying that a replay matches an eager update."""

import gc
import os
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from core.training.step import TrainingStep
from core.utils.errors import summarize_error
from core.utils.rng import get_default_rng_state, set_default_rng_state

# The maximum distance between a replay and an eager update, relative to the size of that update. The order of a GPU's
# sums varies, which barely affects the loss, but can flip Adam's first step for a weight whose gradient is near 0.
LOSS_TOLERANCE, STATE_TOLERANCE = 1e-3, 0.2
MAX_CACHED_FRACTION = 0.125  # of the GPU's free memory

Workload = Callable[[], object]


class NotReplayableError(Exception):
    pass


class CudaGraphCapturer:
    """Captures the graphs of one run. They never run concurrently and keep no output, so they share a memory pool."""

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()

    def warm_up(self, workload: Workload, strict: bool) -> None:
        """Run eagerly. If `strict`, raise on a host sync, which would abort a capture and can corrupt the process."""
        with _use_capturable_stream(), warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
            torch.cuda.set_sync_debug_mode("error" if strict else "default")
            try:
                workload()
            finally:
                torch.cuda.set_sync_debug_mode("default")

    def capture(self, workload: Workload) -> Workload:
        """Return a function that replays `workload`. Avoid `torch.cuda.graph`, which waits for other runs' streams."""
        cached_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if cached_bytes > MAX_CACHED_FRACTION * torch.cuda.mem_get_info()[0]:
            torch.cuda.empty_cache()  # frees the pools of earlier graphs, which a capture cannot reuse
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # freeing an earlier run's graph would invalidate the capture
        try:
            with _use_capturable_stream():
                graph.capture_begin(self.pool, capture_error_mode="thread_local")
                try:
                    workload()
                finally:
                    graph.capture_end()
        finally:
            gc.enable()
        return graph.replay


@cache  # one for each GPU, since cuBLAS keeps a workspace for every stream
def _get_side_stream(gpu_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu_index)


@contextmanager
def _use_capturable_stream() -> Iterator[None]:
    """Switch away from the default stream, which cannot be captured. An interleaved run keeps its own."""
    current = torch.cuda.current_stream()
    stream = _get_side_stream(torch.cuda.current_device()) if current == torch.cuda.default_stream() else current
    current.synchronize()
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()


CAPTURERS: dict[str, Callable[[], CudaGraphCapturer]] = {"cuda": CudaGraphCapturer}


class CudaGraphRunner:
    """Runs a training step from one graph per batch size and mixed rate, or eagerly once any capture has failed."""

    def __init__(self, step: TrainingStep) -> None:
        self.step, device_type = step, step.loss_sum.device.type
        self.graphs: dict[tuple[int, int], tuple[Tensor, Workload]] = {}  # the input indices, and the replay
        self.capturer: CudaGraphCapturer | None = None
        self.eager_reason: str | None = None  # also None on a device that has no graphs
        self.has_capture_failed = False
        if device_type not in CAPTURERS:
            return
        if os.environ.get("ABLATOR_CAPTURE") == "0":
            self.eager_reason = "ABLATOR_CAPTURE is 0"
        elif step.eager_reason:
            self.eager_reason = step.eager_reason
        elif step.options.recompute:
            self.eager_reason = "its activations do not fit in memory, and are recomputed"
        elif not isinstance(step.pairs.x, Tensor):
            self.eager_reason = "its patches do not fit in memory, and are read from disk"
        else:
            self.capturer = CAPTURERS[device_type]()

    def __call__(self, indices: Tensor) -> None:
        key = len(indices), self.step.source.rate_index if self.step.source else 0
        if self.capturer and key not in self.graphs:
            self._try_capture(self.capturer, key, indices.clone())
        if self.capturer:
            static_indices, replay = self.graphs[key]
            static_indices.copy_(indices)
            replay()
        else:
            self.step(indices)

    def _try_capture(self, capturer: CudaGraphCapturer, key: tuple[int, int], indices: Tensor) -> None:
        """Capture a graph for this batch size, then restore the weights, optimizer state and RNG state."""
        initial = _Snapshot(self.step)
        try:
            self.graphs[key] = indices, self._capture_and_verify(capturer, indices, initial)
        except Exception as error:  # an error that is unrelated to capturing recurs in the eager update
            reason = f"an update cannot be captured: {summarize_error(error)}"
            self.eager_reason = str(error) if isinstance(error, NotReplayableError) else reason
            self.capturer, self.graphs, self.has_capture_failed = None, {}, True
            self.step.network.zero_grad()
        initial.restore()

    def _capture_and_verify(self, capturer: CudaGraphCapturer, indices: Tensor, initial: "_Snapshot") -> Workload:
        run_step = partial(self.step, indices)
        capturer.warm_up(run_step, strict=False)  # tunes cuDNN, and fills the caches of libraries and operators
        initial.restore()
        before = _get_python_state(self.step.network)
        capturer.warm_up(run_step, strict=True)
        for name, value in _get_python_state(self.step.network).items():
            if before.get(name) != value:
                raise NotReplayableError(f"an update changes {name} in Python, which a replay would not")
        eager = _Snapshot(self.step)
        replay = capturer.capture(run_step)
        initial.restore()
        replay()
        for kind, replayed in initial.tensors.items():
            error, change = (_compute_distance(eager.copies[kind], other) for other in (replayed, initial.copies[kind]))
            if not error <= (LOSS_TOLERANCE if kind == "loss" else STATE_TOLERANCE) * change:
                raise NotReplayableError(
                    f"a replay differs from an eager update in its {kind}: by {error:.2g}, for a change of {change:.2g}"
                )
        return replay


def _compute_distance(first: list[Tensor], second: list[Tensor]) -> float:
    """Return the Euclidean distance between two lists of tensors."""
    first, second = (
        [t if t.is_floating_point() or t.is_complex() else t.double() for t in tensors] for tensors in (first, second)
    )
    return float(torch.stack(torch._foreach_norm(torch._foreach_sub(first, second))).double().norm())


class _Snapshot:
    """A copy of the tensors and the RNG state that an update modifies."""

    def __init__(self, step: TrainingStep) -> None:
        self.tensors, self.device = step.get_mutable_tensors(), step.loss_sum.device
        self.copies = {kind: list(map(torch.empty_like, tensors)) for kind, tensors in self.tensors.items()}
        for kind, tensors in self.tensors.items():
            torch._foreach_copy_(self.copies[kind], tensors)
        self.rng_state = get_default_rng_state(self.device)

    def restore(self) -> None:
        for kind, tensors in self.tensors.items():
            torch._foreach_copy_(tensors, self.copies[kind])
        set_default_rng_state(self.rng_state, self.device)


def _get_python_state(network: nn.Module) -> dict[str, Any]:
    """Return the host state that a plugin may modify: scalars, container sizes, tensor bindings and Python's RNGs."""
    state: dict[str, Any] = {"random's state": random.getstate(), "numpy.random's state": repr(np.random.get_state())}
    for path, module in network.named_modules():
        for name, value in (vars(module) | module._buffers).items():
            if isinstance(value, int | float | str):
                state[f"{path}.{name}"] = repr(value)
            elif isinstance(value, list | dict | set):
                state[f"{path}.{name}"] = len(value)
            elif isinstance(value, Tensor):
                state[f"{path}.{name}"] = id(value), value  # the reference prevents reuse of the id
    return state

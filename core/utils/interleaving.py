"""Cooperative scheduling of several runs in one process. Each has a thread and a CUDA stream, so their kernels overlap.

Only the thread that holds the turn, a global lock, runs Python code. It releases the turn while it waits for its
stream, and its RNG state and fp32 precision are swapped out meanwhile, so a run computes what it would alone.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from core.utils.hardware import preserve_fp32_precision
from core.utils.rng import RngState

MAX_TURN_SECONDS = 0.05
MAX_QUEUED_CHUNKS = 2


class _FairLock:
    """A lock that is granted in the order of the requests."""

    def __init__(self) -> None:
        self._condition, self._queue = threading.Condition(), deque[int]()

    def acquire(self) -> None:
        with self._condition:
            self._queue.append(thread := threading.get_ident())
            self._condition.wait_for(lambda: self._queue[0] == thread)

    def release(self) -> None:
        with self._condition:
            self._queue.popleft()
            self._condition.notify_all()


class _ThreadState(threading.local):
    rng: RngState | None = None  # None outside `interleave`


_turn, _thread = _FairLock(), _ThreadState()


@contextmanager
def interleave(device: torch.device) -> Iterator[None]:
    """Run the body in turns with other threads.

    A thread keeps its stream for later runs, because cuBLAS and the allocator cache memory for each stream.
    """
    _turn.acquire()
    try:
        _thread.rng = RngState(0, device)
        if device.type == "cuda" and torch.cuda.current_stream(device) == torch.cuda.default_stream(device):
            torch.cuda.set_stream(torch.cuda.Stream(device))
        with _thread.rng.activate():
            yield
    finally:
        _thread.rng = None
        _turn.release()


@contextmanager
def release_turn() -> Iterator[None]:
    """Let other runs proceed during the body, which must not launch GPU work or draw random numbers."""
    if _thread.rng is None:
        yield
        return
    with _thread.rng.activate(), preserve_fp32_precision():  # nested, so it reinstalls the process's RNG state
        _turn.release()
        try:
            yield
        finally:
            _turn.acquire()


def _record_event() -> torch.cuda.Event:
    (event := torch.cuda.Event(blocking=True)).record()
    return event


def wait_for_device(device: torch.device) -> None:
    """Wait until the current stream is idle. Call it before a copy to the host, which would block every run."""
    if device.type == "cuda":
        event = _record_event()
        with release_turn():
            event.synchronize()


class Pacer:
    """Limits the updates that are queued on the GPU, so that progress is current and a stop signal acts promptly."""

    def __init__(self, device: torch.device, chunk_size: int) -> None:
        self._is_cuda, self._chunk_size = device.type == "cuda", chunk_size
        self._events: deque[torch.cuda.Event] = deque()
        self._update_count, self._chunk_start = 0, time.monotonic()

    def count_update(self) -> None:
        """Release the turn after each chunk of updates, and wait if more than MAX_QUEUED_CHUNKS are unfinished."""
        self._update_count += 1
        if self._update_count < self._chunk_size and time.monotonic() - self._chunk_start < MAX_TURN_SECONDS:
            return
        if self._is_cuda:
            self._events.append(_record_event())
        with release_turn():
            if len(self._events) > MAX_QUEUED_CHUNKS:
                self._events.popleft().synchronize()
        self._update_count, self._chunk_start = 0, time.monotonic()

"""The protocol between the pool and a worker process, one line of JSON per message.

A worker is started with a `Slot`. It answers each `TaskRequest` with any number of `AttemptUpdate`s and one
`AttemptEnd`. It may be the frozen code of any earlier release, so fields may be appended but never changed.
"""

import json
import os
import re
import signal
import sys
import traceback
from errno import ESTALE
from pathlib import Path
from typing import NamedTuple, cast

from ablator.execution.gpu_discovery import select_gpu
from ablator.schema.records import Attempt, ExitReason
from ablator.storage.lease import LeaseLostError
from core.utils.errors import NO_SPACE_ERRNOS, InputError

# These enable TF32 or bf16 arithmetic in cuBLAS, cuDNN and oneDNN regardless of torch's settings.
_PRECISION_VARIABLES = re.compile("(NVIDIA_TF32|TORCH_ALLOW_TF32_CUBLAS)_OVERRIDE|(ONEDNN|DNNL)_DEFAULT_FPMATH_MODE")
# By default an idle OpenMP thread spins for milliseconds. On busy cores, that starves the thread that it waits for.
_WAIT_POLICY = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}
# Every release has this entry point, and gets as many fields as its Slot declares.
_WORKER_PROGRAM = (
    "import json, os, pathlib, sys; sys.path.insert(0, os.getcwd()); "
    "from ablator.worker.__main__ import Slot, Workspace, main; "
    "main(Workspace(pathlib.Path(sys.argv[1])), Slot(*json.loads(sys.argv[2])[: len(Slot._fields)])); "
    "os._exit(0)"  # all output is on disk, and unloading torch would take another second
)


class Slot(NamedTuple):
    """The resources of one task at a time."""

    device: str  # "cpu" or "cuda"
    thread_count: int
    memory_bytes: int  # share of the device's memory
    gpu: str = ""  # value of CUDA_VISIBLE_DEVICES
    workers_per_gpu: int = 1
    process_index: int | None = None  # slots of a GPU with the same index are CUDA streams of one process

    def build_environment(self) -> dict[str, str]:
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(self.thread_count))
        inherited = {name: value for name, value in os.environ.items() if not _PRECISION_VARIABLES.match(name)}
        wait_policy = {} if inherited.keys() & _WAIT_POLICY else _WAIT_POLICY
        return select_gpu(inherited | threads | wait_policy | {"PYTHONSAFEPATH": ""}, self.gpu)


def build_worker_command(db: Path, slot: Slot) -> list[str]:
    """Return the command that runs the worker of the code in its working directory. `db` only locates jobs/."""
    slot = slot._replace(device="cuda:0") if slot.device == "cuda" else slot  # torch.cuda.set_device needs an index
    return [sys.executable, "-u", "-P", "-c", _WORKER_PROGRAM, str(db), json.dumps(slot)]


class TaskRequest(NamedTuple):
    task_id: str
    submission: str  # the worker stops once the task is no longer assigned to it


class AttemptUpdate(NamedTuple):
    """Fields of the attempt record that only the worker knows. None leaves a field unchanged."""

    device: str | None = None
    versions: dict[str, str] | None = None
    from_update: int | None = None
    eager_because: str | None = None


class AttemptEnd(NamedTuple):
    ended: ExitReason
    error: str | None = None

    @classmethod
    def from_exception(cls, error: Exception) -> "AttemptEnd":
        errno = error.errno if isinstance(error, OSError) else None
        if isinstance(error, LeaseLostError) or errno == ESTALE:
            return cls("stopped")  # transient, so the pool starts another attempt
        if isinstance(error, InputError):
            return cls("failed", str(error))
        if isinstance(error, OSError) and errno in NO_SPACE_ERRNOS:
            return cls("failed", f"disk: {error.strerror}" + (f": {error.filename}" if error.filename else ""))
        summary = "".join(traceback.format_exception_only(error)).strip()[:1000]
        last_frames = "".join(traceback.format_tb(error.__traceback__, limit=-2)).rstrip()
        kind = "memory" if isinstance(error, MemoryError) or "out of memory" in summary else "exception"
        return cls("failed", f"{kind}: {summary}\n{last_frames}")

    @classmethod
    def from_exit_status(cls, status: int, task_id: str) -> "AttemptEnd":
        if status == -signal.SIGKILL:
            return cls("died", "memory, most likely: the worker was killed by SIGKILL")
        cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return cls("died", f"the worker {cause}; see `ablator logs {task_id}`")

    @property
    def is_clean(self) -> bool:
        return self.ended in ("finished", "withdrawn")

    @property
    def is_gpu_full(self) -> bool:
        return self._error_matches("out of memory|ALLOC_FAILED|busy or unavailable")

    @property
    def may_be_caused_by_gpu(self) -> bool:
        return self._error_matches("CUDA|cuDNN|CUBLAS|cuFFT|HIP error|hipBLAS|MIOpen|out of memory|^the worker")

    @property
    def may_be_caused_by_sharing(self) -> bool:
        """True for a crash or an exception, which can spread between the tasks of one process."""
        is_crash = self.ended == "died" and self.error is not None
        return is_crash or (self._error_matches("^exception") and not self.is_gpu_full)

    def _error_matches(self, pattern: str) -> bool:
        return re.search(pattern, self.error or "", re.IGNORECASE) is not None


Reply = AttemptUpdate | AttemptEnd


def to_attempt_fields(reply: Reply) -> Attempt:
    return cast(Attempt, {name: value for name, value in reply._asdict().items() if value is not None})


def encode_reply(task_id: str, reply: Reply) -> bytes:
    return json.dumps({"run_id": task_id, **to_attempt_fields(reply)}).encode() + b"\n"


def decode_reply(line: str) -> tuple[str | None, Reply]:
    """Return the task id, which only a worker that interleaves tasks has to send, and the reply."""
    fields = json.loads(line)
    task_id = fields.pop("run_id", None)
    return task_id, AttemptEnd(**fields) if "ended" in fields else AttemptUpdate(**fields)

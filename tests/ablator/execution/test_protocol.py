"""The messages between the pool and its workers."""

import errno
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import wait_until

from ablator.execution.protocol import AttemptEnd, AttemptUpdate, Slot, TaskRequest, decode_reply, encode_reply
from ablator.execution.worker_process import WorkerProcess
from ablator.storage.lease import LeaseLostError
from core.utils.errors import InputError


@pytest.mark.parametrize("reply", [AttemptUpdate("a GPU", {"torch": "2"}, 0), AttemptEnd("failed", "a cause")])
def test_replies_round_trip(reply):
    task_id, decoded = decode_reply(encode_reply("task", reply).decode())
    assert (task_id, type(decoded), decoded) == ("task", type(reply), reply)


@pytest.mark.parametrize(
    ("end", "ended", "blames_gpu", "blames_sharing"),
    [
        (AttemptEnd.from_exception(LeaseLostError()), "stopped", False, False),
        (AttemptEnd.from_exception(OSError(errno.ESTALE, "Stale file handle")), "stopped", False, False),
        (AttemptEnd.from_exception(OSError(errno.ENOSPC, "No space left on device")), "failed", False, False),
        (AttemptEnd.from_exception(InputError("a file is missing")), "failed", False, False),
        (AttemptEnd.from_exception(KeyError("a bug")), "failed", False, True),
        (AttemptEnd.from_exception(RuntimeError("CUDA error: device-side assert")), "failed", True, True),
        (AttemptEnd.from_exception(RuntimeError("HIP error: invalid device function")), "failed", True, True),
        (AttemptEnd.from_exception(RuntimeError("CUDA out of memory")), "failed", True, False),
        (AttemptEnd.from_exit_status(-signal.SIGSEGV, "task"), "died", True, True),
        (AttemptEnd.from_exit_status(-signal.SIGKILL, "task"), "died", False, True),
    ],
)
def test_failures_are_classified(end, ended, blames_gpu, blames_sharing):
    assert (end.ended, end.may_be_caused_by_gpu, end.may_be_caused_by_sharing) == (ended, blames_gpu, blames_sharing)


BLOCKED_WORKER_SOURCE = """
import collections, os
Slot, Workspace = collections.namedtuple("Slot", "device"), str

def main(*_):
    os.write(2, b"from native code")
    while os.read(0, 100):
        pass
"""


def test_native_output_reaches_the_log_once_and_while_the_task_runs(study):
    (package := study.workspace.get_code_directory("stub") / "ablator/worker").mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package / "__main__.py").write_text(BLOCKED_WORKER_SOURCE)
    study.workspace.get_run("task").path.mkdir()
    with ThreadPoolExecutor() as executor:  # starting a worker blocks signals in the calling thread
        worker = executor.submit(WorkerProcess, study.workspace, "stub", Slot("cpu", 1, 0)).result()
        future = executor.submit(list, worker.run_task(TaskRequest("task", "submission")))
        try:
            wait_until(lambda: study.read_log("task"))
            assert not future.done()
        finally:
            worker.process.kill()
    worker.close()
    assert [reply.ended for reply in future.result()] == ["died"]
    assert study.read_log("task") == "from native code"

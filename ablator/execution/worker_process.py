"""The pool's handle on a worker process."""

import json
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue

from ablator.execution.protocol import (
    AttemptEnd,
    AttemptUpdate,
    Reply,
    Slot,
    TaskRequest,
    build_worker_command,
    decode_reply,
)
from ablator.execution.signals import STOP_SIGNALS
from ablator.storage.workspace import Workspace

STDERR_COPY_SECONDS = 0.25


class WorkerProcess:
    """If `interleaves` is True, several threads may call `run_task` at once."""

    def __init__(self, workspace: Workspace, revision: str, slot: Slot) -> None:
        self.workspace, self.revision, self.interleaves = workspace, revision, slot.process_index is not None
        self.slot_indices: set[int] = set()  # of the slots that use this process
        self.is_retired = False  # if True, it gets no further task
        self._replies: dict[str | None, SimpleQueue[Reply | None]] = {}  # by task id if it interleaves, else by None
        self._lock, self._has_exited = threading.Lock(), False
        # Receives what bypasses the worker's per-run logs: crash dumps, start-up errors and prints of native code.
        self._stderr, self._stderr_offset = tempfile.TemporaryFile(), 0  # noqa: SIM115
        # The child inherits this mask, so a signal that precedes its handlers stays pending.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        self.process = subprocess.Popen(
            build_worker_command(workspace.db, slot), cwd=workspace.get_code_directory(revision),
            env=slot.build_environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._stderr, text=True,
        )  # fmt: skip
        threading.Thread(target=self._route_replies, daemon=True).start()

    def _route_replies(self) -> None:
        assert self.process.stdout
        try:
            with self.process.stdout as lines:
                for task_id, reply in map(decode_reply, lines):
                    self._replies[task_id if self.interleaves else None].put(reply)
        finally:
            with self._lock:
                self._has_exited = self.is_retired = True
                for replies in self._replies.values():
                    replies.put(None)

    def run_task(self, request: TaskRequest) -> Iterator[Reply]:
        """Send `request` and yield the replies. The last is an AttemptEnd, even if the process dies."""
        assert self.process.stdin
        key, offset = request.task_id if self.interleaves else None, self._stderr_offset
        with self._lock:
            replies = self._replies[key] = SimpleQueue()
            if self._has_exited:
                replies.put(None)
            with suppress(BrokenPipeError, ValueError):  # ValueError: another thread has closed the pipe
                print(json.dumps(request), file=self.process.stdin, flush=True)
        end = None
        while not end:
            with suppress(Empty):
                reply = replies.get(timeout=STDERR_COPY_SECONDS)
                if isinstance(reply, AttemptUpdate):
                    yield reply
                else:
                    end = reply or AttemptEnd.from_exit_status(self._wait_for_exit(), request.task_id)
            offset = self._copy_stderr(request.task_id, offset)
        self._stderr_offset = offset
        yield end

    def _copy_stderr(self, task_id: str, offset: int) -> int:
        """Append the worker's stderr from byte `offset` to the task's log, and return the next offset."""
        if (size := os.fstat(self._stderr.fileno()).st_size) > offset:
            with suppress(OSError), self.workspace.get_run(task_id).log_file.open("ab") as log:
                log.write(os.pread(self._stderr.fileno(), size - offset, offset))
        return size

    def _wait_for_exit(self) -> int:
        """Close the worker's stdin, on which it exits, and return its exit status."""
        assert self.process.stdin
        with self._lock, suppress(BrokenPipeError):
            self.process.stdin.close()
        return self.process.wait()

    def close(self) -> None:
        with self._stderr:
            self._wait_for_exit()

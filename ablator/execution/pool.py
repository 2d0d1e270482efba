"""The pool of worker processes behind `ablator run` and every SLURM job. A crash fails only the task that caused it."""

import logging
import math
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from ablator.execution.protocol import AttemptEnd, Slot, TaskRequest, to_attempt_fields
from ablator.execution.signals import STOP_SIGNALS
from ablator.execution.task_queue import TaskQueue
from ablator.execution.worker_process import WorkerProcess
from ablator.schema.records import Assignment, Attempt, get_timestamp, has_fatal_error
from ablator.storage.directories import SubmissionDirectory
from ablator.storage.workspace import Workspace

MAX_STALLED_ATTEMPTS = 3
STOP_TIMEOUT_SECONDS = 50  # a worker in a long validation is killed while its job still has time to requeue

log = logging.getLogger("ablator")


class WorkerPool:
    """Runs the tasks of one submission, with a thread per slot, and records each attempt."""

    def __init__(self, workspace: Workspace, submission: SubmissionDirectory, slots: list[Slot], job_id: str | None):
        self.workspace, self.submission, self.slots, self.job_id = workspace, submission, slots, job_id
        self.revision = submission.read_record()["revision"]
        self.signals: list[int] = []
        self.active: set[str] = set()
        self.ended: dict[str, str | None] = {}  # task id: error, or None if it finished or was unassigned
        self.has_no_gpu_left = False
        self._workers: set[WorkerProcess] = set()
        self._shared_workers: dict[tuple[str, int | None], WorkerProcess] = {}  # by GPU and process index
        self._workers_lock = threading.Lock()
        self._kill_time = math.inf

    def stop(self, signal_number: int = signal.SIGTERM, _frame: object = None) -> None:
        """Tell every worker to save a checkpoint and exit. A second SIGINT kills them without waiting."""
        timeout = 0 if signal_number == signal.SIGINT and signal_number in self.signals else STOP_TIMEOUT_SECONDS
        self.signals.append(signal_number)
        self._kill_time = min(self._kill_time, time.monotonic() + timeout)
        self._signal_workers(signal.SIGTERM)

    def _signal_workers(self, signal_number: int) -> None:
        for worker in list(self._workers):
            worker.process.send_signal(signal_number)

    def run_tasks(self, next_task: Callable[[], str | None], on_poll: Callable[[], None] = lambda: None) -> None:
        """Run tasks until `next_task` returns None or a signal arrives. Call `on_poll` four times a second."""
        is_main_thread = threading.current_thread() is threading.main_thread()  # no other may install handlers
        handled = [number for number in STOP_SIGNALS if is_main_thread and signal.getsignal(number) != signal.SIG_IGN]
        previous_handlers = {number: signal.signal(number, self.stop) for number in handled}
        queue = TaskQueue(self.slots, next_task, lambda: bool(self.signals))
        try:
            with ThreadPoolExecutor(len(self.slots)) as executor:
                futures = [executor.submit(self._run_slot, queue, index) for index in range(len(self.slots))]
                try:
                    while wait(futures, timeout=0.25).not_done:
                        on_poll()
                        if time.monotonic() > self._kill_time:
                            self._signal_workers(signal.SIGKILL)
                except BaseException:
                    self.stop()
                    raise
            for future in futures:
                future.result()
            self.has_no_gpu_left = queue.retired_gpus == {slot.gpu for slot in self.slots}
            # No GPU is left to retry these tasks, so their last error is final.
            for task_id in () if self.signals else filter(self.is_pending, queue.requeued):
                attempt = self._read_attempts(task_id)[-1]
                self._write_attempt(task_id, attempt | {"handed_on": False})
                self.ended[task_id] = attempt["error"]
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def is_pending(self, task_id: str) -> bool:
        directory = self.workspace.get_run(task_id)
        if task_id in self.ended or not directory.is_assigned_to(self.submission.name) or directory.is_finished():
            return False
        return not any(map(has_fatal_error, self._read_attempts(task_id)))

    def _run_slot(self, queue: TaskQueue, slot_index: int) -> None:
        worker = None
        try:
            while task_id := queue.get_task(slot_index):
                self.active.add(task_id)
                is_isolated = False
                while not self.signals and self.is_pending(task_id):
                    assignment = self.workspace.get_run(task_id).read_assignment() or Assignment(batch=None)
                    revision = assignment.get("revision", self.revision)
                    if worker and (worker.revision != revision or worker.is_retired):
                        self._release_worker(worker, slot_index)
                        worker = None
                    worker = worker or self._acquire_worker(slot_index, revision, is_isolated)
                    attempt, end = self._run_attempt(worker, task_id)
                    needs_isolation = worker.interleaves and end.may_be_caused_by_sharing
                    if is_isolated or not end.is_clean:
                        worker.is_retired = True  # its CUDA context may be unusable after an error
                        self._release_worker(worker, slot_index)
                        worker = None
                    if needs_isolation:  # retry in a process of its own, where no other task can make it fail
                        self._write_attempt(task_id, attempt | {"handed_on": True})
                        is_isolated = True
                    elif queue.report_end(slot_index, task_id, end):
                        self._write_attempt(task_id, attempt | {"handed_on": True})
                        self.active.discard(task_id)
                        queue.requeue(task_id)
                        break
                    else:
                        self._write_attempt(task_id, attempt)
                        if end.error or end.is_clean:
                            self.ended[task_id] = end.error
                else:
                    self.active.discard(task_id)
        finally:
            queue.close_slot(slot_index)
            if worker:
                self._release_worker(worker, slot_index)

    def _acquire_worker(self, slot_index: int, revision: str, is_isolated: bool) -> WorkerProcess:
        """Return the process that the slot shares with others or, if it must not share one, a new process."""
        slot = self.slots[slot_index]
        if is_isolated or revision != self.revision:
            slot = slot._replace(process_index=None)
        with self._workers_lock:
            worker = self._shared_workers.get(key := (slot.gpu, slot.process_index))
            if worker is None or worker.is_retired:
                self._workers.add(worker := WorkerProcess(self.workspace, revision, slot))
                if worker.interleaves:
                    self._shared_workers[key] = worker
            worker.slot_indices.add(slot_index)
        return worker

    def _release_worker(self, worker: WorkerProcess, slot_index: int) -> None:
        with self._workers_lock:
            worker.slot_indices.discard(slot_index)
            if worker.slot_indices:
                return
            worker.is_retired = True
        worker.close()

    def _run_attempt(self, worker: WorkerProcess, task_id: str) -> tuple[Attempt, AttemptEnd]:
        """Record the attempt's start and updates. Return the final record, which the caller writes, and its end."""
        progress = self.workspace.get_run(task_id).read_progress()
        saved_update = progress["saved"] if progress else 0
        attempt: Attempt = {
            "started_at": get_timestamp(), "batch": self.submission.name, "host": socket.gethostname(),
            "job_id": self.job_id, "revision": worker.revision, "from_update": saved_update,
        }  # fmt: skip
        starts = [earlier["from_update"] for earlier in self._read_attempts(task_id) if not earlier.get("handed_on")]
        is_pretraining = not saved_update and progress and progress.get("has_checkpoint")  # stays at update 0
        if not is_pretraining and starts[-MAX_STALLED_ATTEMPTS:] == [saved_update] * MAX_STALLED_ATTEMPTS:
            cause = f"no progress past update {saved_update} in {MAX_STALLED_ATTEMPTS} attempts"
            end = AttemptEnd("failed", f"time: {cause}; retry with a longer --time")
        else:
            self._write_attempt(task_id, attempt)
            for reply in worker.run_task(TaskRequest(task_id, self.submission.name)):
                if isinstance(reply, AttemptEnd):  # a worker that is killed along with its job has not failed
                    end = AttemptEnd("died") if reply.ended == "died" and self.signals else reply
                else:
                    self._write_attempt(task_id, attempt := attempt | to_attempt_fields(reply))
        return attempt | to_attempt_fields(end) | {"ended_at": get_timestamp()}, end

    def _read_attempts(self, task_id: str) -> list[Attempt]:
        attempts = self.workspace.get_run(task_id).read_attempts()
        return [attempt for attempt in attempts if attempt["batch"] == self.submission.name]

    def _write_attempt(self, task_id: str, attempt: Attempt) -> None:
        try:
            self.workspace.get_run(task_id).write_attempt(attempt)
        except OSError as error:
            log.warning("cannot record an attempt of %s: %s", task_id, error)

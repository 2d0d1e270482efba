"""Distributes tasks to slots and retires faulty GPUs, which fail tasks quickly and would otherwise receive most."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable

from ablator.execution import gpu_discovery
from ablator.execution.protocol import AttemptEnd, Slot

MAX_GPUS_PER_TASK = 3  # a task that fails on this many GPUs is itself faulty
MAX_GPU_FAULTS = 2  # consecutive tasks that fail on a GPU and then finish on another

log = logging.getLogger("ablator")


class TaskQueue:
    def __init__(self, slots: list[Slot], next_task: Callable[[], str | None], is_stopped: Callable[[], bool]) -> None:
        self.requeued: list[str] = []
        self.retired_gpus: set[str] = set()
        self._slots, self._is_stopped, self._new_tasks = slots, is_stopped, iter(next_task, None)
        self._open_slots = dict(enumerate(slots))
        self._busy_slots: set[int] = set()
        self._failed_gpus: dict[str, set[str]] = defaultdict(set)  # by task id
        self._fault_counts: Counter[str] = Counter()  # by GPU
        self._condition = threading.Condition()

    def get_task(self, slot_index: int) -> str | None:
        """Return the slot's next task id, or None. A GPU slot blocks while another slot may still requeue a task."""
        with self._condition:
            self._busy_slots.discard(slot_index)
            self._condition.notify_all()
            while (slot := self._open_slots.get(slot_index)) and not self._is_stopped():
                if task_id := next((task for task in self.requeued if slot.gpu not in self._failed_gpus[task]), None):
                    self.requeued.remove(task_id)
                if task_id := task_id or next(self._new_tasks, None):
                    self._busy_slots.add(slot_index)
                    return task_id
                if not slot.gpu or not (self._busy_slots or any(map(self._has_untried_gpu, self.requeued))):
                    break
                self._condition.wait(0.25)
            return None

    def close_slot(self, slot_index: int) -> None:
        with self._condition:
            self._open_slots.pop(slot_index, None)
            self._busy_slots.discard(slot_index)
            self._condition.notify_all()

    def report_end(self, slot_index: int, task_id: str, end: AttemptEnd) -> bool:
        """Close the slots that `end` shows to be faulty. Return whether the task should be requeued for another."""
        gpu = self._slots[slot_index].gpu
        with self._condition:
            if end.ended == "finished":
                self._fault_counts[gpu] = 0
                for failed_gpu in self._failed_gpus.pop(task_id, ()):
                    self._fault_counts[failed_gpu] += 1
                    if self._fault_counts[failed_gpu] == MAX_GPU_FAULTS:
                        self._retire_gpu(failed_gpu, "runs that fail on it finish on other GPUs")
            if not (gpu and end.may_be_caused_by_gpu):
                return False
            if end.is_gpu_full and any(slot.gpu == gpu for i, slot in self._open_slots.items() if i != slot_index):
                log.warning("GPU %s is out of memory, and continues with one worker fewer", gpu)
                self._open_slots.pop(slot_index, None)
                return True
        probe_error = gpu_discovery.probe_gpu(gpu).error
        with self._condition:
            self._failed_gpus[task_id].add(gpu)
            if probe_error:
                self._retire_gpu(gpu, probe_error)
            return len(self._failed_gpus[task_id]) < MAX_GPUS_PER_TASK and self._has_untried_gpu(task_id)

    def requeue(self, task_id: str) -> None:
        with self._condition:
            self.requeued.append(task_id)

    def _has_untried_gpu(self, task_id: str) -> bool:
        return any(slot.gpu not in self._failed_gpus[task_id] for slot in self._open_slots.values())

    def _retire_gpu(self, gpu: str, cause: str) -> None:
        if gpu not in self.retired_gpus:
            log.warning("Retiring GPU %s: %s", gpu, cause)
            self.retired_gpus.add(gpu)
            self._open_slots = {index: slot for index, slot in self._open_slots.items() if slot.gpu != gpu}

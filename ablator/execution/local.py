"""Runs tasks on this machine."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from ablator.execution.pool import WorkerPool
from ablator.execution.protocol import Slot
from ablator.execution.slots import allocate_slots
from ablator.execution.slurm.orphaned_jobs import cancel_orphaned_jobs
from ablator.execution.submissions import assign_task, create_submission, name_submission
from ablator.schema import cost_estimates
from ablator.schema.records import Progress, Result, Spec, State, get_prerequisite_run
from ablator.storage.atomic_files import get_file_stamp
from ablator.storage.frozen_code import FrozenCode, freeze_code
from ablator.storage.workspace import Workspace

log = logging.getLogger("ablator")


class TaskCompletion(NamedTuple):
    run_id: str
    error: str | None
    result: Result | None

    @property
    def state(self) -> State:
        if self.result:
            return self.result["state"]
        return State.FAILED if self.error else State.CANCELLED


@dataclass
class LocalActivity:
    """The progress of one `run_locally` call."""

    specs: dict[str, Spec]
    slots: list[Slot]
    active: dict[str, Progress | None] = field(default_factory=dict)
    completions: list[TaskCompletion] = field(default_factory=list)
    was_interrupted: bool = False


ProgressCallback = Callable[[LocalActivity], None]


def run_locally(workspace: Workspace, specs: list[Spec], device: str | None, watch: ProgressCallback) -> LocalActivity:
    """Run `specs` and call `watch` periodically. A task is assigned only as it starts, so `submit` can take the rest.

    A task that already has a result is trained for its weights. One that gets a result meanwhile, or that a new plan
    drops from every study, is skipped.
    """
    ids_with_result = {spec["id"] for spec in specs if workspace.get_run(spec["id"]).read_result()}
    slots = allocate_slots(device, cost_estimates.estimate_demand(specs, workspace.find_timed_runs()))
    # With few runs, start the longest first so that no worker idles at the end. Evaluations keep their set-up order.
    if len(specs) <= 4 * len(slots) and not any(map(get_prerequisite_run, specs)):
        specs = sorted(specs, key=cost_estimates.estimate_flop, reverse=True)
    activity = LocalActivity({spec["id"]: spec for spec in specs}, slots)
    submission, revision = name_submission(workspace), freeze_code(workspace)
    create_submission(submission, {"revision": revision, "device": device, "wanted": list(activity.specs)})
    remaining, claim_lock, code = iter(specs), threading.Lock(), FrozenCode(workspace)
    read_ids = lru_cache(1)(lambda _stamps: {spec["id"] for _, stored in workspace.read_studies() for spec in stored})

    def get_planned_ids() -> set[str]:
        """Return the task ids of all studies, which are read again only after a study file has changed."""
        return read_ids(frozenset(map(get_file_stamp, workspace.studies.glob("*.json"))))

    def claim_task() -> str | None:
        with claim_lock, workspace.lock():
            dropped_ids = initial_ids - get_planned_ids()
            for spec in (spec for spec in remaining if spec["id"] not in dropped_ids):
                directory = workspace.get_run(spec["id"])
                if not directory.read_assignment() and (spec["id"] in ids_with_result or not directory.read_result()):
                    assign_task(workspace, spec, {"batch": submission.name}, code)
                    return spec["id"]
        return None

    def report_progress() -> None:
        for task_id, error in list(pool.ended.items())[len(activity.completions) :]:
            result = None if error else workspace.get_run(task_id).read_result()
            activity.completions.append(TaskCompletion(task_id, error, result))
        activity.active = {task_id: workspace.get_run(task_id).read_progress() for task_id in set(pool.active)}
        watch(activity)

    with workspace.lock():
        cancel_orphaned_jobs(workspace)
        initial_ids = get_planned_ids()
    pool = WorkerPool(workspace, submission, slots, job_id=None)
    with submission.lease:
        report_progress()
        pool.run_tasks(claim_task, report_progress)
        report_progress()
    if pool.has_no_gpu_left:
        log.warning("No GPU is left. The runs that did not start stay planned")
    activity.was_interrupted = bool(pool.signals)
    return activity

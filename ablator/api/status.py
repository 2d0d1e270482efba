"""A study's status: run counts by state, training progress, and the cause of each failure."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ablator.api.notebook import render_progress_html
from ablator.execution.slurm.scheduler import QueryCache, rate_limit
from ablator.plugins.edits import list_edit_warnings
from ablator.report.report import Report
from ablator.schema.records import IN_FLIGHT, Kind, Progress, State, TaskRow, estimate_remaining_seconds
from ablator.schema.studies import StudyDefinition, list_task_ids
from ablator.storage.database.store import Store
from ablator.storage.workspace import Workspace

POLL_SECONDS = 5


class TaskStatus(NamedTuple):
    run_id: str
    state: State
    note: str | None
    job_id: str | None
    progress: Progress | None

    def to_row(self) -> dict[str, Any]:
        row = {"run_id": self.run_id, "state": self.state.value, "note": self.note, "job_id": self.job_id}
        return {**row, **(self.progress or {})}


@dataclass(frozen=True)
class Status:
    study: str
    counts: dict[str, int]  # runs by state
    seconds_left: float | None
    runs: list[TaskStatus] = field(repr=False)
    evaluations: list[TaskStatus] = field(repr=False)
    dropped_in_flight: list[str] = field(repr=False)
    has_rounds_left: bool  # whether tuning or an open claim may add runs, which `seconds_left` omits
    warnings: list[str]  # each names a plugin that was edited after the study was planned

    def has_task_in(self, *states: State) -> bool:
        """Return True if any run or evaluation is in one of `states`."""
        return any(task.state in states for task in self.runs + self.evaluations)

    def _repr_html_(self) -> str:
        running = {run.run_id: run.progress for run in self.runs if run.state == State.RUNNING}
        errors = {t.run_id: t.note or "" for t in self.runs + self.evaluations if t.state == State.FAILED}
        return render_progress_html(f"Study {self.study}", self.counts, running, errors)


@dataclass(frozen=True)
class TrainingStatus(Status):
    """The status after `Study.run`, with the tables requested then, even if the study was planned again meanwhile."""

    report: Report = field(repr=False)


def poll_status(read_status: Callable[[], Status], deadline: float = math.inf) -> Iterator[Status]:
    """Yield the status every POLL_SECONDS until no task is in flight or `time.monotonic()` passes `deadline`."""
    query_cache: QueryCache = {}
    while True:
        with rate_limit(query_cache):
            status = read_status()
        yield status
        if not status.has_task_in(*IN_FLIGHT) or (remaining := deadline - time.monotonic()) <= 0:
            return
        time.sleep(min(POLL_SECONDS, remaining))


def get_status(workspace: Workspace, store: Store, study: StudyDefinition) -> Status:
    rows = store.get_task_rows(list_task_ids(study))
    tasks: dict[Kind, list[TaskStatus]] = {kind: [] for kind in Kind}
    for run_id, row in rows.items():
        progress = workspace.get_run(run_id).read_progress() if row["state"] == State.RUNNING else None
        tasks[row["kind"]].append(TaskStatus(run_id, row["state"], row["note"], row["job_id"], progress))
    runs, dropped_rows = tasks[Kind.TRAIN], store.get_task_rows(study["dropped"])
    counts = Counter(run.state for run in runs)
    return Status(
        study=study["name"],
        counts={state.value: counts[state] for state in State},
        seconds_left=_estimate_study_seconds_left(store, runs, list(rows.values())),
        runs=runs,
        evaluations=tasks[Kind.EVALUATE],
        warnings=list_edit_warnings(workspace, study, store.get_specs),
        dropped_in_flight=[task_id for task_id, row in dropped_rows.items() if row["state"] in IN_FLIGHT],
        has_rounds_left=study.get("has_rounds_left", False),
    )


def _estimate_study_seconds_left(store: Store, runs: list[TaskStatus], rows: list[TaskRow]) -> float | None:
    """Estimate waiting runs on the device that trained most of the study. Return None if no timing is known yet."""
    waiting_ids = [run.run_id for run in runs if run.state in (State.PLANNED, State.QUEUED)]
    estimates = [estimate_remaining_seconds(run.progress) for run in runs if run.state == State.RUNNING]
    running_seconds = [seconds for seconds in estimates if seconds is not None]
    timed_rows = (row for row in rows if row["state"] == State.DONE and row["train_seconds"] and not row["note"])
    device_counts = Counter(row["device"] for row in timed_rows)
    if not (device_counts if waiting_ids else running_seconds):
        return None
    total_seconds = sum(running_seconds)
    if waiting_ids:
        from ablator.schema.cost_estimates import TimingModel  # slow to import

        model, device = TimingModel(store.get_timings()), device_counts.most_common(1)[0][0]
        total_seconds += sum(model.predict_seconds(spec, device) for spec in store.get_specs(waiting_ids))
    return max([*running_seconds, total_seconds / max(1, len(estimates))])

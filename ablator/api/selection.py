"""Selecting the tasks of a run, a table or a study, to cancel them or to read their logs."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ablator.api.database import open_for_reading, open_synced
from ablator.execution.cancellation import cancel_tasks
from ablator.schema.records import FINISHED, IN_FLIGHT, Kind, State
from ablator.schema.studies import filter_study, list_task_ids
from ablator.storage.atomic_files import read_tail
from ablator.storage.database.store import Store
from ablator.storage.workspace import Workspace
from core.utils.errors import InputError


@dataclass(frozen=True)
class TaskSelection:
    study: str | None = None
    run: str | None = None
    table: int | None = None
    dropped: bool = False

    def get_task_ids(self, store: Store) -> list[str]:
        if [self.run is not None, self.table is not None, self.dropped].count(True) > 1:
            raise InputError(f"choose one of run={self.run}, table={self.table} and dropped={self.dropped}")
        if self.run is not None:
            return [store.find_task(self.run)]
        study = store.get_study(self.study)
        if self.table is not None:
            return list_task_ids(filter_study(study, [self.table]))
        return list(study["dropped"]) if self.dropped else list_task_ids(study)


class Cancelled(NamedTuple):
    runs: list[str]
    evaluations: list[str]


class TaskLog(NamedTuple):
    run_id: str
    state: State
    note: str | None
    lines: dict[Path, list[str]]  # by log file, relative to the workspace root


def cancel_selected(workspace: Workspace, selection: TaskSelection) -> Cancelled:
    with open_synced(workspace) as store:
        task_ids = selection.get_task_ids(store)
        if selection == TaskSelection(selection.study):  # the whole study
            task_ids += store.get_study(selection.study)["dropped"]
            workspace.get_continuation_file(store.get_study(selection.study)["name"]).unlink(missing_ok=True)
        states = store.get_states()
        specs = store.get_specs([task_id for task_id in task_ids if states.get(task_id) in (State.PLANNED, *IN_FLIGHT)])
        active_rows = store.get_task_rows(task_id for task_id, state in states.items() if state in IN_FLIGHT)
        cancel_tasks(workspace, specs, {task_id: row["job_id"] for task_id, row in active_rows.items()})
    return Cancelled(*([spec["id"] for spec in specs if spec["kind"] == kind] for kind in (Kind.TRAIN, Kind.EVALUATE)))


def read_logs(workspace: Workspace, selection: TaskSelection, line_count: int | None) -> list[TaskLog]:
    """Read each task's log and, if it is unfinished, its job's. `line_count` defaults to 10, or to all for one run."""
    with open_for_reading(workspace) as store:
        task_ids = selection.get_task_ids(store)
        rows = store.get_task_rows(task_ids)
    max_bytes = 2**24 if line_count or selection.run else 2**14
    first_line = -line_count if line_count else 0 if selection.run else -10
    logs = []
    for task_id in filter(rows.__contains__, task_ids):
        directory, row = workspace.get_run(task_id), rows[task_id]
        paths = [directory.log_file]
        if row["state"] not in FINISHED and (assignment := directory.read_assignment()) and "task" in assignment:
            paths.append(workspace.get_submission(assignment["batch"] or "").get_log_file(assignment["task"]))
        texts = {path.relative_to(workspace.root): read_tail(path, max_bytes) for path in paths}
        tails = {path: text.splitlines()[first_line:] for path, text in texts.items() if text}
        if tails or selection.run:
            logs.append(TaskLog(task_id, row["state"], row["note"], tails))
    return logs

"""Ingestion of jobs/ into the database. It is idempotent, and rebuilds a lost database."""

from collections.abc import Callable
from typing import Protocol

from ablator.schema.records import FINISHED, Attempt, State, TaskState
from ablator.storage.database.connection import create_sqlite_engine
from ablator.storage.database.store import Store
from ablator.storage.directories import RunDirectory
from ablator.storage.workspace import Workspace


class Observer(Protocol):
    """Determines the state of an unfinished task, which depends on whether its job is alive."""

    unreachable: str | None  # the error, if the scheduler could not be queried

    def observe(self, directory: RunDirectory, previous: TaskState, /) -> TaskState: ...


ObserverFactory = Callable[[Workspace, list[RunDirectory]], Observer]


def ingest_workspace(workspace: Workspace, create_observer: ObserverFactory) -> str | None:
    """Update the database in one transaction, and return `Observer.unreachable`. Call with the workspace lock held."""
    with create_sqlite_engine(workspace.db).begin() as connection:
        store, ids_on_disk = Store(connection), workspace.scan_task_ids()
        _ingest_studies(workspace, store, ids_on_disk)
        _ingest_unknown_tasks(workspace, store, ids_on_disk)
        scheduler_error = _ingest_unfinished_tasks(workspace, store, ids_on_disk, create_observer)
        # A worker writes the result before its attempt ends, so an earlier ingestion may have seen only the result.
        for task_id in ids_on_disk.intersection(store.list_finished_with_open_attempt()):
            attempts = workspace.get_run(task_id).read_attempts()
            store.put_attempts(task_id, [attempt for attempt in attempts if attempt.get("ended_at")])
    return scheduler_error


def _ingest_studies(workspace: Workspace, store: Store, ids_on_disk: set[str]) -> None:
    stamps = store.get_study_stamps()
    for path in workspace.studies.glob("*.json"):
        stamp = f"{(stat := path.stat()).st_mtime_ns} {stat.st_size} {stat.st_ino}"
        if stamps.get(path.name) != stamp and (content := workspace.read_study(path)):
            store.put_study(*content, path.name, stamp)
            store.delete_orphaned_plans(keep=ids_on_disk)


def _ingest_unknown_tasks(workspace: Workspace, store: Store, ids_on_disk: set[str]) -> None:
    """Add the tasks that belong to no study, and format 1's evaluations, which have no task directory."""
    states = store.get_states()
    if directories := [workspace.get_run(task_id) for task_id in sorted(ids_on_disk - states.keys())]:
        specs = (d.read_spec() or (result["spec"] if (result := d.read_result()) else None) for d in directories)
        store.add_tasks(filter(None, specs))
    for result in workspace.read_measurements(lambda task_id: states.get(task_id) not in FINISHED):
        store.add_tasks([result["spec"]])
        store.put_result(result)


def _ingest_unfinished_tasks(
    workspace: Workspace, store: Store, ids_on_disk: set[str], create_observer: ObserverFactory
) -> str | None:
    states = store.get_states()
    ids = [i for i, state in states.items() if state not in FINISHED and (i in ids_on_disk or state != State.PLANNED)]
    rows, stored_attempts, histories = store.get_task_rows(ids), store.get_attempts(ids), store.get_histories(ids)
    directories = [workspace.get_run(task_id) for task_id in ids]
    observer = create_observer(workspace, directories)
    for task_id, directory in zip(ids, directories, strict=True):
        previous = TaskState(rows[task_id]["state"], rows[task_id]["note"], rows[task_id]["job_id"])
        current = None if directory.result_file.exists() else observer.observe(directory, previous)
        attempts = directory.read_attempts()
        # The result is read last, so that a run which finishes during this iteration is not recorded as stopped.
        if result := directory.read_result():
            store.put_result(result)
        else:
            if (current := current or observer.observe(directory, previous)) != previous:
                store.set_task_state(task_id, current)
            if attempts and (epochs := directory.read_history()) is not None and epochs != histories[task_id]:
                store.put_history(task_id, epochs)
        if _summarize_attempts(attempts) != _summarize_attempts(stored_attempts[task_id]):
            store.put_attempts(task_id, attempts)
    return observer.unreachable


def _summarize_attempts(attempts: list[Attempt]) -> list[tuple[object, ...]]:
    return [(a["started_at"], a.get("device"), a.get("eager_because"), a.get("ended_at")) for a in attempts]

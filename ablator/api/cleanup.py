"""Listing and removing studies, and deleting unused files."""

import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ablator.api.database import get_possible_specs, open_for_reading, open_synced
from ablator.schema.labels import format_count
from ablator.schema.records import FINISHED, IN_FLIGHT, Kind, State, SubmissionRecord
from ablator.schema.studies import list_run_ids, list_task_ids
from ablator.storage.atomic_files import read_json
from ablator.storage.database.connection import create_sqlite_engine
from ablator.storage.database.store import Store
from ablator.storage.frozen_code import FrozenCode, read_current_code
from ablator.storage.workspace import Workspace
from core.utils.errors import InputError


class StudyListing(NamedTuple):
    name: str
    title: str
    planned_at: str
    counts: dict[str, int]  # runs by state


class Removal(NamedTuple):
    study: str
    runs: list[str]  # ids of the runs that are deleted with the study
    results: int  # how many of those had finished
    shared: int  # how many runs are kept because other studies use them
    size_bytes: int


class FreedBytes(NamedTuple):
    inputs: int  # frozen patches, matrices and plugins, and the setup cache
    code: int
    checkpoints: int


def list_studies(workspace: Workspace) -> list[StudyListing]:
    """List the studies in the order in which they were planned."""
    listings = []
    with open_for_reading(workspace) as store:
        states = store.get_states()
        for study in map(store.get_study, store.list_study_names()):
            counter = Counter(states[run_id] for run_id in list_run_ids(study))
            counts = {state.value: counter[state] for state in State}
            listings.append(StudyListing(study["name"], study["title"], study["planned_at"], counts))
    return listings


def remove_study(workspace: Workspace, name: str | None, dry_run: bool = False) -> Removal:
    """Delete a study and the tasks that no other study uses."""
    with open_synced(workspace) as store:
        study = store.get_study(name)
        name, states, studies_by_task = study["name"], store.get_states(), store.get_studies_by_task()
        task_ids = [task_id for task_id in list_task_ids(study) if studies_by_task[task_id] == [name]]
        if busy_ids := _get_busy_task_ids(workspace, states).intersection(task_ids):
            raise InputError(
                f"study {name} has {format_count(len(busy_ids), 'run')} in flight, so nothing was removed; "
                "wait for it to finish, or run `ablator cancel`"
            )
        if workspace.is_study_reserved(name):
            raise InputError(f"study {name} is in use by `ablator run`, so nothing was removed; wait for it to exit")
        run_ids = [run_id for run_id in list_task_ids(study, Kind.TRAIN) if studies_by_task[run_id] == [name]]
        result_count = sum(states[run_id] in FINISHED for run_id in run_ids)
        paths = [workspace.get_run(task_id).path for task_id in task_ids]
        paths += map(workspace.get_measurement_file, task_ids)
        removal = Removal(name, run_ids, result_count, len(list_run_ids(study)) - len(run_ids), _get_total_bytes(paths))
        if not dry_run:
            store.connection.rollback()
            # Rows are deleted first: after a crash, the next sync ingests the remaining files again.
            with create_sqlite_engine(workspace.db).begin() as connection:
                Store(connection).delete_study(name, workspace.get_study_file(name).name, task_ids)
            _delete_paths(workspace, [workspace.get_study_file(name), workspace.get_contact_sheet_file(name), *paths])
    return removal


def clean_workspace(workspace: Workspace, dry_run: bool = False) -> FreedBytes:
    """Delete unused inputs, frozen code and checkpoints. Keep results, and whatever `load` and `reconstruct` read."""
    with open_synced(workspace) as store:
        states, runs = store.get_states(), {run_id: workspace.get_run(run_id) for run_id in workspace.scan_task_ids()}
        pending_ids = _get_busy_task_ids(workspace, states)
        pending_ids |= {task_id for task_id in store.get_studies_by_task() if states[task_id] not in FINISHED}
        pending_ids |= {id_ for id_, run in runs.items() if states.get(id_) == State.DONE and run.needs_weights()}
        trained_ids = {run_id for run_id, run in runs.items() if run.weights_file.exists()}
        required = set(workspace.list_input_paths(store.get_specs(sorted((pending_ids | trained_ids) & states.keys()))))
        for study in map(store.get_study, store.list_studies_with_rounds_left()):
            required.update(workspace.list_input_paths(list(get_possible_specs(workspace, store, study).values())))
        # An index file maps source images to the patches or whole images extracted from them.
        for index_file in workspace.get_cache_path("patches", "").glob("*.json"):
            if (index := read_json(index_file)) and _get_indexed_file(workspace, index) in required:
                required.update(index_file.parent.glob(f"{index_file.stem}.*"))  # with its image fingerprints
        cached = [path for kind in ("patches", "sources") for path in workspace.get_cache_path(kind, "").glob("[!.]*")]
        revisions = _get_required_revisions(workspace, store, pending_ids)
        inputs = [path for path in cached if path not in required] + ([] if pending_ids else [workspace.setup_cache])
        code = [path for path in workspace.get_cache_path("code", "").glob("*") if path.name not in revisions]
        checkpoints = [path for run_id in runs.keys() - pending_ids for path in runs[run_id].checkpoint_files]
        freed = FreedBytes(*map(_get_total_bytes, (inputs, code, checkpoints)))
        if not dry_run:
            _delete_paths(workspace, inputs + code + checkpoints)
    return freed


def _get_active_submissions(workspace: Workspace) -> list[SubmissionRecord]:
    """Return the submissions whose command is still running, on any machine."""
    submissions = (workspace.get_submission(path.parent.name) for path in workspace.submissions.glob("*/lock"))
    return [submission.read_record() for submission in submissions if submission.lease.is_alive()]


def _get_busy_task_ids(workspace: Workspace, states: dict[str, State]) -> set[str]:
    """Return the tasks that are in flight, waiting in an active `ablator run`, or still leased by a worker."""
    requested = {task_id for record in _get_active_submissions(workspace) for task_id in record.get("wanted", ())}
    busy = {task_id for task_id in requested if states.get(task_id) == State.PLANNED}
    busy |= {task_id for task_id, state in states.items() if state in IN_FLIGHT}
    return busy | {task_id for task_id in workspace.scan_task_ids() if workspace.get_run(task_id).lease.is_alive()}


def _get_indexed_file(workspace: Workspace, index: dict[str, str]) -> Path:
    if "data_id" in index:
        return workspace.get_patches_file(index["data_id"])
    return workspace.get_source_path(f"{index['digest']}.npz")


def _get_required_revisions(workspace: Workspace, store: Store, pending_ids: set[str]) -> set[str]:
    """Return the current code revision, those of jobs in flight, and all that an unfinished study used or needs."""
    studies_by_task = store.get_studies_by_task()
    unfinished_studies = {name for task_id in pending_ids for name in studies_by_task.get(task_id, ())}
    member_ids = {task_id for task_id, names in studies_by_task.items() if unfinished_studies.intersection(names)}
    assignments = filter(None, (workspace.get_run(task_id).read_assignment() for task_id in pending_ids))
    submissions = [workspace.get_submission(name).read_record() for name in {a["batch"] for a in assignments} if name]
    revisions = [submission.get("revision") for submission in submissions + _get_active_submissions(workspace)]
    for attempts in store.get_attempts(pending_ids | member_ids).values():
        revisions += [attempt["revision"] for attempt in attempts]
    pending_specs = store.get_specs(sorted(pending_ids & store.get_states().keys()))
    revisions += map(FrozenCode(workspace).find_revision, pending_specs)
    return {read_current_code()[0], *filter(None, revisions)}


def _get_total_bytes(paths: list[Path]) -> int:
    return sum(file.stat().st_size for path in paths for file in (path, *path.rglob("*")) if file.is_file())


def _delete_paths(workspace: Workspace, paths: list[Path]) -> None:
    """Move `paths` to a trash directory, then delete it, so that a crash leaves no partial directory in place."""
    shutil.rmtree(trash := workspace.jobs / "_trash", ignore_errors=True)
    trash.mkdir(exist_ok=True)
    for index, path in enumerate(filter(Path.exists, paths)):
        shutil.move(path, trash / str(index))
    shutil.rmtree(trash)

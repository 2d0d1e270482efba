"""Opening the database after syncing it with jobs/, and rebuilding it if it is corrupt."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from ablator.execution.task_states import TaskStateObserver
from ablator.rounds.continuation import advance_study, submit_due_tasks
from ablator.schema.records import Spec
from ablator.schema.studies import StudyDefinition, iter_cells, list_task_ids
from ablator.storage.atomic_files import retry_on_stale_handle
from ablator.storage.database import connection
from ablator.storage.database.connection import CorruptDatabaseError, create_sqlite_engine, is_ablator_database, migrate
from ablator.storage.database.ingest import ingest_workspace
from ablator.storage.database.store import Store
from ablator.storage.workspace import Workspace
from core.utils.errors import InputError

log = logging.getLogger("ablator")


def sync_database(workspace: Workspace) -> None:
    with workspace.lock():
        _migrate_and_ingest(workspace)


@contextmanager
def open_synced(workspace: Workspace, create: bool = False) -> Iterator[Store]:
    """Hold the workspace lock for a command that changes jobs/, and sync the database before and after it."""
    _check_exists(workspace, create)
    with workspace.lock():
        workspace.claim_jobs()
        _migrate_and_ingest(workspace)
        with _rebuild_on_corruption(workspace):
            try:
                with create_sqlite_engine(workspace.db).connect() as db:
                    yield Store(db)
            finally:
                retry_on_stale_handle(ingest_workspace)(workspace, TaskStateObserver)


@contextmanager
def open_for_reading(workspace: Workspace) -> Iterator[Store]:
    """Sync the database and open it read-only. In a read-only directory, warn and skip the sync."""
    _check_exists(workspace, create=False)
    with ExitStack() as stack:
        try:
            stack.enter_context(workspace.lock())
            _migrate_and_ingest(workspace)
            stack.enter_context(_rebuild_on_corruption(workspace))
        except OSError as error:
            if not is_ablator_database(workspace.db):
                raise
            log.warning("cannot bring the database up to date (%s), so newer results may be missing", error)
        yield stack.enter_context(_open_without_writing(workspace))


@contextmanager
def open_read_only(workspace: Workspace) -> Iterator[Store]:
    """Open the database without syncing it, for a dry run."""
    with ExitStack() as stack:
        if workspace.jobs.is_dir():
            with suppress(OSError):
                stack.enter_context(workspace.lock())
        yield stack.enter_context(_open_without_writing(workspace))


@contextmanager
def _open_without_writing(workspace: Workspace) -> Iterator[Store]:
    """Open the database read-only or, if its schema is outdated, a migrated temporary copy."""
    with ExitStack() as stack:
        path = workspace.db
        if connection.read_revision(path, "ro") != connection.list_revisions()[-1]:
            path = shutil.copyfile(path, Path(stack.enter_context(TemporaryDirectory()), path.name))
            migrate(path)
        yield Store(stack.enter_context(create_sqlite_engine(path, "ro").connect()))


def _check_exists(workspace: Workspace, create: bool) -> None:
    if is_ablator_database(workspace.db):
        return
    workspace.check_owns_jobs()
    if not (create or _has_stored_files(workspace)):
        raise InputError(f"there is no study in {workspace.root}; start with `ablator plan GRID`, or use --db")


def _has_stored_files(workspace: Workspace) -> bool:
    return workspace.studies.is_dir() or (workspace.jobs.is_dir() and bool(workspace.scan_task_ids()))


def _migrate_and_ingest(workspace: Workspace) -> None:
    try:
        migrate(workspace.db)
        scheduler_error = retry_on_stale_handle(ingest_workspace)(workspace, TaskStateObserver)
        if _advance_rounds(workspace):
            retry_on_stale_handle(ingest_workspace)(workspace, TaskStateObserver)
    except CorruptDatabaseError as error:
        log.warning("%s", _rebuild_database(workspace, error))
        return
    if scheduler_error:
        log.warning("%s. Runs in its queue keep their last known state", scheduler_error)


def _advance_rounds(workspace: Workspace) -> bool:
    """Start the next round of each study whose results allow it. Return whether jobs/ changed."""
    with create_sqlite_engine(workspace.db).connect() as db:
        store = Store(db)
        changes = [advance_study(workspace, name, store.get_results) for name in store.list_studies_with_rounds_left()]
    return submit_due_tasks(workspace) or any(changes)


def get_possible_specs(workspace: Workspace, store: Store, study: StudyDefinition) -> dict[str, Spec]:
    """Return the specs of the study's tasks and of those that a later round may add, which only its file holds."""
    specs = {spec["id"]: spec for spec in store.get_specs(list_task_ids(study))}
    if any("candidates" in cell for cell in iter_cells(study["tables"] + study["figures"])):
        _, stored_specs = workspace.read_study(workspace.get_study_file(study["name"])) or (None, [])
        return {spec["id"]: spec for spec in stored_specs} | specs
    return specs


@contextmanager
def _rebuild_on_corruption(workspace: Workspace) -> Iterator[None]:
    """Handle corruption that SQLite detects only when a query reads the affected page."""
    try:
        yield
    except CorruptDatabaseError as error:
        raise InputError(f"{_rebuild_database(workspace, error)}. Run the command again") from None


def _rebuild_database(workspace: Workspace, error: CorruptDatabaseError) -> str:
    """Back up the corrupt file, rebuild it from jobs/ and return a message. The caller must hold the lock."""
    if not _has_stored_files(workspace):
        raise InputError(f"{error}, and there is no jobs/ to rebuild it from; restore a copy, or import an export")
    backup = workspace.db.rename(f"{workspace.db}.damaged-{datetime.now(UTC):%Y%m%d-%H%M%S.%f}")
    Path(f"{workspace.db}-journal").unlink(missing_ok=True)
    migrate(workspace.db)
    ingest_workspace(workspace, TaskStateObserver)
    return f"{error}. It was rebuilt from jobs/, and the damaged file is kept as {backup.name}"

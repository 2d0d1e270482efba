"""Connections to results.db: creation, migration, and rejection of other programs' databases."""

import errno
import fcntl
import os
import re
import shutil
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from sqlalchemy import Engine, NullPool, create_engine, event
from sqlalchemy.engine import ExceptionContext

from ablator.storage.atomic_files import open_atomic
from core.utils.errors import InputError
from core.utils.text import escape_undecodable

APPLICATION_ID = int.from_bytes(b"ABLT")
BUSY_TIMEOUT_SECONDS = 60
MIGRATIONS = Path(__file__).parent / "migrations"


class CorruptDatabaseError(InputError):
    pass


def _connect(path: Path, mode: str = "rw") -> sqlite3.Connection:
    """Connect with SQLite's locks, which protect other readers, or without them if the file system has none."""
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    connection = sqlite3.connect(uri, timeout=0, isolation_level=None, uri=True)
    try:
        connection.execute("PRAGMA schema_version")
    except sqlite3.DatabaseError as error:
        name = error.sqlite_errorname
        # SQLite reports ENOLCK, from NFS without a lock manager, as if another process held the lock.
        if not (name.startswith("SQLITE_BUSY") and _supports_locks(path)):
            connection.close()
            if not re.match("SQLITE_BUSY|SQLITE_IOERR.*LOCK", name):
                raise
            return sqlite3.connect(f"{uri}&nolock=1", isolation_level=None, uri=True)
    connection.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_SECONDS * 1000}")
    return connection


def _supports_locks(path: Path) -> bool:
    """Lock the first byte, which SQLite never locks."""
    with path.open("rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1)
        except OSError as error:
            return error.errno != errno.ENOLCK
    return True


def _escape_parameters(row: Iterable[Any]) -> list[Any]:
    return [escape_undecodable(value) if isinstance(value, str) else value for value in row]


def _translate_error(path: Path, error: BaseException) -> BaseException:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return CorruptDatabaseError(f"{path} is damaged ({error})")
    if name.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_BUSY")):
        return OSError(f"{path}: {error}")
    return error


def create_sqlite_engine(path: Path, mode: str = "rw") -> Engine:
    """Create an engine with SQLite's default rollback journal, because WAL does not work on network file systems."""
    engine = create_engine("sqlite://", creator=lambda: _connect(path, mode), poolclass=NullPool)
    # sqlite3 would begin a transaction only at the first write, and never for DDL.
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))

    # sqlite3 cannot bind a path that is not valid UTF-8, and one such value would fail every later ingestion.
    @event.listens_for(engine, "do_execute")
    def execute_escaped(cursor: sqlite3.Cursor, statement: str, row: Any, _context: object) -> bool:
        try:
            cursor.execute(statement, row)
        except UnicodeEncodeError:
            cursor.execute(statement, _escape_parameters(row))
        return True

    @event.listens_for(engine, "do_executemany")
    def execute_many_escaped(cursor: sqlite3.Cursor, statement: str, rows: Any, _context: object) -> bool:
        try:
            cursor.executemany(statement, rows)
        except UnicodeEncodeError:  # every insert is OR REPLACE or OR IGNORE, so the earlier rows may be repeated
            cursor.executemany(statement, map(_escape_parameters, rows))
        return True

    @event.listens_for(engine, "handle_error")
    def raise_translated_error(context: ExceptionContext) -> None:
        if (error := _translate_error(path, context.original_exception)) is not context.original_exception:
            raise error

    return engine


def list_revisions() -> list[str]:
    """Return the revision ids, oldest first, from the file names: importing Alembic would slow every command."""
    return sorted(path.name[:4] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))


def is_ablator_database(path: Path) -> bool:
    """Return False for a missing or empty file, and raise for a foreign one. Reading the header needs no lock."""
    if not path.exists() or not path.stat().st_size:
        return False
    with path.open("rb") as file:
        header = file.read(100)
    if not header.startswith(b"SQLite format 3"):
        raise InputError(f"cannot read {path}: not an SQLite database. Move it away to have it rebuilt from jobs/")
    # The application id is also absent while an interrupted first transaction awaits its rollback.
    is_empty = header[28:32] <= (1).to_bytes(4) or Path(f"{path}-journal").exists()
    if header[68:72] != APPLICATION_ID.to_bytes(4) and not is_empty:
        raise InputError(f"{path} is another program's database, and was left untouched; choose one with --db")
    return True


def read_revision(path: Path, mode: str = "rw") -> str | None:
    """Return the schema revision, or None before the first migration. Raise for a foreign or newer database."""
    if not is_ablator_database(path):
        return None
    try:
        with closing(_connect(path, mode)) as db:
            if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                return None
            if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise InputError(f"{path} is another program's database, and was left untouched; choose one with --db")
            revision = db.execute("SELECT version_num FROM alembic_version").fetchone()[0]
    except sqlite3.DatabaseError as error:
        raise _translate_error(path, error) from None
    if revision not in list_revisions():
        raise InputError(f"{path} has schema {revision}, from a newer release of ablator; upgrade to read it")
    return revision


def migrate(path: Path) -> None:
    """Create the database, or back it up and upgrade it, in one transaction. Call with the workspace lock held."""
    _make_writable(path)
    revision = read_revision(path)
    if revision == list_revisions()[-1]:
        return
    from alembic import command
    from alembic.config import Config

    if revision:
        _copy_file(path, path.with_name(f"{path.name}.backup-{revision}"))
    with create_sqlite_engine(path).begin() as connection:
        connection.exec_driver_sql(f"PRAGMA application_id = {APPLICATION_ID}")
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        command.upgrade(config, "head")


def _make_writable(path: Path) -> None:
    """Apply the umask, so that a group can share the database. SQLite itself creates files with at most mode 644."""
    if not path.exists():
        path.touch()
    elif not os.access(path, os.W_OK) and path.stat().st_mode & 0o200 and not Path(f"{path}-journal").exists():
        _copy_file(path, path)  # replaces another user's file by one that this user owns


def _copy_file(path: Path, target: Path) -> None:
    with path.open("rb") as old, open_atomic(target) as new:
        shutil.copyfileobj(old, new)

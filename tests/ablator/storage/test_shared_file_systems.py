"""Shared file systems: no locks or hard links, size limits, stale handles, and a database that becomes read-only."""

import errno
import os
import re
import resource
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import ABLATOR_EXECUTABLE, require_program

from ablator.api import database
from ablator.execution.protocol import AttemptEnd
from ablator.storage.atomic_files import open_atomic
from ablator.storage.database.connection import create_sqlite_engine

NO_LOCKS_SOURCE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
int fcntl64(int fd, int command, ...) {
    if (command == F_GETLK || command == F_SETLK || command == F_SETLKW) return errno = LOCK_ERRNO, -1;
    __builtin_va_list rest;
    __builtin_va_start(rest, command);
    return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, "fcntl64"))(fd, command, __builtin_va_arg(rest, void *));
}
int link(const char *from, const char *to) { return errno = EPERM, -1; }
int linkat(int a, const char *from, int b, const char *to, int flags) { return errno = EPERM, -1; }
"""


def preload_lock_failure(directory, errno_name):
    """Return an environment in which `fcntl` locks fail with that error, and hard links with EPERM."""
    require_program(shutil.which("cc"), "a C compiler")
    command = ["cc", "-shared", "-fPIC", f"-DLOCK_ERRNO={errno_name}", "-xc", "-o", directory / "no_locks.so", "-"]
    subprocess.run(command, input=NO_LOCKS_SOURCE.encode(), check=True)
    return os.environ | {"LD_PRELOAD": str(directory / "no_locks.so")}


@pytest.mark.slow
def test_run_works_without_fcntl_locks_or_hard_links(study, tmp_path):
    env = preload_lock_failure(tmp_path, "ENOSYS")
    control = "import sqlite3; sqlite3.connect('other.db').execute('create table t (a)')"
    assert b"disk I/O error" in subprocess.run([sys.executable, "-c", control], env=env, capture_output=True).stderr
    subprocess.run([ABLATOR_EXECUTABLE, "run", study.write_grid()], env=env, check=True)
    assert [row["state"] for row in study.query_rows()] == ["done"]


@pytest.mark.slow
def test_database_is_rebuilt_on_nfs_without_a_lock_manager(stored_study, tmp_path):
    env = preload_lock_failure(tmp_path, "ENOLCK")
    control = "import sqlite3; sqlite3.connect('other.db', timeout=0).execute('create table t (a)')"
    assert b"database is locked" in subprocess.run([sys.executable, "-c", control], env=env, capture_output=True).stderr
    stored_study.workspace.db.unlink()
    subprocess.run([ABLATOR_EXECUTABLE, "sync"], env=env, check=True)
    assert [row["state"] for row in stored_study.query_rows()] == ["done"] * 2


def test_lock_of_another_connection_is_awaited(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db", isolation_level=None, check_same_thread=False)) as writer:
        writer.executescript("create table t (a); begin exclusive; insert into t values (1)")
        (timer := threading.Timer(0.3, writer.commit)).start()
        with create_sqlite_engine(tmp_path / "a.db").connect() as reader:
            rows = reader.exec_driver_sql("select * from t").all()
        timer.join()
    assert rows == [(1,)]


@pytest.mark.parametrize("write", [lambda file: file.write(bytes(10**5)), lambda file: np.save(file, np.ones(10**5))])
def test_write_past_the_file_size_limit_names_the_file(tmp_path, write):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**4, limits[1]))
    try:
        with pytest.raises(OSError) as error, open_atomic(path := tmp_path / "large.npy") as file:
            write(file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(path) in str(error.value)
    assert re.fullmatch(f"disk: .+: {re.escape(str(path))}", AttemptEnd.from_exception(error.value).error)
    assert not list(tmp_path.iterdir())


def test_stale_file_handle_is_retried(stored_study, monkeypatch):
    stored_study.workspace.db.unlink()
    opened_paths, original_open = set(), Path.open

    def fail_first_open(path, *args, **kwargs):
        if "jobs" in path.parts and path not in opened_paths and not path.name.endswith(".tmp"):
            opened_paths.add(path)
            raise OSError(errno.ESTALE, "Stale file handle")
        return original_open(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", fail_first_open)
    monkeypatch.setattr("ablator.storage.atomic_files.RETRY_DELAYS_SECONDS", (0,))
    assert stored_study.get_state_counts() == {"done": 2}
    assert {"result.json", "_lock"} <= {path.name for path in opened_paths}


@pytest.mark.slow
def test_run_fails_if_results_cannot_be_ingested(study, monkeypatch):
    original_ingest = database.ingest_workspace

    def fail_once_finished(*args):
        if any(study.directory.glob("jobs/*/result.json")):
            raise OSError("attempt to write a readonly database")
        return original_ingest(*args)

    with monkeypatch.context() as patch:
        patch.setattr(database, "ingest_workspace", fail_once_finished)
        assert "safe in jobs/" in study("run", study.write_grid(), exit_code=2)
    assert study.get_state_counts() == {"done": 1}

"""The database file: its location, permissions and migrations."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import ablator
from ablator.storage.database import connection, tables


def test_migrations_create_the_declared_tables(study):
    connection.migrate(study.workspace.db)
    for name, table in tables.metadata.tables.items():
        actual = {(row["name"], row["type"], row["pk"] > 0) for row in study.query_rows(f"pragma table_info({name})")}
        assert actual == {(column.name, str(column.type), column.primary_key) for column in table.columns}
    assert study.query_rows("pragma journal_mode") == [{"journal_mode": "delete"}]


def test_migration_is_atomic_and_makes_a_backup(stored_study, tmp_path, monkeypatch):
    stored_study("sync")
    original, revision = stored_study.workspace.db.read_bytes(), connection.list_revisions()[-1]
    monkeypatch.setattr(connection, "MIGRATIONS", shutil.copytree(connection.MIGRATIONS, tmp_path / "migrations"))
    source = (
        f"from alembic import op\nrevision, down_revision = '9000', '{revision}'\n"
        "def upgrade():\n    op.execute('ALTER TABLE runs ADD COLUMN extra TEXT')\n"
    )
    (script := connection.MIGRATIONS / "versions/9000_next.py").write_text(source + "    1 / 0")
    with pytest.raises(ZeroDivisionError):
        stored_study("sync")
    assert stored_study.workspace.db.read_bytes() == original
    script.write_text(source)
    stored_study("sync")
    assert Path(f"results.db.backup-{revision}").read_bytes() == original
    assert stored_study.query_rows("select distinct extra from runs") == [{"extra": None}]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("UPDATE alembic_version SET version_num = '9999'", "schema 9999"),
        ("PRAGMA application_id = 0", "another program's database"),
    ],
)
def test_newer_or_foreign_database_is_rejected_unmodified(stored_study, sql, message):
    with closing(sqlite3.connect(stored_study.workspace.db)) as db:
        db.executescript(sql)
    original = stored_study.workspace.db.read_bytes()
    assert message in stored_study("status", exit_code=2)
    assert message in stored_study("plan", stored_study.write_grid(), exit_code=2)
    assert stored_study.workspace.db.read_bytes() == original


@pytest.mark.slow
def test_db_option_and_environment_variable_select_the_workspace(study, monkeypatch):
    study("plan", study.write_grid(), "--db", "elsewhere/a.db")
    assert "no study" in study("status", exit_code=2)
    assert sorted(path.name for path in study.directory.iterdir()) == ["elsewhere", "grid.toml"]
    assert "1 planned" in study("--db", "elsewhere/a.db", "status")
    monkeypatch.setenv("ABLATOR_DB", "elsewhere/a.db")
    assert len(ablator.results()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [("results.db", "scratch.db"), ("scratch.db", "results.db")])
def test_second_database_cannot_claim_the_jobs_directory(study, first, second):
    study("plan", study.write_grid(), "--db", first)
    assert f"belongs to {first}" in study("plan", study.write_grid(seed=[1, 2]), "--db", second, exit_code=2)
    assert len(ablator.results(db=first)) == 1
    Path(first).rename(second)
    study("plan", "grid.toml", "--db", second)
    assert len(ablator.results(db=second)) == 2


def test_database_mode_follows_umask_and_is_repaired(stored_study, monkeypatch):
    db, previous_umask = stored_study.workspace.db, os.umask(0o002)
    try:
        db.unlink()
        stored_study("sync")
        assert db.stat().st_mode & 0o777 == 0o664
        db.chmod(0o644)
        # Simulate another user of the same group.
        monkeypatch.setattr(os, "access", lambda path, mode: bool(Path(path).stat().st_mode & 0o020))
        assert stored_study.get_state_counts() == {"done": 2}
        assert db.stat().st_mode & 0o777 == 0o664
    finally:
        os.umask(previous_umask)

"""Which existing files `export` and `report --out` may write to."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import REPOSITORY


@pytest.fixture
def finished_study(study):
    shutil.copytree(REPOSITORY / "tests/fixtures/format-4", study.directory, dirs_exist_ok=True)
    Path("stored.db").rename(study.workspace.db)
    return study


@pytest.mark.slow
def test_report_overwrites_only_reports(finished_study):
    finished_study("export", "export.txt")
    shutil.copy("grid.toml", "grid.txt")
    for name in ("grid.toml", "grid.txt", "export.txt", f"jobs/{finished_study.get_run_ids()[0]}/result.json"):
        original = Path(name).read_bytes()
        assert f"--out {name}" in finished_study("report", "--out", name, exit_code=2)
        assert Path(name).read_bytes() == original
    assert ".tex" in finished_study("report", "--out", "t.pdf", exit_code=2)
    for _ in range(2):
        finished_study("report", "--out", "t.txt")


@pytest.mark.parametrize("command", [["export"], ["report", "--out"]])
def test_database_is_never_overwritten(finished_study, command):
    finished_study("sync")
    original = finished_study.workspace.db.read_bytes()
    assert "results.db" in finished_study(*command, "results.db", exit_code=2)
    assert finished_study.workspace.db.read_bytes() == original


@pytest.mark.parametrize("command", [["export"], ["report", "--out"]])
def test_output_is_written_through_a_symlink_and_a_pipe(finished_study, command):
    (link := finished_study.directory / "link").symlink_to("target")
    finished_study(*command, link)
    os.mkfifo(pipe := finished_study.directory / "pipe")
    with subprocess.Popen(["timeout", "30", "cat", pipe], stdout=subprocess.PIPE) as reader:
        finished_study(*command, pipe)
        assert reader.stdout.read() == Path("target").read_bytes()
    assert link.is_symlink()
    assert pipe.is_fifo()

"""A study that an earlier release left half finished gets the results that its own release would have produced."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import REPOSITORY, StudyDriver, wait_until

import ablator

pytestmark = pytest.mark.slow
RELEASES = {  # one for each stored format
    "0.2.0": "45333e3", "0.3.0": "1d1ac45", "0.4.0": "8216915", "0.5.0": "2e2204e", "0.8.0": "0a74dbb",
}  # fmt: skip


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def extract_release(commit, directory):
    process = subprocess.run(["git", "archive", commit, "ablator", "core", "jobs"], cwd=REPOSITORY, capture_output=True)
    if process.returncode:
        pytest.skip("this checkout has no history")
    with tarfile.open(fileobj=io.BytesIO(process.stdout)) as archive:
        archive.extractall(directory, filter="data")
    # Recent releases compute what today's code does. Another recipe version makes their runs need the frozen code.
    for path in filter(Path.exists, (directory / "core/training/recipes.py", directory / "core/config/registry.py")):
        replace_text(path, '", version=3', '", version=93')


def train_and_snapshot(reference, study, python_path, suspend_run):
    """Train `reference` with the code on `python_path`, and copy it to `study` in the middle of its second run."""
    jobs = reference.workspace.jobs

    def is_in_second_run():
        saved = (
            path.parent.name for path in jobs.glob("*/checkpoint.pt") if not path.with_name("result.json").exists()
        )
        return any(jobs.glob("*/result.json")) and any("epoch" in reference.read_log(run_id) for run_id in saved)

    env = {"PYTHONPATH": python_path, "LOKY_MAX_CPU_COUNT": "1", "ABLATOR_CHECKPOINT_SECONDS": "0.1"}
    command = [sys.executable, "-m", "ablator", "run", "grid.toml"]
    with subprocess.Popen(command, cwd=reference.directory, env=os.environ | env, start_new_session=True) as process:
        wait_until(is_in_second_run)
        with suspend_run(reference, process):
            shutil.copytree(reference.directory, study.directory, dirs_exist_ok=True)
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("version", "command"),
    [(version, {"0.2.0": "submit", "0.3.0": "retry"}.get(version, "run")) for version in RELEASES],
)
def test_half_finished_study_finishes_on_its_frozen_code(
    request, study, tmp_path, prepend_python_path, suspend_run, version, command
):
    extract_release(RELEASES[version], tmp_path / "old")
    (reference := StudyDriver(tmp_path / "reference", study.image_directory)).directory.mkdir()
    reference.write_grid(seed=[0, 1, 2], updates=150, denoising=20 if version >= "0.4.0" else None)
    train_and_snapshot(reference, study, prepend_python_path(tmp_path / "old"), suspend_run)
    assert study.get_state_counts() == {"done": 1, "planned": 2}
    study("clean")

    if command == "run":
        assert "--study grid.1" in study("plan", "grid.toml")
        study("clean")
        study("run", "--study", "grid.1")
    else:
        request.getfixturevalue("slurm")
        if command == "retry":
            study("cancel")
        study(command, "--device", "cpu", "--partition", "cpu")
        assert study.wait_until_idle() == {"done": 3}
        assert "--study grid.1" in study("plan", "grid.toml")
    expected = reference.get_deterministic_results()[0]
    assert [row for row in study.get_deterministic_results()[0] if row["state"] == "done"] == expected
    assert len(study.query_rows("select distinct revision from attempts")) == 1
    assert any("resumed from update" in study.read_log(row["run_id"]) for row in expected)
    assert study("report", "--study", "grid.1", "--table", "1") == reference("report", "--table", "1")
    assert "3 results" in study("export", "all.jsonl") + study.stderr
    assert "3 already here" in reference("import", study.directory / "all.jsonl")
    for row in expected:
        networks = (ablator.load(row["run_id"], db=driver.workspace.db) for driver in (study, reference))
        assert torch.equal(*(network(torch.ones(1, 32)) for network in networks))


def test_unstarted_study_finishes_on_the_code_of_its_plan_once_its_packages_are_installed(
    study, tmp_path, prepend_python_path
):
    for package in ("ablator", "core", "jobs"):
        shutil.copytree(REPOSITORY / package, tmp_path / "next" / package)
    replace_text(tmp_path / "next/core/config/registry.py", 'Fast", version=', 'Fast", version=9')
    (tmp_path / "next/core/training/recipes.py").write_text("raise SystemExit('the wrong code')")
    study("plan", study.write_grid())
    (frozen_lease,) = study.workspace.jobs.glob("_cache/code/*/ablator/storage/lease.py")
    replace_text(frozen_lease, "\nimport os\n", "\nimport os\nfrom former.dependency import Lock\n")

    def run_next_release(command):
        process = study.start_command(command, PYTHONPATH=prepend_python_path(tmp_path / "next"))
        return process.communicate()[0], process.returncode

    assert run_next_release("clean")[1] == 0
    output, exit_code = run_next_release("run")
    assert (exit_code, study.get_state_counts()) == (2, {"planned": 1})
    assert "former.dependency" in output
    (tmp_path / "next/former").mkdir()
    (tmp_path / "next/former/dependency.py").write_text("Lock = None")
    assert run_next_release("run")[1] == 0
    assert study.get_state_counts() == {"done": 1}

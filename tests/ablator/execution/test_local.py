"""Real training through `ablator run`, and everything that can interrupt it."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from helpers import (
    StudyDriver,
    assert_each_run_finished_once,
    get_training_run_ids,
    get_worker_pid,
    plan_throttled_grid,
    wait_until,
)

import ablator
from ablator.storage.atomic_files import read_json, write_json

pytestmark = pytest.mark.slow
FAULTY_PROJECTORS = """
import os, sys
from core.models.projectors import DnCNN

class Raises(DnCNN):
    def forward(self, x):
        if "IS_FIXED" not in os.environ:
            raise KeyError("my mistake")
        return super().forward(x)

class Crashes(DnCNN):
    def forward(self, x):
        print("from print")
        print("from sys.stderr", file=sys.stderr)
        os.write(1, b"from native code")
        os._exit(7)

class Killed(DnCNN):
    def forward(self, x):
        if "IS_KILLED" in os.environ:
            os.kill(os.getpid(), 9)
        return super().forward(x)

class Diverges(DnCNN):
    def forward(self, x):
        return super().forward(x) / 0
"""


@pytest.fixture(autouse=True)
def _single_worker(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")


@pytest.fixture
def start_run(study):
    """Return a function that trains the study in a thread, whose workers come from the fork server."""
    with ThreadPoolExecutor() as executor:
        yield lambda: executor.submit(ablator.Study(db=study.workspace.db).run)


def test_grid_to_table_and_pandas(study):
    (study.directory / "core.py").write_text("raise SystemExit('the wrong core')")
    table = study("run", study.write_grid(algorithm=["demun", "amp"], loss=["last", "intermediate"], omega=[1, 0.5]))
    frame = pd.read_sql("select * from results", "sqlite:///results.db")
    assert list(frame.state) == ["done"] * 6
    assert all(f"{psnr:.2f}" in table for psnr in [*frame.psnr_db, *frame.linear_psnr_db])
    assert frame.omega.isna().sum() == 2
    last_step = ablator.curves().query("step == 2").set_index("run_id")
    assert last_step.psnr_db.to_dict() == frame.set_index("run_id").psnr_db.to_dict()
    directory = study.workspace.get_run(frame.run_id[0])
    assert np.load(directory.scores_file)["psnr_db"][-1].mean() == pytest.approx(frame.psnr_db[0])
    assert not list(directory.path.glob("checkpoint*"))
    assert study("logs", frame.run_id[0][:6]).count(" epoch ") == 2

    assert study("run", "grid.toml") == table
    attempts = study.query_rows("select * from attempts")
    assert len(attempts) == 6
    assert all(row["host"] and row["device"] and row["revision"] and "torch" in row["versions"] for row in attempts)

    study("plan", study.write_grid(name="trial.toml", steps=3))
    assert [len(ablator.results(*name)) for name in ((), ("grid",))] == [1, 6]
    assert len(ablator.results(all_studies=True)) == 7

    (study.directory / "core.py").write_text("MINE = 1")
    program = f"import ablator, core; ablator.results(); ablator.load('{frame.run_id[0]}'); import core; core.MINE"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
    assert subprocess.run([sys.executable, "-m", "ablator", "plan", "grid.toml"]).returncode == 0


def test_exception_crash_and_divergence_affect_only_their_run_and_log(study, monkeypatch):
    (study.directory / "bad.py").write_text(FAULTY_PROJECTORS)
    projectors = ["bad:Raises", "bad:Crashes", "bad:Diverges", "dncnn"]
    table = study("run", study.write_grid(projector=projectors), exit_code=1)
    rows = {row["projector"]: row for row in study.query_rows()}
    raised, crashed, diverged, done = (rows[name] for name in projectors)
    assert [row["state"] for row in (raised, crashed, diverged, done)] == ["failed", "failed", "diverged", "done"]
    assert diverged["psnr_db"] is None
    assert "missing missing diverged" in " ".join(table.split())
    assert "exception: KeyError: 'my mistake'" in study("status")
    assert "exited with status 7" in crashed["note"]
    logs = {name: study.read_log(row["run_id"]) for name, row in rows.items()}
    assert [name for name in projectors if "Traceback" in logs[name]] == ["bad:Raises"]
    for text in ("from print", "from sys.stderr", "from native code"):
        assert [name for name in projectors if text in logs[name]] == ["bad:Crashes"]
    monkeypatch.setenv("IS_FIXED", "1")
    study("retry", raised["run_id"])
    assert study.get_state_counts() == {"done": 2, "diverged": 1, "failed": 1}


def interrupt_run(study, signal_number, start_count):
    """Signal the process group of `ablator run` once it has two checkpoints. Return its exit code and the run id."""
    process = study.start_command("run", ABLATOR_CHECKPOINT_SECONDS="0.2")
    run_id = wait_until(lambda: get_training_run_ids(study, start_count))[0]
    wait_until(study.workspace.get_run(run_id).checkpoint_files[1].exists)
    assert "running" in study.get_state_counts()
    os.killpg(process.pid, signal_number)
    process.communicate(timeout=60)
    return process.returncode, run_id


def test_resume_after_sigkill_sigint_corruption_and_move(study, monkeypatch, uninterrupted_results):
    throttle_file = plan_throttled_grid(study, monkeypatch)
    interrupt_run(study, signal.SIGKILL, start_count=1)
    exit_code, run_id = interrupt_run(study, signal.SIGINT, start_count=2)
    assert (exit_code, study.get_state_counts()) == (130, {"planned": 2})
    directory = study.workspace.get_run(run_id)
    os.truncate(directory.checkpoint_files[0], 1000)
    with directory.log_file.open("a") as file:
        file.write("half a li")
    throttle_file.unlink()
    moved = StudyDriver(study.directory.rename(study.directory.with_name("moved 100%d")), study.image_directory)
    concurrent_runs = [moved.start_command("run") for _ in range(2)]
    assert [process.wait(120) for process in concurrent_runs] == [0, 0]
    assert_each_run_finished_once(moved, uninterrupted_results)
    log = moved.read_log(run_id)
    assert "half a li\n" in log
    assert "checkpoint.pt is damaged" in log
    assert log.count("resumed from update") == 2


def test_retry_after_cancel_and_killed_worker(study, monkeypatch, start_run, uninterrupted_results):
    throttle_file = plan_throttled_grid(study, monkeypatch)
    future = start_run()
    study("cancel", first := wait_until(lambda: get_training_run_ids(study))[0])
    (second,) = wait_until(lambda: set(get_training_run_ids(study)) - {first})
    os.kill(get_worker_pid(study, second), signal.SIGKILL)
    future.result(60)
    assert study.get_state_counts() == {"failed": 1, "cancelled": 1}
    throttle_file.unlink()
    study("retry")
    assert_each_run_finished_once(study, uninterrupted_results)
    assert "resumed from update" in study.read_log(first)


def test_retry_finishes_the_evaluations_of_a_killed_run(study, monkeypatch):
    (study.directory / "bad.py").write_text(FAULTY_PROJECTORS)
    study("plan", study.write_grid('[[test]]\nname = "noisy"\nsigma = 0.1', projector="bad:Killed", updates=2))
    monkeypatch.setenv("IS_KILLED", "1")
    study("run", exit_code=1)
    assert [task["state"] for task in study.get_status()["evaluations"]] == ["planned"]
    monkeypatch.delenv("IS_KILLED")
    assert "Retried 1 run" in study("retry")
    assert [task["state"] for task in study.get_status()["evaluations"]] == ["done"]
    assert len(study.query_rows("select distinct run_id from steps")) == 2
    assert [row["run_id"] for row in study.query_rows("select * from curves")] == study.get_run_ids() * 2


def test_full_disk_loses_nothing(tmp_path, image_directory, monkeypatch, uninterrupted_results, suspend_run):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        study = StudyDriver(disk, image_directory)
        throttle_file = plan_throttled_grid(study, monkeypatch)
        process = study.start_command("run", ABLATOR_CHECKPOINT_SECONDS="0.2")
        wait_until(lambda: list(study.workspace.jobs.glob("*/checkpoint.pt")))
        with suspend_run(study, process):
            subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=1k"], capture_output=True)
        throttle_file.unlink()
        output, _ = process.communicate(timeout=120)
        assert process.returncode != 0
        assert "No space left on device" in output
        assert "Traceback" not in output
        assert "Study grid" in study("status")
        (disk / "filler").unlink()
        study("retry")
        study("run")
        assert study.get_deterministic_results() == uninterrupted_results
    finally:
        subprocess.run(["umount", "--lazy", disk])


def test_missing_gpu_is_an_error(study):
    if shutil.which("nvidia-smi"):
        pytest.skip("this machine has a GPU")
    assert "--device cpu" in study("run", study.write_grid(), "--device", "cuda", exit_code=2)
    assert study.get_state_counts() == {"planned": 1}


def test_worker_rejects_a_run_planned_for_another_version(study):
    study("plan", study.write_grid())
    spec = read_json(study.workspace.studies / "grid.json")["specs"][0]
    (directory := study.workspace.get_run(spec["id"])).path.mkdir()
    write_json(directory.spec_file, spec | {"versions": {"recipe": 0, "algorithm": 1}})
    study("run", exit_code=1)
    assert "the fast recipe" in study.query_rows()[0]["note"]


def test_run_dropped_by_a_new_plan_is_not_started(study, monkeypatch, start_run):
    throttle_file = plan_throttled_grid(study, monkeypatch, seed=[0, 1, 2], updates=100)
    future = start_run()
    (first,) = wait_until(lambda: get_training_run_ids(study))
    (seed,) = (row["seed"] for row in study.query_rows() if row["run_id"] == first)
    study("plan", "grid.toml", "--set", f"seed=[{seed}, {(seed + 1) % 3}]")
    throttle_file.unlink()
    future.result(60)
    assert study.get_state_counts() == {"done": 2}
    assert len(study.workspace.scan_task_ids()) == 2

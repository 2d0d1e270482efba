"""Submitting to a real SLURM."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from helpers import (
    ABLATOR_EXECUTABLE,
    REPOSITORY,
    StudyDriver,
    assert_each_run_finished_once,
    get_training_run_ids,
    plan_throttled_grid,
    wait_until,
)

import ablator

pytestmark = pytest.mark.slow
CPU = "--device", "cpu"
HELD = *CPU, "--sbatch=--hold"


def test_special_characters_in_path_and_edits_after_submit(
    slurm, tmp_path, image_directory, monkeypatch, uninterrupted_results, prepend_python_path
):
    (directory := tmp_path / "it's 50%j p%u #1: 100%a").mkdir()
    study = StudyDriver(directory, shutil.copytree(image_directory, tmp_path / "photos"))
    plan_throttled_grid(study, monkeypatch).unlink()
    for package in ("ablator", "core"):
        shutil.copytree(REPOSITORY / package, tmp_path / "checkout" / package)
    (directory / "core.py").write_text("raise SystemExit('the wrong core')")
    flags = "--partition", "gpu", "--runs-per-job", "1", "--setup", "touch setup-ran", *HELD
    python_path = prepend_python_path(tmp_path / "checkout")
    process = study.start_command("submit", *flags, PYTHONPATH=python_path, SBATCH_PARTITION="nowhere")
    assert "Submitted 2 runs in 2 jobs" in process.communicate()[0]
    assert "JobHeldUser" in study("status")
    for path in (
        tmp_path / "checkout/core/training/losses.py",
        directory / "gated.py",
        *study.image_directory.iterdir(),
    ):
        path.write_text("raise SystemExit('edited')")
    slurm("scontrol", "release", *slurm("squeue", "-h", "-t", "PENDING", "-o", "%F").split())
    assert study.wait_until_idle() == {"done": 2}
    assert_each_run_finished_once(study, uninterrupted_results)
    assert (directory / "setup-ran").exists()
    assert "Nothing to submit" in study("submit", *CPU)


def test_two_concurrent_submits_during_a_local_run(slurm, study, monkeypatch, uninterrupted_results):
    throttle_file = plan_throttled_grid(study, monkeypatch)
    local = study.start_command("run", LOKY_MAX_CPU_COUNT="1")
    wait_until(lambda: get_training_run_ids(study))
    outputs = sorted(process.communicate()[0] for process in [study.start_command("submit", *CPU) for _ in range(2)])
    assert [output[:17] for output in outputs] == ["Nothing to submit", "Submitted 1 run i"]
    throttle_file.unlink()
    assert local.wait(120) == 0
    study.wait_until_idle()
    assert_each_run_finished_once(study, uninterrupted_results)
    assert len(study.query_rows("select * from attempts")) == 2


def test_submit_from_inside_a_job(slurm, study):
    study("plan", study.write_grid(seed=[0, 1]))
    command = f"{ABLATOR_EXECUTABLE} submit --device cpu"
    slurm("sbatch", "--wait", "--array=3", "--gres=gpu:1", "--mem-per-cpu=500", "--wrap", command)
    assert study.wait_until_idle() == {"done": 2}
    assert len({row["job_id"] for row in study.query_rows("select * from attempts")}) == 1  # short runs share a job


def kill_submit(module):
    """Run a held `submit` that is killed at the first `write_json` in `module`."""
    program = (
        f"import os, ablator.cli, ablator.execution.slurm.{module} as module\n"
        "module.write_json = lambda *_: os.kill(os.getpid(), 9)\nablator.cli.main()"
    )
    assert subprocess.run([sys.executable, "-c", program, "submit", *HELD]).returncode == -signal.SIGKILL


def list_pending_jobs(slurm):
    return slurm("squeue", "-h", "-t", "PENDING", "-o", "%i").split()


def test_submit_killed_before_sbatch(slurm, study):
    study("plan", study.write_grid())
    kill_submit("sbatch")
    study("submit", *HELD)
    assert [run["job_id"] for run in study.get_status()["runs"]] == list_pending_jobs(slurm)


@pytest.mark.parametrize("command", [("submit", *HELD), ("cancel",), ("run", *CPU)], ids=lambda command: command[0])
def test_orphaned_job_survives_read_only_commands_and_is_cancelled_by_others(slurm, study, command):
    study("plan", study.write_grid())
    kill_submit("submit")
    (orphan,) = list_pending_jobs(slurm)
    assert study.get_state_counts() == {"planned": 1}
    study("logs")
    study("submit", "--dry-run")
    assert list_pending_jobs(slurm) == [orphan]
    study(*command)
    assert orphan not in list_pending_jobs(slurm)


def test_orphaned_job_trains_nothing(slurm, study):
    study("plan", study.write_grid())
    kill_submit("submit")
    assert study.get_state_counts() == {"planned": 1}
    slurm("scontrol", "release", *(orphan := list_pending_jobs(slurm)))
    wait_until(lambda: slurm("squeue", "-h", "-t", "all", "-j", *orphan, "-o", "%T") == "COMPLETED")
    assert study.get_state_counts() == {"planned": 1}
    assert not study.query_rows("select * from attempts")


def test_job_without_its_gpu_fails_before_any_attempt(slurm, study):
    if shutil.which("nvidia-smi"):
        pytest.skip("this machine has a GPU")
    study("plan", study.write_grid())
    study("submit", "--partition", "gpu")
    assert study.wait_until_idle() == {"failed": 1}
    assert "--device cpu" in study.query_rows()[0]["note"]
    assert not study.query_rows("select * from attempts")


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--partition=nowhere", "Invalid partition name"),
        ("--constraint=a100", "Invalid feature specification"),
        ("--gpus=9", "Requested node configuration is not available"),
        ("--cpus=99", "cpus is 99"),
        ("--memory=16", "memory"),
        ("--sbatch=--clusters=a,b", '"a,b"'),
        *((f"--sbatch={option}", option) for option in ("--ntasks=2", "--array=1-3", "--signal=INT@60", "--wait")),
    ],
)
def test_rejection_leaves_the_runs_planned(slurm, planned_study, flag, expected):
    assert expected in planned_study("submit", flag, exit_code=2)
    assert planned_study.get_state_counts() == {"planned": 4}


def test_dry_run_prints_the_script_and_flags_override_the_grid(slurm, study):
    section = "[slurm]\npartition = 'cpu'\naccount = 'lab'\ntime = '1:30:00'\nsetup = ['module load x']\nmax_jobs = 2"
    study("plan", study.write_grid(section, seed=[0, 1, 2]))
    script = study("submit", "--dry-run", "--partition", "gpu", "--runs-per-job", "1", "--sbatch", "--exclude n7")
    for line in ("partition=gpu", "account=lab", "time=90", "gpus-per-node=1", "array=0-2%2", "exclude=n7"):
        assert f"#SBATCH --{line}\n" in script
    assert "\nmodule load x\n" in script
    assert study.get_state_counts() == {"planned": 3}


def test_submit_without_slurm_is_an_error(planned_study, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    assert "ablator run" in planned_study("submit", exit_code=2)
    assert planned_study.get_state_counts() == {"planned": 4}


def test_1500_runs_split_at_the_array_limit_and_share_max_jobs(slurm, study):
    study("plan", study.write_grid(seed=[*range(1500)]))
    assert "1,500 runs in 1,500 jobs" in study("submit", *HELD, "--runs-per-job", "1", "--max-jobs", "4")
    assert study.get_state_counts() == {"queued": 1500}
    arrays = slurm("squeue", "-h", "-t", "PENDING", "-o", "%F|%K|%E").split()
    first, second = sorted(arrays, key=lambda line: int(line.split("|")[0]))
    assert "|0-1000%4|" in first
    assert f"|0-498%4|afterany:{first.split('|')[0]}" in second
    assert "1,499 dropped runs" in study("plan", study.write_grid())
    assert "Cancelled 1,499 runs" in study("cancel", "--dropped")
    assert len(slurm("squeue", "-h", "-r").splitlines()) == 1


@pytest.mark.parametrize("private_slurm", [["--accounting"]], indirect=True)
def test_quota_admits_part_of_a_study_and_partition_limits_the_time(private_slurm, study):
    private_slurm("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxSubmitJobsPerUser=5")
    private_slurm("scontrol", "update", "PartitionName=gpu", "MaxTime=30")
    study("plan", study.write_grid(seed=[*range(8)]))
    assert "allows 30 minutes" in study("submit", "--time", "60", exit_code=2)
    assert "QOSMaxSubmitJobPerUserLimit" in study("submit", *HELD, "--runs-per-job", "1")
    assert study.get_state_counts() == {"planned": 3, "queued": 5}
    assert set(private_slurm("squeue", "-h", "-o", "%l").split()) == {"30:00"}
    private_slurm("scancel", "--me")
    assert study.get_state_counts().keys() <= {"planned", "cancelled", "failed"}
    study("submit", *HELD, "--runs-per-job", "1")
    assert study.get_state_counts()["queued"] == 3


@pytest.mark.parametrize(
    ("flags", "present", "absent"),
    [
        (["--sbatch=--exclude=gpu07"], ["gpus-per-node=1"], []),
        (["--sbatch=--mem-per-gpu=8G"], ["gpus-per-node=1"], ["mem="]),
        (["--memory=16G", "--sbatch=--mem-per-gpu=8G"], ["mem-per-gpu=8G"], ["mem="]),
        (["--sbatch=--mem-bind=local"], ["gpus-per-node=1", "mem="], []),
        (["--gres", "lscratch:10"], ["gpus-per-node=1", "gres=lscratch:10"], []),
        (["--gres", "gpu:a100:1", "--sbatch=--gres=lscratch:10"], ["gres=gpu:a100:1,lscratch:10"], ["gpus"]),
        (["--gres", "gpu:4"], ["gres=gpu:4", "cpus-per-task=8"], ["gpus", "array"]),
        (["--sbatch=--gpus=a100:4"], ["gpus=a100:4", "cpus-per-task=8"], ["gpus-per-node", "array"]),
        (["--sbatch=--tres-per-task=gres/gpu:2"], ["cpus-per-task=4", "array=0-1"], ["gpus"]),
        (["--gres", "gpu:v100"], ["cpus-per-task=2", "array=0-3"], ["gpus"]),
        (["--gres", "gpumem:20g"], ["gpus-per-node=1"], []),
        (["--gpus", "0", "--device", "cuda"], [], ["gpus"]),
    ],
)
def test_job_requests_its_gpus_and_gets_a_run_for_each(slurm, planned_study, flags, present, absent):
    script = planned_study("submit", "--dry-run", *flags)
    assert [option for option in present + absent if f"#SBATCH --{option}" in script] == present


def test_check_runs_as_one_job_and_stores_timings_for_plan(slurm, study):
    assert "Time:" not in study("plan", study.write_grid())
    # The job shortens the runs in its frozen code. Every check still runs, with two epochs and a partial batch.
    edits = 's/"patches": 400, \\(.*\\)"updates": 30/"patches": 70, \\1"updates": 6, "denoising": 3/'
    edits += "; s/Settings(steps=PAPER_STEP_COUNTS/Settings(size=16, batch_size=8, steps=PAPER_STEP_COUNTS/"
    setup = f"sed -i '{edits}' jobs/_cache/code/*/ablator/diagnostics/*.py"
    lines = study("check", "--partition", "cpu", "--setup", setup, *CPU).splitlines()
    assert all(any(line.startswith(f"ok      {name}") for line in lines) for name in ("amp:", "radon", "speed"))
    assert "Time: about" in study("plan", "grid.toml")
    assert "Time: about" in study("plan", "paper", "--dry-run")
    assert "FAILED  job" in study("check", "--setup", "exit 3", exit_code=1)


def test_python_api_submits_runs_and_evaluations_and_waits(slurm, study):
    tables = "[[table]]\nnumber = 1\n[[table]]\nnumber = 2\nmetric = 'input_snr_db'\ncolumns = {sigma = [0, 0.1]}"
    planned = ablator.Study.plan(study.write_grid(tables))
    submission = planned.submit(device="cpu", sbatch=["--hold"])
    assert (submission.runs, submission.evaluations, submission.jobs) == (1, 2, 1)
    assert "Evaluations: 2 queued" in study("status")
    with pytest.raises(TimeoutError):
        planned.wait(timeout=0.1)
    assert "3 runs in flight" in study("remove", "grid", "--yes", exit_code=2)
    assert "nothing" in study("clean")
    slurm("scontrol", "release", *submission.slurm_ids)
    assert planned.wait(timeout=200).counts["done"] == 1
    noiseless, noisy = planned.table(2).iloc[0]
    assert noiseless == float("inf")
    assert 10 < noisy < 20
    assert {row["job_id"] for row in study.query_rows("select job_id from attempts")} == set(submission.slurm_ids)


def test_evaluations_wait_in_the_queue_for_their_runs(slurm, study):
    study("plan", study.write_grid())
    study("submit", *HELD)
    (held_job,) = list_pending_jobs(slurm)
    study("plan", study.write_grid('[[test]]\nname = "noisy"\nsigma = [0.1, 0.2]', seed=[0, 1]))
    assert "Submitted 1 run and 4 evaluations in 2 jobs" in study("submit", *CPU)
    assert f"afterany:{held_job}" in slurm("squeue", "-h", "-o", "%E")
    slurm("scontrol", "release", held_job)
    assert ablator.Study().wait(200).counts["done"] == 2
    assert [task["state"] for task in study.get_status()["evaluations"]] == ["done"] * 4

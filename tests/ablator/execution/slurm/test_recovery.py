"""After any failure of a job or the cluster, every run finishes once, with the results of an uninterrupted run."""

import os
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
from helpers import (
    StudyDriver,
    assert_each_run_finished_once,
    get_progress,
    get_training_run_ids,
    get_worker_pid,
    plan_throttled_grid,
    wait_until,
)

pytestmark = pytest.mark.slow
CPU = "--device", "cpu"
PREEMPTING_JOB = "sbatch", "--wait", "-p", "urgent", "--gres=gpu:4", "-o", os.devnull, "--wrap", "true"


@pytest.fixture
def finish_training(study, monkeypatch, uninterrupted_results):
    """Plan two throttled runs. Return a function that lets them finish, and checks their results."""
    throttle_file = plan_throttled_grid(study, monkeypatch)

    def finish(study=study):
        throttle_file.unlink()
        assert study.wait_until_idle() == {"done": 2}
        assert_each_run_finished_once(study, uninterrupted_results)

    return finish


def start_training(study, *flags):
    """Submit the study. Return the ids of the first run and of its job, once it has made an update."""
    study("submit", *CPU, *flags)
    run_id = wait_until(lambda: get_training_run_ids(study))[0]
    wait_until(lambda: get_progress(study, run_id))
    (running,) = (run for run in study.get_status()["runs"] if run["state"] == "running")
    return run_id, running["job_id"]


def wait_for_start(study, run_id, start_count):
    wait_until(lambda: run_id in get_training_run_ids(study, start_count))


def test_time_limit(slurm, study, finish_training, unforked_workers):
    run_id, _ = start_training(study, "--time", "1")
    assert f"running {run_id}: epoch " in study("status")
    wait_until(lambda: "stopped at update" in study.read_log(run_id))
    finish_training()
    assert "resumed from update" in study.read_log(run_id)


def test_four_restarts_by_warning_signal_requeue_and_preemption(slurm, study, finish_training):
    """submitit's own handler would stop after three."""
    run_id, job_id = start_training(study, "--gpus", "1")
    for start_count in (2, 3):
        slurm("scancel", "--signal=USR2", job_id)
        wait_until(lambda: slurm("squeue", "-h", "-j", job_id, "-o", "%T") == "PENDING")
        assert study.get_state_counts() == {"queued": 2}
        wait_for_start(study, run_id, start_count)
    slurm("scontrol", "requeue", job_id)
    wait_for_start(study, run_id, 4)
    slurm(*PREEMPTING_JOB)
    finish_training()
    assert study.read_log(run_id).count("resumed from update") == 4


def test_preemption_with_grace_time(private_slurm, study, finish_training):
    private_slurm("scontrol", "update", "PartitionName=gpu", "GraceTime=40")
    run_id, _ = start_training(study, "--gpus", "1")
    private_slurm(*PREEMPTING_JOB)
    finish_training()
    assert "resumed from update" in study.read_log(run_id)


def test_run_without_progress_fails(slurm, study, tmp_path):
    # Only the worker imports this module. It sends its job the time-limit warning, and exits.
    (tmp_path / "torch.py").write_text(
        "import os, signal, time\nos.kill(os.getppid(), signal.SIGUSR2)\ntime.sleep(1)\nos._exit(0)"
    )
    study("plan", study.write_grid())
    study("submit", *CPU, "--setup", f"export PYTHONPATH={tmp_path}")
    assert study.wait_until_idle() == {"failed": 1}
    assert "no progress past update 0 in 3 attempts" in study.query_rows()[0]["note"]


def test_retry_after_scancel_then_after_sigkill_and_move(slurm, study, finish_training):
    run_id, job_id = start_training(study)
    slurm("scancel", job_id)
    assert study.wait_until_idle() == {"cancelled": 2}
    study("retry")
    wait_for_start(study, run_id, 2)
    assert "resumed from update" in study.read_log(run_id)
    slurm("scancel", "--signal=KILL", "--full", study.get_status()["runs"][0]["job_id"])
    assert study.wait_until_idle().keys() <= {"failed", "cancelled"}
    moved = StudyDriver(study.directory.rename(study.directory.with_name("moved")), study.image_directory)
    moved.workspace.db.unlink()
    moved("retry")
    finish_training(moved)


def test_cancel_and_sigkill_affect_one_run_of_a_job(slurm, study, finish_training):
    first, _ = start_training(study)
    study("cancel", first)
    (second,) = wait_until(lambda: set(get_training_run_ids(study)) - {first})
    assert study.get_state_counts() == {"running": 1, "cancelled": 1}
    os.kill(get_worker_pid(study, second), signal.SIGKILL)
    assert study.wait_until_idle() == {"failed": 1, "cancelled": 1}
    assert "SIGKILL" in study("status")
    study("retry", "--table", "1")
    finish_training()


def test_memory_limit_is_reported_as_the_cause(slurm, study, monkeypatch, unforked_workers):
    plan_throttled_grid(study, monkeypatch)
    study("submit", *CPU, "--memory", "60M")
    assert study.wait_until_idle() == {"failed": 2}
    assert all(row["note"].startswith("memory") for row in study.query_rows())


def test_controller_outage(private_slurm, study, finish_training):
    private_slurm.add_config("MessageTimeout=2")
    start_training(study)
    os.kill(private_slurm.read_daemon_pid("slurmctld"), signal.SIGTERM)
    wait_until(lambda: subprocess.run(["scontrol", "ping"], capture_output=True).returncode)
    assert study.get_state_counts() == {"queued": 1, "running": 1}
    assert "SLURM did not answer" in study.stderr
    controller = subprocess.Popen(["/usr/sbin/slurmctld", "-D"], stderr=subprocess.DEVNULL)
    try:
        finish_training()
        wait_until(lambda: not private_slurm("squeue", "-h"))
    finally:
        controller.terminate()
        controller.wait()


@pytest.mark.parametrize("private_slurm", [["--two-nodes"]], indirect=True)
def test_node_failure(private_slurm, study, monkeypatch, finish_training):
    monkeypatch.setenv("ABLATOR_CHECKPOINT_SECONDS", "1")
    run_id, _ = start_training(study)
    wait_until(lambda: get_progress(study, run_id, "saved"))
    node = private_slurm("squeue", "-h", "-o", "%N")
    daemon = psutil.Process(private_slurm.read_daemon_pid("slurmd" if node == "node1" else node))
    steps = [process for process in psutil.process_iter() if is_job_step(process, study)]
    assert len(steps) == 2  # the batch script and srun's step
    for process in [daemon, *steps, *(child for step in steps for child in step.children(True))]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    private_slurm("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=lost")
    finish_training()
    assert "resumed from update" in study.read_log(run_id)


def is_job_step(process, study):
    try:
        children = process.children() if process.name().startswith("slurmstepd") else []
        return any(str(study.directory) in child.cwd() for child in children)
    except psutil.Error:
        return False


def test_result_that_becomes_visible_after_its_job_ended_counts(slurm, study):
    study("plan", study.write_grid())
    study.store_results(lambda _: 20)
    result_file = study.workspace.get_run(study.get_run_ids()[0]).result_file
    hidden_file = result_file.rename(study.directory / "hidden")
    study.workspace.db.unlink()
    study("submit", *CPU, "--setup", "exit 0")
    assert study.wait_until_idle() == {"failed": 1}
    hidden_file.rename(result_file)
    assert study.get_state_counts() == {"done": 1}

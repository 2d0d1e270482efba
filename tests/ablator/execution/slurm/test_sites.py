"""Sites that differ from the test cluster in their configuration, or that wrap SLURM's commands."""

import os
import shutil
import time

import pytest
from helpers import wait_until

import ablator
from ablator.api import status

pytestmark = pytest.mark.slow
HELD = "--device", "cpu", "--sbatch=--hold"


@pytest.fixture
def wrap_command(tmp_path, monkeypatch):
    """Return a function that shadows a command with a script, in which $real is it and $script its last argument."""
    (directory := tmp_path / "bin").mkdir()

    def write_wrapper(name, body):
        real = shutil.which(name, path=os.defpath)
        (directory / name).write_text(f'#!/bin/bash\nreal={real} script="${{@: -1}}"\n{body}\n')
        (directory / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
    return write_wrapper


def reject_if(condition):
    return f'if {condition}; then echo "sbatch: error: Batch job submission failed: policy" >&2; exit 1; fi; '


def test_study_trains_under_a_restrictive_wrapper(slurm, study, wrap_command):
    policy = reject_if('! grep -q -- "SBATCH --ntasks=1" "$script"') + reject_if('grep -q "SBATCH --mem" "$script"')
    wrap_command("sbatch", f'{policy}$real --parsable --export=NONE "$@"')
    study("plan", study.write_grid())
    flags = "--device cpu --sbatch=--ntasks=1 --omit nodes --memory 0 --gpus 1 --sbatch=--cpus-per-gpu=2"
    study("submit", *flags.split(), "--sbatch=--output=custom.log")
    assert study.wait_until_idle() == {"done": 1}


def test_srun_gets_the_cpu_count_that_max_mem_per_cpu_raises(slurm, study, wrap_command, tmp_path):
    wrap_command("srun", f'echo "$@" >{tmp_path}/arguments; exec $real "$@"')
    study("plan", study.write_grid(updates=1))
    study("submit", "--device", "cpu", "--cpus", "1", "--memory", "6G")  # MaxMemPerCPU is 2G
    assert study.wait_until_idle() == {"done": 1}
    assert "--cpus-per-task=3" in (tmp_path / "arguments").read_text().split()


@pytest.mark.parametrize(
    ("section", "flag", "expected"),
    [("memory = '16G'", "--sbatch=--mem-per-cpu=1G", "1G"), ("sbatch = ['--mem-per-cpu=1G']", "--memory=2G", "2G")],
)
def test_memory_flag_replaces_the_other_memory_option_of_the_grid(slurm, study, section, flag, expected):
    study("plan", study.write_grid(f"[slurm]\n{section}"))
    study("submit", "--device", "cpu", "--setup", "exit", flag)
    assert slurm("squeue", "-h", "-t", "all", "-j", study.get_status()["runs"][0]["job_id"], "-o", "%m") == expected


@pytest.mark.parametrize(
    ("reply", "flags"),
    [
        ('echo "sbatch: error: Batch job submission failed: Socket timed out" >&2; exit 1', []),
        ('echo "job 999999 is billed to you"', ["--sbatch=--job-name=mine"]),
    ],
    ids=["timeout", "custom output"],
)
def test_job_id_is_looked_up_when_sbatch_does_not_print_it(slurm, study, wrap_command, reply, flags):
    wrap_command("sbatch", f'$real "$@" >/dev/null; {reply}')
    study("plan", study.write_grid())
    study("submit", *HELD, *flags)
    (run,) = study.get_status()["runs"]
    assert (run["state"], run["job_id"]) == ("queued", slurm("squeue", "-h", "-t", "PENDING", "-o", "%i"))


def test_rejection_lists_the_options_and_unknown_outcome_is_reported(slurm, study, wrap_command):
    study("plan", study.write_grid())
    wrap_command("sbatch", reject_if('grep -qE "SBATCH --(mem|requeue)" "$script"') + '$real "$@"')
    assert "mem, nodes" in study("submit", *HELD, exit_code=2)
    assert '"requeue"' in study("submit", "--omit", "requeu", exit_code=2)
    study("submit", *HELD, "--omit", "mem", "--omit=--requeue")
    assert study.get_state_counts() == {"queued": 1}
    study("cancel")
    wrap_command("sbatch", '$real "$@" >/dev/null; exit 1')
    wrap_command("squeue", "exit 1")
    assert "unknown whether SLURM accepted the jobs" in study("retry", exit_code=2)


def test_rejected_retry_keeps_the_state_and_the_flags(slurm, study):
    study("plan", study.write_grid())
    study("submit", *HELD, "--partition", "cpu")
    study("cancel")
    assert "Invalid feature" in study("retry", "--constraint", "none", exit_code=2)
    assert study.get_state_counts() == {"cancelled": 1}
    study("retry")
    assert slurm("squeue", "-h", "-t", "PENDING", "-o", "%P") == "cpu"


def test_no_memory_is_requested_from_nodes_without_configured_memory(slurm, planned_study, wrap_command):
    wrap_command("sinfo", '$real "$@" | sed "s/|262144/|1/"')
    assert "--mem" not in planned_study("submit", "--dry-run")


@pytest.mark.parametrize("private_slurm", [["--accounting"]], indirect=True)
def test_cluster_and_partition_come_from_the_environment_of_submit(private_slurm, study, monkeypatch):
    private_slurm("scontrol", "update", "PartitionName=cpu", "MaxTime=30")
    study("plan", study.write_grid())
    wait_until(lambda: "127." in private_slurm("sacctmgr", "-n", "list", "cluster"))
    monkeypatch.setenv("SBATCH_PARTITION", "cpu")
    monkeypatch.setenv("SLURM_CLUSTERS", "test")
    study("submit", *HELD)
    assert "--clusters=test" in next(study.workspace.submissions.glob("*/job.sh")).read_text()
    assert private_slurm("squeue", "-h", "-o", "%P %l").splitlines()[-1] == "cpu 30:00"
    monkeypatch.setenv("SLURM_CLUSTERS", "elsewhere")
    assert study.get_state_counts() == {"queued": 1}
    study("cancel")
    monkeypatch.delenv("SLURM_CLUSTERS")
    assert not private_slurm("squeue", "-h")


def test_polling_queries_one_users_jobs_with_backoff(slurm, study, wrap_command, tmp_path, monkeypatch):
    study("plan", study.write_grid())
    study("submit", *HELD)
    wrap_command("squeue", f'echo "$@" >>{tmp_path}/queries; $real "$@"')
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(status, "POLL_SECONDS", 0)
    for _ in status.poll_status(ablator.Study.unchecked().progress, deadline=300):
        clock[0] += 10
    queries = (tmp_path / "queries").read_text().splitlines()
    assert 3 <= len(queries) <= 12
    assert all(f"--user={os.getuid()}" in query for query in queries)

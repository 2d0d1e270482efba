"""One `submit` carries a study through all its rounds."""

import shutil

import pytest
from helpers import StudyDriver, wait_until

pytestmark = pytest.mark.slow
ROUNDS = """
seed = { min = 2, max = 3 }
[tune]
lr = [1e-5, 0.002]
[[claim]]
name = "C1"
this = { algorithm = "demun" }
that = { algorithm = "pgd" }
expect = "equal"
margin = 8  # two seeds cannot show this, and three can
"""
HELD = "--device", "cpu", "--sbatch=--hold"


def plan_rounds(study):
    study("plan", study.write_grid(ROUNDS, algorithm=["demun", "pgd"], denoising=0))


def test_jobs_make_the_same_choices_as_a_local_run(slurm, study, tmp_path):
    (directory := tmp_path / "local").mkdir()
    local = StudyDriver(directory, study.image_directory)
    for driver in (study, local):
        plan_rounds(driver)
    assert "Submitted 4 runs in 1 job" in study("submit", "--device", "cpu")
    study.workspace.db.unlink()  # no command runs until the queue is empty
    local("run")
    wait_until(lambda: not slurm("squeue", "--noheader"), timeout=300)
    assert len(list(study.workspace.submissions.iterdir())) == 3
    assert not study.workspace.db.exists()
    assert not study.workspace.list_continuation_files()
    assert study.get_deterministic_results() == local.get_deterministic_results()
    assert study.get_state_counts() == {"done": 8}
    assert study.read_csv("report", "--claims") == local.read_csv("report", "--claims")


def get_psnr(settings):
    return 20 + settings["lr"]


def test_a_command_submits_the_round_that_a_killed_job_did_not(slurm, study, tmp_path):
    plan_rounds(study)
    study("submit", *HELD)
    study.store_results(get_psnr, state="queued", sync=False)
    slurm("scancel", "--me")
    copy = StudyDriver(shutil.copytree(study.directory, tmp_path / "copy"), study.image_directory)
    assert copy.get_state_counts() == {"done": 4, "planned": 2}
    assert study.get_state_counts() == {"done": 4, "queued": 2}
    assert "JobHeldUser" in study("status")


@pytest.mark.parametrize("action", ["cancel", "scancel", "plan"])
def test_no_round_is_submitted_after_a_cancel_or_a_larger_plan(slurm, study, action):
    plan_rounds(study)
    study("submit", *HELD)
    study.store_results(lambda s: get_psnr(s) if s["algorithm"] == "pgd" else None, state="queued", sync=False)
    if action == "scancel":
        slurm("scancel", "--me")
        wait_until(lambda: not slurm("squeue", "--noheader"))
        assert study.get_state_counts() == {"done": 2, "cancelled": 2, "planned": 1}
    elif action == "cancel":
        study("cancel")
        assert study.get_state_counts() == {"done": 2, "cancelled": 3}
    else:
        study("plan", "grid.toml", "--set", "steps=[2,3]")
        assert study.get_state_counts() == {"done": 2, "queued": 3, "planned": 4}
    assert not study.workspace.list_continuation_files()

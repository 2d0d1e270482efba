"""The logic of `submit` that needs no cluster."""

import pytest

from ablator.execution.slurm.option_precedence import override_options
from ablator.execution.slurm.orphaned_jobs import cancel_orphaned_jobs
from ablator.execution.slurm.scheduler import Scheduler
from ablator.execution.submissions import create_submission
from ablator.storage.directories import SubmissionDirectory


@pytest.mark.parametrize(
    ("sbatch", "flags", "expected"),
    [
        (["--mem-per-cpu=4G", "--mem-bind=local"], {"memory": "32G"}, ["--mem-bind=local"]),
        ("--time 10", {"time": "60"}, []),
        (["--cpus-per-gpu=2", "--hold"], {"partition": "gpu"}, ["--cpus-per-gpu=2", "--hold"]),
        (["--hold"], {"memory": "32G", "sbatch": ["--mem=8G"]}, ["--mem=8G"]),
    ],
)
def test_flag_replaces_the_raw_option_of_a_lower_layer(sbatch, flags, expected):
    assert override_options({"sbatch": sbatch, "qos": "low"}, flags) == {"qos": "low", **flags, "sbatch": expected}


def test_only_unconfirmed_submissions_are_read_and_only_orphaned_jobs_cancelled(study, monkeypatch):
    record = {"root": str(study.directory), "job_name": "job"}
    for name, fields in {"confirmed": {"array_id": "1"}, "recorded": {"array_id": "2"}, "orphaned": {}}.items():
        create_submission(submission := study.workspace.get_submission(name), record | fields)
        if name != "confirmed":
            submission.unconfirmed_marker.touch()
    read_names, commands, read_record = [], [], SubmissionDirectory.read_record
    monkeypatch.setattr(SubmissionDirectory, "read_record", lambda s: read_names.append(s.name) or read_record(s))
    monkeypatch.setattr(Scheduler, "find_array_ids", lambda _, name, _job_name: [name])
    monkeypatch.setattr(Scheduler, "run_command", lambda _, *command: commands.append(command))
    for _ in range(2):
        cancel_orphaned_jobs(study.workspace)
    assert sorted(read_names) == ["orphaned", "recorded"]
    assert commands == [("scancel", "orphaned")]

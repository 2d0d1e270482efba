"""Parsing SLURM's formats, which needs no cluster."""

from ablator.execution.slurm.failure_causes import diagnose_job
from ablator.schema.records import State
from ablator.schema.slurm_options import parse_minutes


def test_time_formats():
    times = 7, "7", "7:01", "02:00:00", "1-2", "1-00:30"
    assert list(map(parse_minutes, times)) == [7, 7, 8, 120, 1560, 1470]


def test_cancellation_in_the_log_format_of_slurm_25_05(study):
    (submission := study.workspace.get_submission("any")).path.mkdir(parents=True)
    line = "error: *** JOB 7 ON n1 CANCELLED AT 2025-06-01T10:00:00 DUE to SIGNAL Terminated ***"
    submission.get_log_file(0).write_text(line)
    assert diagnose_job(submission, 0, None)[0] == State.CANCELLED

"""Diagnoses why a SLURM job left no result."""

import re
import shutil

from ablator.execution.slurm.scheduler import Job
from ablator.schema.records import State
from ablator.storage.atomic_files import read_tail
from ablator.storage.directories import SubmissionDirectory

JOB_STARTED = "ablator: job started"

TIME = "time: the job reached its time limit and was not requeued"
MEMORY = "memory: the job used more than it requested; retry with a larger --memory"
NODE = "node: the job's node failed"
PREEMPTED = "preempted: the job was preempted and not requeued"
DISK = "disk: no space is left in the study's directory"
CANCELLED = "the job was cancelled in SLURM"

CAUSES_BY_STATE = {
    "TIMEOUT": TIME, "DEADLINE": TIME, "OUT_OF_MEMORY": MEMORY, "NODE_FAIL": NODE, "BOOT_FAIL": NODE,
    "PREEMPTED": PREEMPTED, "CANCELLED": CANCELLED,
}  # fmt: skip
# The log outlasts the scheduler's record of the job, and reveals OOM kills that SLURM reports as FAILED.
CAUSES_BY_LOG_PATTERN = {
    r"exceeded (job |step )?memory limit|oom[-_]kill": MEMORY,
    r"no space left|disk quota exceeded": DISK,
    r"due to time limit|could not requeue": TIME,
    r"due to node failure": NODE,
    r"due to preemption": PREEMPTED,
    r"cancelled at \S+ (\*\*\*|due to signal)": CANCELLED,
}


def diagnose_job(submission: SubmissionDirectory, job_index: int, job: Job | None) -> tuple[State, str]:
    """Return the state and cause for the unfinished tasks of an ended job. `job` is None if SLURM has no record."""
    log = read_tail(submission.get_log_file(job_index)).rpartition(JOB_STARTED)[2]
    logged = next((cause for pattern, cause in CAUSES_BY_LOG_PATTERN.items() if re.search(pattern, log, re.I)), None)
    cause = logged if logged == MEMORY else CAUSES_BY_STATE.get(job.state if job else "", logged)
    if cause == CANCELLED and job and job.state != "CANCELLED":  # srun reports any killed step as cancelled
        cause = None
    if cause:
        return State.CANCELLED if cause == CANCELLED else State.FAILED, cause
    if shutil.disk_usage(submission.path).free < 2**20:
        return State.FAILED, DISK
    if last_lines := [line for line in log.splitlines() if line][-5:]:
        return State.FAILED, "\n".join(["the job ended without a result; its last lines:", *last_lines])
    if job:
        return State.FAILED, f"the job ended without a result: {job.state} {job.reason}".removesuffix(" None").strip()
    return State.FAILED, "the job left no result and no log: it was cancelled while pending, or its node was lost"

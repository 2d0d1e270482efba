"""Run the device checks in a child process, on this machine or in a SLURM job, as a study would run its workers."""

import json
import logging
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from subprocess import PIPE, Popen

from ablator.execution import gpu_discovery
from ablator.execution.protocol import Slot
from ablator.execution.slurm import scheduler
from ablator.execution.slurm.failure_causes import diagnose_job
from ablator.execution.slurm.resources import resolve_options
from ablator.execution.slurm.sbatch import JobArray, JobRejectedError
from ablator.execution.submissions import create_submission, name_submission
from ablator.schema.cost_estimates import ResourceDemand
from ablator.schema.records import CheckResult
from ablator.schema.slurm_options import SlurmOptions
from ablator.storage.atomic_files import read_json, write_json
from ablator.storage.frozen_code import freeze_code
from ablator.storage.workspace import Workspace

RESOURCE_DEMAND = ResourceDemand(run_count=1, device_bytes=2**31, host_bytes=2**30, is_small=False)
MAX_JOB_MINUTES = 10
POLL_SECONDS = 3
RESULTS_FILE_NAME = "findings.json"

log = logging.getLogger("ablator")


def check_local_machine(workspace: Workspace, device: str | None, revision: str) -> Iterator[CheckResult]:
    """Check one GPU of each model, or else the CPU, with the frozen code of `revision`."""
    gpus = gpu_discovery.discover_gpus(device)
    for gpu in gpus:
        detail = gpu.error or f"{gpu.name}, {gpu.free_bytes / 1e9:.0f} GB free"
        yield CheckResult(f"GPU {gpu.device_id}", detail, gpu.remedy)
    if device == "cuda" and not gpus:
        yield CheckResult("GPU", "CUDA_VISIBLE_DEVICES lists no GPU", "Request one with --gpus, or unset the variable")
    slots = {gpu.name: Slot("cuda", 1, gpu.free_bytes, gpu.device_id) for gpu in reversed(gpus) if not gpu.error}
    code_directory = workspace.get_code_directory(revision)
    for slot in slots.values() if slots or device == "cuda" else [Slot("cpu", 1, 0)]:
        command = [sys.executable, "-m", "ablator.diagnostics", str(workspace.db), slot.device]
        with Popen(command, cwd=code_directory, env=slot.build_environment(), stdout=PIPE, text=True) as process:
            yield from (CheckResult(*json.loads(line)) for line in process.stdout or ())
        if process.returncode:
            remedy = "If it was killed, give it more memory; otherwise reinstall torch"
            yield CheckResult("worker", f"exited with status {process.returncode}", remedy)


def run_check_job(device: str) -> None:
    """Check the node that this SLURM job runs on. `check_slurm_node` submits this function as the entry point."""
    workspace, submission = Workspace.locate_from_job()
    results = list(check_local_machine(workspace, device, submission.read_record()["revision"]))
    write_json(submission.path / RESULTS_FILE_NAME, results)


def check_slurm_node(workspace: Workspace, user_options: SlurmOptions) -> Iterator[CheckResult]:
    options = resolve_options(user_options, RESOURCE_DEMAND)
    if not user_options.time:  # a short job is scheduled sooner
        options.time = min(options.time or MAX_JOB_MINUTES, MAX_JOB_MINUTES)
    submission, revision = name_submission(workspace), freeze_code(workspace)
    array = JobArray(workspace, submission, revision, options, 1, [])
    create_submission(submission, {"revision": revision})
    try:
        job_id = array.submit(f"{__name__}:{run_check_job.__name__}", [(options.device,)])
    except JobRejectedError:
        shutil.rmtree(submission.path)
        raise
    log.info("Waiting for SLURM job %s; Ctrl-C cancels it", job_id)
    with submission.lease, scheduler.rate_limit({}):  # the lease stops `ablator clean` from deleting the frozen code
        job = _wait_for_job(scheduler.Scheduler(options.cluster, os.getuid()), array.name, job_id)
    if results := read_json(submission.path / RESULTS_FILE_NAME):
        yield from (CheckResult(*result) for result in results)
    else:
        remedy = f"See {submission.get_log_file(0)}. Nodes must see {workspace.root} and {sys.executable}; try --setup"
        yield CheckResult(f"job {job_id}", diagnose_job(submission, 0, job)[1], remedy)


def _wait_for_job(slurm: scheduler.Scheduler, job_name: str, job_id: str) -> scheduler.Job | None:
    """Poll until the job ends, and cancel it on Ctrl-C. Return None if it has already left the queue."""
    try:
        while True:
            time.sleep(POLL_SECONDS)
            with suppress(scheduler.SchedulerUnreachableError):
                job = slurm.query_jobs([job_name]).get(job_id)
                if job is None or job.state in scheduler.TERMINAL_STATES:
                    return job
    except KeyboardInterrupt:
        slurm.run_command("scancel", job_id)
        raise

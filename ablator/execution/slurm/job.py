"""Runs tasks inside a SLURM job, and requeues the job if it is stopped before they finish."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from signal import SIGUSR2, Signals
from typing import Any

from ablator.execution.pool import WorkerPool
from ablator.execution.signals import job_signals
from ablator.execution.slots import allocate_slots
from ablator.execution.slurm.scheduler import Scheduler, SchedulerUnreachableError
from ablator.schema.cost_estimates import ResourceDemand
from ablator.storage.workspace import Workspace
from core.utils.errors import InputError


def run_job(task_ids: list[str], device: str, demand: list[Any]) -> None:
    array_id, job_index = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    job_id = f"{array_id}_{job_index}" if array_id else os.environ["SLURM_JOB_ID"]
    try:
        pool = WorkerPool(*Workspace.locate_from_job(), allocate_slots(device, ResourceDemand(*demand)), job_id)
    except InputError as error:
        sys.exit(f"ablator: {error}")
    pool.signals = job_signals
    pool.run_tasks(partial(next, iter(task_ids), None))
    for task_id, failure in pool.ended.items():
        print(task_id, failure or "ended", flush=True)
    if pool.has_no_gpu_left:
        sys.exit(f"ablator: no GPU of {socket.gethostname()} is left; retry with --sbatch=--exclude=NODE")
    if job_signals:
        print(f"ablator: stopped by {Signals(job_signals[0]).name}", flush=True)
        # SLURM itself requeues the job in the other cases where that is due.
        with suppress(SchedulerUnreachableError):
            if any(map(pool.is_pending, task_ids)) and (SIGUSR2 in job_signals or Scheduler().is_preempting(job_id)):
                reason = "the time limit is near" if SIGUSR2 in job_signals else "the job is being preempted"
                print(f"ablator: {reason}; requeueing", flush=True)
                if subprocess.run(["scontrol", "requeue", job_id]).returncode:
                    sys.exit("ablator: could not requeue the job")

"""The entry point of the SLURM jobs that train and evaluate."""

import logging
from signal import SIGUSR2
from typing import Any

from ablator.execution.signals import job_signals
from ablator.execution.slurm.job import run_job
from ablator.storage.workspace import Workspace


def run_job_and_continue(*arguments: Any) -> None:
    """Call `run_job`, then submit the tasks that its results make due, unless the job was cancelled or preempted."""
    run_job(*arguments)
    workspace, _ = Workspace.locate_from_job()
    if workspace.list_continuation_files() and set(job_signals) <= {SIGUSR2}:
        from ablator.rounds.continuation import advance_submitted_studies, submit_due_tasks

        logging.basicConfig(level=logging.INFO, format="ablator: %(message)s")
        with workspace.lock():
            advance_submitted_studies(workspace)
            submit_due_tasks(workspace)

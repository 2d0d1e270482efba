"""Cancel tasks and their SLURM jobs. Call this under the workspace's lock."""

import logging
from collections import defaultdict

from ablator.execution.slurm.orphaned_jobs import cancel_orphaned_jobs, owns_jobs
from ablator.execution.slurm.scheduler import Scheduler, SchedulerUnreachableError
from ablator.schema.records import Spec
from ablator.storage.atomic_files import write_json
from ablator.storage.workspace import Workspace

log = logging.getLogger("ablator")


def cancel_tasks(workspace: Workspace, specs: list[Spec], job_ids: dict[str, str | None]) -> None:
    """Mark `specs` as cancelled, and cancel jobs that have no other task. `job_ids` covers every task in flight."""
    cancel_orphaned_jobs(workspace)
    remaining = dict(job_ids)
    candidates: dict[Scheduler, set[str]] = defaultdict(set)
    for spec in specs:
        (directory := workspace.get_run(spec["id"])).create(spec)
        assignment = directory.read_assignment() or {"batch": None}
        write_json(directory.assignment_file, {**assignment, "cancelled": True})
        if job_id := remaining.pop(spec["id"], None):
            record = workspace.get_submission(assignment["batch"] or "").read_record()
            if owns_jobs(workspace, record):
                candidates[Scheduler.from_record(record)].add(job_id)
    for scheduler, ids in candidates.items():
        try:
            if idle_ids := ids.difference(remaining.values()):
                scheduler.run_command("scancel", *sorted(idle_ids))
        except SchedulerUnreachableError as error:
            log.warning("%s. The jobs will exit once they see that their runs are cancelled", error)

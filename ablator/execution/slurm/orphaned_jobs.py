"""Cancel the jobs of an interrupted `submit`. Call this under the workspace's lock."""

from contextlib import suppress
from pathlib import Path

from ablator.execution.slurm.scheduler import Scheduler, SchedulerUnreachableError
from ablator.schema.records import SubmissionRecord
from ablator.storage.directories import UNCONFIRMED_SUFFIX
from ablator.storage.workspace import Workspace


def cancel_orphaned_jobs(workspace: Workspace) -> None:
    """Cancel the jobs of each `submit` that exited before it recorded their id. No task is assigned to them."""
    for marker in workspace.submissions.glob(f"*{UNCONFIRMED_SUFFIX}"):
        record = (submission := workspace.get_submission(marker.stem)).read_record()
        with suppress(SchedulerUnreachableError):  # the marker stays, so the next command tries again
            if record and "array_id" not in record and owns_jobs(workspace, record):
                scheduler = Scheduler.from_record(record)
                if ids := scheduler.find_array_ids(submission.name, record["job_name"]):
                    scheduler.run_command("scancel", *ids)
            marker.unlink()


def owns_jobs(workspace: Workspace, record: SubmissionRecord) -> bool:
    """Return False if `workspace` is a copy of the one that submitted the jobs."""
    return not (origin := Path(record["root"])).exists() or origin.samefile(workspace.root)

"""Submit the planned runs to SLURM.

Example: ablator submit --partition gpu --time 2:00:00"""

import logging
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import ablator
from ablator.cli.options import DatabasePath, StudyName, add_slurm_options, drop_unset_flags
from ablator.schema.labels import format_count, format_task_counts

if TYPE_CHECKING:
    from ablator.execution.slurm.submit import Submission

DryRun = Annotated[bool, Option("--dry-run", help="Print the sbatch script without submitting it.")]


@add_slurm_options()
def run_command(*, dry_run: DryRun = False, study: StudyName = None, db: DatabasePath = None, **flags: Any) -> None:
    submission = ablator.Study.unchecked(study, db=db).submit(dry_run=dry_run, **drop_unset_flags(flags))
    if submission.script:
        logging.getLogger("ablator").info("%s", format_submission(submission))
    print(submission.script or format_submission(submission))


def format_submission(submission: "Submission") -> str:
    if not submission.jobs:
        return "Nothing to submit: the study has no planned run"
    tasks = f"{format_task_counts(submission.runs, submission.evaluations)} in {format_count(submission.jobs, 'job')}"
    if submission.script:
        return f"Would submit {tasks}"
    text = f"Submitted {tasks} (SLURM id {', '.join(submission.slurm_ids)})"
    if submission.left_planned:
        remaining = format_count(submission.left_planned, "run")
        text += f"\n{submission.rejection}\nLeft planned: {remaining}. The same command sends the rest later"
    return text

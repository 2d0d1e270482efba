"""Restart failed and cancelled runs. They run where they ran before: locally or in SLURM.

Given a finished RUN whose weights are missing, retrain it to restore them.

Example: ablator retry --memory 32G"""

from typing import Any

from typer import Exit

import ablator
from ablator.cli.options import DatabasePath, RunFilter, StudyName, TableFilter, add_slurm_options, drop_unset_flags
from ablator.cli.progress import show_progress
from ablator.cli.submit import format_submission
from ablator.schema.labels import format_count
from ablator.schema.records import State


@add_slurm_options()
def run_command(
    run: RunFilter = None, table: TableFilter = None, *, study: StudyName = None, db: DatabasePath = None, **flags: Any
) -> None:
    selected = ablator.Study.unchecked(study, db=db)
    with show_progress() as display:
        retried = selected.retry(run, table=table, watch=display.show_activity, **drop_unset_flags(flags))
    if not retried.ids:
        print("Nothing to retry: no such run has failed, been cancelled or lost its weights")
    elif retried.submission:
        print(format_submission(retried.submission))
    elif retried.activity:
        print(f"Retried {format_count(len(retried.ids), 'run')}")
        if planned_count := selected.progress().counts[State.PLANNED]:  # such as those of the next round
            print(f"Still planned: {format_count(planned_count, 'run')}; continue with `ablator run`")
    else:
        print(f"Planned {format_count(len(retried.ids), 'run')} again; start with `ablator submit` or `ablator run`")
    raise Exit(1 if display.has_failure else 0)

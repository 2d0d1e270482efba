"""Cancel a run, a table or the study. Checkpoints are kept.

Example: ablator cancel --table 9"""

from typing import Annotated

from typer import Option

import ablator
from ablator.cli.options import DatabasePath, RunFilter, StudyName, TableFilter
from ablator.schema.labels import format_task_counts


def run_command(
    run: RunFilter = None,
    table: TableFilter = None,
    dropped: Annotated[bool, Option("--dropped", help="Only the runs that are no longer in the study.")] = False,
    study: StudyName = None,
    db: DatabasePath = None,
) -> None:
    cancelled = ablator.Study.unchecked(study, db=db).cancel(run, table=table, dropped=dropped)
    print(f"Cancelled {format_task_counts(len(cancelled.runs), len(cancelled.evaluations))}")

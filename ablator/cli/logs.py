"""Show the logs of a run, a table or the study.

Example: ablator logs 3fa9"""

from typing import Annotated

from typer import Option

import ablator
from ablator.cli.options import DatabasePath, RunFilter, StudyName, TableFilter


def run_command(
    run: RunFilter = None,
    table: TableFilter = None,
    lines: Annotated[int | None, Option(min=1, help="Trailing lines to show. Default: 10, or all of one run.")] = None,
    study: StudyName = None,
    db: DatabasePath = None,
) -> None:
    logs = ablator.Study.unchecked(study, db=db).logs(run, table=table, lines=lines)
    if not logs:
        print("No run has a log yet")
    for log in logs:
        print(f"== {log.run_id}: {log.state}" + (f" ({log.note})" if log.note else ""))
        for path, tail in log.lines.items():
            print(f"-- {path}", *tail, sep="\n")

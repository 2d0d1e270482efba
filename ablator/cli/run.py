"""Train the planned runs locally and print the tables.

Example: ablator run quickstart"""

import logging
from collections import Counter
from contextlib import nullcontext
from typing import Annotated

from typer import Argument, Exit

import ablator
from ablator.api.planning import reserve_grid
from ablator.cli import options
from ablator.cli.plan import format_plan
from ablator.cli.progress import show_progress
from ablator.cli.report import get_terminal_width
from ablator.planning.values import parse_assignments
from ablator.schema.records import State
from ablator.storage.workspace import Workspace

log = logging.getLogger("ablator")


def run_command(
    grid: Annotated[str | None, Argument(help="A grid to plan first. Default: use the existing plan.")] = None,
    overrides: options.Overrides = [],
    tables: options.Tables = [],
    figures: options.Figures = [],
    device: options.Device = None,
    study: options.StudyName = None,
    db: options.DatabasePath = None,
) -> None:
    if overrides and not grid:
        raise ablator.InputError(f"--set {overrides[0]} requires a GRID argument to plan")
    if study and grid:
        raise ablator.InputError(f"--study {study} selects an existing study and cannot be combined with GRID {grid}")
    with reserve_grid(Workspace.locate(db), grid) if grid else nullcontext():
        if grid:
            selected = ablator.Study.plan(grid, parse_assignments(overrides), tables=tables, figures=figures, db=db)
            log.info("%s", "\n".join(format_plan(selected.planned)))
        else:
            selected = ablator.Study.unchecked(study, db=db)
        with show_progress() as display:
            status = selected.run(tables=tables, figures=figures, device=device, watch=display.show_activity)
    counts = Counter(task.state for task in status.runs + status.evaluations)
    failed, cancelled = counts[State.FAILED], counts[State.CANCELLED]
    if failed or cancelled:
        log.warning("%d failed, %d cancelled: see `ablator status`, then `ablator retry`", failed, cancelled)
    if status.report.tables:
        print(status.report.render(width=get_terminal_width()), end="")
    raise Exit(1 if failed or display.has_failure else 0)

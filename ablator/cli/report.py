"""Print the study's tables, or write its figures.

Example: ablator report --table 7 --compare"""

import shutil
import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

import ablator
from ablator.api.reporting import DEFAULT_REPORT_DIRECTORY
from ablator.cli.options import DatabasePath, Figures, StudyName, Tables
from ablator.schema.labels import format_count

Format = StrEnum("Format", ["text", "markdown", "csv", "latex"])


def run_command(
    tables: Tables = [],
    figures: Figures = [],
    write_all: Annotated[bool, Option("--all", help="Write every table and figure, and index.html.")] = False,
    claims: Annotated[bool, Option("--claims", help="Test the grid's claims.")] = False,
    effects: Annotated[bool, Option("--effects", help="Show the effect of each swept key, and the best run.")] = False,
    format: Annotated[Format | None, Option(help="Default: inferred from the suffix of --out, else text.")] = None,
    bare: Annotated[bool, Option("--bare", help="Omit captions and notes. A CSV then has the table's layout.")] = False,
    out: Annotated[Path | None, Option(help="Output file; for figures and --all, a directory (report/).")] = None,
    compare: Annotated[bool, Option("--compare", help="Show the paper's values next to the measured ones.")] = False,
    published: Annotated[bool, Option("--published", help="Show only the paper's values. Needs no database.")] = False,
    study: StudyName = None,
    db: DatabasePath = None,
) -> None:
    if compare and published:
        raise ablator.InputError("--compare already shows the published values; omit --published")
    if [bool(tables or claims or effects), bool(figures), write_all].count(True) > 1:
        raise ablator.InputError("--all, --figure and --table/--claims/--effects are mutually exclusive")
    if (bare or format) and (figures or write_all):
        raise ablator.InputError(f"{'--bare' if bare else '--format'} applies to tables, not to --figure or --all")
    source = ablator.Published(db) if published else ablator.Study.unchecked(study, db=db)
    if write_all:
        page = source.save_all(out or DEFAULT_REPORT_DIRECTORY, compare)
        print(f"Wrote {format_count(page.tables, 'table')}, {format_count(page.figures, 'figure')} and {page.path}")
    elif figures:
        for saved in source.save_figures(figures, out or DEFAULT_REPORT_DIRECTORY, compare):
            print(*filter(None, [saved.heading, saved.caption, f"Wrote {', '.join(map(str, saved.paths))}"]), sep="\n")
    else:
        report = source.report(tables, claims=claims, effects=effects, compare=compare)
        report = replace(report, includes_summary=False) if bare else report
        if out:
            print(f"Wrote {source.save(report, out, format, bare)}")
        else:
            print(report.render(format or "text", get_terminal_width(), bare).rstrip("\n"))


def get_terminal_width() -> int | None:
    """Return None if stdout is redirected, so that redirected output does not depend on the window size."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None

"""Delete a study and the runs that no other study uses.

Example: ablator remove trial --yes"""

from typing import Annotated

from rich.filesize import decimal as format_bytes
from typer import Argument, Option, confirm

import ablator
from ablator.api.cleanup import Removal
from ablator.cli.options import DatabasePath
from ablator.schema.labels import format_count


def run_command(
    study: Annotated[str, Argument(help="Study name, as listed by `ablator studies`.")],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
    db: DatabasePath = None,
) -> None:
    if not study:
        raise ablator.InputError("STUDY is empty; name the study to remove, as listed by `ablator studies`")
    selected = ablator.Study.unchecked(study, db=db)
    if not yes:
        confirm(f"Delete {_format_removal(selected.remove(dry_run=True))}?", abort=True)
    print(f"Removed {_format_removal(selected.remove())}")


def _format_removal(removal: Removal) -> str:
    contents = f"{format_count(removal.results, 'result')}, {format_bytes(removal.size_bytes)}"
    shared = f", keeping {format_count(removal.shared, 'run')} that other studies have" if removal.shared else ""
    return f"study {removal.study} and {format_count(len(removal.runs), 'run')} ({contents}){shared}"

"""Delete unused caches, frozen code and checkpoints. Results are kept.

Example: ablator clean --dry-run"""

from typing import Annotated

from rich.filesize import decimal as format_bytes
from typer import Option

import ablator
from ablator.cli.options import DatabasePath

DryRun = Annotated[bool, Option("--dry-run", help="Only report how much space would be freed.")]


def run_command(dry_run: DryRun = False, db: DatabasePath = None) -> None:
    freed = ablator.clean(dry_run=dry_run, db=db)
    sizes = {"patches, matrices and classes": freed.inputs, "frozen code": freed.code, "checkpoints": freed.checkpoints}
    text = ", ".join(f"{format_bytes(size)} of {name}" for name, size in sizes.items() if size) or "nothing"
    print(f"{'Would free' if dry_run else 'Freed'} {text}")

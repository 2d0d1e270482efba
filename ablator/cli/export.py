"""Write results as JSON Lines, without weights or images.

Example: ablator export results.jsonl"""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

import ablator
from ablator.cli.options import DatabasePath
from ablator.schema.labels import format_count

StudyFilter = Annotated[str | None, Option(help="Study name. Default: every study.")]


def run_command(path: Path, study: StudyFilter = None, db: DatabasePath = None) -> None:
    result_count = ablator.export(path, study, db=db)
    logging.getLogger("ablator").info("Exported %s to %s", format_count(result_count, "result"), path)

"""Write a commented grid.toml to start from.

Example: ablator init paper"""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument

from ablator.planning.grid_file import write_starter_grid


def run_command(name: Annotated[str | None, Argument(help="A shipped grid. Default: a small example.")] = None) -> None:
    write_starter_grid(name, Path("grid.toml"))
    logging.getLogger("ablator").info("Wrote grid.toml. Next: ablator plan grid.toml")

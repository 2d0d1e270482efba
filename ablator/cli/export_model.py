"""Save a trained network with torch.export. The file runs with torch alone.

Example: ablator export-model 3fa9 network.pt2"""

from pathlib import Path
from typing import Annotated

from typer import Argument

import ablator
from ablator.cli.options import DatabasePath, RunId

OutputFile = Annotated[Path, Argument(help="Output path, NAME.pt2. The operator is saved as NAME.operator.pt2.")]


def run_command(run: RunId, file: OutputFile, db: DatabasePath = None) -> None:
    network_file, operator_file = ablator.export_model(run, file, db=db)
    print(f"Wrote {network_file} and {operator_file}")

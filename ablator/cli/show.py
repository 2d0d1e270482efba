"""Show a run's scores, curves, settings, data, code version and attempts, and the cells that use it.

Example: ablator show 3fa9"""

import json
from typing import Annotated

from typer import Option

from ablator.api.run_records import load_run_record
from ablator.cli.options import DatabasePath, RunId
from ablator.report.run_details import render_run_text
from ablator.storage.workspace import Workspace

MAX_PRINTED_EPOCH_COUNT = 20


def run_command(
    run: RunId,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every epoch and unrounded values.")] = False,
    db: DatabasePath = None,
) -> None:
    record = load_run_record(Workspace.locate(db), run, None if as_json else MAX_PRINTED_EPOCH_COUNT)
    if as_json:  # JSON has no Infinity or NaN, so they become null
        print(json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None)))
    else:
        print(render_run_text(record))

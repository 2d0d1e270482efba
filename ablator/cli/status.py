"""Show run states, time remaining and causes of failures.

Example: ablator status --watch"""

import json
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Annotated

from typer import Option

import ablator
from ablator.api.status import Status, poll_status
from ablator.cli.options import DatabasePath, StudyName
from ablator.schema import labels
from ablator.schema.labels import format_count, format_duration, format_progress, format_state_counts
from ablator.schema.records import FINISHED, State

MAX_LISTED = 20  # running runs, and distinct notes
CLEAR_SCREEN = "\033[H\033[J"


def run_command(
    watch: Annotated[bool, Option("--watch", help="Refresh until nothing is queued or running.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON, including every run.")] = False,
    study: StudyName = None,
    db: DatabasePath = None,
) -> None:
    prefix = CLEAR_SCREEN if watch and not as_json and sys.stdout.isatty() else ""
    previous_text = None
    for status in poll_status(ablator.Study.unchecked(study, db=db).progress):
        text = _format_json(status) if as_json else "\n".join(_format_status(status))
        if text != previous_text:
            print(prefix + text, flush=True)
        if not watch:
            return
        previous_text = text


def _format_json(status: Status) -> str:
    runs, evaluations = ([task.to_row() for task in tasks] for tasks in (status.runs, status.evaluations))
    return json.dumps(vars(status) | {"runs": runs, "evaluations": evaluations})


def _format_status(status: Status) -> Iterator[str]:
    counts = format_state_counts(status.counts) or "nothing to train"
    yield f"Study {status.study}, {format_count(len(status.runs), 'run')}: {counts}"
    if any(task.state != State.DONE for task in status.evaluations):
        yield f"Evaluations: {format_state_counts(Counter(task.state for task in status.evaluations))}"
    running = [run for run in status.runs if run.state == State.RUNNING]
    if status.seconds_left is not None:
        yield f"Time left: about {format_duration(status.seconds_left)}, training {max(1, len(running))} at a time"
    if status.has_rounds_left:
        yield "The results of these runs may add another round"
    for run in running[:MAX_LISTED]:
        yield f"running {run.run_id}: {format_progress(run.progress)}" + (f" (job {run.job_id})" if run.job_id else "")
    ids_by_note = defaultdict(list)
    for task in status.runs + status.evaluations:
        if task.note:
            ids_by_note[task.state, task.note].append(task.run_id)
    for (state, note), ids in sorted(ids_by_note.items(), key=lambda item: item[0][0] in FINISHED)[:MAX_LISTED]:
        more = f" and {len(ids) - 3:,} more" if len(ids) > 3 else ""
        yield f"{state} {', '.join(ids[:3])}{more}:\n{textwrap.indent(note, '    ')}"
    if len(running) > MAX_LISTED or len(ids_by_note) > MAX_LISTED:
        yield "… `ablator status --json` lists the rest"
    yield from status.warnings
    if status.dropped_in_flight:
        yield labels.format_dropped_runs(status.dropped_in_flight)
    if status.has_task_in(State.FAILED, State.CANCELLED):
        yield "`ablator retry` sends failed and cancelled runs again, from their checkpoints"

"""What `[tune]` chose for each design, and the validation scores behind each choice."""

from collections.abc import Iterator
from typing import NamedTuple

from ablator.analysis.study_results import StudyResults
from ablator.schema.records import State, Values
from ablator.schema.studies import Candidate, Cell, Layout, is_being_tuned, iter_cells
from core.config.keys import KEYS


class Trial(NamedTuple):
    """A candidate's longest run so far."""

    values: Values
    run_id: str
    state: str
    val_psnr_db: float | None
    is_short: bool
    is_chosen: bool


class Tuning(NamedTuple):
    cell: Cell
    trials: list[Trial]
    edge_keys: list[str]  # the keys whose best value may lie beyond their list


def list_tunings(results: StudyResults, layouts: list[Layout]) -> list[Tuning]:
    """Return one entry for each tuned design and problem in `layouts`."""
    tuned_cells = (cell for cell in iter_cells(layouts) if "tuned" in cell)
    cells = {cell["candidates"][0]["trial"]: cell for cell in tuned_cells}.values()
    return [Tuning(cell, list(_iter_trials(results, cell)), find_edge_keys(cell)) for cell in cells]


def get_chosen_candidate(cell: Cell) -> Candidate | None:
    if "tuned" not in cell or is_being_tuned(cell):
        return None
    return next(candidate for candidate in cell["candidates"] if candidate["fields"]["ids"][0] == cell["ids"][0])


def find_edge_keys(cell: Cell) -> list[str]:
    """Return the numeric keys whose chosen value is the least or the greatest tried, and not the key's own limit."""
    chosen, edge_keys = get_chosen_candidate(cell), []
    for name, value in chosen["values"].items() if chosen else ():
        tried = [other for candidate in cell["candidates"] if type(other := candidate["values"][name]) in (int, float)]
        limits = KEYS[name].limits.get("ge"), 1 if KEYS[name].is_fraction else KEYS[name].limits.get("le")
        if tried and value in (min(tried), max(tried)) and value not in limits:
            edge_keys.append(name)
    return edge_keys


def _iter_trials(results: StudyResults, cell: Cell) -> Iterator[Trial]:
    chosen = get_chosen_candidate(cell)
    for candidate in cell["candidates"]:
        is_short = candidate["trial"] not in cell["trials"]
        run_id = candidate["short_trial"] if is_short else candidate["trial"]
        state = results.get_state(run_id)
        val_psnr_db = results.task_rows[run_id]["val_psnr_db"] if state == State.DONE else None
        yield Trial(candidate["values"], run_id, state, val_psnr_db, is_short, candidate is chosen)

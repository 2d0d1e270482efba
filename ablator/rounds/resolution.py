"""Derive a study's current cells from its candidates and the finished results. This is a pure function of the two."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ablator.analysis.study_results import StudyResults
from ablator.rounds.selection import Selection, select_candidate
from ablator.schema import studies
from ablator.schema.records import Result
from ablator.schema.studies import PENDING_ID_PREFIX, Cell, StudyDefinition, is_being_tuned, iter_cells

ResultReader = Callable[[Sequence[str]], Iterable[Result]]  # returns the results of the finished tasks among some ids
SeedCounts = dict[str, int]  # by `_get_design_key`


def resolve_rounds(study: StudyDefinition, read_results: ResultReader, restart: bool = False) -> StudyDefinition:
    """Return `study` with every choice made, and every seed added, that the finished results allow.

    Results never change, so the seed counts that the cells have are a valid starting point. `restart` starts from
    the least count instead, as a new plan must.
    """
    if not (cells := [cell for cell in iter_cells(study["tables"] + study["figures"]) if "candidates" in cell]):
        return {**study, "has_rounds_left": False} if study.get("has_rounds_left") else study
    trial_ids = (
        run_id for cell in cells for variant in studies.expand_candidates(cell) for run_id in variant["trials"]
    )
    trials = {result["spec"]["id"]: result for result in read_results(list(dict.fromkeys(trial_ids)))}
    seed_counts: SeedCounts = {}
    for cell in (cell for cell in cells if cell.get("adds_seeds")):
        key, count = _get_design_key(cell), study["seed_range"]["min"] if restart else len(cell["seeds"])
        seed_counts[key] = max(count, seed_counts.get(key, 0))

    def resolve_cell(cell: Cell) -> Cell:
        if "candidates" not in cell:
            return cell
        seeds = list(range(seed_counts[_get_design_key(cell)])) if cell.get("adds_seeds") else cell["seeds"]
        return _apply_selection(cell, select_candidate(cell["candidates"], trials), seeds)

    while True:
        study = studies.map_cells(study, lambda cell: [resolve_cell(cell)])
        next_counts = _find_next_seed_counts(study, read_results) if seed_counts else {}
        if not (raised := {key: count for key, count in (next_counts or {}).items() if count > seed_counts[key]}):
            break
        seed_counts |= raised
    is_tuning = any(map(is_being_tuned, iter_cells(study["tables"] + study["figures"])))
    return {**study, "has_rounds_left": is_tuning or next_counts is None}


def _get_design_key(cell: Cell) -> str:
    """Return a key that is equal for the cells of one design and problem, in any table or figure."""
    return str(cell["candidates"][0]["fields"]["ids"][0])


def _apply_selection(cell: Cell, selection: Selection, seeds: list[int]) -> Cell:
    resolved: Any = studies.expand_candidates(cell)[selection.chosen_index or 0]
    resolved |= {"seeds": seeds, "ids": resolved["ids"][: len(seeds)], "trials": selection.trial_ids}
    if selection.chosen_index is None:  # no task of the first candidate may be taken for the cell's
        resolved["ids"] = [PENDING_ID_PREFIX + run_id for run_id in resolved["ids"]]
        if "picture" in resolved:
            resolved["picture"] = PENDING_ID_PREFIX + resolved["picture"]
        if "baselines" in cell["candidates"][0]["fields"]:
            resolved["baselines"] = {name: PENDING_ID_PREFIX + i for name, i in resolved["baselines"].items()}
    return resolved


def list_claimed_run_ids(study: StudyDefinition) -> list[str]:
    """Return the ids in the cells that the study's claims compare, with those of cells that are being tuned."""
    from ablator.analysis.claims import compare_claims  # slow to import

    comparisons = compare_claims(StudyResults.from_results(study, []))
    return list(dict.fromkeys(run_id for item in comparisons for cell in item.cells for run_id in cell["ids"]))


def _find_next_seed_counts(study: StudyDefinition, read_results: ResultReader) -> SeedCounts | None:
    """Return the next seed count of each cell of an open claim, or None while any claim lacks a result.

    Claims can share cells. Waiting for all of them makes the counts independent of the order in which runs finish.
    """
    run_ids = list_claimed_run_ids(study)
    task_ids = list(dict.fromkeys(run_ids + studies.list_evaluation_ids(study, run_ids)))
    if len(results := list(read_results(task_ids))) < len(task_ids):
        return None
    from ablator.analysis.sequential import list_open_cells  # slow to import

    keys = {i: _get_design_key(c) for c in iter_cells(study["tables"]) if c.get("adds_seeds") for i in c["ids"]}
    counts: SeedCounts = {}
    for cell, count in list_open_cells(StudyResults.from_results(study, results)):
        for key in filter(None, map(keys.get, cell["ids"])):
            counts[key] = max(count, counts.get(key, 0))
    return counts

"""The fewest and the most runs that a study's rounds can still need."""

from collections.abc import Callable
from functools import partial

from ablator.rounds.resolution import list_claimed_run_ids
from ablator.schema.studies import Cell, StudyDefinition, expand_candidates, is_being_tuned, iter_cells, list_run_ids


def bound_run_ids(study: StudyDefinition, get_cost: Callable[[str], float]) -> tuple[list[str], list[str]]:
    """Return the run ids of the cheapest and of the costliest outcome. `get_cost` takes a run id."""
    least, most = list_run_ids(study), list_run_ids(study)
    if not study.get("has_rounds_left"):
        return least, most
    growing_ids = set(list_claimed_run_ids(study) if "seed_range" in study else ())

    def sum_costs(seed_count: int, variant: Cell) -> float:
        return sum(map(get_cost, {*variant["trials"], *variant["ids"][:seed_count]}))

    for cell in (cell for cell in iter_cells(study["tables"] + study["figures"]) if "candidates" in cell):
        variants, seed_count = expand_candidates(cell), len(cell["seeds"])
        if is_being_tuned(cell):
            cheapest = min(variants, key=partial(sum_costs, seed_count))
            least += cheapest["trials"] + cheapest["ids"][:seed_count]
            most += (run_id for variant in variants for run_id in variant["trials"])
        else:
            variants = [variant for variant in variants if variant["ids"][0] == cell["ids"][0]]
        if cell["ids"][0] in growing_ids:
            seed_count = len(variants[0]["ids"])
        most += max(variants, key=partial(sum_costs, seed_count))["ids"][:seed_count]
    return list(dict.fromkeys(least)), list(dict.fromkeys(most))

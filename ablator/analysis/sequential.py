"""Which cells of a study with `seed = { min, max }` need more seeds. SLURM jobs use it, without the database."""

from ablator.analysis.claims import compare_claims
from ablator.analysis.study_results import StudyResults
from ablator.schema.studies import Cell, get_design_settings


def list_open_cells(results: StudyResults) -> list[tuple[Cell, int]]:
    """Return each trained cell of an open claim once, with the seed count of its next look, if it has fewer seeds.

    A claim is open if it has no verdict at its current look, and neither `max` nor futility stops it.
    """
    open_cells: dict[tuple[object, ...], tuple[Cell, int]] = {}
    for item in compare_claims(results):
        if seed_count := item.comparison.get_next_seed_count(item.level, item.get_verdict):
            for cell in (cell for cell in item.cells if not set(range(seed_count)) <= set(cell["seeds"])):
                key = tuple(get_design_settings(cell).values())
                open_cells[key] = cell, max(seed_count, open_cells.get(key, (cell, 0))[1])
    return list(open_cells.values())

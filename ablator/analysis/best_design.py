"""Select the best design on validation, and compare it with its competitors on the study's reported test set."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean, variance
from typing import NamedTuple

from ablator.analysis.claims import ClaimComparison
from ablator.analysis.comparisons import Match, compare_matches, filter_cells
from ablator.analysis.design_labels import get_design, label_designs
from ablator.analysis.reported_test import describe_test_set, get_reported_test
from ablator.analysis.study_results import Row, StudyResults, cache_by_results, list_trained_cells
from ablator.analysis.verdicts import Comparison
from ablator.schema.labels import describe_settings, find_varying_keys, get_metric
from ablator.schema.studies import Cell, Layout
from core.config.keys import select_problem_values

MAX_COMPETITOR_COUNT = 12
TOLERANCE_DB = 0.1

CellsByProblem = dict[tuple[tuple[str, object], ...], dict[object, Cell]]  # {problem's items: {design: cell}}


@dataclass(frozen=True)
class Design:
    cells: list[Cell]  # one per problem
    label: str
    validation_db: float
    diverged_fraction: float  # of its finished runs
    seed_scores: list[float]  # the validation PSNR, averaged over problems, of each seed that all cells have

    @property
    def is_replicated(self) -> bool:
        return len(self.seed_scores) > 1


class CheapestDesign(NamedTuple):
    """The design with the fewest FLOP among those within `TOLERANCE_DB` of the best validation PSNR."""

    design: Design
    flop_ratio: float  # relative to the best design
    psnr_drop_db: float


class BestDesign(NamedTuple):
    design: Design
    results: StudyResults  # with the scores of the reported test
    test_name: str | None
    test_set: str  # its description
    problems: list[str]  # the labels of those that the selection averages over
    omitted_problem_count: int  # problems with fewer designs
    omitted_design_count: int  # designs that only figures show
    competitors: list[Design]  # by rank
    comparisons: list[Comparison]  # with the nearest competitors
    comparison_rows: list[Row]
    unreplicated_leader: Design | None  # is higher on validation with one seed, by less than seeds vary
    cheapest: CheapestDesign | None


@cache_by_results
def select_best_design(study_results: StudyResults) -> BestDesign | None:
    """Select over the problems that have the most finished designs. Return None if no problem has two.

    The designs of figures take part only if the tables have no two designs.
    """
    results = study_results.select_test(test_name := get_reported_test(study_results))
    by_problem = _group_cells(results, results.study["tables"])
    with_figures = _group_cells(results, results.study["tables"] + results.study["figures"])
    if all(len(cells) < 2 for cells in by_problem.values()):
        by_problem = with_figures
    if len(candidates := max(by_problem.values(), key=len, default={})) < 2:
        return None
    problems = [cells for cells in by_problem.values() if cells.keys() >= candidates.keys()]
    designs = [_build_design(results, [cells[key] for cells in problems]) for key in candidates]
    labels = label_designs(results, [design.cells[0] for design in designs])
    designs = [replace(design, label=label) for design, label in zip(designs, labels, strict=True)]
    designs.sort(key=lambda design: (design.diverged_fraction, -design.validation_db))
    best = _select_by_evidence(designs)
    competitors = [design for design in designs if design is not best]

    # Validation scores correlate with test scores, so the winner is no fixed control. Intervals that hold for all pairs
    # of designs hold for whichever is selected.
    level, rows, comparisons = 1 - 0.05 / math.comb(len(designs), 2), [], []
    test_set = describe_test_set(results, test_name, best.cells)
    for competitor in competitors[:MAX_COMPETITOR_COUNT]:
        matches = [Match([this], [that], {}) for this, that in zip(best.cells, competitor.cells, strict=True)]
        comparisons.append(comparison := compare_matches(results, matches))
        row = {"this": best.label, "that": competitor.label, **comparison.build_row(level)}
        rows.append(row | {"test": test_name or "", "test_set": test_set})

    keys, names = find_varying_keys([dict(problem) for problem in by_problem]), results.study.get("labels")
    return BestDesign(
        design=best,
        results=results,
        test_name=test_name,
        test_set=test_set,
        problems=[describe_settings({key: cell["settings"][key] for key in keys}, names) for cell in best.cells],
        omitted_problem_count=len(by_problem) - len(problems),
        omitted_design_count=len(set().union(*with_figures.values()) - set().union(*by_problem.values())),
        competitors=competitors,
        comparisons=comparisons,
        comparison_rows=rows,
        unreplicated_leader=None if best is designs[0] else designs[0],
        cheapest=_find_cheapest(results, best, competitors),
    )


def _group_cells(results: StudyResults, layouts: list[Layout]) -> CellsByProblem:
    """Return the cells that have a finished run, by problem and design."""
    by_problem: CellsByProblem = defaultdict(dict)
    for cell in list_trained_cells(layouts):
        if results.get_cell_value(cell, "val_psnr_db").by_seed:
            by_problem[tuple(select_problem_values(cell["settings"]).items())][tuple(get_design(cell).values())] = cell
    return by_problem


def _build_design(results: StudyResults, cells: list[Cell]) -> Design:
    values = [results.get_cell_value(cell, "val_psnr_db") for cell in cells]
    seeds = [seed for seed in values[0].by_seed if all(seed in value.by_seed for value in values)]
    diverged_count = sum(value.diverged_count for value in values)
    return Design(
        cells=cells,
        label="",
        validation_db=fmean(fmean(value.by_seed.values()) for value in values),
        diverged_fraction=diverged_count / (diverged_count + sum(len(value.by_seed) for value in values)),
        seed_scores=[fmean(value.by_seed[seed] for value in values) for seed in seeds],
    )


def _select_by_evidence(designs: list[Design]) -> Design:
    """Return the first of the ranked `designs`, unless it has one seed and that could explain its lead.

    It must then exceed the prediction interval for one run of the best replicated design, from the pooled variance.
    """
    leader, replicated = designs[0], [design for design in designs if design.is_replicated]
    if leader.is_replicated or not replicated or replicated[0].diverged_fraction > leader.diverged_fraction:
        return leader
    from scipy.special import stdtrit  # slow to import

    degrees_of_freedom = sum(len(design.seed_scores) - 1 for design in replicated)
    pooled_variance = sum(variance(d.seed_scores) * (len(d.seed_scores) - 1) for d in replicated) / degrees_of_freedom
    quantile = stdtrit(degrees_of_freedom, 1 - 0.025 / (len(designs) - len(replicated)))
    half_width = quantile * math.sqrt(pooled_variance * (1 + 1 / len(replicated[0].seed_scores)))
    return leader if leader.validation_db - replicated[0].validation_db > half_width else replicated[0]


def _find_cheapest(results: StudyResults, best: Design, competitors: list[Design]) -> CheapestDesign | None:
    """Return None if a close design has no FLOP count, as in runs before 0.4.0."""
    close = [best] + [
        design
        for design in competitors
        if design.validation_db >= best.validation_db - TOLERANCE_DB
        and design.diverged_fraction <= best.diverged_fraction
        and design.is_replicated >= best.is_replicated
    ]
    flop_counts = [[results.get_cell_value(cell, "flop").mean or 0 for cell in design.cells] for design in close]
    if not all(map(all, flop_counts)):
        return None
    ratios = [round(sum(counts) / sum(flop_counts[0]), 2) for counts in flop_counts]  # ignore negligible savings
    design = close[ratios.index(min(ratios))]
    return CheapestDesign(design, min(ratios), best.validation_db - design.validation_db)


def conflicts_with(design: Design, item: ClaimComparison) -> bool:
    """Return True if `design` has the setting that the claim's comparison shows to score worse."""
    comparison, claim = item.comparison, item.claim
    if not (comparison.estimates and get_metric(comparison.metric).uses_test_set) or select_problem_values(item.this):
        return False
    interval = comparison.compute_interval(item.level)
    if claim["expect"] == "equal" and item.get_verdict(interval) != "contradicted":
        return False
    this = filter_cells(design.cells, claim["where"] | {key: [value] for key, value in item.this.items()})
    that = filter_cells(design.cells, claim["where"] | claim["that"])
    return comparison.get_direction(interval) == ("worse" if this else "better") and bool(this or that)

"""The effect of each swept key, the interactions between keys, and the best run of each problem."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ablator.analysis.comparisons import compare_matches
from ablator.analysis.design_labels import label_designs
from ablator.analysis.factorial_design import Effect, FactorialDesign, build_labels
from ablator.analysis.factors import Factor
from ablator.analysis.reported_test import describe_test_set, get_reported_test
from ablator.analysis.study_results import Row, StudyResults, cache_by_results, list_trained_cells
from ablator.analysis.verdicts import Comparison
from ablator.schema.labels import describe_settings, find_varying_keys
from ablator.schema.records import State, TaskRow
from ablator.schema.studies import Cell
from core.config.keys import select_problem_values

MIN_INTERACTION_DB = 0.1
MAX_INTERACTION_COUNT = 6


class BestRun(NamedTuple):
    task_row: TaskRow  # with the scores of the study's reported test
    problem: str  # a label, as is `design`; empty if the study has only one
    design: str
    cell: Cell


def _list_cells(results: StudyResults) -> list[Cell]:
    return list_trained_cells(results.study["tables"] + ([] if results.is_published else results.study["figures"]))


def compute_effects(results: StudyResults) -> list[Row]:
    """Return the rows of the main effects, then those of the interactions that matter."""
    return [row for row, _ in estimate_effects(results, includes_interactions=True)]


@cache_by_results
def estimate_effects(study_results: StudyResults, includes_interactions: bool) -> list[tuple[Row, Comparison]]:
    """Compare each value of each swept key with that key's most common value. The loss's three keys count as one.

    By Bonferroni's correction, the main effects' intervals hold together at 95%, and so do the interactions'.
    """
    results = study_results.select_test(test_name := get_reported_test(study_results))
    whole = FactorialDesign(results, _list_cells(results))
    designs = [whole, *(FactorialDesign(results, list_trained_cells([table])) for table in results.study["tables"])]
    balanced = sorted((design for design in designs if design.is_balanced), key=lambda design: -len(design.cells))

    def build_rows(effects: list[Effect]) -> list[tuple[Row, Comparison]]:
        level = 1 - 0.05 / max(1, sum(bool(effect.comparison.estimates) for effect in effects))
        return [
            (_build_row(effect, level) | {"test": test_name or "", "test_set": test_set}, effect.comparison)
            for effect in effects
        ]

    test_set = describe_test_set(results, test_name, whole.cells)
    rows = build_rows([effect for factor in whole.levels for effect in _iter_main_effects(whole, balanced, factor)])
    return rows + _select_interactions(build_rows(_list_interactions(balanced) if includes_interactions else []))


def _build_row(effect: Effect, level: float) -> Row:
    labels = {name: effect.labels[name] for name in ("key", "this", "that")}
    return labels | effect.comparison.build_row(level) | effect.labels | {"cells": len(effect.cells)}


def _iter_main_effects(whole: FactorialDesign, balanced: list[FactorialDesign], factor: Factor) -> Iterator[Effect]:
    """Yield an effect for each level but the most common one, against the most common level that gives an estimate."""
    levels = [level for level, _ in Counter(filter(None, whole.levels[factor])).most_common()]
    references_by_level: dict[str, set[str]] = defaultdict(set)
    for level in (label for label in dict.fromkeys(whole.levels[factor]) if label in levels[1:]):
        references = (label for label in levels if label != level and level not in references_by_level[label])
        if effect := next(filter(None, (_estimate(whole, balanced, factor, level, r) for r in references)), None):
            references_by_level[level].add(effect.labels["that"])
            yield effect
        elif not any(level in labels for labels in references_by_level.values()):
            aliases = ", ".join(whole.find_confounded_keys(factor, level))
            yield Effect(build_labels(factor[0], level, levels[0], "") | {"aliased_with": aliases}, Comparison(), [])


def _estimate(
    whole: FactorialDesign, balanced: list[FactorialDesign], factor: Factor, level: str, reference: str
) -> Effect | None:
    """Use the pairs, unless a balanced design has more cells at the two levels than there are in pairs."""
    matches = whole.match_levels(factor, level, reference)
    paired_cells = [cell for match in matches for cell in match.this + match.that]
    for design in balanced:
        counts = [len(design.select_cells(factor, label)) for label in (level, reference)]
        if min(counts) > 1 and sum(counts) > len(paired_cells) and (effect := design.regress(factor, level, reference)):
            return effect
    if not matches:
        return None
    labels = build_labels(factor[0], level, reference, "pairs")
    return Effect(labels, compare_matches(whole.results, matches), paired_cells)


def _list_interactions(balanced: list[FactorialDesign]) -> list[Effect]:
    """Return the interactions of each pair of keys, from the largest design in which both vary."""
    effects, sources = [], dict[frozenset[str], FactorialDesign]()
    for design in balanced:
        for term, (a, b), (a0, b0), contrast in design.model.iter_interactions():
            if a and a0 and b and b0 and sources.setdefault(frozenset(term), design) is design:
                labels = build_labels(" × ".join(term), f"{a} vs {a0}, at {b}", f"at {b0}", "interaction")
                effects.append(design.compare_contrast(labels, contrast))
    return effects


def _select_interactions(rows: list[tuple[Row, Comparison]]) -> list[tuple[Row, Comparison]]:
    """Keep the largest ones whose interval, if there is one, excludes 0."""
    selected: list[tuple[Row, Comparison]] = [
        (row | {"verdict": "one seed" if row["ci_low"] is None else "interaction"}, comparison)
        for row, comparison in rows
        if abs(row["difference"] or 0) >= MIN_INTERACTION_DB
        and (row["ci_low"] is None or row["ci_low"] > 0 or row["ci_high"] < 0)
    ]
    return sorted(selected, key=lambda item: -abs(item[0]["difference"]))[:MAX_INTERACTION_COUNT]


def find_best_runs(study_results: StudyResults) -> Iterator[BestRun]:
    """Yield each problem's run with the highest validation PSNR. Test scores do not affect the selection."""
    results = study_results.select_test(get_reported_test(study_results))
    cells, groups = _list_cells(results), defaultdict(list)
    problem_keys = find_varying_keys([select_problem_values(cell["settings"]) for cell in cells])
    for cell in cells:
        problem_values = {key: cell["settings"][key] for key in problem_keys}
        groups[describe_settings(problem_values, results.study.get("labels"))].append(cell)
    for problem, group in groups.items():
        runs = [(results.task_rows[i], c) for c in group for i in c["ids"] if results.get_state(i) == State.DONE]
        if runs:
            run, cell = max(runs, key=lambda run_and_cell: run_and_cell[0]["val_psnr_db"])
            design = label_designs(results, group)[group.index(cell)] if len(group) > 1 else ""
            seed = f"seed={run['seed']}" if len(cell["seeds"]) > 1 else ""
            yield BestRun(run, problem, ", ".join(filter(None, [design, seed])), cell)

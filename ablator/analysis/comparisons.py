"""Paired comparisons of cells that differ only in the compared keys, seed by seed, on one test set."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple, cast

from ablator.analysis.looks import Look, list_looks
from ablator.analysis.study_results import StudyResults
from ablator.analysis.verdicts import Comparison
from ablator.schema.records import State, Sweep, Values
from ablator.schema.studies import Cell, get_design_settings, is_being_tuned, is_lower_better
from core.config.keys import get_dependent_keys

if TYPE_CHECKING:
    from ablator.analysis.intervals import ScoreVector, VarianceEstimate

TIE_TOLERANCE = 1e-7  # relative; about the rounding error of float32

RunsBySeed = dict[int, str]  # a cell's run ids


class Match(NamedTuple):
    """The mean of the cells in `this` is compared with the best cell in `that`."""

    this: list[Cell]
    that: list[Cell]
    settings: Values  # those that all these cells share
    weights: Sequence[float] = ()  # if given, `that` is empty and the weighted sum of `this` is compared with 0


class _Pair(NamedTuple):
    """A match's runs. All have a score for all `seeds`."""

    this: list[RunsBySeed]
    that: list[RunsBySeed]
    settings: Values
    weights: Sequence[float]
    seeds: list[int]

    def list_run_ids(self) -> list[str]:
        return [runs[seed] for runs in self.this + self.that for seed in self.seeds]


def filter_cells(cells: list[Cell], selector: Sweep) -> list[Cell]:
    return [c for c in cells if all(get_design_settings(c).get(key) in values for key, values in selector.items())]


def match_cells(these: list[Cell], those: list[Cell], keys: set[str]) -> list[Match]:
    """Group the cells whose design settings differ only in `keys`, and keep the groups that have both sides."""

    def collect_values(key: str, cells: list[Cell]) -> set[object]:
        return {get_design_settings(cell).get(key) for cell in cells}

    # A key whose value can be derived from a compared key may also differ within a pair.
    dependent_keys = {name for key in keys for name in get_dependent_keys(key, these[0]["settings"] if these else ())}
    free_keys = keys | {key for key in dependent_keys if not collect_values(key, these) & collect_values(key, those)}
    groups: dict[tuple[tuple[str, object], ...], tuple[list[Cell], list[Cell]]] = defaultdict(lambda: ([], []))
    these_objects = set(map(id, these))
    for side, cells in enumerate((these, [cell for cell in those if id(cell) not in these_objects])):
        for cell in cells:
            shared = (item for item in get_design_settings(cell).items() if item[0] not in free_keys)
            groups[tuple(shared)][side].append(cell)
    return [Match(this, that, dict(shared)) for shared, (this, that) in groups.items() if this and that]


def compare_cells(
    results: StudyResults, these: list[Cell], those: list[Cell], keys: set[str], metric: str = "psnr_db"
) -> Comparison:
    """Estimate the mean gain of `these` over `those`, over pairs of cells that differ only in `keys`."""
    return compare_matches(results, match_cells(these, those, keys), metric)


def compare_matches(results: StudyResults, matches: list[Match], metric: str = "psnr_db") -> Comparison:
    comparison = Comparison(metric, -1 if is_lower_better(results.study, metric) else 1)
    matches = _exclude_matches(results, matches, comparison)
    seed_lists = _select_seeds(results, matches, comparison)
    candidates = (_pair_runs(results, m, seeds, comparison) for m, seeds in zip(matches, seed_lists, strict=True))
    pairs = [pair for pair in candidates if pair]
    # A pair with one seed has no variance estimate, so it cannot contribute to an interval.
    if replicated_pairs := [pair for pair in pairs if len(pair.seeds) > 1]:
        comparison.exclusion_counts["one_seed"] = len(pairs) - len(replicated_pairs)
        comparison.estimates = _estimate_bounds(results, pairs := replicated_pairs, comparison)
    for pair in pairs:
        this, that = ([_average_score(results, runs, pair.seeds, comparison) for runs in side] for side in pair[:2])
        comparison.gains.append(_sum_weighted(this, pair.weights) - max(that, default=0))
        comparison.pair_settings.append(pair.settings)
        comparison.run_ids += (run_ids := pair.list_run_ids())
        all_ids = {run_id for runs in pair.this + pair.that for run_id in runs.values()}
        comparison.unpaired_run_count += sum(results.get_state(i) == State.DONE for i in all_ids.difference(run_ids))
    if pairs:
        comparison.is_tie = all(_has_equal_scores(results, pair, metric) for pair in pairs)
    return comparison


def _exclude_matches(results: StudyResults, matches: list[Match], comparison: Comparison) -> list[Match]:
    """Return the matches that can be compared, and count the others in `comparison`."""
    kept, seen_computations, copy_count = [], set(), 0
    for match in matches:
        cells = match.this + match.that
        computations = tuple(frozenset(map(results.get_computation_key, side)) for side in match[:2])
        if any(map(is_being_tuned, cells)):
            comparison.exclusion_counts["missing"] += 1
        elif not _list_common_seeds(match) or _compares_test_sets(results, match):
            comparison.exclusion_counts["unpaired"] += 1
        elif computations[0] == computations[1] or computations in seen_computations:
            comparison.exclusion_counts["same"] += 1
            copy_count += computations[0] == computations[1]
        else:
            kept.append(match)
            if all(any(results.get_state(run_id) == State.DONE for run_id in cell["ids"]) for cell in cells):
                seen_computations.add(computations)
    comparison.is_tie = 0 < copy_count == len(matches)
    return kept


def _compares_test_sets(results: StudyResults, match: Match) -> bool:
    """Return True if the difference would include that between two test sets."""
    cells, weight_sums = match.this + match.that, defaultdict[object, float](float)
    if not all(cell["ids"][0] in results.task_rows for cell in cells):  # a cell's test set is in its first run's row
        return False
    for cell, weight in zip(cells, match.weights or [1] * len(cells), strict=True):
        weight_sums[results.get_test_set_key(cell)] += weight
    return len(weight_sums) > 1 and any(abs(total) > 1e-6 for total in weight_sums.values())


def _list_common_seeds(match: Match) -> list[int]:
    seed_sets = [set(cell["seeds"]) for cell in match.this + match.that]
    return [seed for seed in match.this[0]["seeds"] if all(seed in seeds for seeds in seed_sets)]


def _select_seeds(results: StudyResults, matches: list[Match], comparison: Comparison) -> list[list[int]]:
    """Return the seeds to use of each match, and set `comparison.look` to the last look that all of them finished.

    Later seeds are left out: the error rate is controlled only at the looks.
    """
    seed_lists = list(map(_list_common_seeds, matches))
    if "seed_range" not in results.study:
        return seed_lists
    schedule, finished_counts = tuple(list_looks(results.study["seed_range"])), {}
    for index, match in enumerate(matches):
        if set(range(schedule[0])) <= set(seed_lists[index]):  # otherwise a table gives a cell its own, fixed seeds
            all_runs = list(map(_index_runs, match.this + match.that))
            finished_counts[index] = next(
                seed
                for seed in itertools.count()
                if not all(seed in runs and _is_settled(results, runs[seed], comparison) for runs in all_runs)
            )
    if started_counts := [count for count in finished_counts.values() if count >= schedule[0]]:
        comparison.look = Look(max(count for count in schedule if count <= min(started_counts)), schedule)
    for index, count in finished_counts.items():
        seed_lists[index] = [*range(comparison.look.seed_count)] if comparison.look and count >= schedule[0] else []
    return seed_lists


def _is_settled(results: StudyResults, run_id: str, comparison: Comparison) -> bool:
    """Return True if the run has a score or diverged. A plugin metric's score comes later than the run's result."""
    return results.get_run_score(run_id, comparison.metric) is not None or results.get_state(run_id) == State.DIVERGED


def _index_runs(cell: Cell) -> RunsBySeed:
    return dict(zip(cell["seeds"], cell["ids"], strict=True))


def _pair_runs(results: StudyResults, match: Match, seeds: list[int], comparison: Comparison) -> _Pair | None:
    """Pair the finished runs by seed. Add the diverged runs, and the reason for returning None, to `comparison`."""
    this, that = (list(map(_index_runs, side)) for side in match[:2])

    def count_diverged(runs: RunsBySeed) -> int:
        return sum(results.get_state(runs[seed]) == State.DIVERGED for seed in seeds)

    def has_score(run_id: str) -> bool:
        return results.get_run_score(run_id, comparison.metric) is not None

    signs = match.weights or [1] * len(this) + [-1] * len(that)
    comparison.diverged_this += sum(count_diverged(r) for r, sign in zip(this + that, signs, strict=True) if sign > 0)
    comparison.diverged_that += sum(count_diverged(r) for r, sign in zip(this + that, signs, strict=True) if sign < 0)
    is_missing = not (seeds and all(_is_settled(results, runs[s], comparison) for runs in this + that for s in seeds))
    if not match.weights:  # a cell that diverges with every seed cannot be the best of its side
        this, that = ([runs for runs in side if count_diverged(runs) < len(seeds)] for side in (this, that))
    scored_seeds = [seed for seed in seeds if all(has_score(runs[seed]) for runs in this + that)]
    if this and (that or match.weights) and scored_seeds:
        return _Pair(this, that, match.settings, match.weights or [1 / len(this)] * len(this), scored_seeds)
    comparison.exclusion_counts["missing"] += is_missing
    return None


def _average_score(results: StudyResults, runs: RunsBySeed, seeds: list[int], comparison: Comparison) -> float:
    """Return the mean score, negated if a lower one is better."""
    return comparison.sign * fmean(cast(float, results.get_run_score(runs[s], comparison.metric)) for s in seeds)


def _has_equal_scores(results: StudyResults, pair: _Pair, metric: str) -> bool:
    for seed in pair.seeds:
        this, that = ([results.get_run_score(runs[seed], metric) or 0.0 for runs in side] for side in pair[:2])
        difference = _sum_weighted(this, pair.weights) - max(that, default=0)
        if abs(difference) > TIE_TOLERANCE * abs(this[0]) or len(set(that)) > 1:
            return False
    return True


def _sum_weighted(scores: list[float], weights: Sequence[float]) -> float:
    return math.fsum(score * weight for score, weight in zip(scores, weights, strict=True))


def _estimate_bounds(results: StudyResults, pairs: list[_Pair], comparison: Comparison) -> "list[VarianceEstimate]":
    """Return one estimate of the gain or, if a pair has several competitors, a lower and an upper one.

    Selecting the competitor on its test scores biases the gain downward. Selecting it on the other seeds' scores, which
    for PSNR are those on validation, may miss the best one, which biases the gain upward.
    """
    from ablator.analysis.intervals import estimate_variance  # slow to import, and not needed with one seed

    def select_on_test(pair: _Pair, _: int) -> RunsBySeed:
        return max(pair.that, key=lambda runs: _average_score(results, runs, pair.seeds, comparison))

    def select_on_other_seeds(pair: _Pair, held_out_seed: int) -> RunsBySeed:
        seeds = [seed for seed in pair.seeds if seed != held_out_seed]
        if comparison.metric != "psnr_db":
            return max(pair.that, key=lambda runs: _average_score(results, runs, seeds, comparison))
        return max(pair.that, key=lambda runs: sum(results.task_rows[runs[seed]]["val_psnr_db"] for seed in seeds))

    def compute_gain(pair: _Pair, seed: int, select: Callable[[_Pair, int], RunsBySeed]) -> "ScoreVector":
        competitors = [select(pair, seed)] if len(pair.that) > 1 else pair.that
        terms = [
            comparison.sign * weight * results.get_subject_scores(runs[seed], comparison.metric)[0]
            for runs, weight in zip(pair.this + competitors, [*pair.weights, -1], strict=False)
        ]
        return sum(terms[1:], terms[0])

    run_ids = (run_id for pair in pairs for run_id in pair.list_run_ids())
    subject_count = min(results.get_subject_scores(run_id, comparison.metric)[1] for run_id in run_ids)
    selectors = [select_on_test, select_on_other_seeds] if any(len(p.that) > 1 for p in pairs) else [select_on_test]
    return [
        estimate_variance([{s: compute_gain(pair, s, select) for s in pair.seeds} for pair in pairs], subject_count)
        for select in selectors
    ]

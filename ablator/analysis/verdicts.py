"""The outcome of a comparison: its interval, its verdict, and whether more seeds could change that verdict."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING

from ablator.analysis.looks import Look, list_looks
from ablator.analysis.study_results import Row
from ablator.schema.labels import get_metric
from ablator.schema.records import Values
from ablator.schema.studies import SeedRange

if TYPE_CHECKING:
    from ablator.analysis.intervals import VarianceEstimate

FUTILITY_PROBABILITY = 0.1  # seeds are added only if the probability of a verdict at the last look is at least this

Interval = tuple[float, float]
VerdictRule = Callable[[Interval], str | None]  # returns None if the interval is inconclusive


def get_advised_seed_range(seed_count: int) -> SeedRange:
    """Return the range that continues a fixed design. A `max` chosen from the scores would inflate the error rate."""
    return {"min": seed_count, "max": max(20, 4 * seed_count)}


def is_in_decibels(metric: str) -> bool:
    return get_metric(metric).label.endswith("(dB)")


@dataclass
class Comparison:
    """`gains`, `estimates` and intervals are positive where `this` is better, even if a lower `metric` is better."""

    metric: str = "psnr_db"
    sign: int = 1  # -1 if a lower `metric` is better; it converts a gain to `this` minus `that`, and back
    gains: list[float] = field(default_factory=list)  # for each pair
    pair_settings: list[Values] = field(default_factory=list)  # the settings that both sides of each pair share
    run_ids: list[str] = field(default_factory=list)  # the runs that `gains` were computed from
    # Excluded pairs by reason. "missing": unfinished runs. "one_seed": other pairs have several seeds. "same": both
    # sides compute the same thing, or another pair does. "unpaired": the sides have no seed or no test set in common.
    exclusion_counts: Counter[str] = field(default_factory=Counter)
    diverged_this: int = 0  # run counts
    diverged_that: int = 0
    unpaired_run_count: int = 0  # finished runs that are left out, because the other side lacks their seed
    is_tie: bool = False  # whether both sides have the same score with every seed
    estimates: "list[VarianceEstimate]" = field(default_factory=list)  # a lower and an upper one, or one for both ends
    look: Look | None = None  # None in a fixed design

    @property
    def is_judged(self) -> bool:
        return bool(self.gains or self.exclusion_counts["missing"] or self.diverged_this or self.diverged_that)

    def compute_interval(self, level: float, seed_count: float | None = None) -> Interval:
        """In a sequential design, the intervals of all looks hold together at `level`."""
        return _span_estimates(self.estimates, self.look.get_nominal_level(level) if self.look else level, seed_count)

    def get_direction(self, interval: Interval) -> str | None:
        """Return "better" or "worse", unless the favored side diverged more often: diverged runs have no score."""
        if self.is_tie:
            return None
        if interval[0] > 0 and self.diverged_this <= self.diverged_that:
            return "better"
        return "worse" if interval[1] < 0 and self.diverged_this >= self.diverged_that else None

    def predict_verdict_probability(self, level: float, get_verdict: VerdictRule, look: Look) -> float:
        """Return the predictive probability of a verdict at the last look of `look.schedule`."""
        last_look = Look(look.schedule[-1], look.schedule)
        outcomes = (estimate.predict(last_look.seed_count - look.seed_count) for estimate in self.estimates)
        has_verdict: list[bool] = []
        for outcome in zip(*outcomes, strict=True):
            low, high = _span_estimates([estimate for estimate, _ in outcome], last_look.get_nominal_level(level))
            has_verdict += [get_verdict((low + shift, high + shift)) is not None for shift in outcome[0][1]]
        return sum(has_verdict) / len(has_verdict)

    def get_next_seed_count(self, level: float, get_verdict: VerdictRule) -> int | None:
        """Return the next look's seed count, or None after a verdict, at the last look, or for futility."""
        if not (self.look and self.look.next_seed_count and self.gains) or self.exclusion_counts["missing"]:
            return None
        if not self.estimates:  # all seeds but one diverged
            return self.look.next_seed_count
        if get_verdict(self.compute_interval(level)):
            return None
        is_futile = self.predict_verdict_probability(level, get_verdict, self.look) < FUTILITY_PROBABILITY
        return None if is_futile else self.look.next_seed_count

    def build_row(self, level: float, get_verdict: VerdictRule | None = None) -> Row:
        """Return the CSV row, with differences as `this` minus `that`. By default the verdict is the direction."""
        difference = self.sign * fmean(self.gains) if self.gains else None
        gains = [] if self.is_tie else self.gains
        row: Row = {
            "difference_db": difference if is_in_decibels(self.metric) else None,
            "ci_low": None, "ci_high": None, "ci_level": level,
            "wins": sum(gain > 0 for gain in gains), "pairs": len(self.gains),
            "pairs_missing": self.exclusion_counts["missing"],
            "diverged_this": self.diverged_this, "diverged_that": self.diverged_that,
            "verdict": "one seed" if self.gains else "inconclusive" if self.is_judged else "not judged",
            "seeds": min(1, len(self.gains)), "test_subjects": None,
            "more_seeds": None, "more_test_images": False,
            **{f"pairs_{reason}": self.exclusion_counts[reason] for reason in ("one_seed", "same", "unpaired")},
            "metric": self.metric, "difference": difference, "losses": sum(gain < 0 for gain in gains),
            "look": self.look and self.look.seed_count, "unpaired_runs": self.unpaired_run_count,
        }  # fmt: skip
        if self.estimates:
            row |= self._build_interval_columns(level, get_verdict or self.get_direction)
        return row | {"verdict": "tie"} if self.is_tie and not get_verdict else row

    def _build_interval_columns(self, level: float, get_verdict: VerdictRule) -> Row:
        interval, estimate = self.compute_interval(level), self.estimates[0]
        low, high = sorted(self.sign * end for end in interval)
        is_limited_by_test_set = bool(
            estimate.test_variance
            and get_verdict((estimate.mean, estimate.mean))
            and not get_verdict(self.compute_interval(level, math.inf))
        )
        return {
            "ci_low": low, "ci_high": high, "verdict": get_verdict(interval) or "inconclusive",
            "seeds": round(estimate.seed_count, 1), "test_subjects": round(estimate.subject_count, 1) or None,
            "more_test_images": is_limited_by_test_set and not get_verdict(interval),
        }  # fmt: skip

    def build_advice_columns(self, level: float, get_verdict: VerdictRule) -> Row:
        """Return the columns that say how a claim continues.

        A fixed design is advised to become sequential, as repeated tests at `level` exceed its error rate. So is one
        whose verdict the first look would not give: following the advice is then the sequential design itself.
        """
        columns: Row = {"seed_range": None, "verdict_probability": None, "stopped": None}
        if not self.estimates:
            return columns
        has_verdict = bool(get_verdict(self.compute_interval(level)))
        if self.look and has_verdict:
            return columns
        if self.look:
            if seed_count := self.get_next_seed_count(level, get_verdict):
                return columns | {"more_seeds": seed_count - self.look.seed_count}
            reason = "futility" if self.look.next_seed_count else "max"
            return columns | {"stopped": None if self.exclusion_counts["missing"] else reason}
        advised = get_advised_seed_range(round(self.estimates[0].seed_count))
        look = Look(advised["min"], tuple(list_looks(advised)))
        if get_verdict(self.compute_interval(look.get_nominal_level(level))):
            return columns
        probability = self.predict_verdict_probability(level, get_verdict, look)
        if probability < FUTILITY_PROBABILITY and not has_verdict:
            return columns
        columns["seed_range"] = f"{{ min = {advised['min']}, max = {advised['max']} }}"
        return columns | {"verdict_probability": probability, "more_seeds": advised["max"] - advised["min"]}


def _span_estimates(estimates: "list[VarianceEstimate]", level: float, seed_count: float | None = None) -> Interval:
    low = estimates[0].mean - estimates[0].compute_half_width(level, seed_count)
    return low, max(estimate.mean + estimate.compute_half_width(level, seed_count) for estimate in estimates)

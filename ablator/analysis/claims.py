"""Verdicts on the claims that a grid declares."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from ablator.analysis.comparisons import Match, compare_matches, filter_cells, match_cells
from ablator.analysis.factors import describe_level, list_factors
from ablator.analysis.reported_test import describe_test_set, get_reported_test
from ablator.analysis.study_results import Row, StudyResults, cache_by_results, list_trained_cells
from ablator.analysis.verdicts import Comparison, Interval, is_in_decibels
from ablator.schema.labels import DisplayNames, describe_settings, get_metric
from ablator.schema.records import Values, expand_sweep
from ablator.schema.studies import Cell, Claim, Layout

# Two one-sided tests at 5% pass exactly when the 90% interval lies within the margin.
CONFIDENCE_LEVELS = {"better": 0.95, "worse": 0.95, "equal": 0.9}
AUTHORS_TRAINING = "as published"


@dataclass
class ClaimComparison:
    """The comparison for one setting of a claim's `this` and `each`, on one test set."""

    claim: Claim
    this: Values
    test_name: str | None
    matches: list[Match]
    comparison: Comparison
    names: DisplayNames | None

    @property
    def level(self) -> float:
        return CONFIDENCE_LEVELS[self.claim["expect"]]

    @property
    def cells(self) -> list[Cell]:
        return [cell for match in self.matches for cell in match.this + match.that]

    def get_verdict(self, interval: Interval) -> str | None:
        if self.claim["expect"] != "equal":
            direction = self.comparison.get_direction(interval)
            return direction and ("supported" if direction == self.claim["expect"] else "contradicted")
        (low, high), margin = interval, self.claim["margin"]
        if -margin < low and high < margin and self.comparison.diverged_this == self.comparison.diverged_that:
            return "supported"
        return "contradicted" if low > margin or high < -margin else None

    @cached_property
    def differences_by_key(self) -> dict[str, dict[str, float]]:
        """For each key that the claim averages over, the mean of `this` minus `that` by the label of its value."""
        comparison, by_key = self.comparison, {}
        for factor in list_factors(comparison.pair_settings):
            differences = defaultdict(list)
            for settings, gain in zip(comparison.pair_settings, comparison.gains, strict=True):
                label = describe_level(settings, factor, self.names) or f"no {factor[0]}"
                differences[label].append(comparison.sign * gain)
            varying_key = next(key for key in factor if len({s.get(key) for s in comparison.pair_settings}) > 1)
            by_key[varying_key] = {label: fmean(values) for label, values in differences.items()}
        return by_key

    def list_sign_changing_keys(self) -> list[str]:
        """Return the keys across whose values the difference changes sign, and for "equal" also exceeds the margin."""
        margin = self.claim["margin"] if self.claim["expect"] == "equal" else 0
        ranges = {key: (min(means.values()), max(means.values())) for key, means in self.differences_by_key.items()}
        floor = 0.005 if is_in_decibels(self.comparison.metric) else 0  # anything smaller is printed as 0.00
        return [key for key, (low, high) in ranges.items() if min(-low, high) > floor and max(-low, high) > margin]


@cache_by_results
def compare_claims(results: StudyResults) -> list[ClaimComparison]:
    return list(_iter_comparisons(results))


def _iter_comparisons(study_results: StudyResults) -> Iterator[ClaimComparison]:
    for claim in study_results.study["claims"]:
        tables, metric = _select_tables(study_results, claim), claim.get("metric", "psnr_db")
        cells = filter_cells(list_trained_cells(tables), claim["where"])
        those, uses_test_set = filter_cells(cells, claim["that"]), get_metric(metric).uses_test_set
        default_test = get_reported_test(study_results, tables) if uses_test_set else None
        test_names: list[str | None] = [*claim.get("tests", ())]
        for test_name in test_names or [default_test]:
            results = study_results.select_test(test_name)
            for this in (settings for selector in claim["this"] for settings in expand_sweep(selector)):
                these = filter_cells(cells, {key: [value] for key, value in this.items()})
                matches = match_cells(these, those, {*this, *claim["that"]})
                comparison = compare_matches(results, matches, metric)
                yield ClaimComparison(claim, this, test_name, matches, comparison, results.study.get("labels"))


def evaluate_claims(results: StudyResults, compare: bool = False) -> list[Row]:
    """Return a row per setting of each claim's `this` and `each`. `compare` adds the paper's differences."""
    return build_claim_rows(results, compare_claims(results), compare)


def build_claim_rows(results: StudyResults, items: list[ClaimComparison], compare: bool = False) -> list[Row]:
    rows = [_build_row(results, item) for item in items]
    if compare:
        from ablator.analysis.published import describe_training, substitute_published_values  # slow to import

        published_rows = evaluate_claims(substitute_published_values(results))
        for row, item, published_row in zip(rows, items, published_rows, strict=True):
            row["training"] = describe_training(item.cells) or AUTHORS_TRAINING
            row |= {"published_db": published_row["difference_db"], "published_pairs": published_row["pairs"]}
    return rows


def _build_row(results: StudyResults, item: ClaimComparison) -> Row:
    claim, claims, comparison = item.claim, results.study["claims"], item.comparison
    competitors = [describe_settings(settings, item.names) for settings in expand_sweep(claim["that"])]
    has_conditions = len({other["name"] for other in claims}) < len(claims)
    margin = claim["margin"] if claim["expect"] == "equal" else None
    uses_test_set = get_metric(comparison.metric).uses_test_set
    return {
        "claim": claim["name"],
        "text": claim["text"],
        "this": describe_settings(item.this, item.names),
        "that": competitors[0] if len(competitors) == 1 else f"best of {', '.join(competitors)}",
        **({"test": item.test_name or ""} if results.tests else {}),
        **({"condition": _describe_condition(claim, claims, item.names)} if has_conditions else {}),
        "expect": claim["expect"],
        "margin_db": margin if is_in_decibels(comparison.metric) else None,
        **comparison.build_row(item.level, item.get_verdict),
        **comparison.build_advice_columns(item.level, item.get_verdict),
        "margin": margin,
        "test_set": describe_test_set(results, item.test_name, item.cells) if uses_test_set and item.matches else "",
        "averaged_over": ", ".join(item.differences_by_key),
        "sign_changes_with": ", ".join(item.list_sign_changing_keys()),
    }


def _select_tables(results: StudyResults, claim: Claim) -> list[Layout]:
    return [table for table in results.study["tables"] if not claim["tables"] or table["number"] in claim["tables"]]


def find_claim_tables(results: StudyResults, claim: Claim) -> list[int]:
    """Return the numbers of the tables that contain a cell of either side of `claim`."""
    selectors = [claim["where"] | side for side in (*claim["this"], claim["that"])]
    cells_by_table = {table["number"]: list_trained_cells([table]) for table in _select_tables(results, claim)}
    return [number for number, cells in cells_by_table.items() if any(filter_cells(cells, s) for s in selectors)]


def _describe_condition(claim: Claim, claims: list[Claim], names: DisplayNames | None) -> str:
    """Return the setting of `each` that distinguishes `claim` from the other claims of the same name."""
    variants = [other["where"] for other in claims if other["name"] == claim["name"]]
    keys = [key for key, values in claim["where"].items() if any(variant[key] != values for variant in variants)]
    return describe_settings({key: claim["where"][key][0] for key in keys}, names)

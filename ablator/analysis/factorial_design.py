"""A set of cells as a factorial design: its levels, its pairs, and the effects that regression estimates from it."""

from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from ablator.analysis.comparisons import Match, compare_matches, match_cells
from ablator.analysis.factors import Factor, describe_level, is_balanced, list_factors
from ablator.analysis.study_results import Row, StudyResults
from ablator.analysis.verdicts import Comparison
from ablator.schema.records import State
from ablator.schema.studies import Cell, get_design_settings

if TYPE_CHECKING:
    from ablator.analysis.regression import Contrast, LinearModel


class Effect(NamedTuple):
    labels: Row
    comparison: Comparison
    cells: list[Cell]


class FactorialDesign:
    """A set of cells, with each factor's level in every cell."""

    def __init__(self, results: StudyResults, cells: list[Cell]) -> None:
        self.results, self.cells, self.settings = results, cells, list(map(get_design_settings, cells))
        names = results.study.get("labels")
        self.levels = {f: [describe_level(s, f, names) for s in self.settings] for f in list_factors(self.settings)}
        self.is_balanced = len(self.levels) > 1 and is_balanced(list(self.levels.values()))

    def select_cells(self, factor: Factor, level: str) -> list[Cell]:
        return [cell for cell, label in zip(self.cells, self.levels.get(factor, ()), strict=False) if label == level]

    def match_levels(self, factor: Factor, level: str, reference: str) -> list[Match]:
        """Return the pairs. Where keys that depend on `factor` give several references, take their usual values."""
        matches = match_cells(self.select_cells(factor, level), self.select_cells(factor, reference), set(factor))
        for index, match in enumerate(matches):
            if len(match.that) > 1:
                counts = [sum(map(self._value_counts.__getitem__, get_design_settings(c).items())) for c in match.that]
                usual_cells = [cell for cell, count in zip(match.that, counts, strict=True) if count == max(counts)]
                matches[index] = match._replace(that=usual_cells)
        return matches

    @cached_property
    def _value_counts(self) -> Counter[tuple[str, object]]:
        return Counter(item for settings in self.settings for item in settings.items())

    @cached_property
    def _fitted_indices(self) -> list[int]:
        """The cells in the regression: all but those that diverge with every seed."""
        states = ({self.results.get_state(run_id) for run_id in cell["ids"]} for cell in self.cells)
        return [index for index, cell_states in enumerate(states) if cell_states != {State.DIVERGED}]

    @cached_property
    def model(self) -> "LinearModel":
        from ablator.analysis.regression import LinearModel  # slow to import

        return LinearModel({f[0]: [labels[i] for i in self._fitted_indices] for f, labels in self.levels.items()})

    def compare_contrast(self, labels: Row, contrast: "Contrast") -> Effect:
        cells = [self.cells[i] for i, weight in zip(self._fitted_indices, contrast.weights, strict=True) if weight]
        comparison = compare_matches(self.results, [Match(cells, [], {}, list(filter(None, contrast.weights)))])
        return Effect(labels | {"aliased_with": ", ".join(contrast.aliases)}, comparison, cells)

    def regress(self, factor: Factor, level: str, reference: str) -> Effect | None:
        if not (contrast := self.model.estimate_main_effect(factor[0], level, reference)):
            return None
        effect = self.compare_contrast(build_labels(factor[0], level, reference, "regression"), contrast)
        effect.comparison.diverged_this, effect.comparison.diverged_that = (
            sum(self.results.get_cell_value(cell).diverged_count for cell in self.select_cells(factor, label))
            for label in (level, reference)
        )
        return effect

    def find_confounded_keys(self, factor: Factor, level: str) -> list[str]:
        """Return the other keys in which a cell at `level` and the nearest cell at another level differ."""
        own = self.levels[factor]
        differences = (
            [other[0] for other, labels in self.levels.items() if other != factor and labels[i] != labels[j]]
            for i in range(len(own))
            if own[i] == level
            for j in range(len(own))
            if own[j] not in (level, "")
        )
        return min(differences, key=len)


def build_labels(key: str, this: str, that: str, method: str) -> Row:
    return {"key": key, "this": this, "that": that, "method": method, "aliased_with": ""}

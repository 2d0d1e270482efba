"""Least-squares estimates of main effects and two-factor interactions, as weighted sums of a design's cells."""

import itertools
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

TOLERANCE = 1e-8

Term = tuple[str, ...]  # the name of one factor, or those of the two factors of an interaction


class Contrast(NamedTuple):
    weights: list[float]  # one per cell
    aliases: list[str]  # the interactions that the estimate cannot be told from


class LinearModel:
    """The additive model of a design. `levels` gives each factor's level in every cell."""

    def __init__(self, levels: Mapping[str, list[str]]) -> None:
        self.levels = levels
        self.columns = {name: self._build_indicators((name,)) for name in levels}

    def _build_indicators(self, term: Term) -> dict[tuple[str, ...], np.ndarray]:
        """Return a 0/1 column for each combination of levels of `term` that a cell has."""
        combinations = list(zip(*(self.levels[name] for name in term), strict=True))
        return {key: np.array([c == key for c in combinations], float) for key in dict.fromkeys(combinations)}

    def _solve(self, term: Term, coefficients: dict[tuple[str, ...], int]) -> Contrast | None:
        """Estimate a combination of the coefficients of `term`. Return None if main effects are aliased with it."""
        columns = self._build_indicators(term)
        if not coefficients.keys() <= columns.keys():
            return None
        others = [column for name, group in self.columns.items() if (name,) != term for column in group.values()]
        matrix = np.array([*columns.values(), *others])
        target = np.array([coefficients.get(key, 0) for key in columns] + [0] * len(others), float)
        weights = np.linalg.lstsq(matrix, target, rcond=TOLERANCE)[0]  # the minimum norm gives least squares
        if np.abs(matrix @ weights - target).max() > TOLERANCE:
            return None
        weights[np.abs(weights) < TOLERANCE] = 0
        return Contrast(weights.tolist(), self._list_aliases(weights, term))

    def estimate_main_effect(self, name: str, level: str, reference: str) -> Contrast | None:
        return self._solve((name,), {(level,): 1, (reference,): -1})

    def iter_interactions(self) -> Iterator[tuple[Term, tuple[str, str], tuple[str, str], Contrast]]:
        """Yield each estimable (factors, levels, references, contrast), once for each set of aliased interactions.

        The contrast is the first factor's effect at the second's level, minus that at the second's reference level.
        """
        seen_weights = set()
        for term in itertools.combinations(self.levels, 2):
            (a0, *a_levels), (b0, *b_levels) = (dict.fromkeys(self.levels[name]) for name in term)
            for a, b in itertools.product(a_levels, b_levels):
                if contrast := self._solve(term, {(a, b): 1, (a0, b): -1, (a, b0): -1, (a0, b0): 1}):
                    sign = np.sign(next(filter(None, contrast.weights)))
                    if (key := tuple(np.round(sign * np.array(contrast.weights), 6))) not in seen_weights:
                        seen_weights.add(key)
                        yield term, (a, b), (a0, b0), contrast

    @cached_property
    def _interaction_bases(self) -> dict[Term, np.ndarray]:
        """For each pair of factors, an orthonormal basis of what their interaction adds to their main effects."""
        bases: dict[Term, np.ndarray] = {}
        for term in itertools.combinations(self.levels, 2):
            main = np.array([column for name in term for column in self.columns[name].values()]).T
            joint = np.array(list(self._build_indicators(term).values())).T
            residual = joint - main @ np.linalg.lstsq(main, joint, rcond=TOLERANCE)[0]
            vectors, singular_values, _ = np.linalg.svd(residual, full_matrices=False)
            bases[term] = vectors[:, singular_values > TOLERANCE]
        return bases

    def _list_aliases(self, weights: np.ndarray, term: Term) -> list[str]:
        """Name each fully aliased interaction, and count the partly aliased ones."""
        correlations = {
            other: np.linalg.norm(weights @ basis) / np.linalg.norm(weights)
            for other, basis in self._interaction_bases.items()
            if other != term
        }
        aliases = [" × ".join(other) for other, correlation in correlations.items() if correlation > 1 - 1e-6]
        partial_count = sum(1e-6 < correlation <= 1 - 1e-6 for correlation in correlations.values())
        return aliases + ([f"part of {partial_count} of the two-key interactions"] if partial_count else [])

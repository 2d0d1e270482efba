"""The looks of a group-sequential design, and the confidence level at each look.

The intervals are repeated confidence intervals (Jennison and Turnbull, 1989) with the Pocock-type error spending
function of Lan and DeMets (1983). Boundaries for a normal statistic are too narrow at few seeds, so they are computed
for Student's t.
"""

import math
from functools import cache
from typing import NamedTuple

from ablator.schema.studies import SeedRange

MAX_LOOK_RATIO = 1.5  # of consecutive seed counts, before rounding
GRID_SIZE, NODE_COUNT = 1601, 96  # of the numerical integration


class Look(NamedTuple):
    """One analysis of a comparison, which uses the seeds below `seed_count`."""

    seed_count: int
    schedule: tuple[int, ...]  # the seed counts of all looks

    @property
    def next_seed_count(self) -> int | None:
        return next((count for count in self.schedule if count > self.seed_count), None)

    def get_nominal_level(self, level: float) -> float:
        """Return the level of this look's interval, such that the intervals of all looks hold together at `level`."""
        if self.seed_count == self.schedule[0]:  # no earlier look, so no integration
            return 1 - (1 - level) * _get_spent_fraction(self.seed_count, self.schedule[-1])
        return _compute_nominal_levels(self.schedule, level)[self.schedule.index(self.seed_count)]


def list_looks(seed_range: SeedRange) -> list[int]:
    """Return the seed counts at which claims are judged, in geometric progression from `min` (2 or more) to `max`."""
    first, ratio = seed_range["min"], seed_range["max"] / seed_range["min"]
    step_count = max(1, math.ceil(math.log(ratio, MAX_LOOK_RATIO) - 1e-9))
    return sorted({round(first * ratio ** (step / step_count)) for step in range(step_count + 1)})


def _get_spent_fraction(seed_count: int, max_count: int) -> float:
    return math.log1p((math.e - 1) * seed_count / max_count)


@cache
def _compute_nominal_levels(schedule: tuple[int, ...], level: float) -> list[float]:
    """Solve for each look's boundary, so that each end of the interval spends (1 - level) / 2 over all looks.

    The t statistic of n seeds is a function of `cosine`, that of the angle between the differences and (1, ..., 1).
    The cosines form a Markov chain in n, so `survival`, the probability that no earlier boundary was crossed given the
    current cosine, follows from a one-dimensional recursion.
    """
    import numpy as np  # these are slow to import
    from scipy.special import betaincinv, ndtr, stdtrit

    quantiles = np.linspace(7, -7, GRID_SIZE)
    p_values = ndtr(-quantiles)  # one-sided and increasing; uniformly distributed if the true difference is 0
    nodes, weights = np.polynomial.legendre.leggauss(NODE_COUNT)
    survival, previous_cosines, spent, levels = np.ones(GRID_SIZE), quantiles, 0.0, []
    for n in range(schedule[0], schedule[-1] + 1):
        t = -stdtrit(n - 1, p_values)
        cosines = t / np.sqrt(n - 1 + t**2)
        if n > schedule[0]:
            # Given the cosine, the centered differences are uniform on a sphere; `last` is the last one, normalized.
            coordinates = 2 * betaincinv(n / 2 - 1, n / 2 - 1, (nodes + 1) / 2) - 1
            cosine = cosines[:, None]
            last = cosine / math.sqrt(n) + np.sqrt((1 - cosine**2) * (n - 1) / n) * coordinates
            before = (math.sqrt(n) * cosine - last) / np.sqrt((n - 1) * np.maximum(1 - last**2, 1e-300))
            survival = np.interp(-before, -previous_cosines, survival) @ weights / 2
        if n in schedule:
            budget = (1 - level) / 2 * _get_spent_fraction(n, schedule[-1])
            crossing = np.cumsum(np.diff(p_values, prepend=0) * survival)
            boundary = float(np.interp(budget - spent, crossing, p_values))
            survival, spent = np.where(p_values < boundary, 0, survival), budget
            levels.append(1 - 2 * boundary)
        previous_cosines = cosines
    return levels

"""Confidence intervals of a mean difference, from the variance over seeds and over test subjects.

All pairs of cells share their seeds and their subjects, so neither random effect averages out over pairs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.special import chdtri, ndtri, stdtrit

from ablator.schema.records import TestGroups
from core.data import TEST_GROUP_COUNT

# Shape (1 + TEST_GROUP_COUNT,): a run's mean score, then each subject group's contribution to the error of that mean.
# The difference of two runs' vectors is the vector of their difference.
ScoreVector = np.ndarray

_VARIANCE_PROBABILITIES, _NORMAL_QUANTILES = (np.arange(5) + 0.5) / 5, ndtri((np.arange(40) + 0.5) / 40)


def build_score_vector(score: float, groups: TestGroups | None) -> ScoreVector:
    vector = np.zeros(1 + TEST_GROUP_COUNT)
    vector[0] = score
    if groups and len(groups["sizes"]) > 1:
        weights, means = np.array(groups["sizes"]) / sum(groups["sizes"]), np.array(groups["psnr_db"])
        # A group's residual shrinks with its leverage on the mean; dividing by sqrt(1 - weight) corrects that.
        vector[1 + np.array(groups["numbers"])] = weights * (means - weights @ means) / np.sqrt(1 - weights)
    return vector


def compute_effective_subject_count(groups: TestGroups | None) -> float:
    """Return Kish's effective sample size: the number of equally sized groups that gives the same variance."""
    return sum(groups["sizes"]) ** 2 / sum(size**2 for size in groups["sizes"]) if groups else 0


@dataclass(frozen=True)
class VarianceEstimate:
    mean: float
    seed_count: float  # per pair; the harmonic mean if pairs differ
    seed_variance: float
    subject_count: float  # effective; 0 if `test_variance` is unknown
    test_variance: float

    def compute_half_width(self, level: float, seed_count: float | None = None) -> float:
        """Weight each t quantile by its variance (Cochran and Cox). `seed_count` extrapolates to that many seeds."""
        seed_count = seed_count or self.seed_count
        seed_variance = self.seed_variance * self.seed_count / seed_count
        seed_part = _compute_t_quantile(seed_count - 1, level) * seed_variance
        test_part = _compute_t_quantile(max(1, self.subject_count - 1), level) * self.test_variance
        return (seed_part + test_part) / math.sqrt(total) if (total := seed_variance + self.test_variance) else 0.0

    def predict(self, extra_seed_count: int) -> "list[tuple[VarianceEstimate, list[float]]]":
        """Return equally likely outcomes of `extra_seed_count` more seeds, under a non-informative prior.

        Each is an estimate with a new seed variance, and the changes of `mean` that go with that variance.
        """
        count, final_count, outcomes = self.seed_count, self.seed_count + extra_seed_count, []
        for chi_square in chdtri(count - 1, _VARIANCE_PROBABILITIES).tolist():
            ratio = (count - 1) / chi_square  # of the true seed variance to its estimate
            pooled_ratio = (count - 1 + extra_seed_count * ratio) / (final_count - 1)
            variance = self.seed_variance * pooled_ratio * count / final_count
            shifts = _NORMAL_QUANTILES * math.sqrt(self.seed_variance * ratio * extra_seed_count / final_count)
            outcomes.append((replace(self, seed_count=final_count, seed_variance=variance), shifts.tolist()))
        return outcomes


@cache
def _compute_t_quantile(degrees_of_freedom: float, level: float) -> float:
    return float(stdtrit(degrees_of_freedom, (1 + level) / 2))


def estimate_variance(pairs: Sequence[dict[int, ScoreVector]], subject_count: float) -> VarianceEstimate:
    """Estimate the mean over `pairs` and its variances. Each pair maps two or more seeds to a score difference."""
    grand_mean = np.zeros(1 + TEST_GROUP_COUNT)
    seed_effects: dict[int, ScoreVector] = defaultdict(lambda: np.zeros(1 + TEST_GROUP_COUNT))  # summed over pairs
    for pair in pairs:
        differences = np.array(list(pair.values()))
        grand_mean += (mean := differences.mean(0)) / len(pairs)
        for seed, residual in zip(pair, differences - mean, strict=True):
            seed_effects[seed] += residual / len(pairs) / math.sqrt(len(pair) * (len(pair) - 1))
    squares = np.square(list(seed_effects.values())).sum(0)
    # The seed × subject interaction is part of both variances, so it is subtracted from this one.
    test_variance = max(0.0, np.square(grand_mean[1:]).sum() - squares[1:].sum()) if subject_count else 0.0
    seed_count = len(pairs) / sum(1 / len(pair) for pair in pairs)
    return VarianceEstimate(float(grand_mean[0]), seed_count, float(squares[0]), subject_count, float(test_variance))

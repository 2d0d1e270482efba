"""Monte Carlo checks that the confidence intervals have their nominal coverage."""

import json

import numpy as np
import pytest

from ablator.analysis.comparisons import compare_cells
from ablator.analysis.effects import compute_effects
from ablator.analysis.intervals import build_score_vector, compute_effective_subject_count, estimate_variance
from ablator.analysis.study_results import StudyResults
from core.config.settings import Settings

DEFAULT_SETTINGS = Settings().resolve_values()
TWO_DESIGNS = np.array([[20.3, 26], [20, 25]])


def simulate_scores(rng, true_psnr, seed_count, subject_count, seed_std, subject_std, interaction_std):
    """Return the subjects' sizes, the test PSNR by (design, rate, seed, subject) and the validation PSNR.

    `true_psnr` has shape (design, rate). A design's seed and subject effects are the same at every rate.
    """
    sizes, test_psnr, validation_psnr = rng.integers(5, 30, subject_count), [], []
    for means in true_psnr:
        seed_effects = seed_std * rng.normal(size=(seed_count, 1))
        effects = seed_effects + subject_std * rng.normal(size=subject_count)
        noise = interaction_std * rng.normal(size=(len(means), *effects.shape))
        test_psnr.append(means[:, None, None] + effects + noise)
        validation_psnr.append(means[:, None] + seed_effects.T)
    return sizes, np.array(test_psnr), np.array(validation_psnr)


def build_results(sizes, test_psnr, validation_psnr):
    """Return the simulated scores as `StudyResults` with one table, in which `layers` is the design's index."""
    task_rows, test_groups, cells = {}, {}, []
    mean_psnr, groups = test_psnr @ sizes / sizes.sum(), {"numbers": [*range(len(sizes))], "sizes": sizes.tolist()}
    for design, rate in np.ndindex(test_psnr.shape[:2]):
        run_ids = {seed: f"{design} {rate} {seed}" for seed in range(test_psnr.shape[2])}
        settings = DEFAULT_SETTINGS | {"layers": design, "rate": rate}
        cells.append({"settings": settings, "seeds": list(run_ids), "ids": list(run_ids.values())})
        for seed, run_id in run_ids.items():
            index = design, rate, seed
            task_rows[run_id] = {"state": "done", "psnr_db": mean_psnr[index], "val_psnr_db": validation_psnr[index]}
            test_groups[run_id] = json.dumps(groups | {"psnr_db": test_psnr[index].tolist()})
    study = {"tables": [{"metric": "psnr_db", "cells": cells}], "figures": []}
    return StudyResults(study, task_rows, test_groups=test_groups)


def compare_first_design(sizes, test_psnr, validation_psnr):
    results, rate_count = build_results(sizes, test_psnr, validation_psnr), test_psnr.shape[1]
    cells = results.study["tables"][0]["cells"]
    return compare_cells(results, cells[:rate_count], cells[rate_count:], {"layers"})


def compute_interval_directly(sizes, test_psnr, _):
    """Return the 95% interval of design 0 minus design 1, without the overhead of cells and JSON."""
    groups, weights = {"numbers": [*range(len(sizes))], "sizes": sizes.tolist()}, sizes / sizes.sum()
    pairs = [
        {seed: build_score_vector(row @ weights, groups | {"psnr_db": row}) for seed, row in enumerate(differences)}
        for differences in test_psnr[0] - test_psnr[1]
    ]
    estimate = estimate_variance(pairs, compute_effective_subject_count(groups))
    half_width = estimate.compute_half_width(0.95)
    return estimate.mean - half_width, estimate.mean + half_width


def compute_interval_from_cells(*scores):
    return compare_first_design(*scores).compute_interval(0.95)


def measure_coverage(compute_interval, study_count, true_psnr, *parameters):
    rng, true_difference = np.random.default_rng(0), np.mean(true_psnr[0] - np.max(true_psnr[1:], axis=0))
    intervals = (compute_interval(*simulate_scores(rng, true_psnr, *parameters)) for _ in range(study_count))
    return np.mean([low <= true_difference <= high for low, high in intervals])


@pytest.mark.slow
@pytest.mark.parametrize(("seed_count", "subject_count"), [(3, 6), (3, 40), (8, 12)])
@pytest.mark.parametrize("stds", [(0.1, 0, 0.02), (0.1, 0.1, 0.1), (0.01, 0.3, 0.05), (0, 0, 0.3)], ids=str)
def test_interval_has_nominal_coverage(seed_count, subject_count, stds):
    parameters = TWO_DESIGNS, seed_count, subject_count, *stds
    for seed in range(5):
        scores = simulate_scores(np.random.default_rng(seed), *parameters)
        assert compute_interval_from_cells(*scores) == pytest.approx(compute_interval_directly(*scores))
    # The upper limit is 98% plus two standard errors of the simulation.
    assert 0.93 <= measure_coverage(compute_interval_directly, 1500, *parameters) <= 0.987


@pytest.mark.slow
@pytest.mark.parametrize("other_psnr", [[20, 20], [19.9, 19.9], [18, 18]])
def test_interval_against_best_competitor_accounts_for_selection(other_psnr):
    true_psnr = np.array([[20.2, 20.2], [20, 20], other_psnr, other_psnr, other_psnr])
    assert 0.93 <= measure_coverage(compute_interval_from_cells, 600, true_psnr, 5, 20, 0.1, 0.1, 0.1) <= 0.99


@pytest.mark.slow
def test_effects_control_the_family_wise_error_rate():
    rng = np.random.default_rng(0)
    studies = (build_results(*simulate_scores(rng, np.full((7, 1), 20.0), 3, 10, 0.1, 0.1, 0.1)) for _ in range(600))
    has_error = [any(row["verdict"] != "inconclusive" for row in compute_effects(results)) for results in studies]
    assert 0 < np.mean(has_error) <= 0.05


def test_subject_variance_requires_more_test_images():
    scores = simulate_scores(np.random.default_rng(1), np.array([[20.0], [20]]), 3, 5, 0.001, 1, 0.001)
    comparison = compare_first_design(*scores)
    row = comparison.build_row(0.95, comparison.get_direction)
    assert (row["verdict"], row["more_seeds"], row["more_test_images"]) == ("inconclusive", None, True)

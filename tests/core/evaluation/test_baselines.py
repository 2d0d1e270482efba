"""The TV and CG baselines."""

from functools import partial

import numpy as np
import pytest

from core.config.settings import Settings
from core.data.patches import Patches
from core.evaluation import baselines
from core.measurement.problem import Problem
from core.utils.psnr import compute_mse, convert_mse_to_psnr


@pytest.mark.slow
def test_total_variation_matches_scikit_image_for_the_identity_operator(image_directory):
    from skimage.restoration import denoise_tv_chambolle

    problem = Problem(Settings(data=str(image_directory), size=16, matrix="inpainting", rate=1, sigma=0.1))
    y = problem.test.y[:2]
    expected = [denoise_tv_chambolle(image.numpy(), 0.08, eps=1e-9, max_num_iter=3000) for image in y.view(2, 16, 16)]
    np.testing.assert_allclose(
        baselines.solve_total_variation(problem, 0.08, y, (1, 1)).view(2, 16, 16), expected, atol=2e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tv", "cg"])
def test_tuned_weight_is_optimal_on_validation_and_increases_with_sigma(image_directory, monkeypatch, name):
    monkeypatch.setattr(baselines, "TV_ITERATION_COUNTS", (40,))
    weights = []
    for sigma in (0.002, 0.05):  # at much larger sigma, the optimal CG weight is unbounded
        problem = Problem(
            Settings(data=str(image_directory), size=16, matrix="fourier", coils=4, rate=0.5, sigma=sigma)
        )
        weights.append(weight := baselines.build_baseline(name, problem, problem.operator)[1])
    solve = {"tv": partial(baselines.solve_total_variation, iteration_count=40), "cg": baselines.solve_least_squares}[
        name
    ]
    errors = [
        compute_mse(solve(problem, factor * weight, problem.val.y, (1, 1)), problem.val.x) for factor in (0.1, 1, 10)
    ]
    assert np.argmin([float(error.log().mean()) for error in errors]) == 1
    assert weights[1] >= 10 * weights[0]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"matrix": "inpainting", "rate": 0.2}, {"rate": 1, "sigma": 0.002}], ids=str)
def test_total_variation_stops_at_the_best_iteration_count_on_validation(image_directory, monkeypatch, keys):
    monkeypatch.setattr(baselines, "TV_ITERATION_COUNTS", counts := (2, 8, 32))
    problem = Problem(Settings(data=str(image_directory), size=8, **keys))
    baseline, weight = baselines.build_baseline("tv", problem, problem.operator)
    x, y = problem.val
    estimates = [baseline(y, (1, 1)), *(baselines.solve_total_variation(problem, weight, y, (1, 1), n) for n in counts)]
    actual, *by_count = (float(convert_mse_to_psnr(compute_mse(estimate, x)).mean()) for estimate in estimates)
    assert actual in by_count
    assert actual > max(by_count) - baselines.MIN_TV_GAIN_DB


@pytest.mark.slow
def test_tuned_total_variation_recovers_a_piecewise_constant_image_without_noise(monkeypatch):
    monkeypatch.setattr(baselines, "TV_ITERATION_COUNTS", (100, 200, 400))
    pixels = np.zeros((3, 16, 16), np.float32)
    pixels[:, 3:9, 4:12], pixels[:, 11:14, 2:7] = 1, 0.5
    problem = Problem(Settings(size=16, rate=0.4), Patches(pixels, 0, 1, *np.arange(3)[:, None]))
    problem.has_linear_estimate = False
    baseline, _ = baselines.build_baseline("tv", problem, problem.operator)
    x, y = problem.test
    assert float(convert_mse_to_psnr(compute_mse(baseline(y, (1, 1)), x))) > 80


@pytest.mark.parametrize("start", [3e-7, 3e-3, 30])
def test_weight_search_finds_the_optimum_from_either_end_of_its_range(start):
    assert baselines._find_best_weight(lambda weight: -abs(np.log(weight / 3e-5)), start) == pytest.approx(3e-5)

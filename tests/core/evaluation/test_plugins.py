"""Metrics and baselines given as "module:function"."""

import pytest
import torch

from core.evaluation.baselines import build_baseline
from core.evaluation.plugins import PluginMetric
from core.utils.errors import InputError
from core.utils.shape import Shape


def mae(estimate, truth):
    return (estimate - truth).abs().mean((1, 2, 3))


def negated_numpy_mae(estimate, truth):
    return -mae(estimate, truth).numpy()


def contrast(estimate, truth):
    return estimate.std((1, 2, 3))


class DeclaredContrast(torch.nn.Module):
    higher_is_better = True

    def forward(self, estimate, truth):
        return contrast(estimate, truth)


def batch_mae(estimate, truth):
    return mae(estimate, truth).mean()


def scaled_adjoint(y, operator, weight):
    return 100 * weight * operator.adjoint(y).view(-1, 1, 8, 8)


def returns_measurements(y, operator):
    return y


@pytest.mark.parametrize("shape", [Shape(1, 4, 4), Shape(2, 8, 8), Shape(3, 33, 20)])
@pytest.mark.parametrize(
    ("name", "expected"), [("mae", True), ("negated_numpy_mae", False), ("contrast", None), ("DeclaredContrast", False)]
)
def test_direction_is_declared_or_inferred(name, expected, shape):
    assert PluginMetric(f"{__name__}:{name}").infer_lower_is_better(shape) is expected


def test_metric_that_averages_over_the_batch_is_rejected():
    with pytest.raises(InputError, match=r"one value for each image, and returned shape \(\)"):
        PluginMetric(f"{__name__}:batch_mae").infer_lower_is_better(Shape(1, 8, 8))


def test_baseline_has_its_weight_tuned_and_its_shape_checked(make_trainer):
    problem = make_trainer(matrix="inpainting").problem
    baseline, weight = build_baseline(f"{__name__}:scaled_adjoint", problem, problem.operator)
    assert weight == pytest.approx(0.003 * 10**0.5)  # the candidate nearest to a factor of 1
    torch.testing.assert_close(baseline(problem.test.y, (1, 1)), 100 * weight * problem.backproject(problem.test.y))
    with pytest.raises(InputError, match=r"must return real estimates of shape \(2, 64\)"):
        build_baseline(f"{__name__}:returns_measurements", problem, problem.operator)[0](problem.test.y[:2], (1, 1))

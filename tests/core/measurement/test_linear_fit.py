"""The linear estimate, and the regularized pseudo-inverse."""

import pytest
import torch

from core.config.registry import OPERATORS
from core.measurement import linear_estimate, operators, problem
from core.measurement.linear_estimate import fit_linear_estimate
from core.utils.errors import InputError
from core.utils.psnr import compute_mse, convert_mse_to_psnr


@pytest.mark.parametrize(
    ("is_stationary", "train_count", "max_mse_ratio"), [(False, 5000, 1.03), (False, 34, 2.5), (True, 34, 1.15)]
)
def test_linear_estimate_approaches_the_minimum_mse_even_with_few_patches(is_stationary, train_count, max_mse_ratio):
    torch.manual_seed(0)
    root, a = torch.randn(64, 64) * (1 / torch.arange(1, 65))[:, None], torch.randn(32, 64) / 8
    if is_stationary:
        axis_covariance = 0.9 ** (torch.arange(8)[:, None] - torch.arange(8)).abs()
        root = torch.linalg.cholesky(torch.kron(axis_covariance, axis_covariance)).T
    x = torch.randn(train_count + 2000, 64) @ root + 3
    y = x @ a.T + 0.1 * torch.randn(len(x), 32)
    estimate = fit_linear_estimate(operators.Dense(a.numpy()), 0.1, x[:train_count], x[-2000:-1000], y[-2000:-1000])
    prior = root.T @ root
    posterior = prior - prior @ a.T @ torch.linalg.solve(a @ prior @ a.T + 0.01 * torch.eye(32), a @ prior)
    assert 0.95 < compute_mse(estimate(y[-1000:]), x[-1000:]).mean() / (posterior.trace() / 64) < max_mse_ratio


def test_linear_initial_estimate_equals_the_baseline(make_trainer):
    trainer = make_trainer(start="linear", backprojection="pinv")
    x, y = trainer.problem.test
    psnr_db = convert_mse_to_psnr(compute_mse(trainer.network.start(y), x)).mean()
    assert psnr_db == pytest.approx(trainer.problem.baseline_psnr_db)


def test_bands_and_hill_climbing_give_the_same_estimate(make_trainer, monkeypatch):
    fitted = make_trainer(start="linear", sigma=0.02, denoising=0).problem
    monkeypatch.setattr(linear_estimate, "BAND_SIZE", 5)
    monkeypatch.setattr(linear_estimate, "MAX_EXHAUSTIVE_ROWS", 0)
    estimate = fit_linear_estimate(fitted.operator, 0.02, fitted.train.x, *fitted.val)
    torch.testing.assert_close(estimate.state_dict(), fitted.linear_estimate.state_dict())


def test_fit_that_exceeds_the_free_memory_is_refused_before_training(make_trainer, monkeypatch):
    monkeypatch.setattr(problem, "get_free_bytes", lambda device: 1000)
    with pytest.raises(InputError, match=r"linear estimate for 8×8 patches at rate = 0\.5 needs"):
        make_trainer(start="linear")


def test_conjugate_gradients_have_the_gradient_of_the_exact_solve(monkeypatch):
    operator, gradients = OPERATORS.load("gaussian")(8, 0.4), []
    for max_gram_rows in (4096, 0):
        monkeypatch.setattr(operators.base, "MAX_GRAM_ROWS", max_gram_rows)
        torch.manual_seed(0)
        v, ridge = torch.randn(3, 26, requires_grad=True), torch.tensor(0.1, requires_grad=True)
        gradients.append(torch.autograd.grad(operator.pinv(v, ridge), (v, ridge), torch.randn(3, 64)))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)

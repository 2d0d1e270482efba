"""A learned matrix and a plugin's own parameters train, and everything derived from the operator follows them."""

import itertools

import pytest
import torch
from torch import nn

from core.config.settings import Settings
from core.evaluation.scoring import score
from core.measurement.factory import build_operator
from core.measurement.linear_estimate import solve_linear_estimate
from core.measurement.operators import Gaussian, Operator, trainable
from core.measurement.patch_statistics import estimate_covariance
from core.utils.errors import InputError
from core.utils.psnr import compute_mse
from core.utils.shape import Shape

CPU = torch.device("cpu")
KEYS = {"rate": 0.125, "denoising": 0, "updates": 30, "lr": 0.01, "start": "linear", "backprojection": "wiener"}


class Learned(Operator):
    def __init__(self, size, rate):
        super().__init__(size, rate)
        self.phi = nn.Parameter(torch.randn(round(rate * size**2), size**2) / size)

    def forward(self, x):
        return x @ self.phi.T


class Frozen(Learned):
    def __init__(self, size, rate):
        super().__init__(size, rate)
        self.phi.requires_grad_(False)


class Detached(Learned):
    def forward(self, x):
        return x @ self.phi.detach().T


class StaleAdjoint(Learned):
    def __init__(self, size, rate):
        super().__init__(size, rate)
        self.initial = self.phi.detach().clone()

    def adjoint(self, v):
        return v @ self.initial


def get_matrix(operator):
    return trainable.compute_rows(operator, CPU)


def score_psnr(trainer):
    return float(score(trainer.load_best_network(), trainer.problem.test).psnr_db[-1].mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fixed_keys", "learned_keys"),
    [({}, {"learn_matrix": True}), ({"matrix": f"{__name__}:Frozen"}, {"matrix": f"{__name__}:Learned"})],
    ids=["matrix", "plugin"],
)
def test_learned_operator_beats_its_start_and_stays_normalized(run_trainer, fixed_keys, learned_keys):
    fixed, learned = (run_trainer(**KEYS, **keys) for keys in (fixed_keys, learned_keys))
    assert score_psnr(learned) > score_psnr(fixed) + 1
    initial, matrix = get_matrix(fixed.problem.operator), get_matrix(learned.network.operator)
    assert torch.equal(get_matrix(learned.problem.operator), initial)  # other runs share the problem
    if "learn_matrix" in learned_keys:
        torch.testing.assert_close(matrix.norm(dim=1), initial.norm(dim=1))
    else:
        assert float(torch.linalg.matrix_norm(matrix, 2)) == pytest.approx(1, abs=0.05)

    problem = learned.follow_operator()
    x, y = problem.test
    torch.testing.assert_close(y, x @ matrix.T)
    assert problem.baseline_psnr_db > fixed.problem.baseline_psnr_db + 1
    torch.testing.assert_close(learned.network.start(y) @ matrix.T, y, atol=5e-3, rtol=0)
    assert torch.equal(learned.network.wiener.weight, learned.network.start.weight)


def test_learned_run_resumes_exactly(make_trainer, run_trainer):
    keys = KEYS | {"updates": 6, "matrix": f"{__name__}:Learned", "augment": "crop", "photons": 100, "sigma": 0.01}
    interrupted, resumed = make_trainer(**keys), make_trainer(**keys)
    list(itertools.islice(interrupted.run_updates(), 3))
    resumed.load_state_dict(interrupted.state_dict())
    list(resumed.run_updates())
    torch.testing.assert_close(resumed.best_weights, run_trainer(**keys).best_weights, rtol=0, atol=0)


def test_pinv_and_linear_estimate_have_the_gradients_of_their_formulas():
    torch.manual_seed(0)
    operator = trainable.make_trainable(Gaussian(4, 0.4), CPU)
    mean, covariance = estimate_covariance(torch.rand(50, 16).cumsum(1) / 8, Shape(1, 4, 4))
    v, cotangent, identity = torch.randn(3, 7), torch.randn(3, 16), torch.eye(7)
    a = operator.matrix
    wiener = torch.linalg.solve(a @ covariance @ a.T + 0.01 * identity, a @ covariance)
    cases = [
        (operator.pinv(v, 0.1), v @ torch.linalg.solve(a @ a.T + 0.1 * identity, a)),
        (solve_linear_estimate(operator.bind(), 0.1, mean, covariance)(v), (v - a @ mean) @ wiener + mean),
    ]
    for outputs in cases:
        gradients = [torch.autograd.grad(output, operator.weight, cotangent, retain_graph=True) for output in outputs]
        torch.testing.assert_close(*outputs, rtol=1e-2, atol=1e-3)
        torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-2)


def test_large_plugin_is_inverted_iteratively_with_a_gradient(monkeypatch):
    operator = trainable.make_trainable(build_operator(Settings(matrix=f"{__name__}:Learned", size=8, rate=0.2)), CPU)
    v, results = torch.randn(2, 13, generator=torch.Generator().manual_seed(0)), []
    for max_entries in (trainable.MAX_GRAM_ENTRIES, 0):
        monkeypatch.setattr(trainable, "MAX_GRAM_ENTRIES", max_entries)
        results.append((x := operator.pinv(v, 0.2), torch.autograd.grad(x.square().sum(), list(operator.parameters()))))
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("name", "message"), [("Detached", "phi receives no gradient"), ("StaleAdjoint", "once training")]
)
def test_parameter_that_cannot_train_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        build_operator(Settings(matrix=f"{__name__}:{name}", size=8, rate=0.5))


def test_principal_components_are_orthonormal_and_beat_the_dct(make_trainer):
    problems = [make_trainer(matrix=name, rate=0.25, denoising=0).problem for name in ("pca", "dct")]
    matrix = get_matrix(problems[0].operator)
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(16), atol=1e-5, rtol=0)
    pca, dct = (compute_mse(problem.backproject(problem.test.y), problem.test.x).mean() for problem in problems)
    assert pca < dct / 2

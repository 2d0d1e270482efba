"""Each algorithm against a float64 NumPy implementation of its equations."""

from functools import partial

import numpy as np
import pytest
import torch

from core.config.registry import ALGORITHMS
from core.models.algorithms import AMP
from core.models.backends import ExecutionOptions, build_passes

STEPS, SIZE = 4, 6


@pytest.fixture
def make_network(make_network):
    return partial(make_network, steps=STEPS, size=SIZE, layers=1, channels=3)


def iterate_reference(name, a, backprojection, y, project, parameters):
    x = v = u = np.zeros((len(y), SIZE**2))
    z, gradients, t = y, [], [None, 1.0]
    for i in range(STEPS):
        t.append((1 + np.sqrt(1 + 4 * t[-1] ** 2)) / 2)
        gradients.append((y - x @ a.T) @ backprojection)
        if name == "pgd":
            x = project(i, x + parameters["mu"][i] * gradients[i])
        elif name == "demun":
            memory = sum(parameters["beta"][i, j] * gradients[j] for j in range(i + 1))
            x = project(i, parameters["alpha"][i] * x + memory + (parameters["bias"][i - 1] if i else 0))
        elif name == "nesterov":
            x_next = project(i, v + parameters["mu"][i] * (y - v @ a.T) @ backprojection)
            x, v = x_next, x_next + (t[i + 1] - 1) / t[i + 2] * (x_next - x)
        elif name == "amp":
            updated, b = x + z @ backprojection, torch.randn(x.shape, dtype=torch.float64).numpy()
            x = project(i, updated)
            divergence = (b * (project(i, updated + 0.01 * b) - x)).sum(1, keepdims=True) / 0.01
            z = y - x @ a.T + z * divergence / len(a)
        else:
            assert name == "admm"
            rho = np.exp(parameters["log_rho"][i])
            updated = np.linalg.solve(a.T @ a + rho * np.eye(SIZE**2), (y @ a + rho * (x - u)).T).T + u
            x = project(i, updated)
            u = updated - x
        yield x


@pytest.mark.parametrize("name", ALGORITHMS.list_general_names())
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("backprojection", ["adjoint", "pinv"])
def test_algorithm_matches_its_equations(make_network, name, residual, backprojection):
    network = make_network(algorithm=name, residual=residual, backprojection=backprojection, sigma=0.02).double()
    for parameter in network.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    a = network.operator.matrix.numpy()
    matrix = a if backprojection == "adjoint" else np.linalg.solve(a @ a.T + 0.0401 * np.eye(len(a)), a)
    y = np.random.default_rng(0).random((3, SIZE**2)) @ a.T

    def project(i, x):
        return residual * x + network.projectors[i](torch.tensor(x).view(-1, 1, SIZE, SIZE)).flatten(1).numpy()

    parameters = {key: value.numpy() for key, value in network.algorithm.named_parameters()}
    torch.manual_seed(1)
    expected = np.stack(list(iterate_reference(name, a, matrix, y, project, parameters)))
    torch.manual_seed(1)
    np.testing.assert_allclose(network.compute_iterates(torch.tensor(y)), expected, rtol=1e-8, atol=1e-8)


def test_demun_without_memory_equals_pgd(make_network):
    demun, pgd = make_network(algorithm="demun"), make_network(algorithm="pgd")
    pgd.algorithm.mu.uniform_(0.5, 1)
    demun.algorithm.beta.copy_(pgd.algorithm.mu.diag())
    y = torch.randn(3, 18)
    assert torch.allclose(demun.compute_iterates(y), pgd.compute_iterates(y), atol=1e-5)


@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("residual", [False, True])
def test_amp_divergence_approximates_the_jacobian_trace(make_network, bf16, residual):
    network = make_network(algorithm="amp", residual=residual, size=8, channels=8)
    for parameter in network.projectors.parameters():
        parameter.abs_()  # so that the projector's own trace is far from 0

    def project(x, bf16=False):
        return network._project(build_passes(network.projectors, ExecutionOptions(bf16), False)[0], (1, 1), x)

    x = torch.rand(1, 64)
    trace = torch.autograd.functional.jacobian(project, x)[0, :, 0].trace()
    network.algorithm.epsilon, copies = AMP.TRAINING_EPSILON, x.repeat(3000, 1)
    estimates = network.algorithm.estimate_divergence(partial(project, bf16=bf16), copies, project(copies, bf16))
    assert estimates.mean() == pytest.approx(float(trace), rel=0.04)

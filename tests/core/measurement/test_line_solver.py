"""The `exact` backprojection equals the dense regularized pseudo-inverse."""

import numpy as np
import pytest
import torch

from core.config.settings import Settings
from core.data.coils import simulate_coil_maps
from core.inference.export import export_network
from core.measurement.factory import build_operator
from core.measurement.operators.line_solver import apply_exact_pinv
from core.measurement.operators.mri import build_multicoil_operator
from core.models.factory import build_network
from core.utils.errors import InputError

KEYS = {"matrix": "fourier", "phase": "simulated", "coils": 3, "size": 9, "width": 6, "backprojection": "exact"}


@pytest.mark.parametrize("keys", [{"rate": 0.3}, {"rate": 0.9}, {"rate": 0.5, "coils": 1}])
def test_result_and_gradient_are_those_of_the_dense_solution(keys):
    operator, ridge = build_operator(settings := Settings(**KEYS | keys)), 1e-3
    matrix = operator(identity := torch.eye(settings.shape.n)).T.double()
    inverse = torch.linalg.solve(matrix.T @ matrix + ridge * identity, matrix.T).float()
    v = torch.randn(2, len(matrix), generator=torch.Generator().manual_seed(0), requires_grad=True)
    actual = apply_exact_pinv(operator, v, ridge)
    torch.testing.assert_close(actual, v @ inverse.T, atol=5e-3, rtol=0)
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), v)[0][0], inverse.sum(0), atol=5e-3, rtol=0)


def test_a_mask_of_columns_is_refused():
    mask = np.tile(np.arange(6) < 3, (9, 1))
    operator = build_multicoil_operator(Settings(**KEYS).shape, mask, simulate_coil_maps(3, 9, 6))
    with pytest.raises(InputError, match="whole rows"):
        apply_exact_pinv(operator, operator(torch.ones(1, 108)), 0.1)


@pytest.mark.parametrize(
    "keys", [{"matrix": "dct"}, {"phase": "none"}, {"mask": "mask.npy"}, {"size": 1024, "width": 64}]
)
def test_other_problems_are_refused(keys):
    with pytest.raises(InputError, match='backprojection = "exact" needs'):
        Settings(**KEYS | keys).resolved()


@pytest.mark.slow
def test_the_network_can_be_exported():
    settings = Settings(**KEYS, rate=0.5, sigma=0.05, algorithm="pgd", steps=1, layers=0, channels=2)
    assert all(export_network(build_network(settings, build_operator(settings)).eval()))  # it verifies its programs

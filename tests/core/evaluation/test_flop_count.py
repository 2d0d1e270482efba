"""FLOP counts of operators and of plugin projectors."""

import pytest
import torch
from scipy import sparse
from torch import nn

from core.config.settings import Settings
from core.evaluation.inference_cost import count_flops
from core.evaluation.training_cost import estimate_forward_flops
from core.measurement.factory import build_operator
from core.measurement.operators import Operator, Sparse
from core.models.factory import build_network

pytestmark = pytest.mark.slow  # FlopCounterMode imports torch._dynamo

SETTINGS = {"algorithm": "pgd", "size": 8, "rate": 0.5, "steps": 1, "layers": 1, "channels": 4}
PROJECTOR_FLOPS = estimate_forward_flops(Settings(**SETTINGS), passes=1)


@torch.no_grad()
def count_step_flops(operator, projector=None):
    """Count one PGD step, which applies A, Aᵀ and the projector once each."""
    network = build_network(Settings(**SETTINGS), operator)
    if projector is not None:
        network.projectors[0] = projector
    return count_flops(network.eval(), operator(torch.ones(2, 64)))


@pytest.mark.parametrize(
    ("matrix", "flops"), [("inpainting", 0), ("gaussian", 2 * 32 * 64), ("dct", 4 * 8**3), ("fourier", 5 * 64 * 6)]
)
def test_operator_flops(matrix, flops):
    assert count_step_flops(build_operator(Settings(**SETTINGS, matrix=matrix))) == PROJECTOR_FLOPS + 2 * flops


def test_sparse_matrix_counts_only_stored_entries():
    assert count_step_flops(Sparse(sparse.eye_array(32, 64, format="csr"))) == PROJECTOR_FLOPS + 2 * 2 * 32


def test_radon_counts_its_interpolation():
    """Of 4 views, A sums 3 pixels a row for 7 of 13 detectors and their mirror images, and Aᵀ 2 terms a pixel."""
    operator = build_operator(Settings(**SETTINGS, matrix="radon", **{"matrix.offset": 0.5}))
    assert count_step_flops(operator) == PROJECTOR_FLOPS + 2 * 4 * (3 * 8 * 14 + 2 * 64)


class OperatorWithoutAdjoint(Operator):
    def forward(self, x):
        return x @ torch.ones(64, 32)


def test_autograd_adjoint_counts_a_forward_and_a_backward_pass():
    assert count_step_flops(OperatorWithoutAdjoint(8)) == PROJECTOR_FLOPS + 3 * 2 * 32 * 64


class RowAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, nhead=2, dim_feedforward=8, batch_first=True)

    def forward(self, image):
        return self.layer(image[:, 0])[:, None]


def test_transformer_projector_counts_linear_layers_and_attention():
    operator = build_operator(Settings(**SETTINGS, matrix="inpainting"))
    linear_layer_count, attention_product_count = 6, 2  # each multiplies two 8×8 matrices
    assert count_step_flops(operator, RowAttention()) == (linear_layer_count + attention_product_count) * 2 * 8**3
    assert torch.backends.mha.get_fastpath_enabled()

"""Solve (AᵀA + ridge·I)u = v exactly for multi-coil MRI that samples whole rows of k-space.

AᵀA then couples only the pixels of one image column, so it is one small Hermitian matrix for each column.
"""

import torch
from torch import Tensor

from core.measurement.operators.base import Operator
from core.utils.errors import InputError


def _to_columns(rows: Tensor, operator: Operator) -> Tensor:
    """Convert flattened complex images (batch, n) to complex (width, height, batch)."""
    return torch.complex(*rows.unflatten(1, operator.image_shape).unbind(1)).permute(2, 1, 0)


@torch.no_grad()
def _decompose_normal_operator(operator: Operator, like: Tensor) -> None:
    """Register the eigenvalues and eigenvectors of each column's matrix on `operator`."""
    _, height, width = shape = operator.image_shape
    impulses = like.new_zeros(height, *shape)
    impulses[:, 0] = torch.eye(height, device=like.device)[:, :, None]
    matrices = _to_columns(torch.cat([operator.apply_normal(x) for x in impulses.flatten(1).split(16)]), operator)
    probe = torch.randn(1, shape.n, generator=torch.Generator().manual_seed(0)).to(like)
    expected = _to_columns(operator.apply_normal(probe), operator)
    if (matrices @ _to_columns(probe, operator) - expected).norm() > 1e-3 * expected.norm():
        raise InputError(f'backprojection = "exact" needs a mask of whole rows of the {height}×{width} k-space')
    values, vectors = torch.linalg.eigh(matrices.to(torch.complex128))
    operator.register_constants(column_values=values.clamp(min=0).float(), column_vectors=vectors.cfloat())


def apply_exact_pinv(operator: Operator, v: Tensor, ridge: float) -> Tensor:
    """Return (AᵀA + ridge·I)⁻¹Aᵀv. The first call decomposes `operator`, which must act on complex images."""
    if not hasattr(operator, "column_vectors"):
        _decompose_normal_operator(operator, v)
    values, vectors = operator.get_buffer("column_values"), operator.get_buffer("column_vectors")
    coefficients = (_to_columns(operator.adjoint(v), operator).mH @ vectors).mH / (values[:, :, None] + ridge)
    return torch.view_as_real(vectors @ coefficients).permute(2, 3, 1, 0).flatten(1)

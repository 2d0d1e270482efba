"""Operators that store an explicit matrix."""

import math
import warnings
from functools import partial

import numpy as np
import torch
from torch import Tensor

from core.data import matrices
from core.measurement.operators.base import Normalized, Operator, apply_linear_map
from core.measurement.operators.channels import adapt_to_channels
from core.utils.shape import Shape, Size


class Dense(Operator):
    matrix: Tensor

    def __init__(self, matrix: np.ndarray, size: Size | None = None) -> None:
        super().__init__(size or math.isqrt(matrix.shape[1]))
        self.register_constants(matrix=torch.tensor(matrix, dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.matrix.T

    def adjoint(self, v: Tensor) -> Tensor:
        return v @ self.matrix


class Gaussian(Dense):
    """Entries N(0, 1/m), divided by the largest row norm."""

    def __init__(self, size: Size, rate: float) -> None:
        matrix = matrices.build_gaussian_matrix(size, rate)
        self.scale = float(np.linalg.norm(matrix, axis=1).max())
        matrix /= self.scale
        super().__init__(matrix, size)


class Sparse(Operator):
    matrix: Tensor
    transposed: Tensor

    def __init__(self, matrix: matrices.Matrix, size: Size | None = None) -> None:
        super().__init__(size or math.isqrt(matrix.shape[1]))
        for name, csr in (("matrix", matrix.tocsr()), ("transposed", matrix.T.tocsr())):
            with warnings.catch_warnings(action="ignore"):  # torch warns that CSR support is in beta
                tensor = torch.sparse_csr_tensor(csr.indptr, csr.indices, csr.data, csr.shape, dtype=torch.float32)
            self.register_constants(**{name: tensor})

    def forward(self, x: Tensor) -> Tensor:
        # Autograd would transpose the matrix in every backward pass.
        return apply_linear_map(x, partial(_multiply, self.matrix), partial(_multiply, self.transposed))

    def adjoint(self, v: Tensor) -> Tensor:
        return apply_linear_map(v, partial(_multiply, self.transposed), partial(_multiply, self.matrix))


def _multiply(matrix: Tensor, rows: Tensor) -> Tensor:
    return (matrix @ rows.T.contiguous()).T.contiguous()


def build_matrix_operator(matrix: matrices.Matrix, shape: Shape | None = None) -> Operator:
    """Wrap a dense or sparse `matrix` and normalize it. A complex one is stacked as real rows, then imaginary rows."""
    from scipy import sparse

    operator_class, stack = (Sparse, sparse.vstack) if sparse.issparse(matrix) else (Dense, np.vstack)
    is_complex = matrix.dtype.kind == "c"
    operator = operator_class(stack([matrix.real, matrix.imag]) if is_complex else matrix, shape and shape.plane)
    operator.is_complex = is_complex
    return Normalized(adapt_to_channels(operator, shape.channels) if shape else operator)

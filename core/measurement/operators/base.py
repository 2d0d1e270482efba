"""The `Operator` base class, and normalization by the spectral norm."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from core.measurement.operators.solvers import LinearMap, solve_cg
from core.utils.shape import Shape, Size, to_shape

MAX_GRAM_ROWS = 4096


class _LinearMapFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, apply: LinearMap, transposed: LinearMap) -> Tensor:
        ctx.backward_maps = transposed, apply
        return apply(x).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return apply_linear_map(gradient.contiguous(), *ctx.backward_maps), None, None


def apply_linear_map(x: Tensor, apply: LinearMap, transposed: LinearMap) -> Tensor:
    """Return `apply(x)`. The backward pass calls `transposed`, so `apply` need not be differentiable."""
    return _LinearMapFunction.apply(x, apply, transposed)


class Operator(nn.Module):
    """A linear operator. Subclasses implement `forward` (Ax), and optionally `adjoint` (Aᵀv)."""

    scale = 1.0  # raw measurements are `scale` times Ax
    is_complex = False  # whether the measurements are all real parts followed by all imaginary parts

    def __init__(self, size: Size, rate: float | None = None) -> None:
        super().__init__()
        self.image_shape = to_shape(size)
        self.size, self.rate = self.image_shape.height, rate

    def forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def adjoint(self, v: Tensor) -> Tensor:
        """Return Aᵀv. The default differentiates ⟨Ax, v⟩, which costs a forward and a backward pass."""
        needs_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            x = v.new_zeros(v.shape[0], self.image_shape.n, requires_grad=True)
            y = self(x)
        return torch.autograd.grad(y, x, v.to(y.dtype), create_graph=needs_graph)[0]

    def apply_normal(self, x: Tensor) -> Tensor:
        """Return AᵀAx."""
        return self.adjoint(self(x))

    def pinv(self, v: Tensor, ridge: Tensor | float) -> Tensor:
        """Return Aᵀ(AAᵀ + ridge·I)⁻¹v: by eigendecomposition if m ≤ MAX_GRAM_ROWS, otherwise by conjugate gradients."""
        if v.shape[1] > MAX_GRAM_ROWS:
            return self.adjoint(solve_cg(lambda u: self(self.adjoint(u)), v, ridge))
        if not hasattr(self, "gram_vectors"):
            with torch.no_grad():
                identity = torch.eye(v.shape[1], dtype=v.dtype, device=v.device)
                gram = torch.cat([self(self.adjoint(rows)) for rows in identity.split(128)])
                values, vectors = torch.linalg.eigh(gram.double())
            self.register_constants(gram_values=values.clamp(min=0).to(v.dtype), gram_vectors=vectors.to(v.dtype))
        values, vectors = self.get_buffer("gram_values"), self.get_buffer("gram_vectors")
        return self.adjoint((v @ vectors / (values + ridge)) @ vectors.T)

    def get_side_info(self, image_indices: np.ndarray) -> Tensor | None:
        """Return the per-image parameters, such as masks, that are appended to `y`. A fixed operator has none."""
        return None

    def bind_side_info(self, side_info: Tensor) -> "Operator":
        """Return the operator for the batch that `side_info` describes."""
        return self

    def unpack_measurements(self, y: Tensor) -> tuple["Operator", Tensor]:
        """Return the operator bound to the side info in `y`, and `y` without that side info."""
        return self, y

    def extract_side_info(self, y: Tensor) -> Tensor | None:
        """Return the side info in `y`."""
        return None

    def resize(self, shape: Shape) -> "Operator | None":
        """Return this operator on the CPU for whole images of at least `shape`, or None if it measures blocks."""
        return None

    def register_constants(self, **tensors: Tensor | None) -> None:
        """Register non-persistent buffers: they move with the operator, but are rebuilt instead of saved."""
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)


class Normalized(Operator):
    """`raw` divided by its spectral norm, so that a gradient step of size 1 is stable."""

    singular_vector: Tensor

    def __init__(self, raw: Operator, scale: float | None = None) -> None:
        """`scale` is that of the same operator at another size, if it is known."""
        super().__init__(raw.image_shape)
        self.raw = raw.requires_grad_(False)
        self.scale, self.is_complex = scale or self._compute_spectral_norm(), raw.is_complex

    def _compute_spectral_norm(self) -> float:
        """Return ‖A‖ by Lanczos iteration from a fixed initial vector, and store its `singular_vector`."""
        from scipy.sparse.linalg import LinearOperator, eigsh

        def matvec(x: np.ndarray) -> np.ndarray:
            return self.raw.adjoint(self.raw(torch.tensor(x, dtype=torch.float32).view(1, -1)))[0].double().numpy()

        n = self.image_shape.n
        initial = np.random.default_rng(0).normal(size=n)
        values, vectors = eigsh(LinearOperator((n, n), matvec, dtype=float), k=1, v0=initial, tol=1e-5)
        self.register_constants(singular_vector=torch.tensor(vectors.T, dtype=torch.float32))
        return math.sqrt(values[0])

    def resize(self, shape: Shape) -> Operator | None:
        return (raw := self.raw.resize(shape)) and Normalized(raw, self.scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.raw(x) / self.scale

    def adjoint(self, v: Tensor) -> Tensor:
        return self.raw.adjoint(v) / self.scale

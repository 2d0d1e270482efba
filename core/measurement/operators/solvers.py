"""Differentiable, matrix-free solvers of (G + ridge·I)u = v: conjugate gradients and Chebyshev iteration."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

CHEBYSHEV_ITERATIONS = 10
MIN_EIGENVALUE = 0.03  # Chebyshev iteration only partly inverts smaller ones, to keep the error on the others below 7%

LinearMap = Callable[[Tensor], Tensor]


def solve_cg(gram: LinearMap, v: Tensor, ridge: Tensor | float, iteration_count: int = 30) -> Tensor:
    """Return (G + ridge·I)⁻¹v for each row of `v`, where `gram` applies a symmetric positive semi-definite G."""
    return _CGFunction.apply(gram, v, ridge if isinstance(ridge, Tensor) else v.new_full((), ridge), iteration_count)


def _run_cg(gram: LinearMap, v: Tensor, ridge: Tensor, iteration_count: int) -> Tensor:
    solution, residual, direction = torch.zeros_like(v), v.clone(), v
    squared_norm = v.square().sum(1, keepdim=True)
    epsilon = 1e-12 * squared_norm + 1e-18  # avoids 0/0 after convergence
    for _ in range(iteration_count):
        product = gram(direction).addcmul(ridge, direction)
        step_size = squared_norm / ((direction * product).sum(1, keepdim=True) + epsilon)
        solution.addcmul_(step_size, direction)
        residual.addcmul_(step_size, product, value=-1)
        squared_norm, previous = residual.square().sum(1, keepdim=True), squared_norm
        direction = residual.addcmul(squared_norm / (previous + epsilon), direction)
    return solution


class _CGFunction(torch.autograd.Function):
    """Implicit gradients for `v` and `ridge`. Backpropagating through unconverged iterations would give noise."""

    @staticmethod
    def forward(ctx: Any, gram: LinearMap, v: Tensor, ridge: Tensor, iteration_count: int) -> Tensor:
        ctx.gram, ctx.iteration_count, solution = gram, iteration_count, _run_cg(gram, v, ridge, iteration_count)
        ctx.save_for_backward(solution, ridge)
        return solution

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor, None]:
        solution, ridge = ctx.saved_tensors
        v_gradient = _run_cg(ctx.gram, gradient, ridge, ctx.iteration_count)
        return None, v_gradient, -(v_gradient * solution).sum_to_size(ridge.shape), None


def solve_chebyshev(gram: LinearMap, v: Tensor, ridge: Tensor | float) -> Tensor:
    """Approximate (G + ridge·I)⁻¹v for each row of `v`. `gram` applies a symmetric G with eigenvalues in [0, 1].

    Truncated conjugate gradients are nonlinear in v, and a network trains badly through them. This applies a fixed
    polynomial in G, so autograd gives its exact gradient.
    """
    ridge = ridge if isinstance(ridge, Tensor) else v.new_full((), ridge)
    low, high = ridge.clamp(min=MIN_EIGENVALUE), 1 + ridge
    center, radius = (high + low) / 2, (high - low) / 2
    solution = step = v / center
    residual, ratio = v, radius / center
    for _ in range(CHEBYSHEV_ITERATIONS - 1):
        residual = residual - gram(step).addcmul(ridge, step)
        ratio, previous = 1 / (2 * center / radius - ratio), ratio
        step = (ratio * previous * step).addcmul(2 * ratio / radius, residual)
        solution = solution + step
    return solution

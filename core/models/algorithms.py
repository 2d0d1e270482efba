"""The unrolled algorithms. Each yields the iterates x¹ … x^T, of shape (batch, n)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from core.measurement.operators import Operator

Projection = Callable[..., Tensor]  # takes x̃, and keyword arguments for the projector


@dataclass(frozen=True)
class DataFidelity:
    """Measurements `y` of shape (batch, m), their operator A, and the backprojection: Aᵀ or a substitute for it."""

    y: Tensor
    operator: Operator
    backproject: Callable[[Tensor], Tensor]

    def misfit(self, x: Tensor) -> Tensor:
        """Return the residual y − Ax."""
        return self.y - self.operator(x)

    def gradient(self, x: Tensor) -> Tensor:
        """Return g(x) = Aᵀ(y − Ax)."""
        return self.backproject(self.misfit(x))


class Algorithm(nn.Module):
    """`forward` starts from x⁰ = `x`. Projection i maps x̃ⁱ to xⁱ⁺¹, the residual connection included."""

    def __init__(self, steps: int) -> None:
        super().__init__()

    def forward(self, x: Tensor, data: DataFidelity, projections: Sequence[Projection]) -> Iterator[Tensor]:
        raise NotImplementedError

    def set_learning(self, is_learning: bool) -> None:
        """Set the phase: `is_learning` is True for training and validation, and False for testing."""


class PGD(Algorithm):
    """x̃ⁱ = xⁱ + μᵢ g(xⁱ)."""

    def __init__(self, steps: int) -> None:
        super().__init__(steps)
        self.mu = nn.Parameter(torch.ones(steps))

    def forward(self, x: Tensor, data: DataFidelity, projections: Sequence[Projection]) -> Iterator[Tensor]:
        for mu, project in zip(self.mu, projections, strict=True):
            x = project(x + mu * data.gradient(x))
            yield x


class Nesterov(PGD):
    """x̃ⁱ = vⁱ + μᵢ g(vⁱ), then vⁱ⁺¹ = xⁱ⁺¹ + ((tᵢ₊₁ − 1)/tᵢ₊₂)(xⁱ⁺¹ − xⁱ)."""

    def forward(self, x: Tensor, data: DataFidelity, projections: Sequence[Projection]) -> Iterator[Tensor]:
        v, t = x, 1.0
        for mu, project in zip(self.mu, projections, strict=True):
            x, previous = project(v + mu * data.gradient(v)), x
            t, t_previous = (1 + math.sqrt(1 + 4 * t * t)) / 2, t
            v = x + (t_previous - 1) / t * (x - previous)
            yield x


class DeMUN(Algorithm):
    """x̃ⁱ = αᵢ xⁱ + Σ_{j≤i} βᵢⱼ g(xʲ), plus a learned bias from i = 1 on."""

    def __init__(self, steps: int) -> None:
        super().__init__(steps)
        self.alpha = nn.Parameter(torch.ones(steps))
        self.beta = nn.Parameter(torch.eye(steps))
        self.bias = nn.Parameter(torch.zeros(steps - 1))

    def forward(self, x: Tensor, data: DataFidelity, projections: Sequence[Projection]) -> Iterator[Tensor]:
        # Aᵀ is linear, so the memory holds residuals of size m rather than gradients of size n.
        residuals = data.y.new_empty(0, *data.y.shape)
        biases = [0, *self.bias]
        for i, (alpha, beta, project) in enumerate(zip(self.alpha, self.beta, projections, strict=True)):
            residuals = torch.cat([residuals, data.misfit(x).unsqueeze(0)])
            memory = data.backproject(torch.tensordot(beta[: i + 1], residuals, dims=1))
            x = project(alpha * x + memory + biases[i])
            yield x


class AMP(Algorithm):
    """x̃ⁱ = xⁱ + Aᵀzⁱ, then zⁱ⁺¹ = y − Axⁱ⁺¹ + zⁱ · div/m, with div the divergence of the projection at x̃ⁱ."""

    TRAINING_EPSILON, TEST_EPSILON = 0.03, 0.01
    epsilon = TEST_EPSILON

    def set_learning(self, is_learning: bool) -> None:
        self.epsilon = self.TRAINING_EPSILON if is_learning else self.TEST_EPSILON

    def forward(self, x: Tensor, data: DataFidelity, projections: Sequence[Projection]) -> Iterator[Tensor]:
        z = data.misfit(x)
        for i, project in enumerate(projections, start=1):
            updated = x + data.backproject(z)
            x = project(updated)
            yield x
            # z is unused after the last step, but in training its probe still updates BatchNorm's statistics.
            if i < len(projections) or self.training:
                z = data.misfit(x) + z * self.estimate_divergence(project, updated, x) / z.shape[1]

    def estimate_divergence(self, project: Projection, x: Tensor, projected: Tensor) -> Tensor:
        """Return ⟨b, f(x + εb) − f(x)⟩/ε for one standard normal probe b per patch, of shape (batch, 1)."""
        probe = torch.randn_like(x)
        return (probe * (project(x + self.epsilon * probe) - projected)).sum(1, keepdim=True) / self.epsilon


class ADMM(Algorithm):
    """v = (AᵀA + ρᵢI)⁻¹(Aᵀy + ρᵢ(xⁱ − u)), x̃ⁱ = v + u, then u ← x̃ⁱ − xⁱ⁺¹."""

    def __init__(self, steps: int) -> None:
        super().__init__(steps)
        self.log_rho = nn.Parameter(torch.full((steps,), math.log(0.1)))

    def forward(self, x: Tensor, data: DataFidelity, projections: Sequence[Projection]) -> Iterator[Tensor]:
        u = torch.zeros_like(x)
        for rho, project in zip(self.log_rho.exp(), projections, strict=True):
            # By the push-through identity v = (x − u) + Aᵀ(AAᵀ + ρI)⁻¹(y − A(x − u)), a system of m unknowns, not n.
            updated = x + data.operator.pinv(data.misfit(x - u), rho)
            x = project(updated)
            u = updated - x
            yield x

"""The `wiener` backprojection from measurements to pixels."""

import torch
from torch import Tensor, nn

from core.measurement.linear_estimate import LinearEstimate
from core.measurement.operators import Operator

FINAL_PIXEL_ERROR = 0.03  # assumed RMS error of the last iterate. A larger noise σ attenuates the final correction


class Wiener(nn.Module):
    """Step i backprojects a residual v as βᵢ A⁺v + γᵢ Wv, where W is the linear estimate's matrix.

    A⁺v corrects only the measured subspace. Wv also corrects what correlates with it in the training images.
    """

    weight: Tensor

    def __init__(self, linear: LinearEstimate, steps: int, sigma: float) -> None:
        super().__init__()
        self.register_buffer("weight", linear.weight)
        self.shares = nn.Parameter(torch.full((steps, 2), 0.5))  # β and γ
        self.last = nn.Parameter(torch.tensor(FINAL_PIXEL_ERROR**2 / (FINAL_PIXEL_ERROR**2 + sigma**2)))  # δ

    def forward(self, v: Tensor, step: int, operator: Operator, ridge: float) -> Tensor:
        beta, gamma = self.shares[min(step, len(self.shares) - 1)]
        return operator.pinv(beta * v, ridge) + (gamma * v) @ self.weight

    def apply_data_consistency(self, x: Tensor, y: Tensor, operator: Operator, ridge: float) -> Tensor:
        """Return x + δ A⁺(y − Ax), the correction that follows the last projector."""
        return x + operator.pinv(self.last * (y - operator(x)), ridge)

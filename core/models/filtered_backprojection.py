"""The `fbp` backprojection: Aᵀ after a filter along the detector, which each step learns."""

import torch
from torch import Tensor, nn

from core.measurement.operators import Operator
from core.measurement.operators.radon import find_radon

OCTAVE_COUNT = 7  # the filter has a learned gain at the Nyquist frequency, and at each of this many halvings of it


class FilteredBackprojection(nn.Module):
    """The filter starts as an approximation of (AAᵀ)⁻¹, so that a step of size 1 is stable at any view count.

    At low frequencies that is FBP's ramp. At high ones, sparse views no longer overlap, and the ramp would amplify a
    residual several times, so the filter levels off at the reciprocal of a ray's length.
    """

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.log_gains = nn.Parameter(torch.zeros(steps, OCTAVE_COUNT + 1))

    def forward(self, v: Tensor, step: int, operator: Operator) -> Tensor:
        radon, log_gains = find_radon(operator), self.log_gains[min(step, len(self.log_gains) - 1)]
        octaves = -radon.frequencies.clamp(min=2.0**-OCTAVE_COUNT).log2()
        interpolation = (1 - (octaves[:, None] - torch.arange(OCTAVE_COUNT + 1, device=v.device)).abs()).relu()
        response = (radon.ramp**-2 + (max(radon.image_shape[1:]) / radon.scale**2) ** 2).rsqrt()
        return operator.adjoint(radon.filter_views(v, response * (interpolation @ log_gains).exp()))

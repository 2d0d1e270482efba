"""Recognize an operator that is a convolution, possibly with a stride, from its impulse responses."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from core.measurement.operators.base import Operator

TOLERANCE = 0.02  # relative to the largest response; allows for a kernel whose tails a small patch cuts off


class Kernel(NamedTuple):
    response: Tensor  # the measurements within `radius` of an impulse
    stride: int
    radius: int

    def matches(self, other: "Kernel") -> bool:
        if (self.stride, self.response.shape) != (other.stride, other.response.shape):
            return False
        return bool((self.response - other.response).abs().max() <= TOLERANCE * self.response.abs().max())


@torch.no_grad()
def probe_kernel(operator: Operator, device: torch.device, radius: int | None = None) -> Kernel | None:
    """Return the response to a central impulse, if the measurements form an image that shifts with it."""
    channels, height, width = shape = operator.image_shape
    m = operator(torch.zeros(1, shape.n, device=device)).shape[1]
    stride = max(1, round(math.sqrt(shape.n / m)))
    rows, columns = height // stride, width // stride
    if m != channels * rows * columns or min(rows, columns) < 4:
        return None
    radius, kernels = max(1, min(rows, columns) // 4 - 1) if radius is None else radius, []
    for row, column in ((rows // 2 - i, columns // 2 - j) for i in (0, 1) for j in (0, 1)):
        impulse = torch.zeros(1, *shape, device=device)
        impulse[0, :, row * stride, column * stride] = 1
        image = operator(impulse.flatten(1)).reshape(channels, rows, columns).cpu()
        kernels.append(
            Kernel(image[:, row - radius : row + radius + 1, column - radius : column + radius + 1], stride, radius)
        )
    # A pointwise operator, such as a mask that keeps these four pixels, is no blur.
    is_spread = stride > 1 or int((kernels[0].response[0].abs() > 1e-6).sum()) > 1
    return kernels[0] if is_spread and kernels[0].response.any() and all(map(kernels[0].matches, kernels)) else None

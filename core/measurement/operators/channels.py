"""Apply a single-channel operator to color or complex images."""

import torch
from torch import Tensor

from core.measurement.operators.base import Operator
from core.measurement.operators.solvers import LinearMap
from core.utils.shape import COMPLEX, GRAY, Shape


class ChannelwiseOperator(Operator):
    """Applies `plane` to each channel and concatenates the measurements."""

    def __init__(self, plane: Operator, channels: int) -> None:
        super().__init__(plane.image_shape._replace(channels=channels))
        self.plane, self.channels = plane, channels
        self.scale, self.is_complex = plane.scale, channels == COMPLEX

    def _apply_per_channel(self, apply: LinearMap, rows: Tensor) -> Tensor:
        output = apply(rows.reshape(-1, rows.shape[1] // self.channels))
        return output.reshape(-1, self.channels * output.shape[1])

    def forward(self, x: Tensor) -> Tensor:
        return self._apply_per_channel(self.plane, x)

    def adjoint(self, v: Tensor) -> Tensor:
        return self._apply_per_channel(self.plane.adjoint, v)

    def pinv(self, v: Tensor, ridge: Tensor | float) -> Tensor:
        return self._apply_per_channel(lambda rows: self.plane.pinv(rows, ridge), v)

    def resize(self, shape: Shape) -> Operator | None:
        return (plane := self.plane.resize(shape.plane)) and ChannelwiseOperator(plane, self.channels)


class ComplexProduct(Operator):
    """The complex product (B + iC)(u + iw), where `plane` maps x to the concatenation of Bx and Cx."""

    is_complex = True

    def __init__(self, plane: Operator) -> None:
        super().__init__(plane.image_shape._replace(channels=COMPLEX))
        self.each = ChannelwiseOperator(plane, COMPLEX)

    def forward(self, x: Tensor) -> Tensor:
        bu, cu, bw, cw = self.each(x).chunk(4, dim=1)
        return torch.cat([bu - cw, cu + bw], dim=1)

    def adjoint(self, v: Tensor) -> Tensor:
        real, imaginary = v.chunk(2, dim=1)
        return self.each.adjoint(torch.cat([real, imaginary, imaginary, -real], dim=1))


def adapt_to_channels(operator: Operator, channels: int) -> Operator:
    if operator.image_shape.channels != GRAY or channels == GRAY:
        return operator
    if channels == COMPLEX and operator.is_complex:
        return ComplexProduct(operator)
    return ChannelwiseOperator(operator, channels)

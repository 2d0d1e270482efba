"""The measurement stage: from a batch of images to measurements, for training, validation, tests and baselines."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.measurement.noise import Noise
from core.measurement.operators import Operator


class MeasurementStage(NamedTuple):
    operator: Operator
    noise: Noise = Noise()

    def measure(self, x: Tensor, indices: np.ndarray | None = None, side_info: Tensor | None = None) -> Tensor:
        """Return Ax + w of shape (batch, m), followed by the columns of `side_info` if it is given.

        Each row's noise is seeded by its entry in `indices`, so it is the same in every run. Without `indices` it is
        drawn afresh on the device, which is valid in a CUDA graph.
        """
        operator = self.operator if side_info is None else self.operator.bind_side_info(side_info)
        y = self.noise.perturb_measurements(operator(self.noise.perturb_images(x, indices)), indices)
        return y if side_info is None else torch.cat([y, side_info], dim=1)

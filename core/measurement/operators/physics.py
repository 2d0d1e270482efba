"""Adapt deepinv-style physics objects to `Operator`. They are recognized by their methods; deepinv is not imported."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.measurement.operators.base import Operator
from core.utils.rng import use_seed
from core.utils.shape import Shape


def is_physics(candidate: Any) -> bool:
    return hasattr(candidate, "A") and hasattr(candidate, "A_adjoint")


class Physics(Operator):
    """Wraps an object whose `A` and `A_adjoint` act on images of shape (batch, channels, height, width)."""

    def __init__(self, physics: Any, shape: Shape) -> None:
        super().__init__(shape)
        self.physics = physics
        y = physics.A(torch.zeros(1, *shape))
        self.measured_shape, self.is_complex = y.shape[1:], y.is_complex()
        self.has_noise = False
        if callable(getattr(physics, "noise_model", None)):
            y = torch.ones(1, y.numel() * (2 if self.is_complex else 1)) * 0.37
            self.has_noise = not torch.equal(self.add_noise(y, np.zeros(1, dtype=int)), y)

    def forward(self, x: Tensor) -> Tensor:
        return self._flatten(self.physics.A(x.unflatten(1, self.image_shape)))

    def adjoint(self, v: Tensor) -> Tensor:
        return self.physics.A_adjoint(self._unflatten(v)).real.flatten(1)

    def _flatten(self, y: Tensor) -> Tensor:
        return torch.cat([y.real.flatten(1), y.imag.flatten(1)], dim=1) if self.is_complex else y.flatten(1)

    def _unflatten(self, v: Tensor) -> Tensor:
        return (torch.complex(*v.chunk(2, dim=1)) if self.is_complex else v).unflatten(1, self.measured_shape)

    def add_noise(self, v: Tensor, seeds: np.ndarray | None) -> Tensor:
        """Apply the physics' `noise_model` to raw measurements. `seeds` holds one seed per row."""
        model, rows = self.physics.noise_model, []
        if getattr(model, "rng", None) is not None:  # its own generator is in no checkpoint, and on one device only
            model.rng = None
        if seeds is None:
            return self._flatten(model(self._unflatten(v.clone())))
        for row, seed in zip(v.split(1), seeds, strict=True):
            with use_seed(int(np.random.SeedSequence([seed, 2]).generate_state(1)[0]), v.device):
                rows.append(self.add_noise(row, None))
        return torch.cat(rows)

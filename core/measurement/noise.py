"""Gaussian and Poisson measurement noise, seeded by each sample's index or drawn afresh on the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.config.settings import Settings
from core.measurement.operators import Operator
from core.measurement.operators.physics import Physics
from core.measurement.operators.radon import find_radon

MIN_COUNT = 0.1  # replaces a transmission count of 0 before the logarithm, as in LoDoPaB-CT


class Noise(NamedTuple):
    """In the methods, `indices` holds one seed per row. If it is None, the device's default generator is used."""

    sigma: float = 0.0
    photons: float | None = None
    full_scale: float | None = None  # the measurement that yields `photons` counts; None if they are counted per pixel
    physics: Physics | None = None  # if it has a noise model of its own
    physics_scale: float = 1.0  # its raw measurements are this times y
    depth_per_unit: float | None = None  # in transmission, a ray's expected count is photons · exp(−this · y)
    is_relative: bool = False  # whether `sigma` is a fraction of each row's mean absolute measurement

    def perturb_images(self, x: Tensor, indices: np.ndarray | None) -> Tensor:
        is_per_pixel = self.full_scale is None and self.depth_per_unit is None
        return _add_shot_noise(x, self.photons, indices) if self.photons and is_per_pixel else x

    def perturb_measurements(self, y: Tensor, indices: np.ndarray | None) -> Tensor:
        if self.physics:
            raw = self.physics_scale * y.detach()
            y = y + (self.physics.add_noise(raw, indices) - raw) / self.physics_scale
        if self.photons and self.full_scale is not None:
            y = _add_shot_noise(y, self.photons / self.full_scale, indices)
        if self.photons and self.depth_per_unit is not None:
            counts = _draw_counts(self.photons * (-self.depth_per_unit * y.detach().clamp(min=0)).exp(), indices)
            y = y.clamp(max=0) - (counts.clamp(min=MIN_COUNT) / self.photons).log() / self.depth_per_unit
        if not self.sigma:
            return y
        level = y.detach().abs().mean(1, keepdim=True) if self.is_relative else 1
        if indices is None:
            return y + self.sigma * level * torch.randn_like(y)
        noise = np.empty(y.shape, dtype=np.float32)
        for row, index in zip(noise, indices, strict=True):
            row[:] = self.sigma * np.random.default_rng(index).normal(0, 1, len(row))
        return y + level * torch.from_numpy(noise).to(y.device)

    def for_operator(self, operator: Operator) -> "Noise":
        """Return this noise with the noise model of `operator`, if that wraps a physics that has one."""
        physics = next((m for m in operator.modules() if isinstance(m, Physics) and m.has_noise), None)
        if not physics:
            return self
        # A learned operator's scale changes, but the noise stays that of its initial scale.
        return self._replace(physics=physics, physics_scale=self.physics_scale if self.physics else operator.scale)

    @property
    def is_gaussian(self) -> bool:
        """Whether `sigma` alone describes it."""
        return not (self.photons or self.physics or (self.is_relative and self.sigma))


def _add_shot_noise(values: Tensor, gain: float, indices: np.ndarray | None) -> Tensor:
    """Replace each positive value v by Poisson(gain · v) / gain."""
    means = gain * values.detach().clamp(min=0)
    return values + (_draw_counts(means, indices) - means) / gain


def _draw_counts(means: Tensor, indices: np.ndarray | None) -> Tensor:
    if indices is None:
        return torch.poisson(means)
    rows = zip(means.cpu().numpy(), indices, strict=True)
    return torch.from_numpy(np.stack([np.random.default_rng([i, 1]).poisson(row) for row, i in rows])).to(means)


@torch.no_grad()
def build_noise(settings: Settings, operator: Operator, device: torch.device) -> Noise:
    """Return the noise of `settings`. Photons are counted per measurement if those are intensities, else per pixel."""
    noise = Noise(settings.sigma, settings.resolved().photons, is_relative=settings.noise == "relative")
    noise = noise.for_operator(operator)
    if noise.photons and settings.matrix == "radon":
        return noise._replace(depth_per_unit=find_radon(operator).depth_per_unit)
    # For `inpainting` both ways have one distribution, and counting per pixel also suits a matrix learned from it.
    if not noise.photons or operator.is_complex or settings.matrix == "inpainting":
        return noise
    images = torch.rand(4, operator.image_shape.n, generator=torch.Generator().manual_seed(0)).to(device)
    y = operator(1 + 3 * images)
    if y.min() < -1e-4 * y.max():
        return noise
    return noise._replace(full_scale=float(operator(torch.ones_like(images[:1])).max()))

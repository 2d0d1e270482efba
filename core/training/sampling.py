"""The order of the training patches. It depends only on the seed and the epoch, so a run can resume at any update."""

import numpy as np
import torch
from torch import Tensor

from core.config.settings import ResolvedSettings

CHUNK_ELEMENT_COUNT = 2**22


class Sampler:
    """Samples groups of `blocks`² adjacent patches: `uniform` once per epoch, `detail` in proportion to d/(d + mean d).

    A group's detail d is the mean squared difference between neighboring pixels.
    """

    def __init__(self, settings: ResolvedSettings, x: Tensor) -> None:
        self.seed, self.groups = settings.seed, np.arange(len(x)).reshape(-1, settings.blocks**2)
        self.probabilities: np.ndarray | None = None
        if settings.sampling == "detail":
            chunks = x.split(max(1, CHUNK_ELEMENT_COUNT // settings.shape.n))
            patch_detail = torch.cat([_measure_detail(chunk.unflatten(1, settings.shape)) for chunk in chunks])
            detail = patch_detail.cpu().double().numpy()[self.groups].mean(1) + np.finfo(np.float32).tiny
            weights = detail / (detail + detail.mean())
            self.probabilities = weights / weights.sum()

    def sample_epoch(self, epoch: int) -> np.ndarray:
        """Return as many patch indices as there are patches, with each group contiguous."""
        generator, group_count = np.random.default_rng([self.seed, epoch]), len(self.groups)
        groups = self.groups
        if self.probabilities is not None:  # systematic resampling, which minimizes repetitions
            quantiles = (generator.random() + np.arange(group_count)) / group_count
            groups = groups[np.searchsorted(self.probabilities.cumsum()[:-1], quantiles)]
        return groups[generator.permutation(group_count)].ravel()

    def sample_patches(self, *shape: int) -> np.ndarray:
        """Return independently drawn patch indices of that `shape`, for pretraining."""
        generator = np.random.default_rng([self.seed, 0, 1])
        if self.probabilities is None:
            return generator.integers(self.groups.size, size=shape)
        group_size = self.groups.shape[1]
        return generator.choice(self.groups.size, shape, p=self.probabilities.repeat(group_size) / group_size)


def _measure_detail(images: Tensor) -> Tensor:
    return images.diff(dim=2).square().mean((1, 2, 3)) + images.diff(dim=3).square().mean((1, 2, 3))

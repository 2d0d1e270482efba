"""One training update on measured scans. Slices differ in size, so a batch's gradients are accumulated."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from core.data.scans import Scan
from core.measurement.scan_problem import ScanPairs
from core.measurement.scan_slices import MeasuredSlice
from core.models.scan_network import ScanNetwork
from core.training.losses import compute_step_distances, compute_step_weights
from core.training.recipes import Paper
from core.training.step import TrainingStep
from core.utils.psnr import compute_mse


class ScanTrainingStep(TrainingStep):
    """The loss compares the output with the target, both divided by the volume's maximum."""

    eager_reason = "its slices differ in size, and are read from the data files"

    def __init__(self, recipe: Paper, pairs: ScanPairs) -> None:
        super().__init__(recipe, pairs)
        self._split = pairs.split
        self._slices: Iterator[tuple[Scan, MeasuredSlice]] = iter(())
        supervised = compute_step_weights(self.network.settings).nonzero()[:, 0].tolist()
        self._steps = slice(supervised[0], None, supervised[1] - supervised[0] if len(supervised) > 1 else 1)

    def start_epoch(self, epoch: int, indices: np.ndarray, position: int) -> None:
        """Begin to read the slices. A mask's seed is its position in the run, so a resumed run draws the same."""
        seeds = [(self.network.settings.seed, epoch, index) for index in range(position, len(indices))]
        self._slices = self._split.iter_slices(indices[position:].tolist(), seeds)

    def __call__(self, indices: Tensor) -> None:
        assert isinstance(self.network, ScanNetwork)
        losses, weights = torch.zeros_like(self.loss_sum).repeat(2), self.step_weights[self._steps] / len(indices)
        for _, measured in islice(self._slices, len(indices)):
            images, target = self.network.reconstruct_slice(measured, self.options, self._steps), measured.target
            estimates, truth = images.flatten(1)[:, None], target.flatten()[None]
            to_images = partial(torch.reshape, shape=(-1, 1, *target.shape))
            loss = compute_step_distances(self.distance, estimates, truth, to_images) @ weights
            self.backpropagate(loss)
            losses += torch.stack([loss.detach(), compute_mse(estimates.detach(), truth)[:, 0] @ weights])
        self.loss_sum += self.recipe.step(*losses)

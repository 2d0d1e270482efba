"""One training update, as a callable that a CUDA graph can capture."""

from collections import defaultdict
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from core.measurement.operators.trainable import LearnedPlugin
from core.measurement.problem import Pairs
from core.training.batches import BatchSource
from core.training.losses import MSE, build_distance, compute_step_distances, compute_step_weights
from core.training.recipes import Paper
from core.utils.psnr import compute_mse


class TrainingStep:
    """Reads and writes only tensors at fixed addresses, and never branches on their values."""

    eager_reason: str | None = None  # why a subclass cannot be captured

    def __init__(self, recipe: Paper, pairs: Pairs, source: BatchSource | None = None) -> None:
        """`source` measures each batch in the update. Without it, the measurements in `pairs` are used."""
        self.source = source
        self.recipe, self.network, self.options, self.pairs = recipe, recipe.network, recipe.options, pairs
        settings, device = self.network.settings, pairs.x.device
        self.step_weights, self.distance = compute_step_weights(settings).to(device), build_distance(settings, device)
        self.loss_sum = torch.zeros((), device=device)  # stays on the device until the epoch ends

    def __call__(self, indices: Tensor) -> None:
        """Train on the patches at `indices`, with the learning rates that `recipe.prepare_update` has set."""
        stored = Pairs(*(values.index_select(0, indices) for values in self.pairs))
        with self.source.measure_batch(self.network, stored) if self.source else nullcontext(stored) as batch:
            loss, mse_loss = self.compute_losses(*batch)
        self.backpropagate(loss)
        self.loss_sum += self.recipe.step(loss.detach(), mse_loss.detach())

    def start_epoch(self, epoch: int, indices: np.ndarray, position: int) -> None:
        """Announce that the next batches are `indices[position:]`, so that a subclass can read ahead."""

    def backpropagate(self, loss: Tensor) -> None:
        # Recomputing activations would update BatchNorm's statistics a second time.
        buffers = [(b, b.clone()) for b in self.network.projectors.buffers()] if self.options.recompute else []
        loss.backward()
        for buffer, value in buffers:
            buffer.copy_(value)

    def compute_losses(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and the loss under the MSE distance, which reveals divergence whatever the distance."""
        block_grid = self.network.block_grid
        iterates = self.network.compute_iterates(y, block_grid, self.options)
        to_images = partial(self.network.to_images, block_grid=block_grid)
        loss = compute_step_distances(self.distance, iterates, x, to_images) @ self.step_weights
        if type(self.distance) is MSE:
            return loss, loss
        return loss, compute_mse(iterates.detach(), x).mean(1) @ self.step_weights

    def get_mutable_tensors(self) -> dict[str, list[Tensor]]:
        """Return every tensor that an update modifies, grouped by kind: "loss", "weights", "exp_avg" and so on."""
        tensors = defaultdict(list, loss=[self.loss_sum], weights=[p.detach() for p in self.recipe.parameters])
        for name, buffer in (*self.network.algorithm.named_buffers(), *self.network.projectors.named_buffers()):
            if buffer.layout == torch.strided:
                tensors[name.rpartition(".")[2]].append(buffer)
        if self.source and isinstance(self.source.learned, LearnedPlugin):
            tensors["singular_vector"].append(self.source.learned.singular_vector)
        for component in self.recipe.stateful_components:
            for state in component.state.values():
                for name, tensor in state.items():
                    tensors[name].append(tensor)
        return tensors

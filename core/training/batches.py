"""Augment and measure each training batch inside the update, for runs whose measurements cannot be precomputed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from core.config.keys import parse_rate_mix
from core.config.settings import ResolvedSettings
from core.measurement.augmentation import MAX_SHIFT_FRACTION, augment_images
from core.measurement.linear_estimate import LinearEstimate, solve_linear_estimate
from core.measurement.operators import Operator
from core.measurement.operators.trainable import TrainableOperator, has_own_parameters, make_trainable
from core.measurement.patch_statistics import estimate_covariance
from core.measurement.problem import Pairs, Problem
from core.measurement.stage import MeasurementStage
from core.models.unrolled import Unrolled
from core.utils.blocks import BlockGrid, merge_blocks, split_blocks
from core.utils.errors import InputError


def _set_operator(network: Unrolled, operator: Operator, start: LinearEstimate | None, weight: Tensor | None) -> None:
    network.operator = operator
    if network.start:
        network.start = start
    if network.wiener and weight is not None:
        network.wiener.weight = weight


@contextmanager
def _use_operator(network: Unrolled, operator: Operator, linear: LinearEstimate | None) -> Iterator[None]:
    """Replace the network's operator and its linear estimate until the context exits."""
    original = network.operator, network.start, network.wiener.weight if network.wiener else None
    _set_operator(network, operator, linear, linear.weight if linear else None)
    try:
        yield
    finally:
        _set_operator(network, *original)


class BatchSource:
    """A run's operator, and its batches. The noise is drawn afresh in every update, from the run's generator."""

    def __init__(self, settings: ResolvedSettings, problem: Problem) -> None:
        self.settings, self.problem = settings, problem
        self.problems = [problem.at_rate(rate) for rate in parse_rate_mix(settings.rate_mix)] or [problem]
        self.rate_index = 0  # into `problems`
        self.learned: TrainableOperator | None = None
        self._prior: tuple[Tensor, Tensor] | None = None
        if settings.learn_matrix or has_own_parameters(problem.operator):
            if problem.noise.full_scale is not None:
                raise InputError(
                    f'matrix = "{settings.matrix}" measures intensities, and a learned one may become negative, which '
                    'noise = "poisson" cannot count. Use Gaussian noise, or a matrix with both signs'
                )
            self.learned = make_trainable(problem.operator, problem.device)
            if settings.needs_linear:
                self._prior = estimate_covariance(problem.load_fitting_patches(), problem.shape)
        self.operator = self.learned or problem.operator
        with torch.no_grad():  # this also fits everything that an update reads
            self.initial_estimate = self._get_estimate(self.operator, problem)
            for other in self.problems[:-1]:
                self._get_estimate(other.operator, other)

    @property
    def is_needed(self) -> bool:
        """False if the stored measurements are those of every epoch."""
        return bool(self.settings.augment != "none" or self.settings.rate_mix or self.learned)

    def select_rate(self, update_index: int) -> None:
        """Take the rates of a mix in turn. This runs before each update, outside the CUDA graph."""
        self.rate_index = update_index % len(self.problems)

    def _get_estimate(self, operator: Operator, problem: Problem) -> LinearEstimate | None:
        if self._prior:
            return solve_linear_estimate(operator, problem.noise_std, *self._prior)
        return problem.linear_estimate if self.settings.needs_linear else None

    @contextmanager
    def measure_batch(self, network: Unrolled, stored: Pairs) -> Iterator[Pairs]:
        """Yield the augmented batch with its measurements, while `network` has the operator that made them."""
        operator = (problem := self.problems[self.rate_index]).operator
        if self.learned:
            self.learned.prepare_update()
            operator = self.learned.bind()
        x = self._augment_patches(stored.x, network.block_grid)
        y = MeasurementStage(operator, problem.noise).measure(x, side_info=operator.extract_side_info(stored.y))
        with _use_operator(network, operator, self._get_estimate(operator, problem)):
            yield Pairs(x, y)

    def _augment_patches(self, x: Tensor, block_grid: BlockGrid) -> Tensor:
        if (kind := self.settings.augment) == "none":
            return x
        shape, fraction = self.problem.shape, MAX_SHIFT_FRACTION if kind == "crop" else 0
        max_shifts = int(fraction * shape.height), int(fraction * shape.width)
        return split_blocks(augment_images(merge_blocks(x, block_grid, shape), max_shifts), shape)

    @torch.no_grad()
    def follow_operator(self, network: Unrolled) -> Problem:
        """Refit the linear estimate of `network` to its learned operator, and return the problem of that operator."""
        if not self.learned:
            return self.problem
        if linear := self._get_estimate(self.learned.eval(), self.problem):
            _set_operator(network, self.learned, linear, linear.weight)
        return self.problem.with_operator(self.learned)

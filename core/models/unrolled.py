"""The unrolled network: an algorithm's data updates, each followed by its own projector."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from core.config.settings import ResolvedSettings
from core.measurement.linear_estimate import LinearEstimate
from core.measurement.operators import Operator
from core.measurement.operators.line_solver import apply_exact_pinv
from core.measurement.operators.radon import reconstruct_fbp
from core.models.algorithms import Algorithm, DataFidelity, Projection
from core.models.backends import DEFAULT_OPTIONS, ExecutionOptions, Pass, build_passes
from core.models.backprojections import Wiener
from core.models.context import Context, ProjectorSignature
from core.models.feature_passing import find_edge_convolutions
from core.models.filtered_backprojection import FilteredBackprojection
from core.utils.blocks import SINGLE_BLOCK, BlockGrid, merge_blocks, split_blocks
from core.utils.hardware import disable_tf32
from core.utils.rng import use_seed

INITIAL_FEATURE_GAIN = 0.2
STD_OFFSET, TARGET_STD = 0.02, 0.1  # `normalise` divides a patch by (its std + STD_OFFSET) / TARGET_STD
RIDGE_FLOOR = 1e-4  # for rank-deficient matrices
EXACT_RIDGE_FLOOR = 1e-6  # without noise, the coils determine even the components with such small eigenvalues


def compute_ridge(settings: ResolvedSettings, floor: float = RIDGE_FLOOR) -> float:
    """Return the Wiener ridge for an estimate with an RMS error of 0.1, plus `floor`."""
    return (settings.nominal_sigma / 0.1) ** 2 + floor


class Unrolled(nn.Module):
    """Maps measurements (batch, m) to images (batch, height, width), or (batch, channels, height, width).

    With the `pinv` backprojection, the algorithm's Aᵀ becomes Aᵀ(AAᵀ + ridge·I)⁻¹. x⁰ is `start(y)`, or 0.
    """

    def __init__(
        self,
        settings: ResolvedSettings,
        operator: Operator,
        algorithm: nn.Module,
        projectors: Sequence[nn.Module],
        linear: LinearEstimate | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.operator = settings, operator
        self.start = linear if settings.start == "linear" else None
        self.algorithm = algorithm
        uses_wiener = settings.backprojection == "wiener"
        self.wiener = Wiener(linear, len(projectors), settings.nominal_sigma) if linear and uses_wiener else None
        self.fbp = FilteredBackprojection(len(projectors)) if settings.backprojection == "fbp" else None
        self.projectors = nn.ModuleList(projectors)
        self.projector_signature = ProjectorSignature.inspect(projectors[0])
        self.passes_step = self.projector_signature.takes_step
        has_ridge = settings.backprojection in ("pinv", "exact", "wiener")
        ridge_floor = EXACT_RIDGE_FLOOR if settings.backprojection == "exact" else RIDGE_FLOOR
        self.ridge = compute_ridge(settings, ridge_floor) if has_ridge else None
        self.gains = None
        if settings.pass_features:
            channels = find_edge_convolutions(projectors[0])[0].out_channels
            self.gains = nn.Parameter(torch.full((len(projectors) - 1, channels), INITIAL_FEATURE_GAIN))
        self.iterate_hook: Callable[[list[Tensor]], object] | None = None  # called with x¹ … x^T of each pass
        self.repeatable = False  # if True, every call in evaluation mode draws the same random numbers (AMP's probes)

    def set_learning(self, is_learning: bool) -> None:
        if isinstance(self.algorithm, Algorithm):  # a plugin may be any module
            self.algorithm.set_learning(is_learning)

    @property
    def block_grid(self) -> BlockGrid:
        """The block grid of a training sample."""
        return self.settings.blocks, self.settings.blocks

    def forward(self, y: Tensor) -> Tensor:
        """Reconstruct patches from `y` of shape (batch, m), or larger images from (images, rows, columns, m)."""
        block_grid = (y.shape[1], y.shape[2]) if y.ndim == 4 else SINGLE_BLOCK
        blocks = self.reconstruct_blocks(y.flatten(0, -2), block_grid)[-1]
        return merge_blocks(blocks, block_grid, self.operator.image_shape).squeeze(1)

    def reconstruct_blocks(
        self, y: Tensor, block_grid: BlockGrid, options: ExecutionOptions = DEFAULT_OPTIONS
    ) -> Tensor:
        """Return the iterates of an image's blocks. A network trained on single blocks treats them independently."""
        return self.compute_iterates(y, SINGLE_BLOCK if self.block_grid == SINGLE_BLOCK else block_grid, options)

    @disable_tf32()
    def compute_iterates(
        self, y: Tensor, block_grid: BlockGrid = SINGLE_BLOCK, options: ExecutionOptions = DEFAULT_OPTIONS
    ) -> Tensor:
        """Return x¹ … x^T, of shape (steps, batch, n). Projectors get the rows merged into images of `block_grid`."""
        with use_seed(0, y.device) if self.repeatable and not self.training else nullcontext():
            passes = build_passes(list(self.projectors), options, self.gains is not None)
            if self.gains is not None:
                features: dict[int, Tensor] = {}
                passes = [partial(self._pass_features, apply, step, features) for step, apply in enumerate(passes)]
            return self._unroll(y, [partial(self._project, apply, block_grid) for apply in passes])

    @torch.no_grad()
    def run_algorithm(self, y: Tensor, on_projection: Callable[[int, Tensor, Context], object]) -> None:
        """Run the algorithm with identities for projections, which call `on_projection(step, x, context)`."""

        def project(step: int, x: Tensor, /, **context: Any) -> Tensor:
            on_projection(step, x, context)
            return x

        self._unroll(y, [partial(project, step) for step in range(len(self.projectors))])

    def record_contexts(self, y: Tensor) -> list[Context]:
        """Return the keyword arguments of each projector's first call, or [{}] if projectors accept none."""
        contexts: dict[int, Context] = {}
        if self.projector_signature.accepted or self.projector_signature.accepts_kwargs:
            with use_seed(0, y.device):
                self.run_algorithm(
                    y,
                    lambda step, x, context: contexts.setdefault(
                        step, self._prepare_context(context, x, self.block_grid)
                    ),
                )
        return list(contexts.values()) or [{}]

    def has_repeated_projections(self, y: Tensor) -> bool:
        """Return whether the algorithm makes more than one projection per step, as AMP's divergence estimate does."""
        steps: list[int] = []
        self.run_algorithm(y, lambda step, *_: steps.append(step))
        return len(steps) > len(self.projectors)

    def _unroll(self, y: Tensor, projections: Sequence[Projection]) -> Tensor:
        operator, y = self.operator.unpack_measurements(y)
        x = self.start(y) if self.start else y.new_zeros(y.shape[0], operator.image_shape.n)
        if self.settings.start == "fbp":
            x = reconstruct_fbp(operator, y)
        if self.passes_step:
            projections = [partial(project, step=step) for step, project in enumerate(projections)]
        iterates: list[Tensor] = []
        data = DataFidelity(y, operator, lambda v: self._backproject(operator, v, len(iterates)))
        for iterate in self.algorithm(x, data, projections):
            iterates.append(iterate)
        if len(iterates) != len(projections):
            name = type(self.algorithm).__name__
            raise ValueError(f"{name} yielded {len(iterates)} iterates for {len(projections)} steps")
        if self.iterate_hook:
            self.iterate_hook(iterates)
        if self.wiener and self.ridge:
            iterates[-1] = self.wiener.apply_data_consistency(iterates[-1], y, operator, self.ridge)
        return torch.stack(iterates)

    def _backproject(self, operator: Operator, v: Tensor, step: int) -> Tensor:
        if self.fbp:
            return self.fbp(v, step, operator)
        if self.ridge is None:
            return operator.adjoint(v)
        if self.settings.backprojection == "exact":
            return apply_exact_pinv(operator, v, self.ridge)
        return self.wiener(v, step, operator, self.ridge) if self.wiener else operator.pinv(v, self.ridge)

    def to_images(self, x: Tensor, block_grid: BlockGrid = SINGLE_BLOCK) -> Tensor:
        """Reshape rows (batch, n) to images (images, channels, height, width) with channels-last strides."""
        images = merge_blocks(x, block_grid, self.operator.image_shape)
        if images.shape[1] == 1:  # both memory formats are contiguous, so `contiguous` would keep the strides
            return images.view(-1, *images.shape[2:], 1).permute(0, 3, 1, 2)
        return images.contiguous(memory_format=torch.channels_last)

    def _prepare_context(self, context: Context, x: Tensor, block_grid: BlockGrid) -> Context:
        """Check the keywords, and turn each tensor shaped like `x` into images. Containers are copied."""
        self.projector_signature.check_keywords(context, type(self.algorithm).__name__)
        return tree_map_only(
            Tensor, lambda v: self.to_images(v.contiguous(), block_grid) if v.shape == x.shape else v, context
        )

    def _project(self, apply: Pass, block_grid: BlockGrid, x: Tensor, /, **context: Any) -> Tensor:
        if context or self.projector_signature.required:
            apply = partial(apply, **self._prepare_context(context, x, block_grid))
        image, is_residual = self.to_images(x, block_grid), self.settings.residual
        if self.settings.normalise:
            mean, scale = self._compute_normalization(x, block_grid)
            output = apply((image - mean) / scale) * scale
            output = output if is_residual else output + mean
        else:
            output = apply(image)
        output = split_blocks(output.reshape(image.shape), self.operator.image_shape)
        return x + output if is_residual else output.to(x.dtype)

    def _compute_normalization(self, x: Tensor, block_grid: BlockGrid) -> Sequence[Tensor]:
        """Return each block's mean and scale, interpolated between the blocks' centers to avoid seams."""
        shape = self.operator.image_shape
        variances, means = torch.var_mean(x.unflatten(1, (shape.channels, -1)), dim=2)
        scale = ((variances.mean(1, keepdim=True) + 1e-8).sqrt() + STD_OFFSET) / TARGET_STD
        statistics = torch.cat([means, scale], 1).reshape(-1, *block_grid, shape.channels + 1).permute(0, 3, 1, 2)
        if block_grid != SINGLE_BLOCK:
            statistics = functional.interpolate(statistics, scale_factor=shape[1:], mode="bilinear")
        return statistics.split(shape.channels, dim=1)

    def _pass_features(
        self, apply: Pass, step: int, features_by_step: dict[int, Tensor], image: Tensor, /, **context: Any
    ) -> Tensor:
        """Apply a projector with the previous step's features. Only a step's first call stores its own features."""
        if (received := features_by_step.get(step - 1)) is not None and self.gains is not None:
            received = received * self.gains[step - 1].to(received.dtype).view(-1, 1, 1)
        features_by_step.pop(step - 2, None)
        output, features = apply(image, received, **context)
        features_by_step.setdefault(step, features)
        return output

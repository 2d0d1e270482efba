"""A one-channel DnCNN with BatchNorm folded in, forward and backward, on the Triton kernels of this package."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from core.models.fused_dncnn import fold_batch_norm
from core.models.kernels import edge_layers, hidden_layers
from core.models.kernels.config import KernelConfig
from core.models.projectors import DnCNN


class Tiling(NamedTuple):
    pixel_count: int  # in a tile
    row_count: int  # tiles that a program handles together
    num_warps: int
    num_stages: int
    program_count: int = 0  # among which a weight gradient's sum is split


# The probe chooses among these for each device and shape.
CONVOLUTION_TILINGS = Tiling(64, 3, 4, 2), Tiling(64, 1, 4, 2), Tiling(64, 2, 4, 2), Tiling(128, 3, 8, 2)
GRADIENT_TILINGS = (
    Tiling(64, 2, 4, 2, 264),
    Tiling(64, 1, 4, 3, 264),
    Tiling(64, 2, 8, 2, 264),
    Tiling(128, 2, 4, 2, 132),
)
EDGE_TILING = Tiling(128, 1, 4, 2, 132)


@cache
def has_tma(device: torch.device) -> bool:
    """Return whether the GPU has a tensor memory accelerator."""
    return torch.cuda.get_device_capability(device) >= (9, 0)


def _make_descriptor(tensor: Tensor, block_shape: list[int]) -> Tensor | TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, block_shape) if has_tma(tensor.device) else tensor


@cache
def _choose_tile(batch_size: int, width: int, pixel_count: int) -> tuple[int, int]:
    """Return the images and columns of the tile that covers the batch with the least padding."""
    shapes = [(2**power, pixel_count >> power) for power in range(5)]
    return min(shapes, key=lambda shape: triton.cdiv(batch_size, shape[0]) * triton.cdiv(width, shape[1]))


class _FeatureMaps:
    """A stack (slots, batch, height, width, C), and the launches of the kernels that read and write it."""

    def __init__(self, stack: Tensor, masks: Tensor | None, is_backward: bool = False, is_split: bool = False) -> None:
        self.stack, self.masks = stack, masks
        _, self.batch_size, self.height, self.width, self.channels = stack.shape
        self.pixel_count = self.batch_size * self.height * self.width
        self.size = {"HEIGHT": self.height, "WIDTH": self.width}
        self.mode = {"IS_BACKWARD": is_backward, "IS_SPLIT": is_split}
        block_size = EDGE_TILING.pixel_count
        self.edge_options = {"CHANNELS": self.channels, "BLOCK": block_size, "num_warps": EDGE_TILING.num_warps}
        self.edge_grid = (triton.cdiv(self.pixel_count, block_size),)

    def describe_launch(self, tiling: Tiling) -> tuple[Tensor | TensorDescriptor, int, dict[str, Any]]:
        """Return the stack as `hidden_layers` takes it, the groups of tiles in one slot, and the launch options."""
        tile_batch, tile_width = _choose_tile(self.batch_size, self.width, tiling.pixel_count)
        extents = (self.batch_size, tile_batch), (self.height, tiling.row_count), (self.width, tile_width)
        options = {
            "LAYOUT": (self.height, self.width, tile_batch, tile_width, self.channels, has_tma(self.stack.device)),
            "ROW_COUNT": tiling.row_count,
            "num_warps": tiling.num_warps,
            "num_stages": tiling.num_stages,
        }
        maps = _make_descriptor(self.stack, [1, tile_batch, 1, tile_width, self.channels])
        return maps, math.prod(triton.cdiv(*extent) for extent in extents), options

    def expand(self, image: Tensor, edge_weights: Tensor, slot: int) -> None:
        masks = None if self.masks is None else self.masks[slot]
        edge_layers.expand_kernel[self.edge_grid](
            image, edge_weights, self.stack[slot], masks, self.pixel_count,
            **self.size, **self.edge_options, **self.mode,
        )  # fmt: skip

    def convolve(self, step: "_Step", biases: Tensor | None, route: Sequence[tuple[int, int, int]]) -> None:
        """Launch one convolution for each (layer, source slot, target slot) in `route`."""
        maps, group_count, options = self.describe_launch(CONVOLUTION_TILINGS[step.config.convolution_tiling])
        weights = _make_descriptor(step.rounded_weights, [self.channels, self.channels])
        for layer, source_slot, target_slot in route:
            hidden_layers.convolve_kernel[(group_count,)](
                maps, weights, biases, self.masks, layer, len(route), source_slot, target_slot, self.batch_size,
                **options, **self.mode,
            )  # fmt: skip

    def project(self, edge_weights: Tensor, slot: int) -> Tensor:
        tap_images = edge_weights.new_empty(9, self.pixel_count)
        image = edge_weights.new_empty(self.batch_size, 1, self.height, self.width)
        edge_layers.project_kernel[self.edge_grid](
            self.stack[slot], edge_weights, tap_images, self.pixel_count, **self.edge_options, **self.mode
        )
        edge_layers.sum_taps_kernel[self.edge_grid](
            tap_images, image, self.pixel_count, BLOCK=EDGE_TILING.pixel_count, IS_BACKWARD=self.mode["IS_BACKWARD"],
            **self.size,
        )  # fmt: skip
        return image


def _compute_hidden_gradients(
    activations: _FeatureMaps, gradients: _FeatureMaps, tiling: Tiling
) -> tuple[Tensor, Tensor]:
    layer_count, channels = len(activations.stack) - 1, activations.channels
    inputs, group_count, options = activations.describe_launch(tiling)
    outputs = gradients.describe_launch(tiling)[0]
    split_count = max(1, min(tiling.program_count // (3 * layer_count), group_count))
    sums = activations.stack.new_empty(split_count, layer_count * channels * (9 * channels + 1), dtype=torch.float32)
    hidden_layers.weight_gradient_kernel[(3, split_count, layer_count)](
        inputs, outputs, sums, group_count, activations.batch_size, **options
    )
    weights, biases = sums.sum(0).split(layer_count * channels * 9 * channels)
    return weights.view(-1, 9 * channels), biases


def _compute_edge_gradients(
    image: Tensor, output_gradient: Tensor, activations: _FeatureMaps, gradients: _FeatureMaps
) -> Tensor:
    sums = image.new_empty(min(EDGE_TILING.program_count, *activations.edge_grid), 19 * activations.channels)
    edge_layers.weight_gradient_kernel[(len(sums), 2)](
        image, gradients.stack[0], output_gradient, activations.stack[-1], sums, activations.pixel_count,
        **activations.size, **activations.edge_options, num_stages=EDGE_TILING.num_stages,
    )  # fmt: skip
    return sums.sum(0)


@cache
def _get_side_stream(main_stream: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(main_stream.device)


class _GradientStream:
    """A second stream for the weight gradients, which no other step waits for. They overlap the small kernels."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._pending_inputs: tuple[Tensor, ...] = ()

    @contextmanager
    def fork(self, *inputs: Tensor) -> Iterator[None]:
        """Keep `inputs` allocated until `join`, so that the main stream cannot reuse their memory."""
        self.join()
        if not self._is_enabled:
            yield
            return
        (side_stream := _get_side_stream(torch.cuda.current_stream())).wait_stream(torch.cuda.current_stream())
        self._pending_inputs = inputs
        with torch.cuda.stream(side_stream):
            yield

    def join(self) -> None:
        if self._pending_inputs:
            torch.cuda.current_stream().wait_stream(_get_side_stream(torch.cuda.current_stream()))
            self._pending_inputs = ()


class _Unbind(torch.autograd.Function):
    """`Tensor.unbind`, whose backward pass first waits for the weight gradients."""

    @staticmethod
    def forward(ctx: Any, stacked: Tensor, stream: _GradientStream) -> tuple[Tensor, ...]:
        ctx.stream = stream
        return stacked.unbind()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        ctx.stream.join()
        return torch.stack(gradients), None


@dataclass
class _Step:
    """The state that one projector's calls share, other than the weights that autograd tracks."""

    rounded_weights: Tensor  # of the hidden layers, in the feature maps' type. Any low parts follow
    layer_count: int
    config: KernelConfig
    stream: _GradientStream
    call_count: int = 0

    def allocate_maps(self, image: Tensor, slot_count: int) -> Tensor:
        channels = self.rounded_weights.shape[1] // 9
        return self.rounded_weights.new_empty(slot_count, len(image), *image.shape[2:], channels)


class _DnCNNFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, edges: Tensor, weights: Tensor, biases: Tensor, step: _Step) -> Tensor:
        stack = step.allocate_maps(image, step.layer_count + 1)
        maps = _FeatureMaps(stack, masks := stack.new_empty(stack.shape[:-1], dtype=torch.int64))
        maps.expand(image, edges, 0)
        maps.convolve(step, biases, [(layer, layer, layer + 1) for layer in range(step.layer_count)])
        ctx.save_for_backward(image, edges, stack, masks)
        ctx.step, step.call_count = step, step.call_count + 1
        return maps.project(edges, step.layer_count)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("the Triton kernels have no second derivative")
        (image, edges, stack, masks), step = ctx.saved_tensors, ctx.step
        output_gradient, layers = output_gradient.contiguous(), reversed(range(step.layer_count))
        activations, gradients = _FeatureMaps(stack, masks), _FeatureMaps(torch.empty_like(stack), masks, True)
        gradients.expand(output_gradient, edges, step.layer_count)
        gradients.convolve(step, None, [(layer, layer + 1, layer) for layer in layers])
        image_gradient = gradients.project(edges, 0) if ctx.needs_input_grad[0] else None
        tiling = GRADIENT_TILINGS[step.config.gradient_tiling]
        with step.stream.fork(image, output_gradient, stack, gradients.stack):
            edge_gradients = _compute_edge_gradients(image, output_gradient, activations, gradients)
            weight_gradients, bias_gradients = _compute_hidden_gradients(activations, gradients, tiling)
        if step.call_count > 1:  # autograd adds the gradients of several calls at once, on the main stream
            step.stream.join()
        return image_gradient, edge_gradients, weight_gradients, bias_gradients, None


def _apply(edges: Tensor, weights: Tensor, biases: Tensor, step: _Step, image: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return _DnCNNFunction.apply(image.contiguous(), edges, weights, biases, step)
    part_count = len(step.rounded_weights) // len(weights)
    maps = _FeatureMaps(step.allocate_maps(image, 2 * part_count), None, is_split=part_count == 2)
    slots = [layer % 2 * part_count for layer in range(step.layer_count + 1)]
    maps.expand(image.contiguous(), edges, 0)
    maps.convolve(step, biases, list(zip(range(step.layer_count), slots, slots[1:], strict=False)))
    return maps.project(edges, slots[-1])


def build_passes(
    projectors: Sequence[DnCNN], config: KernelConfig, dtype: torch.dtype = torch.bfloat16, is_split: bool = False
) -> list[Callable[[Tensor], Tensor]]:
    """Return, for each projector, a function from an fp32 image to an fp32 image, with feature maps of `dtype`.

    If `is_split`, each weight and feature is the sum of two values of `dtype`, which doubles its significant bits and
    triples the work. That mode has no gradient.
    """
    step_count, channels, stream = len(projectors), projectors[0].channels, _GradientStream(config.overlaps_gradients)
    layers: list[list[Any]] = [list(projector) for projector in projectors]
    edge_tensors = [(first.weight, first.bias, last.weight.permute(0, 2, 3, 1)) for first, *_, last in layers]
    edges = torch.cat([tensor.flatten() for tensors in edge_tensors for tensor in tensors]).view(step_count, -1)
    weights, biases = fold_batch_norm([layer for step_layers in layers for layer in step_layers[2:-1]])
    weights = weights.permute(0, 2, 3, 1).reshape(step_count, -1, 9 * channels)
    rounded = weights.detach().to(dtype)
    if is_split:
        rounded = torch.cat([rounded, (weights.detach() - rounded).to(dtype)], dim=1)
    steps = [_Step(step_weights, weights.shape[1] // channels, config, stream) for step_weights in rounded]
    tracked = (_Unbind.apply(stacked, stream) for stacked in (edges, weights, biases.view(step_count, -1)))
    return [partial(_apply, *arguments) for arguments in zip(*tracked, steps, strict=True)]

"""Options for executing a network's projectors. Every backend computes what the modules do, up to rounding."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from core.models.feature_passing import bind_features
from core.models.fused_dncnn import build_fused_passes
from core.models.kernels.config import KernelConfig
from core.models.projectors import DnCNN

# Maps an image to an image or, under `pass_features`, (image, features) to such a pair. Keywords go to the projector.
Pass = Callable[..., Any]

MAX_COMPILED_VARIANTS = 10_000  # a worker compiles each architecture of its study


class Backend(StrEnum):
    MODULES = "modules"  # calls the modules; the only backend under which their hooks always run
    TORCH = "torch"  # also folds a DnCNN's BatchNorm into its convolutions
    TRITON = "triton"  # the kernels of `core.models.kernels`, for a DnCNN whose BatchNorm is in evaluation mode
    COMPILED = "compiled"  # `torch.compile` of one projector, reused by every step


class Backends(NamedTuple):
    """`training` applies while gradients are enabled, and `inference` otherwise."""

    training: Backend = Backend.MODULES
    inference: Backend = Backend.MODULES
    compiled_batch_size: int = 0  # in images. Other batch sizes are too rare to amortize their compilation
    kernel_config: KernelConfig = KernelConfig()


class ExecutionOptions(NamedTuple):
    bf16: bool = False  # for the projectors only: the operator and the iterates stay in fp32
    backends: Backends = Backends()
    recompute: bool = False  # activation checkpointing: a second forward pass, for memory independent of the steps


DEFAULT_OPTIONS = ExecutionOptions()
FUSED_OPTIONS = ExecutionOptions(backends=Backends(Backend.TORCH, Backend.TORCH))


def build_passes(projectors: Sequence[Any], options: ExecutionOptions, pass_features: bool) -> Sequence[Pass]:
    """Return, for each projector, a function that applies its current weights."""
    is_training, backends, bf16 = torch.is_grad_enabled(), options.backends, options.bf16
    backend = backends.training if is_training else backends.inference
    passes: Sequence[Pass]
    if backend == Backend.TRITON and not projectors[0][2].norm.training and (bf16 or not is_training):
        from core.models.kernels import dncnn

        passes = dncnn.build_passes(projectors, backends.kernel_config, is_split=not bf16)
    elif backend in (Backend.TORCH, Backend.TRITON) and is_plain_dncnn(projectors[0], pass_features):
        passes = build_fused_passes(projectors, bf16)
    else:
        passes = list(map(bind_features, projectors)) if pass_features else projectors
        if backend == Backend.COMPILED:
            passes = [partial(_apply_compiled, apply, backends.compiled_batch_size) for apply in passes]
        if bf16:
            passes = [partial(_apply_in_bf16, apply) for apply in passes]
    if options.recompute and is_training:
        return [partial(_apply_with_recomputation, apply) for apply in passes]
    return passes


def is_plain_dncnn(projector: nn.Module, pass_features: bool) -> bool:
    return type(projector) is DnCNN and not pass_features  # a subclass may compute something else


def _apply_with_recomputation(apply: Pass, /, *inputs: Tensor | None, **context: Any) -> Any:
    return checkpoint(partial(apply, **context), *inputs, use_reentrant=False)  # `checkpoint` has keywords of its own


def _apply_in_bf16(apply: Pass, image: Tensor, /, *features: Tensor | None, **context: Any) -> Any:
    with torch.autocast(image.device.type, torch.bfloat16):
        return apply(image, *features, **context)


def _apply_compiled(apply: Pass, batch_size: int, image: Tensor, /, *features: Tensor | None, **context: Any) -> Any:
    if len(image) != batch_size:
        return apply(image, *features, **context)
    # Uniform strides and `requires_grad` let all steps share one compiled graph.
    pixels = image.permute(0, 2, 3, 1)
    flat = pixels.flatten().contiguous()
    flat = flat if flat.requires_grad else flat.detach().requires_grad_()
    with torch._dynamo.config.patch(
        recompile_limit=MAX_COMPILED_VARIANTS, accumulated_recompile_limit=MAX_COMPILED_VARIANTS
    ):
        return _compile_pass()(apply, flat, tuple(pixels.shape), *features, **context)


def _apply_to_flat(
    apply: Pass, flat: Tensor, shape: tuple[int, ...], /, *features: Tensor | None, **context: Any
) -> Any:
    return apply(flat.view(shape).permute(0, 3, 1, 2), *features, **context)


@cache
def _compile_pass() -> Pass:
    """Compile once for all copies of a projector: Dynamo treats a module's parameters as inputs."""
    return torch.compile(_apply_to_flat, fullgraph=True, dynamic=False)

"""Measure the inference cost of a network. `y` is a batch of test measurements of shape (batch, m)."""

import math
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count
from torch.utils.module_tracker import ModuleTracker

from core.models.backends import FUSED_OPTIONS
from core.models.unrolled import Unrolled

TIMED_CALL_COUNT = 3


def _run_network(network: Unrolled, y: Tensor) -> Tensor:
    """Use the `torch` backend for every projector: only some have Triton kernels, whose FLOPs cannot be counted."""
    return network.compute_iterates(y, network.block_grid, FUSED_OPTIONS)


def count_parameters(network: Unrolled, y: Tensor) -> float:
    """Count shared parameters once, and exclude the operator, even a learned one, and the linear estimate."""
    return sum(weight.numel() for name, weight in network.named_parameters() if not name.startswith("operator."))


def _count_mm_flops(a: Tensor, b: Tensor, *_: Any, **__: Any) -> int:
    """Count only the stored entries of a sparse `a`. Torch's formula treats it as dense."""
    return 2 * (a.numel() if a.layout == torch.strided else a._nnz()) * b.shape[1]


def _count_fft_flops(signal: Tensor, dims: list[int], *_: Any, out_val: Tensor) -> float:
    """Count 5·N·log₂N per transform of length N. Of a real transform's input and output, the larger has length N."""
    full = max(signal, out_val, key=Tensor.numel)
    return 5 * full.numel() * math.log2(math.prod(full.shape[dim] for dim in dims))


def _count_bag_flops(table: Tensor, indices: Tensor, *_: Any, **__: Any) -> int:
    """Count the weighted sums of `embedding_bag`, by which `radon` interpolates."""
    return 2 * indices.numel() * table.shape[1]


def _count_attention_flops(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> int:
    return sdpa_flop_count(query.shape, key.shape, value.shape)


_aten = torch.ops.aten
_FLOP_FORMULAS: dict[Any, Any] = {
    _aten.mm: _count_mm_flops,
    **dict.fromkeys((_aten._embedding_bag, _aten._embedding_bag_forward_only), _count_bag_flops),
    _aten._scaled_dot_product_flash_attention_for_cpu: _count_attention_flops,
    **dict.fromkeys((_aten._fft_c2c, _aten._fft_r2c, _aten._fft_c2r), _count_fft_flops),
}
for _formula in _FLOP_FORMULAS.values():
    _formula._get_raw = True  # makes FlopCounterMode pass tensors instead of shapes


class _NoModuleTracker(ModuleTracker):
    """Installs no hooks. ModuleTracker's are process-wide, and fail in the `autograd.grad` of `Operator.adjoint`."""

    def __enter__(self) -> None: ...

    def __exit__(self, *_: Any) -> None: ...


@contextmanager
def create_flop_counter() -> Iterator[FlopCounterMode]:
    """Count the FLOPs of convolutions, matrix products, attention and FFTs. A multiply-add counts as two."""
    counter = FlopCounterMode(display=False, custom_mapping=_FLOP_FORMULAS)
    counter.mod_tracker = _NoModuleTracker()
    was_fastpath_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # the fused Transformer operations have no FLOP formulas
    try:
        with counter:
            yield counter
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fastpath_enabled)


def count_flops(network: Unrolled, y: Tensor) -> float:
    """Return the FLOPs of reconstructing one patch, the operator's included."""
    y = y[: math.prod(network.block_grid)]
    _run_network(network, y)  # excludes the operator's one-time setup from the count
    with create_flop_counter() as counter:
        _run_network(network, y)
    return round(counter.get_total_flops() / len(y))


def measure_inference_ms(network: Unrolled, y: Tensor) -> float:
    """Return the milliseconds per patch of the fastest call, since other load on the machine only adds time."""
    timer = timeit.Timer(lambda: _run_network(network, y)[-1, 0, 0].item())  # item() synchronizes with the GPU
    return 1000 * min(timer.repeat(TIMED_CALL_COUNT, number=1)) / len(y)

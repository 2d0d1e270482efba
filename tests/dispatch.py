"""Test doubles for a GPU, at the level of torch's dispatcher."""

from collections import Counter

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class OperationCounter(TorchDispatchMode):
    """Counts operations other than views, and records the largest output and the foreach calls with mixed strides.

    On a GPU, mixed strides make a foreach operation launch one kernel per tensor.
    """

    def __init__(self):
        super().__init__()
        self.counts, self.mismatched_strides, self.max_element_count = Counter(), [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        self.counts[name] += not function.is_view
        if name.startswith(("_foreach", "_fused")):
            for row in zip(*(arg for arg in args[:4] if isinstance(arg, list)), strict=True):
                if len({tuple(s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1) for t in row}) > 1:
                    self.mismatched_strides.append(name)
        output = function(*args, **(kwargs or {}))
        sizes = (leaf.numel() for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor))
        self.max_element_count = max([self.max_element_count, *sizes])
        return output


class FxCapturer:
    """Captures with `make_fx`, which like a CUDA graph keeps the tensors' addresses and discards the Python code."""

    def warm_up(self, workload, strict):
        workload()

    def capture(self, workload):
        return torch.no_grad()(make_fx(workload)())


class MetaDeviceMode(TorchDispatchMode):
    """Treats `meta` as a GPU: rejects mixing it with the CPU, and counts reads to the host, which return 0.5."""

    read_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            return function(*args, **kwargs)
        if function is aten._local_scalar_dense.default:
            self.read_count += 1
            return 0.5
        if function is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            self.read_count += 1
            return torch.full(args[0].shape, 0.5, dtype=kwargs.get("dtype") or args[0].dtype)
        # CUDA also accepts copies, scalars and indices from the host.
        if function not in (aten.copy_.default, aten.index.Tensor):
            assert all(t.is_meta or t.ndim == 0 for t in tensors), f"{function} mixes devices"
        if function is aten._fused_adam_.tensor_lr:  # it has no meta kernel, and returns nothing
            return None
        return function(*args, **kwargs)

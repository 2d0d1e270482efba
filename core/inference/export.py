"""Export a network and its operator as `torch.export` programs, which need only torch and accept any batch size."""

import io
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from core.data.matrices import MAX_ENTRIES
from core.measurement.operators import Dense, Operator, Sparse
from core.measurement.operators.mri import PerImageOperator
from core.measurement.operators.plugin import PluginOperator
from core.measurement.operators.trainable import TrainableOperator
from core.models.unrolled import Unrolled
from core.utils.errors import InputError, summarize_error
from core.utils.rng import use_seed

TOLERANCE = 1e-3  # relative to the largest output value


class _CooOperator(Operator):
    """A sparse matrix stored as dense index and value tensors, because torch.export does not support sparse tensors."""

    rows: Tensor
    columns: Tensor
    values: Tensor

    def __init__(self, sparse: Sparse) -> None:
        super().__init__(sparse.image_shape)
        coo = sparse.matrix.to_sparse_coo().coalesce()
        self.m, (rows, columns) = sparse.matrix.shape[0], coo.indices()
        self.register_constants(rows=rows.clone(), columns=columns.clone(), values=coo.values().clone())

    def forward(self, x: Tensor) -> Tensor:
        return x.new_zeros(x.shape[0], self.m).index_add(1, self.rows, x[:, self.columns] * self.values)

    def adjoint(self, v: Tensor) -> Tensor:
        return v.new_zeros(v.shape[0], self.image_shape.n).index_add(1, self.columns, v[:, self.rows] * self.values)


def _make_traceable(module: nn.Module) -> nn.Module:
    """Replace sparse, learned and plugin operators. A plugin may call NumPy, so it becomes a matrix if that fits."""
    if isinstance(module, Sparse):
        return _CooOperator(module)
    if isinstance(module, PluginOperator | TrainableOperator):
        n = module.image_shape.n
        m = module(torch.zeros(1, n)).shape[1]
        if m * n <= MAX_ENTRIES // 4:
            columns = [module(nn.functional.one_hot(chunk, n).float()) for chunk in torch.arange(n).split(256)]
            return Dense(torch.cat(columns).T.numpy(), module.image_shape)
    for name, child in module.named_children():
        if isinstance(child, Operator):
            setattr(module, name, _make_traceable(child))
    return module


@torch.no_grad()
def export_network(network: Unrolled) -> tuple[bytes, bytes]:
    """Return the serialized programs of `network` and of its operator. `network` is modified in place."""
    if isinstance(network.operator, PerImageOperator):
        raise InputError("this run has a mask or coil maps per image, so it has no single operator to export")
    x = torch.rand(5, network.operator.image_shape.n, generator=torch.Generator().manual_seed(0))
    traceable: Any = _make_traceable(network)
    traceable.repeatable = False
    return _export_module(traceable, traceable.operator(x)), _export_module(traceable.operator, x)


def _export_module(module: nn.Module, rows: Tensor) -> bytes:
    """Trace `module` at batch size 3, then verify the reloaded program at batch sizes 1 and len(rows)."""
    _call_seeded(module, rows[:2])  # fills the operator's caches before tracing
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.export(module, (rows[:3].clone(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
            for node in list(program.graph.nodes):
                node.meta.pop("stack_trace", None)  # contains local paths
                # torch cannot load the unbind of an empty tensor, such as a one-step DeMUN's bias.
                if node.target is torch.ops.aten.unbind.int and not node.users:
                    program.graph.erase_node(node)
            torch.export.save(program, content := io.BytesIO())
            loaded = torch.export.load(io.BytesIO(content.getvalue())).module()
        for batch in (rows[:1], rows):
            expected, actual = _call_seeded(module, batch), _call_seeded(loaded, batch)
            if not (actual - expected).abs().max() <= TOLERANCE * expected.abs().max():
                raise ValueError(f"the exported program's output differs at batch size {len(batch)}")
    except Exception as error:
        raise InputError(
            f"torch.export cannot export this run ({summarize_error(error)}). A plugin must use x.shape[0] instead of "
            "len(x), and must not call NumPy or branch on tensor values. `ablator.load` has no such limits"
        ) from None
    return content.getvalue()


def _call_seeded(module: nn.Module, rows: Tensor) -> Tensor:
    with use_seed(0, rows.device):  # an exported program can draw only from the global generator
        return module(rows)

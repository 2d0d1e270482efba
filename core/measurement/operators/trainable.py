"""Operators that train with the network: a dense matrix, or a plugin's own parameters."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from core.measurement.operators.base import Normalized, Operator
from core.measurement.operators.plugin import find_plugin
from core.measurement.operators.solvers import LinearMap, solve_chebyshev
from core.utils.shape import Shape

MAX_GRAM_ENTRIES = 2**22  # m·n of a plugin whose AAᵀ is formed in every update; a larger one is inverted iteratively


class BoundOperator(Operator):
    """A trainable operator at its current parameters, valid until they change. `pinv` is differentiable in them."""

    def __init__(self, shape: Shape, apply: LinearMap, transposed: LinearMap, matrix: Tensor | None = None) -> None:
        super().__init__(shape)
        self._maps, self._matrix = (apply, transposed), matrix
        self._gram: Tensor | None = None
        self._factors: dict[float, Tensor] = {}  # Cholesky factors by ridge

    def forward(self, x: Tensor) -> Tensor:
        return self._maps[0](x)

    def adjoint(self, v: Tensor) -> Tensor:
        return self._maps[1](v)

    def pinv(self, v: Tensor, ridge: Tensor | float) -> Tensor:
        if self._matrix is None and v.shape[1] * self.image_shape.n > MAX_GRAM_ENTRIES:
            return solve_chebyshev(self.apply_normal, self.adjoint(v), ridge)
        if isinstance(ridge, Tensor):
            factor = self._factorize(v, ridge)
        elif ridge in self._factors:
            factor = self._factors[ridge]
        else:
            factor = self._factors[ridge] = self._factorize(v, ridge)
        whitened = torch.linalg.solve_triangular(factor.T, v, upper=True, left=False)
        return self.adjoint(torch.linalg.solve_triangular(factor, whitened, upper=False, left=False))

    def _factorize(self, v: Tensor, ridge: Tensor | float) -> Tensor:
        identity = torch.eye(v.shape[1], device=v.device)
        if self._gram is None:
            self._gram = self(self.adjoint(identity) if self._matrix is None else self._matrix)
        return torch.linalg.cholesky_ex(self._gram + ridge * identity).L  # `cholesky` would synchronize with the host


class TrainableOperator(Operator):
    """Normalizes its parameters in `bind`. In evaluation mode the result is cached, and has no gradient."""

    _cached: tuple[BoundOperator, ...] = ()  # a tuple, so that it is no submodule

    def bind(self) -> BoundOperator:
        raise NotImplementedError

    def prepare_update(self) -> None:
        """Refresh what the normalization depends on. This runs inside the CUDA graph."""

    def get_current(self) -> BoundOperator:
        if self.training:
            return self.bind()
        if not self._cached:
            with torch.no_grad():
                self._cached = (self.bind(),)
        return self._cached[0]

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._cached = ()
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._cached = ()
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._cached = ()
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cached": ()}

    def forward(self, x: Tensor) -> Tensor:
        return self.get_current()(x)

    def adjoint(self, v: Tensor) -> Tensor:
        return self.get_current().adjoint(v)

    def pinv(self, v: Tensor, ridge: Tensor | float) -> Tensor:
        return self.get_current().pinv(v, ridge)

    def unpack_measurements(self, y: Tensor) -> tuple[Operator, Tensor]:
        return self.get_current(), y


class LearnedMatrix(TrainableOperator):
    """A dense matrix whose rows keep the norms that they have in `initial`."""

    row_norms: Tensor

    def __init__(self, initial: Tensor, shape: Shape) -> None:
        super().__init__(shape)
        self.weight = nn.Parameter(initial.clone())
        self.register_buffer("row_norms", initial.norm(dim=1, keepdim=True))

    @property
    def matrix(self) -> Tensor:
        """A, of shape (m, n)."""
        return functional.normalize(self.weight, dim=1) * self.row_norms

    def bind(self) -> BoundOperator:
        matrix = self.matrix
        return BoundOperator(self.image_shape, lambda x: x @ matrix.T, lambda v: v @ matrix, matrix)


class LearnedPlugin(TrainableOperator):
    """A plugin divided by its spectral norm, which one power iteration per update tracks (Miyato et al., 2018)."""

    singular_vector: Tensor

    def __init__(self, initial: Normalized) -> None:
        super().__init__(initial.image_shape)
        self.raw, self.is_complex = copy.deepcopy(initial.raw), initial.is_complex
        self.register_buffer("singular_vector", initial.singular_vector.clone())
        if plugin := find_plugin(self.raw):
            plugin.unfreeze_parameters()

    @property
    def scale(self) -> float:  # type: ignore[override]
        return float(self.raw(self.singular_vector).detach().norm())

    @torch.no_grad()
    def prepare_update(self) -> None:
        self.singular_vector.copy_(functional.normalize(self.raw.apply_normal(self.singular_vector), dim=1))

    def bind(self) -> BoundOperator:
        raw, norm = self.raw, self.raw(self.singular_vector).norm()
        return BoundOperator(self.image_shape, lambda x: raw(x) / norm, lambda v: raw.adjoint(v) / norm)


def has_own_parameters(operator: Operator) -> bool:
    return bool((plugin := find_plugin(operator)) and plugin.trainable_names)


@torch.no_grad()
def compute_rows(operator: Operator, device: torch.device, max_count: int | None = None) -> Tensor:
    """Return the matrix of `operator`, of shape (m, n), or its first `max_count` rows."""
    m = operator(torch.zeros(1, operator.image_shape.n, device=device)).shape[1]
    identity = torch.eye(min(m, max_count or m), m, device=device)
    return torch.cat([operator.adjoint(rows) for rows in identity.split(256)])


def make_trainable(operator: Operator, device: torch.device) -> TrainableOperator:
    """Return a trainable copy: of a plugin's own parameters if it has any, otherwise of the matrix."""
    if isinstance(operator, Normalized) and has_own_parameters(operator):
        return LearnedPlugin(operator)
    return LearnedMatrix(compute_rows(operator, device), operator.image_shape)


def load_learned_operator(
    weights: Mapping[str, Tensor], shape: Shape, build_initial: Callable[[], Operator]
) -> TrainableOperator | None:
    """Return the frozen operator in a network's `weights`, on the CPU, or None if the network learned none."""
    state = {name.removeprefix("operator."): value for name, value in weights.items() if name.startswith("operator.")}
    if "row_norms" in state:
        operator: TrainableOperator = LearnedMatrix(state["weight"], shape)
    elif "singular_vector" in state:
        operator = make_trainable(build_initial(), torch.device("cpu")).cpu()
    else:
        return None
    operator.load_state_dict(state)
    return operator.eval().requires_grad_(False)

"""Construct a plugin operator reproducibly, and save and restore its state."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from core.config.registry import OPERATORS
from core.measurement.operators.base import Operator, apply_linear_map
from core.measurement.operators.kernel_probe import Kernel, probe_kernel
from core.measurement.operators.physics import Physics, is_physics
from core.utils.errors import InputError
from core.utils.instantiation import has_parameter, instantiate
from core.utils.rng import use_seed
from core.utils.shape import Shape, Size, to_shape

PROBE_COUNT = 8


@contextmanager
def _seed_global_generators() -> Iterator[None]:
    """Temporarily seed Python, NumPy and torch. A plugin's constructor takes no generator, and may use any of them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        with use_seed(0, torch.device("cpu")):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _instantiate_operator(name: str, shape: Shape, rate: float, arguments: dict[str, Any]) -> Operator:
    """Instantiate the plugin. It acts on one square channel, unless it accepts `shape` or is a deepinv physics."""
    target = OPERATORS.load(name)
    available = {"size": shape.height, "rate": rate, "shape": tuple(shape)}
    if is_physics(target) and not (isinstance(target, type) and issubclass(target, Operator)):
        return Physics(instantiate(target, available, arguments), shape)
    if not callable(target):
        raise InputError(f'"{name}" must be a class, a function, or an object with `A` and `A_adjoint`')
    accepts_shape = has_parameter(target, "shape")
    operator = instantiate(target, available, arguments) if accepts_shape else target(shape.height, rate, **arguments)
    if is_physics(operator) and not isinstance(operator, Operator):
        return Physics(operator, shape)
    if not isinstance(operator, Operator):
        raise InputError(f'"{name}" must derive from core.operators.Operator, or have `A` and `A_adjoint`')
    if not accepts_shape and shape.height != shape.width:
        raise InputError(f'"{name}" supports only square images. For {shape}, give its constructor a parameter `shape`')
    operator.image_shape = shape if accepts_shape else shape.plane
    return operator


class PluginOperator(Operator):
    """Wraps the user's operator, `given`. Its `forward` and `adjoint` serve as each other's backward pass."""

    def __init__(self, name: str, size: Size, rate: float, /, **arguments: Any) -> None:
        with _seed_global_generators():
            given = _instantiate_operator(name, to_shape(size), rate, arguments)
            given(torch.zeros(1, given.image_shape.n))  # triggers lazy initialization under the same seed
        super().__init__(given.image_shape, rate)
        self.name, self.given, self.is_complex = name, given, given.is_complex
        self._arguments, self._is_trainable = arguments, False
        self.trainable_names = [name for name, parameter in given.named_parameters() if parameter.requires_grad]
        for base in type(given).__mro__:  # copy class-level tensors to the instance, where `_map_values` finds them
            for attribute, value in vars(base).items():
                if isinstance(value, Tensor):
                    vars(given).setdefault(attribute, value)

    def forward(self, x: Tensor) -> Tensor:
        return self.given(x) if self._is_trainable else apply_linear_map(x, self.given, self.given.adjoint)

    def adjoint(self, v: Tensor) -> Tensor:
        return self.given.adjoint(v) if self._is_trainable else apply_linear_map(v, self.given.adjoint, self.given)

    def unfreeze_parameters(self) -> None:
        """Differentiate through the plugin's own code from now on, so that its parameters receive gradients."""
        self._is_trainable = True
        for name in self.trainable_names:
            self.given.get_parameter(name).requires_grad_()

    def resize(self, shape: Shape) -> Operator | None:
        """Build a convolution again for `shape`, or for the enclosing square if it supports only squares."""
        if self.trainable_names or (kernel := self._probe_kernel()) is None:
            return None
        height, width = (
            -(-max(a, b) // kernel.stride) * kernel.stride for a, b in zip(shape[1:], self.image_shape[1:], strict=True)
        )
        target = OPERATORS.load(self.name)
        if not (is_physics(target) or has_parameter(target, "shape") or isinstance(self.given, Physics)):
            height = width = max(height, width)
        try:
            resized = PluginOperator(self.name, Shape(shape.channels, height, width), self.rate or 1, **self._arguments)
            other = resized._probe_kernel(kernel.radius)
        except Exception:  # it is written for one size only
            return None
        is_same = other is not None and resized.image_shape[1:] == (height, width) and other.matches(kernel)
        return resized.requires_grad_(False) if is_same else None

    def _probe_kernel(self, radius: int | None = None) -> Kernel | None:
        tensors: list[Tensor] = []

        def record_tensor(_: str, value: Any) -> Any:
            tensors.extend([value] if isinstance(value, Tensor) else [])
            return value

        _map_values(self.given, record_tensor)
        if self.is_complex or any(t.numel() >= self.image_shape.pixel_count**2 / 4 for t in tensors):
            return None  # an explicit matrix would not fit in memory at an image's size
        return probe_kernel(self, tensors[0].device if tensors else torch.device("cpu"), radius)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Make `to(device)` also move tensors that are not registered as parameters or buffers."""
        _map_values(self.given, lambda _, value: fn(value) if type(value) is Tensor else value)
        return super()._apply(fn, recurse)

    def get_state(self) -> Mapping[str, np.ndarray]:
        """Return every array and number that the plugin holds, keyed by attribute path."""
        state = {}

        def record_value(path: str, value: Any) -> Any:
            if _is_storable(value):
                state[path] = value.detach().resolve_conj().numpy() if isinstance(value, Tensor) else np.asarray(value)
            return value

        _map_values(self.given, record_value)
        return state

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        def load_value(path: str, value: Any) -> Any:
            if path not in state or not _is_storable(value):
                return value
            if isinstance(value, Tensor):
                tensor = torch.from_numpy(state[path])
                return nn.Parameter(tensor, requires_grad=False) if isinstance(value, nn.Parameter) else tensor
            return state[path] if isinstance(value, np.ndarray) else type(value)(state[path].tolist())

        _map_values(self.given, load_value)

    def compute_response(self) -> np.ndarray:
        """Return the measurements of two fixed noise images, a fingerprint of the operator's matrix."""
        return self(draw_probes(self.image_shape.n)[:2]).numpy()


def find_plugin(operator: Operator) -> PluginOperator | None:
    return next((module for module in operator.modules() if isinstance(module, PluginOperator)), None)


def draw_probes(length: int, seed: int = 0) -> Tensor:
    # Unlike Generator's, RandomState's stream is stable across NumPy releases.
    return torch.from_numpy(np.random.RandomState(seed).normal(size=(PROBE_COUNT, length))).float()


def are_responses_close(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether two responses are equal up to the rounding differences between machines."""
    return a.shape == b.shape and bool(np.abs(a - b).max() <= 1e-5 * np.abs(a).max())


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, complex) or isinstance(value, np.number)


def _is_storable(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout == torch.strided and value.dtype != torch.bfloat16
    return np.asarray(value).dtype.kind in "buifc"


def _map_values(value: Any, fn: Callable[[str, Any], Any], path: str = "", visited: set[int] | None = None) -> Any:
    """Replace each tensor, array, number and list of numbers reachable from `value` by `fn(path, item)`, in place."""
    visited = set() if visited is None else visited
    is_sequence = type(value) in (list, tuple)
    if isinstance(value, Tensor | np.ndarray) or _is_number(value) or (is_sequence and all(map(_is_number, value))):
        return fn(path, value)
    if type(value) is tuple:
        return tuple(_map_values(item, fn, f"{path}/{i}", visited) for i, item in enumerate(value))
    if id(value) in visited or isinstance(value, type | ModuleType | FunctionType):
        return value
    visited.add(id(value))
    container: Any = value if isinstance(value, list | dict) else getattr(value, "__dict__", {})
    for key in range(len(container)) if isinstance(container, list) else list(container):
        container[key] = _map_values(container[key], fn, f"{path}/{key}", visited)
    return value

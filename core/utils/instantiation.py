"""Instantiate a user's class or factory function with the arguments that its signature accepts."""

import inspect
from collections.abc import Callable
from typing import Any


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def instantiate(target: Any, available: dict[str, Any], arguments: dict[str, Any]) -> Any:
    """Call `target` with `arguments` and the `available` values in its signature. An instance is returned as is."""
    if not (isinstance(target, type) or inspect.isroutine(target)):
        return target
    return target(**{name: value for name, value in available.items() if has_parameter(target, name)} | arguments)

"""Ablation studies of unrolled networks. Start from `Study`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ablator.plugins.importing import use_bundled_core

if TYPE_CHECKING:
    # isort: off
    from ablator.api.functions import (
        check, clean, curves, export, export_model, import_results, load, reconstruct, results, show, studies, sync,
    )  # fmt: skip
    from ablator.api.reporting import Published
    from ablator.api.study import Study
    from core.utils.errors import InputError
    # isort: on

__all__ = [
    "InputError", "Published", "Study", "check", "clean", "curves", "export", "export_model",
    "import_results", "load", "reconstruct", "results", "show", "studies", "sync",
]  # fmt: skip
_DEFINING_MODULES = {
    "InputError": "core.utils.errors",
    "Published": "ablator.api.reporting",
    "Study": "ablator.api.study",
}


def __getattr__(name: str) -> Any:
    """Import public names on first use, so that workers and the command line start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'ablator' has no attribute {name!r}")
    with use_bundled_core():
        return getattr(import_module(_DEFINING_MODULES.get(name, "ablator.api.functions")), name)


def __dir__() -> list[str]:
    return __all__

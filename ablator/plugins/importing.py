"""Keep ablator's top-level package `core` apart from a user's module `core`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TypeVar

from ablator.plugins.search_path import pop_modules

ClassT = TypeVar("ClassT", bound=type)

_CORE_INIT_FILE = Path(__file__).parents[2] / "core" / "__init__.py"
_bundled_modules: dict[str, ModuleType] = {}


@contextmanager
def use_bundled_core() -> Iterator[None]:
    """Make `import core` resolve to ablator's package inside the block, and restore the user's afterwards."""
    spec = find_spec("core")
    if spec and spec.origin and Path(spec.origin) == _CORE_INIT_FILE:
        yield
        return
    user_modules = pop_modules(["core"])
    if not _bundled_modules:
        spec = spec_from_file_location("core", _CORE_INIT_FILE)
        assert spec
        _bundled_modules["core"] = module_from_spec(spec)
    sys.modules.update(_bundled_modules)
    try:
        yield
    finally:
        _bundled_modules.update(pop_modules(["core"]))
        sys.modules.update(user_modules)


def wrap_methods_with_bundled_core(cls: ClassT) -> ClassT:
    """Run each public method of `cls` inside `use_bundled_core`, because the methods import lazily."""
    for name, method in list(vars(cls).items()):
        if isinstance(method, FunctionType) and not name.startswith("_"):
            setattr(cls, name, use_bundled_core()(method))
    return cls

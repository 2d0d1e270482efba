"""Import plugin modules afresh from given directories."""

import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import chdir, contextmanager
from importlib import invalidate_caches
from pathlib import Path
from types import ModuleType


def pop_modules(packages: Collection[str]) -> dict[str, ModuleType]:
    """Remove `packages` and their submodules from `sys.modules`, and return them."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}


@contextmanager
def use_plugin_directories(directories: Sequence[Path], source_files: Iterable[Path]) -> Iterator[None]:
    """Import the relative `source_files` afresh from `directories`, and resolve relative paths against the first one.

    Both changes are process-wide, so a task with plugins never shares a process with another task.
    """
    packages = {file.parts[0].removesuffix(".py") for file in source_files}
    shadowed_modules, original_path = pop_modules(packages), sys.path[:]
    sys.path[:0] = map(str, directories)
    invalidate_caches()
    try:
        with chdir(directories[0]):
            yield
    finally:
        sys.path[:] = original_path
        pop_modules(packages)
        sys.modules.update(shadowed_modules)

"""Find and hash the files of the third-party packages that a plugin imports."""

import ast
import hashlib
import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from importlib import invalidate_caches
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from importlib.util import find_spec
from pathlib import Path

from ablator.plugins import source_hash
from ablator.plugins.source_discovery import RESERVED_MODULES, find_module_file
from ablator.schema.hashing import compute_digest


def locate_package(package: str) -> list[Path]:
    """Return the directories, or the single file, from which a new process would import an unreserved `package`."""
    if package in RESERVED_MODULES or package == "__main__":
        return []
    invalidate_caches()
    search_path = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *sys.path]
    with suppress(ImportError, ValueError):
        spec = PathFinder.find_spec(package, search_path)
        if not (spec and spec.origin):  # an editable install has its own finder
            spec = find_spec(package) or spec
        if spec:
            return [Path(root).absolute() for root in spec.submodule_search_locations or filter(None, [spec.origin])]
    return []


def find_package_files(imports: Iterable[Sequence[str]]) -> dict[str, dict[str, Path]]:
    """Return the files that `imports` transitively depend on, by package and by path relative to that package.

    All files of an installed package count. Of an editable package, only the imported modules do.
    """
    files: dict[str, dict[str, Path]] = defaultdict(dict)
    visited_files, visited_roots = set[Path](), set[Path]()
    pending, locate = list(imports), cache(locate_package)
    while pending:
        package, *submodule = pending.pop()
        for root in () if package in _list_ablator_dependencies() else locate(package):
            if root not in visited_roots and _is_installed(root):
                paths = (path for path in root.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
                files[package] |= {path.relative_to(root).as_posix(): path for path in paths}
            visited_roots.add(root)
            modules = (_find_module(root, submodule[:end]) for end in range(len(submodule) + 1))
            for path in set(filter(None, modules)) - visited_files:
                visited_files.add(path)
                files[package][path.relative_to(root).as_posix()] = path
                pending += _list_imports(path, root, package)
    return files


def hash_package(files: dict[str, Path]) -> str:
    """Hash a package's `files`. Comments and formatting do not count in the modules of an editable package."""
    trees = {name: None if _is_installed(path) else _parse_module(path) for name, path in files.items()}
    return compute_digest(
        {name: source_hash.serialize_ast(tree) if tree else hash_file(files[name]) for name, tree in trees.items()}
    )


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _list_imports(path: Path, root: Path, package: str) -> list[list[str]]:
    if not (tree := _parse_module(path)):
        return []
    parent = [package, *path.relative_to(root).parts[:-1]]
    imports = list(filter(None, source_hash.iter_imports(tree, parent)))
    if _is_installed(path):  # its guarded and lazy imports of other packages are optional extras
        top_level = ast.Module([node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)], [])
        internal = [parts for parts in imports if parts[0] == package]
        return [*internal, *filter(None, source_hash.iter_imports(top_level, parent))]
    if source_hash.has_dynamic_import(tree) and root.is_dir():
        imports += [[package, *module.relative_to(root).with_suffix("").parts] for module in root.rglob("*.py")]
    return imports


def _parse_module(path: Path) -> ast.Module | None:
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(path.read_bytes()) if path.suffix == ".py" else None
    return None


def _find_module(root: Path, parts: Sequence[str]) -> Path | None:
    if root.is_file():
        return root
    extensions = (Path(f"{root.joinpath(*parts)}{suffix}") for suffix in EXTENSION_SUFFIXES)
    path = find_module_file(root, parts) or next(filter(Path.is_file, extensions), None)
    return path if path and path.is_relative_to(root) else None


@cache
def _list_ablator_dependencies() -> set[str]:
    """Return the top-level modules of ablator's transitive dependencies, whose upgrades must not change run ids."""
    from importlib import metadata  # slow to import

    def normalize_name(requirement: str) -> str:
        return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()

    required = ["unrolled-ablator"]
    for name in required:
        with suppress(metadata.PackageNotFoundError):
            requirements = (line for line in metadata.requires(name) or () if "extra ==" not in line)
            required += set(map(normalize_name, requirements)) - set(required)
    distributions = metadata.packages_distributions()
    return {module for module, names in distributions.items() if set(map(normalize_name, names)) <= set(required)}

"""Static analysis of a plugin "module:Name": find its source files, imports and data files without running it."""

import ast
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.util import decode_source
from pathlib import Path
from typing import NamedTuple

from ablator.plugins import source_hash
from ablator.schema.hashing import compute_digest
from core.utils.errors import InputError, format_unknown_choice

RESERVED_MODULES = {*sys.stdlib_module_names, "ablator", "core", "numpy", "scipy", "torch"}
# These packages read files only through functions whose names match _READER_PATTERN.
_KNOWN_PACKAGES = {
    "__future__", "abc", "collections", "copy", "core", "dataclasses", "enum", "functools", "itertools", "logging",
    "math", "numpy", "operator", "os", "pathlib", "random", "sys", "time", "torch", "typing", "warnings",
}  # fmt: skip
_READER_PATTERN = re.compile("open|load|read|file|txt|memmap", re.IGNORECASE)


class PluginSource(NamedTuple):
    plugin: str  # "module:Name"
    directory: Path
    texts: dict[str, str]  # of its module and the local modules that it imports, by path relative to `directory`
    code_hash: str  # of the reachable statements
    named_files: list[str]  # data files that a string literal names. They count even if only training opens them
    external_imports: list[list[str]]  # dotted names, in parts
    may_read_files: bool  # if False, `plan` need not import torch to trace it


def analyze_plugin(plugin: str, search_directories: Sequence[Path]) -> PluginSource:
    """Analyze `plugin` in the first of `search_directories` that contains its module."""
    module, _, name = plugin.partition(":")
    parts = module.split(".")
    if parts[0] in RESERVED_MODULES:
        raise InputError(f'"{plugin}": Python already has a module named {parts[0]}; rename yours')
    directory = next((path.absolute() for path in search_directories if find_module_file(path, parts)), None)
    if directory is None:
        raise InputError(f'"{plugin}": there is no {"/".join(parts)}.py in {search_directories[0]}')
    texts = _read_local_modules(plugin, directory)
    bodies = source_hash.find_reachable_statements(name, texts)
    tree = ast.Module([statement for body in bodies.values() for statement in body], [])
    literals = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    parents = {(directory / path).parent for path in texts} | {directory}
    paths = [str(parent / text) for parent in parents for text in literals if Path(text).suffix not in ("", ".py")]
    named_files = sorted(filter(os.path.isfile, paths))  # unlike Path.is_file, it accepts any string
    imports = _list_external_imports(directory, bodies, literals)
    identifiers = " ".join(word for statement in tree.body for word in source_hash.iter_identifiers(statement))
    may_read = bool({parts[0] for parts in imports} - _KNOWN_PACKAGES or _READER_PATTERN.search(identifiers))
    code_hash = compute_digest([plugin, source_hash.serialize_ast(bodies)])
    return PluginSource(plugin, directory, texts, code_hash, named_files, imports, may_read)


def find_module_file(directory: Path, parts: Sequence[str]) -> Path | None:
    stem = directory.joinpath(*parts)
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


def _read_local_modules(plugin: str, directory: Path) -> dict[str, str]:
    """Read the module of `plugin` and, transitively, the modules in `directory` that it imports."""
    module, _, name = plugin.partition(":")
    texts: dict[str, str] = {}
    pending = [module.split(".")]
    while pending:
        parts = pending.pop()
        for path in filter(None, (find_module_file(directory, parts[:end]) for end in range(1, len(parts) + 1))):
            if (relative := path.relative_to(directory)).as_posix() in texts:
                continue
            try:
                text = texts[relative.as_posix()] = decode_source(path.read_bytes())
                tree = ast.parse(text, path.name)
            except (SyntaxError, ValueError) as error:
                raise InputError(f'"{plugin}": {path} is not valid Python: {error}') from None
            imports = source_hash.iter_imports(tree, relative.parts[:-1])
            pending += [imported for imported in imports if imported and imported[0] not in RESERVED_MODULES]
            names = set(_iter_bound_names(tree))
            if path == find_module_file(directory, module.split(".")) and not {name, "*"} & names:
                raise InputError(f"{path}: {format_unknown_choice('class', name, names)}")
    return texts


def _list_external_imports(directory: Path, bodies: dict[str, list[ast.stmt]], literals: set[str]) -> list[list[str]]:
    imports: list[list[str]] = []
    for path, body in bodies.items():
        imports += source_hash.iter_imports(tree := ast.Module(body, []), Path(path).parts[:-1])
        if source_hash.has_dynamic_import(tree):
            imports += [literal.split(".") for literal in literals if re.fullmatch(r"\w+(\.\w+)*", literal)]
    local = {part for path in bodies for part in Path(path).parts[:-1][:1]}
    return sorted(parts for parts in imports if parts[0] not in local and not find_module_file(directory, parts[:1]))


def _iter_bound_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id

"""Expand the key `data`, which is a file, a directory or a glob pattern, with an optional "#array" suffix."""

import glob
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from core.data.readers.arrays import split_array_path
from core.utils.errors import InputError

DataFile = tuple[Path, tuple[str, ...]]  # a file, and the directory names between the data root and that file


def _split_pattern(data: Path | str) -> tuple[Path, tuple[str, ...]]:
    """Return the data root and the components of the pattern below it. An existing path is never a pattern."""
    path = split_array_path(data)[0]
    root = next((ancestor for ancestor in (path, *path.parents) if ancestor.exists()), path)
    pattern = path.parts[len(root.parts) :]
    return (root, pattern) if any(glob.escape(part) != part for part in pattern) else (path, ())


def get_data_root(data: Path | str) -> Path:
    """Return the file or directory that `data` names, or the directory in which its pattern starts."""
    return _split_pattern(data)[0]


def expand_data_path(data: Path | str) -> list[DataFile]:
    """List the files of `data` in name order, without hidden ones. Directories are searched recursively."""
    root, pattern = _split_pattern(data)
    if not root.exists():
        raise InputError(f"no such file or directory: {root}")
    if not pattern:
        return list(_walk_directory(root, (), set())) if root.is_dir() else [(root, ())]
    matches = glob.glob("/".join(pattern), root_dir=root, recursive=True)  # noqa: PTH207 (Path.glob has hidden files)
    visited: set[Path] = set()
    files: list[DataFile] = []
    for parts in sorted(Path(match).parts for match in matches if "__MACOSX" not in match):
        path = root.joinpath(*parts)
        files += _walk_directory(path, parts, visited) if path.is_dir() else [(path, parts[:-1])]
    if not files:
        raise InputError(f"no file matches {root.joinpath(*pattern)}")
    return list(dict.fromkeys(files))


def _walk_directory(path: Path, parents: tuple[str, ...], visited: set[Path]) -> Iterator[DataFile]:
    if path.resolve() in visited:  # symbolic links can form a cycle
        return
    visited.add(path.resolve())
    for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
        if not entry.name.startswith(".") and entry.name != "__MACOSX":
            child = path / entry.name
            yield from _walk_directory(child, (*parents, entry.name), visited) if entry.is_dir() else [(child, parents)]


def is_part_of_data(path: Path, data: Path | str) -> bool:
    """Return whether `path`, which need not exist, is a file of `data` or lies in one of its directories."""
    root, pattern = _split_pattern(data)
    path, root = path.resolve(), root.resolve()
    return path.is_relative_to(root) and _matches_prefix(path.relative_to(root).parts, pattern)


def _matches_prefix(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not (pattern and parts):
        return not pattern
    if pattern[0] == "**":
        return _matches_prefix(parts, pattern[1:]) or _matches_prefix(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _matches_prefix(parts[1:], pattern[1:])

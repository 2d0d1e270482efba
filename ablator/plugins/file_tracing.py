"""Trace the files that plugin code reads. Importing this module installs an audit hook, which cannot be removed."""

import ast
import builtins
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path, PurePath
from types import CodeType, FrameType
from typing import Any

from ablator.storage.atomic_files import get_file_stamp

# These take a path without reading the file.
_NON_READERS = {*os.path.__all__, "Path", "access", "format", "fspath", "info", "print", "stat", "str", "warn"}
_RECORDER_NAME = "_ablator_record_argument"
_read_paths: set[str] = set()
_written_paths: set[str] = set()
_argument_stamps: dict[str, str | None] = {}  # of each file whose path was an argument, at that time


def _normalize_path(path: str | bytes | os.PathLike[Any]) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100 (collapses ".." without following symlinks)


def _record_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
        (_written_paths if arguments[2] & os.O_ACCMODE else _read_paths).add(_normalize_path(arguments[0]))


sys.addaudithook(_record_open)


def _record_argument(value: Any) -> Any:
    for item in value[:1000] if type(value) in (list, tuple) else [value]:
        if issubclass(type(item), str | bytes | PurePath) and os.path.isfile(item):  # noqa: PTH113 (never raises)
            _argument_stamps.setdefault(path := _normalize_path(item), get_file_stamp(Path(path)))
    return value


class _InstrumentingLoader(SourceFileLoader):
    """Compiles a module so that each argument of each call passes through `_record_argument`."""

    def get_code(self, fullname: str) -> CodeType:
        def wrap_argument(value: ast.expr) -> ast.expr:
            if isinstance(value, ast.Starred):
                return ast.Starred(wrap_argument(value.value), ast.Load())
            return ast.copy_location(ast.Call(ast.Name(_RECORDER_NAME, ast.Load()), [value], []), value)

        tree = ast.parse(self.get_data(self.path), self.path)
        for call in [node for node in ast.walk(tree) if isinstance(node, ast.Call)]:
            if getattr(call.func, "attr", getattr(call.func, "id", None)) not in _NON_READERS:
                call.args = list(map(wrap_argument, call.args))
                for keyword in call.keywords:
                    keyword.value = wrap_argument(keyword.value)
        return compile(ast.fix_missing_locations(tree), self.path, "exec", dont_inherit=True)


@cache
def _is_reader_name(qualified_name: str) -> bool:
    return bool(re.match(r"(\w*File|Dataset)\.__init__$|_?(im)?(open|load|read)", qualified_name))


def _record_call(frame: FrameType, event: str, _: object) -> None:
    if event == "call" and _is_reader_name(frame.f_code.co_qualname):
        _record_argument(list(frame.f_locals.values()))


@contextmanager
def trace_reads(source_files: set[Path]) -> Iterator[set[str]]:
    """Yield a set that holds, after the block, the paths that were opened for reading.

    The audit hook misses files that a C library opens, so paths also count when they are arguments: of any call in
    `source_files`, or elsewhere of a function that is named like a reader.
    """

    class InstrumentingFinder:
        @staticmethod
        def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path)
            if not (spec and spec.origin and Path(spec.origin) in source_files):
                return None
            spec.loader = _InstrumentingLoader(name, spec.origin)
            return spec

    setattr(builtins, _RECORDER_NAME, _record_argument)
    for records in (_read_paths, _written_paths, _argument_stamps):
        records.clear()
    paths: set[str] = set()
    sys.meta_path.insert(0, InstrumentingFinder)
    sys.setprofile(_record_call)
    try:
        yield paths
    finally:
        sys.setprofile(None)
        sys.meta_path.remove(InstrumentingFinder)
    # An argument whose file was written, such as a log, is an output.
    unchanged = {path for path, stamp in _argument_stamps.items() if get_file_stamp(Path(path)) == stamp}
    paths |= _read_paths | (unchanged - _written_paths)

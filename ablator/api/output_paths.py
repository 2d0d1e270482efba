"""Protection against a mistyped `--out` that would overwrite an input, or a file which cannot be regenerated."""

import os
import tomllib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from ablator.api.redaction import find_setting_strings
from ablator.storage.atomic_files import get_file_stamp, read_json
from ablator.storage.workspace import Workspace
from core.utils.errors import InputError

EXPORT_HEADER = "ablator export"
_PROTECTED_SUFFIXES = {".toml": "a grid", ".py": "a program", ".db": "a database"}


def is_export_file(path: Path) -> bool:
    with path.open("rb") as file:
        return EXPORT_HEADER.encode() in file.read(64)


def check_overwritable(workspace: Workspace, path: Path) -> None:
    if description := _describe_protected_path(workspace, path) or _describe_input(workspace, path):
        raise InputError(f"--out {path} is {description}; choose another path")


def _describe_protected_path(workspace: Workspace, path: Path) -> str | None:
    if path.resolve() == workspace.db:
        return "the database"
    if not path.is_file():
        return "a directory" if path.is_dir() else None
    if path.resolve().is_relative_to(workspace.jobs):
        return "inside jobs/"
    if is_export_file(path):
        return "an export"
    with path.open("rb") as file:
        head = file.read(2**20)
    with suppress(ValueError):
        if tomllib.loads(head.decode("utf-8-sig")):
            return "a grid"
    return "a database" if head.startswith(b"SQLite format 3") else _PROTECTED_SUFFIXES.get(path.suffix.lower())


def _describe_input(workspace: Workspace, path: Path) -> str | None:
    """Describe `path` if a study reads it, or would read it as one more image of its `data` once it exists."""
    from core.data import readers  # NumPy and Pillow are slow to import
    from core.data.file_patterns import is_part_of_data

    is_image = readers.is_readable(path)
    if not (is_image or path.is_file()):
        return None
    stamps = tuple((file, get_file_stamp(file)) for file in workspace.studies.glob("*.json"))
    for key, value in _read_setting_strings(stamps):
        source = workspace.root / value
        if key != "data":
            if os.path.realpath(path) in (os.path.realpath(source), os.path.realpath(str(source).partition("#")[0])):
                return f"an input of a study, {key} = {value}"
        elif is_image and is_part_of_data(path, source):
            return f"a file that lies among the images of data = {value}"
    # A study of another workspace may read it.
    return "an image that ablator did not write" if is_image and _is_foreign_image(path) else None


@lru_cache(1)
def _read_setting_strings(stamps: tuple[tuple[Path, str | None], ...]) -> list[tuple[str, str]]:
    return sorted({item for file, _ in stamps for item in find_setting_strings(read_json(file))})


def _is_foreign_image(path: Path) -> bool:
    """Of the formats that `data` accepts, ablator writes only .npy arrays and Matplotlib's PNG files."""
    if not path.is_file() or path.suffix.lower() == ".npy":
        return False
    with path.open("rb") as file:
        return bool(head := file.read(256)) and b"Software\0Matplotlib" not in head

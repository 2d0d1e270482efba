"""Atomic writes, and reads that tolerate missing or truncated files and stale NFS handles."""

import errno
import json
import os
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import IO, Any, ParamSpec, TypeVar

from core.utils.errors import name_file_in_write_errors

RETRY_DELAYS_SECONDS = (0.02, 0.1, 0.5, 2)

P = ParamSpec("P")
R = TypeVar("R")


def retry_on_stale_handle(function: Callable[P, R]) -> Callable[P, R]:
    """Retry `function` on ESTALE, which NFS raises when another node has replaced the file."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        for delay in RETRY_DELAYS_SECONDS:
            try:
                return function(*args, **kwargs)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
            time.sleep(delay)
        return function(*args, **kwargs)

    return wrapper


@contextmanager
def open_atomic(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Write to a temporary file, fsync it if `durable`, and rename it to `path`.

    The parent directory is not created, so that a job cannot recreate a workspace that was moved.
    """
    temporary = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.tmp")  # at most 255 bytes, as `path` is
    try:
        with name_file_in_write_errors(path), temporary.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def open_user_output(path: Path) -> Iterator[IO[bytes]]:
    """Open a user-specified output path atomically. Symlinks, devices and pipes are written through, not replaced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    is_stream = path.exists() and not path.is_file()
    with name_file_in_write_errors(path), path.open("wb") if is_stream else open_atomic(path.resolve()) as file:
        yield file


@retry_on_stale_handle
def write_json(path: Path, content: Any, durable: bool = True) -> None:
    with open_atomic(path, durable) as file:
        file.write(json.dumps(content).encode() + b"\n")


@retry_on_stale_handle
def write_files(directory: Path, contents: dict[str, bytes]) -> None:
    """Write `contents` ({relative path: bytes}) under `directory`, skipping files that are already identical."""
    for name, content in contents.items():
        if not (path := directory / name).exists() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open_atomic(path) as file:
                file.write(content)


@retry_on_stale_handle
def read_json(path: Path) -> Any:
    """Return the parsed content, or None if the file is missing or is not valid JSON."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


@retry_on_stale_handle
def get_file_stamp(path: Path) -> str | None:
    """Return a string that changes whenever the file does. ctime detects an edit that restores the mtime."""
    try:
        stat = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


@retry_on_stale_handle
def read_tail(path: Path, max_bytes: int = 16_384) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - max_bytes))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""


@retry_on_stale_handle
def is_intact(path: Path, verify_checksums: bool = True) -> bool:
    """Return whether an .npz, .npy or .safetensors file is complete. `verify_checksums` applies to .npz only."""
    try:
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return not (verify_checksums and archive.testzip())
        if path.suffix == ".npy":
            import numpy as np

            return np.load(path, mmap_mode="r") is not None
        import safetensors

        try:
            return safetensors.deserialize(path.read_bytes()) is not None  # `safe_open` needs a UTF-8 path
        except safetensors.SafetensorError:
            return False
    except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError):
        return False

"""A task's log.txt. It receives what the task's thread prints, so tasks that share a process keep separate logs."""

import io
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO, cast

from ablator.schema.records import get_timestamp
from ablator.storage.atomic_files import read_tail


class _ThreadOutput(threading.local):
    """A proxy for the current thread's log. Outside a task it is stderr, which the pool copies to the logs."""

    stream: TextIO = sys.stderr

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


_output = _ThreadOutput()


def write_log_line(message: str) -> None:
    with suppress(OSError):  # a full disk must not end a training that may still be saved
        _output.write(f"{get_timestamp()[:19]}Z {message}\n")


@contextmanager
def open_run_log(path: Path) -> Iterator[None]:
    """Open `path` for appending, and route this thread's sys.stdout and sys.stderr to it inside the block."""
    sys.stdout = sys.stderr = cast(TextIO, _output)
    stream = io.TextIOWrapper(path.open("ab", buffering=0), "utf-8", "backslashreplace", write_through=True)
    with suppress(OSError):
        if read_tail(path, 1) not in ("", "\n"):  # the previous attempt was killed in mid-line
            stream.write("\n")
    _output.stream = stream
    try:
        yield
    finally:
        del _output.stream
        with suppress(OSError):  # NFS reports a full disk on close
            stream.close()

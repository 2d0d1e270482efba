"""Call functions in a subprocess, so that `plan` itself neither imports torch nor runs plugin code."""

import json
import os
import pkgutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from core.utils.errors import InputError


class SubprocessExitError(InputError):
    """The subprocess ended during a call."""


class SubprocessClient:
    """Starts the subprocess at the first call, and kills it on exit."""

    _process: "subprocess.Popen[str] | None" = None

    def __call__(self, function: str, *arguments: Any) -> Any:
        """Call `function`, given as "module:name" relative to `ablator`. Arguments and result travel as JSON."""
        self._process = process = self._process or subprocess.Popen(
            [sys.executable, "-B", "-m", __name__],
            cwd=Path(__file__).parents[2],  # first on sys.path, ahead of any other package named core
            env=os.environ | {"PYTHONSAFEPATH": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert process.stdin and process.stdout
        print(json.dumps([function, arguments]), file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            status = process.wait()
            self.__exit__()
            raise SubprocessExitError(f"the subprocess that runs {function} for `plan` ended with status {status}")
        result, error = json.loads(line)
        if error:
            raise InputError(error)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()


def call_in_process(function: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(f"ablator.{function}")(*arguments)


def _serve_requests() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # a plugin's output must not corrupt the replies
    for line in sys.stdin:
        function, arguments = json.loads(line)
        try:
            reply = [call_in_process(function, *arguments), None]
        except (InputError, OSError) as error:
            reply = [None, str(error)]
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve_requests()

import os
import signal
from contextlib import contextmanager, suppress

import pytest
from helpers import REPOSITORY, get_worker_pid


@pytest.fixture(autouse=True)
def prepend_python_path(monkeypatch):
    """Fork the workers of commands and jobs from the fork server. Return a function that extends that PYTHONPATH."""
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / "tests/fork_proxy"), prepend=os.pathsep)
    return lambda directory: f"{directory}{os.pathsep}{os.environ['PYTHONPATH']}"


@pytest.fixture
def unforked_workers(monkeypatch):
    """Make commands and jobs start their workers as they do in production."""
    monkeypatch.delenv("FORK_SERVER_ADDRESS", raising=False)


@pytest.fixture
def suspend_run():
    """Return a context in which the process group of `ablator run` is stopped, and so are its forked workers."""

    @contextmanager
    def suspend(study, process):
        os.killpg(process.pid, signal.SIGSTOP)
        pids = [-process.pid]
        try:
            for run_id in study.workspace.scan_task_ids():
                with suppress(FileNotFoundError):
                    pids.append(get_worker_pid(study, run_id))
                    os.kill(pids[-1], signal.SIGSTOP)
            yield
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)

    return suspend

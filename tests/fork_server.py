"""Starts the child processes of in-process commands from a fork server that has already imported torch.

Importing torch is most of a tiny run's time. A child still imports ablator afresh, from its own working directory.
Commands that run in their own process, including SLURM jobs, start their children as they do in production, unless
the directory fork_proxy is on their PYTHONPATH.
"""

import atexit
import json
import multiprocessing.connection
import multiprocessing.forkserver
import multiprocessing.util
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "safetensors.torch", "pydantic.main", "scipy.sparse", "psutil"])

_lock = threading.Lock()  # multiprocessing's polling for an exit status is not thread-safe


def _run_python(arguments, directory, environment, blocked_signals, streams):
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked_signals)
    for descriptor, stream in enumerate(streams):
        os.dup2(stream.fileno(), descriptor)
        stream.close()
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (open(descriptor, "w", 1, closefd=False) for descriptor in (1, 2))  # noqa: SIM115
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    added = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    libraries = [path for path in sys.path if path.startswith((sys.prefix, sys.base_prefix))]
    sys.path[:] = [str(directory), *added, *libraries]
    sys.dont_write_bytecode = "-B" in arguments
    sys.argv = arguments[arguments.index("-c" if "-c" in arguments else "-m") + 1 :]
    if "-c" in arguments:
        exec(sys.argv[0], {})
    else:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


class ForkedProcess:
    """The part of `subprocess.Popen` that ablator uses for `python -m` and `python -c` with text pipes."""

    def __init__(self, arguments, cwd, env, stderr=None, **_pipes):
        child_input, parent_input = CONTEXT.Pipe(duplex=False)
        parent_output, child_output = CONTEXT.Pipe(duplex=False)
        child_errors = multiprocessing.connection.Connection(os.dup(stderr.fileno() if stderr else 2))
        streams = child_input, child_output, child_errors
        blocked_signals = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        self._process = CONTEXT.Process(target=_run_python, args=(arguments, cwd, env, blocked_signals, streams))
        with _lock:
            self._process.start()
        self.stdin, self.stdout = (
            os.fdopen(os.dup(parent_input.fileno()), "w"),
            os.fdopen(os.dup(parent_output.fileno())),
        )
        for connection in (*streams, parent_input, parent_output):
            connection.close()

    def poll(self):
        with _lock:
            return self._process.exitcode

    def wait(self):
        multiprocessing.connection.wait([self._process.sentinel])
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.stdout, self.stdin:
            self.wait()


def _serve_proxy(proxy):
    """Run the program of one proxy, forward the signals that it sends, and reply with the exit code."""
    request, descriptors, *_ = socket.recv_fds(proxy, 2**20, 3)
    streams = list(map(multiprocessing.connection.Connection, descriptors))
    process = CONTEXT.Process(target=_run_python, args=(*json.loads(request), streams))
    with _lock:
        process.start()
    for stream in streams:
        stream.close()
    while process.sentinel not in multiprocessing.connection.wait([process.sentinel, proxy]):
        message = proxy.recv(1)  # empty if the proxy was killed
        with suppress(ProcessLookupError):
            os.kill(process.pid, message[0] if message else signal.SIGKILL)
        if not message:
            multiprocessing.connection.wait([process.sentinel])
    with _lock:
        exit_code = process.exitcode
    with proxy, suppress(ConnectionError):
        proxy.send(str(exit_code).encode())
        while proxy.recv(1):  # closing with a signal unread would reset the connection before the proxy has the code
            pass


def _accept_proxies(listener):
    with listener, suppress(OSError):  # `accept` fails once the listener is shut down
        while True:
            threading.Thread(target=_serve_proxy, args=(listener.accept()[0],), daemon=True).start()


def install(monkeypatch):
    multiprocessing.forkserver.ensure_running()  # now, while no signal is blocked and no variable is patched
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address := f"{multiprocessing.util.get_temp_dir()}/proxies")  # private, and removed at exit
    listener.listen()
    (thread := threading.Thread(target=_accept_proxies, args=(listener,), daemon=True)).start()
    atexit.register(lambda: listener.shutdown(socket.SHUT_RDWR) or thread.join())
    monkeypatch.setenv("FORK_SERVER_ADDRESS", address)
    for module in ("ablator.execution.worker_process", "ablator.plugins.subprocess_rpc"):
        monkeypatch.setattr(f"{module}.subprocess", SimpleNamespace(Popen=ForkedProcess, PIPE=subprocess.PIPE))

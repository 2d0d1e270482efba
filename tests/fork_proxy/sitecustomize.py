"""With this directory on PYTHONPATH, a child process that would import torch runs in the fork server instead.

The process itself stays as a proxy. It forwards signals and exits as the forked process does, which is killed if
the proxy is. SIGSTOP, memory accounting and the parent's pid are not forwarded.
"""

import os
import sys

PROGRAMS = "ablator.worker", "ablator.diagnostics", "ablator.plugins.subprocess_rpc", "import json, torch"


def run_as_proxy(address):
    import json
    import signal
    import socket

    forwarded = signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, forwarded)
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    request = sys.orig_argv, os.getcwd(), dict(os.environ), list(blocked)  # noqa: PTH109
    socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2])
    for number in forwarded:
        signal.signal(number, lambda number, _frame: server.send(bytes([number])))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, forwarded)
    exit_code = int(server.recv(16) or 1)
    if exit_code < 0:
        if -exit_code in forwarded:
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


if "FORK_SERVER_ADDRESS" in os.environ and any(program in " ".join(sys.orig_argv) for program in PROGRAMS):
    run_as_proxy(os.environ["FORK_SERVER_ADDRESS"])

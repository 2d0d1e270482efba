"""The worker's side of `ablator.execution.protocol`, which needs `main`, `Slot` and `Workspace` in this module."""

import faulthandler
import json
import os
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import SimpleQueue

from ablator.execution.protocol import AttemptEnd, Reply, Slot, TaskRequest, encode_reply
from ablator.execution.signals import STOP_SIGNALS
from ablator.storage.workspace import Workspace
from ablator.worker.run_log import open_run_log


def main(workspace: Workspace, slot: Slot) -> None:
    """Run each requested task until stdin closes. If `slot` shares this process, interleave them in threads."""
    stop_requests: list[None] = []  # not an Event, whose lock would deadlock if a second signal interrupts the handler
    for signal_number in STOP_SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, lambda *_: stop_requests.append(None))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    faulthandler.enable()
    reply_descriptor = os.dup(1)
    os.dup2(2, 1)  # so that output of native code cannot corrupt the replies
    requests: SimpleQueue[TaskRequest | None] = SimpleQueue()

    def read_requests() -> None:
        for line in open(0, closefd=False):  # noqa: SIM115
            requests.put(TaskRequest(*json.loads(line)))
        stop_requests.append(None)  # the pool has closed the pipe, or died
        requests.put(None)

    def run_task(request: TaskRequest) -> None:
        def send(reply: Reply) -> None:
            with suppress(BrokenPipeError):
                os.write(reply_descriptor, encode_reply(request.task_id, reply))

        with ExitStack() as stack:
            try:
                stack.enter_context(open_run_log(workspace.get_run(request.task_id).log_file))
                import torch

                from ablator.worker.task import Task
                from core.utils.interleaving import interleave

                if slot.process_index is not None:
                    stack.enter_context(interleave(torch.device(slot.device)))
                end = AttemptEnd(Task(workspace, request, slot, send, lambda: bool(stop_requests)).run())
            except Exception as error:
                end = AttemptEnd.from_exception(error)
                with suppress(OSError):
                    traceback.print_exc()
        send(end)

    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(workspace.setup_cache / "inductor"))
    threading.Thread(target=read_requests, daemon=True).start()
    with ThreadPoolExecutor(slot.workers_per_gpu) as executor:
        while request := requests.get():
            if slot.process_index is not None:
                executor.submit(run_task, request)
            else:
                run_task(request)

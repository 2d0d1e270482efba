"""The main program of every SLURM job. It calls the entry point that was passed to `JobArray.submit`."""

import os
import pkgutil
import signal

from ablator.execution.signals import STOP_SIGNALS, job_signals

if __name__ == "__main__":
    # The handlers precede the slow imports, because the time-limit warning would otherwise kill the job.
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda number, _frame: job_signals.append(number))
    from ablator.execution.slurm.failure_causes import JOB_STARTED
    from ablator.storage.atomic_files import read_json
    from ablator.storage.workspace import Workspace

    print(JOB_STARTED, flush=True)
    entry_point, arguments = read_json(Workspace.locate_from_job()[1].calls_file)
    pkgutil.resolve_name(entry_point)(*arguments[int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))])

"""Time a run that has a thread on every core, alone and beside one busy process per core.

A fair share is twice the time alone. The rows compare OpenMP's default wait policy with that of ablator's workers.

    python benchmarks/busy_cores.py
"""

import os
import subprocess
import sys
import time

import loky

from ablator.execution.protocol import Slot

UPDATE_COUNT = 10
CORE_COUNT = loky.cpu_count(only_physical_cores=True)


def print_update_times() -> None:
    import torch

    from core.config.settings import Settings
    from core.training import timing

    settings = Settings(steps=4, layers=3, channels=32, size=32, rate=0.4, batch_size=8)
    update = timing.build_trainer_update(settings, timing.build_random_problem(settings, torch.device("cpu")))
    for _ in range(3):
        update()
    for name, process_count in (("alone", 0), ("busy", CORE_COUNT)):
        processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(process_count)]
        try:
            start, start_cpu = time.perf_counter(), time.process_time()
            for _ in range(UPDATE_COUNT):
                update()
            seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - start_cpu
        finally:
            for process in processes:
                process.kill()
                process.wait()
        print(f"  {name}: {seconds / UPDATE_COUNT:.3f} s per update, {cpu_seconds / UPDATE_COUNT:.3f} s of CPU")


def main() -> None:
    variables = "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"
    for name in variables:
        os.environ.pop(name, None)
    worker_env = Slot("cpu", CORE_COUNT, 0).build_environment()
    default_env = {name: value for name, value in worker_env.items() if name not in variables}
    for name, env in (("OpenMP's default", default_env), ("ablator's workers", worker_env)):
        print(f"{name}, {CORE_COUNT} threads", flush=True)
        subprocess.run([sys.executable, __file__, "--child"], env=env, check=True)


if __name__ == "__main__":
    print_update_times() if "--child" in sys.argv else main()

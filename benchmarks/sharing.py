"""Measure the throughput of small runs in `ablator run`, by runs per GPU, against a plain eager loop.

    python benchmarks/sharing.py [--device cuda] [--runs 96] [--sharers 12 1]

The time of `ablator run` includes startup, the backend probe, pretraining, validation and scoring.
That of the plain loop includes only its updates.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from update import PAPER, SHAPES, measure_isolated

from ablator.execution.slots import MAX_RUNS_PER_GPU
from core.config.settings import Settings
from core.training.eager_baseline import build_eager_update


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--runs", type=int, default=96)
    parser.add_argument("--sharers", type=int, nargs="+", default=[MAX_RUNS_PER_GPU[True]])
    options = parser.parse_args()
    keys = PAPER | SHAPES["small"] | {"updates": 1000}
    update_seconds, _ = measure_isolated(build_eager_update, Settings(**keys), options.device, torch.get_num_threads())
    eager_throughput = 3600 / keys["updates"] / update_seconds
    print(f"plain loop: {eager_throughput:,.0f} runs per hour")
    lines = [f"{key} = {value}" for key, value in (keys | {"seed": [*range(options.runs)]}).items()]
    for runs_per_gpu in options.sharers if options.device == "cuda" else [1]:
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "grid.toml").write_text("\n".join(["[grid]", *lines]))
            env, ablator = os.environ | {"ABLATOR_RUNS_PER_GPU": str(runs_per_gpu)}, [sys.executable, "-m", "ablator"]
            subprocess.run([*ablator, "plan", "grid.toml"], cwd=directory, check=True, stdout=subprocess.DEVNULL)
            start_time = time.perf_counter()
            command = [*ablator, "run", "--device", options.device]
            process = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
            throughput = 3600 * options.runs / (time.perf_counter() - start_time)
        if process.returncode:
            sys.exit(process.stderr)
        speedup = throughput / eager_throughput
        print(f"{process.stderr.splitlines()[0]}: {throughput:,.0f} runs per hour, {speedup:.1f}× the plain loop")


if __name__ == "__main__":
    main()

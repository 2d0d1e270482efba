"""Time a training update against a plain eager fp32 loop of the same network.

    python benchmarks/update.py [--device cuda] [--only paper] [--threads 1] [--deepinv]
    python benchmarks/update.py --keys      # an update with each key of the measurement stage, against one without

The implementations run in sequence (on a CPU, each in a new process) and are timed after a warm-up.
"""

import argparse
import gc
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from deepinv_loop import build_deepinv_update
from torch import nn

from core.config.registry import ALGORITHMS
from core.config.settings import Settings
from core.evaluation import training_cost
from core.measurement.problem import Problem
from core.training.cuda_graphs import Workload
from core.training.eager_baseline import build_eager_update
from core.training.timing import build_random_problem, build_trainer_update, measure_call_seconds
from core.utils import hardware

Builder = Callable[[Settings, Problem], Workload]

PAPER: dict[str, Any] = {"steps": 5, "layers": 5, "channels": 64, "size": 50, "rate": 0.1, "batch_size": 32}
SHAPES: dict[str, dict[str, Any]] = {
    "paper": {},
    "paper-recipe": {"recipe": "paper"},
    "pgd": {"algorithm": "pgd"},
    "nesterov": {"algorithm": "nesterov"},
    "amp": {"algorithm": "amp"},
    "dct": {"matrix": "dct"},
    "T15": {"steps": 15},
    "T15-batch16": {"steps": 15, "rate": 0.4, "batch_size": 16},
    "T30-L3-size32": {"steps": 30, "layers": 3, "size": 32},
    "L15-size32": {"layers": 15, "size": 32},
    "L3-size80": {"layers": 3, "size": 80},
    "small": {"layers": 2, "channels": 16, "size": 32, "rate": 0.4, "batch_size": 8},
}


GATED_PGD: dict[str, Any] = {
    "size": 33, "algorithm": "pgd", "start": "linear", "backprojection": "wiener", "projector": "gated", "steps": 5,
    "layers": 2, "channels": 32, "pass_features": True, "normalise": True, "blocks": 2,
}  # fmt: skip
MEASUREMENT_KEYS: dict[str, dict[str, Any]] = {
    "none": {},
    "learn_matrix": {"learn_matrix": True},
    "learn_matrix at rate 0.3": {"learn_matrix": True, "rate": 0.3},
    "augment = dihedral": {"augment": "dihedral"},
    "augment = crop": {"augment": "crop"},
    "poisson": {"photons": 1000},
    "poisson with augment": {"photons": 1000, "augment": "dihedral"},
    "mix of 0.05 and 0.1": {"rate": {"mix": [0.05, 0.1]}},
}
ROUND_COUNT = 12


def compare_measurement_keys(device: torch.device) -> None:
    """Print median times. The variants take turns, so a change in the machine's load affects them alike."""
    variants = {name: Settings(**GATED_PGD | keys) for name, keys in MEASUREMENT_KEYS.items()}
    updates = {name: build_trainer_update(s, build_random_problem(s, device)) for name, s in variants.items()}
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    durations: dict[str, list[float]] = {name: [] for name in updates}
    for _ in range(ROUND_COUNT):
        for name, run_update in updates.items():
            start_time = clock()
            run_update()
            hardware.synchronize(device)
            durations[name].append(clock() - start_time)
    seconds = {name: statistics.median(values[2:]) for name, values in durations.items()}
    print(f"{hardware.get_device_name(device)}, torch {torch.__version__}\n| key | update (s) | ratio |\n|---|---|---|")
    for name, value in seconds.items():
        print(f"| {name} | {value:.3g} | {value / seconds['none']:.2f} |")


def build_convolution(settings: Settings, problem: Problem) -> Workload:
    """Return one hidden convolution's forward pass at the training precision, which bounds the attainable FLOP/s."""
    hardware.prepare_device(problem.device)
    hardware.set_cudnn_autotuning(True)
    dtype = torch.bfloat16 if hardware.has_native_bf16(problem.device) else torch.float32
    x, weight = (
        torch.randn(count, settings.channels, size, size).to(problem.device, dtype, memory_format=torch.channels_last)
        for count, size in ((settings.batch_size, settings.size), (settings.channels, 3))
    )
    return lambda: nn.functional.conv2d(x, weight, padding=1)


def measure_workload(build: Builder, settings: Settings, device_name: str, thread_count: int) -> tuple[float, int]:
    """Return the median seconds per call, and the process's peak memory in bytes."""
    torch.set_num_threads(thread_count)
    device = torch.device(device_name)
    seconds = measure_call_seconds(build(settings, build_random_problem(settings, device)), device)
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return seconds, torch.cuda.max_memory_allocated() if device.type == "cuda" else host_bytes


def measure_isolated(build: Builder, settings: Settings, device_name: str, thread_count: int) -> tuple[float, int]:
    """Call `measure_workload` with a reset peak memory. On a CPU, that needs a new process."""
    if torch.device(device_name).type == "cuda":
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        return measure_workload(build, settings, device_name, thread_count)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(measure_workload, build, settings, device_name, thread_count).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--deepinv", action="store_true", help="also time its unfolded PGD; pip install deepinv first")
    parser.add_argument("--keys", action="store_true", help="time the keys of the measurement stage instead")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if options.keys:
        compare_measurement_keys(torch.device(options.device))
        return
    measure = partial(measure_isolated, device_name=options.device, thread_count=options.threads)
    device, paper = torch.device(options.device), Settings(**PAPER)

    peak_flops = 18 * paper.channels**2 * paper.size**2 * paper.batch_size / measure(build_convolution, paper)[0]
    ceiling = f"{'bf16' if hardware.has_native_bf16(device) else 'fp32'} ceiling {peak_flops / 1e9:,.0f} GFLOP/s"
    print(f"{hardware.get_device_name(device)}, torch {torch.__version__}; {ceiling}")
    print("| shape | plain (s) | ours (s) | speed-up | share of ceiling | plain (GB) | ours (GB) |")
    print("|---" * 7 + "|")
    footer = ""
    for name in options.only:
        settings = Settings(**PAPER | SHAPES[name])
        eager_seconds, eager_bytes = measure(build_eager_update, settings)
        seconds, peak_bytes = measure(build_trainer_update, settings)
        flops = 3 * training_cost.estimate_forward_flops(settings, ALGORITHMS[settings.algorithm].projector_passes)
        utilization = flops * settings.resolved().batch_size / seconds / peak_flops
        print(
            f"| {name} | {eager_seconds:.3g} | {seconds:.3g} | {eager_seconds / seconds:.2f}× | {utilization:.0%} "
            f"| {eager_bytes / 1e9:.1f} | {peak_bytes / 1e9:.1f} |",
            flush=True,
        )
        if options.deepinv and name == "pgd":
            seconds, _ = measure(build_deepinv_update, settings)
            footer = f"\ndeepinv's unfolded PGD: {seconds:.3g} s, {eager_seconds / seconds:.2f}× the plain loop's speed"
    print(footer)


if __name__ == "__main__":
    main()

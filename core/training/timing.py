"""Measures the duration of a training update."""

import statistics
import time

import numpy as np
import torch

from core.config.settings import Settings
from core.data.patches import Patches
from core.measurement.problem import Problem
from core.training.cuda_graphs import Workload
from core.training.trainer import Trainer

MAX_CALL_COUNT = 100


def build_random_problem(settings: Settings, device: torch.device) -> Problem:
    """Return a problem of random patches, with an epoch so long that no validation is timed."""
    train_count = (MAX_CALL_COUNT + 20) * settings.resolved().batch_size
    pixels = np.random.default_rng(0).integers(0, 256, (train_count + 32, settings.size, settings.size), dtype=np.uint8)
    splits = np.split(np.arange(len(pixels)), [train_count, train_count + 16])
    return Problem(settings, Patches(pixels, 0, 255, *splits), device)


def build_trainer_update(settings: Settings, problem: Problem) -> Workload:
    """Return a function that runs the next update of a `Trainer` that skips pretraining and interim validation."""
    (trainer := Trainer(settings, problem)).pretrainer = None
    trainer.interim.interval = trainer.total_updates
    return trainer.run_updates().__next__


def measure_call_seconds(workload: Workload, device: torch.device) -> float:
    """Return the median over about two seconds, after a warm-up. A GPU is synchronized only after every tenth call."""
    repeat_count = 10 if device.type == "cuda" else 1
    times: list[float] = []
    while len(times) < 3 or (sum(times[1:]) * repeat_count < 2 and len(times) * repeat_count < MAX_CALL_COUNT):
        start_time = time.perf_counter()
        for _ in range(repeat_count):
            workload()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start_time) / repeat_count)
    return statistics.median(times[1:])

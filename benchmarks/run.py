"""Time each phase of one run, and print its PSNR.

    python benchmarks/run.py [--device cuda] [--threads 1] [--runs 2] data=photos/ steps=5 ...

The arguments are grid keys. A second run reuses the problem, the backend probe and the pretrained denoiser, as most
runs of a study do. Patch extraction is not timed, because `plan` does it once per study.
"""

import argparse
import time
from collections import defaultdict

import torch

from core.config.settings import ResolvedSettings, Settings
from core.data.patch_extraction import extract_patches
from core.evaluation.scoring import measure_costs, score
from core.measurement.problem import Problem
from core.training import Trainer
from core.utils import hardware
from core.utils.cache import Cache


def time_run(settings: ResolvedSettings, problem: Problem, cache: Cache) -> None:
    seconds: dict[str, float] = defaultdict(float)
    phase_start = time.perf_counter()

    def end_phase(name: str) -> None:
        nonlocal phase_start
        hardware.synchronize(problem.device)
        seconds[name] += time.perf_counter() - phase_start
        phase_start = time.perf_counter()

    trainer = Trainer(settings, problem, cache=cache)
    end_phase("setup")
    list(trainer.run_pretraining())
    end_phase("pretraining")
    for epoch in trainer.run_updates():
        next_update = trainer.update_count + 1
        if epoch:
            end_phase("validation")  # includes the epoch's last update
        elif trainer.update_count == 1 and problem.device.type == "cuda":
            end_phase("capture")
        elif next_update % trainer.updates_per_epoch == 0 or next_update == trainer.total_updates:
            end_phase("updates")
    network = trainer.load_best_network()
    psnr_db = score(network, problem.test, options=trainer.test_options).psnr_db[-1].mean()
    linear_db = problem.baseline_psnr_db
    end_phase("scoring")
    measure_costs(network, problem.test)
    end_phase("cost metrics")

    total = sum(seconds.values())
    backend = trainer.options.backends.training
    print(f"{trainer.update_count} updates of {settings.batch_size} on {backend} in {total:.2f} s")
    print(", ".join(f"{name} {value:.2f} s ({value / total:.0%})" for name, value in seconds.items()))
    assert trainer.best_epoch
    print(f"PSNR: validation {trainer.best_epoch['val_psnr_db']:.2f} dB, test {psnr_db:.2f}, linear {linear_db:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    settings = Settings(**dict(key.split("=", 1) for key in options.keys)).resolved()
    problem, cache = Problem(settings, extract_patches(settings)[0], options.device), Cache()
    print(hardware.get_device_name(problem.device))
    for _ in range(options.runs):
        time_run(settings, problem, cache)


if __name__ == "__main__":
    main()

"""Train a study of tiny runs under 100 random kills, and check that no run or choice is lost, repeated or changed.

The study tunes `lr`, adds seeds in rounds, and learns a matrix.

    python benchmarks/soak.py [--slurm] [--seed 0]

With --slurm it submits to the cluster that sbatch reaches. Its node must be this host, as in
tests/ablator/execution/slurm/cluster.sh.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL

import psutil

import ablator

ABLATOR = str(Path(sys.executable).with_name("ablator"))
GRID = """
[grid]
size = 8
rate = 0.25
steps = 2
layers = 1
channels = 2
updates = 60
batch_size = 8
patches = 200
algorithm = ["demun", "pgd"]
learn_matrix = [false, true]
seed = { min = 3, max = MAX_SEED_COUNT }
[tune]
lr = [0.0005, 0.002, 0.008]
[[claim]]
name = "C1"
this = { algorithm = "demun" }
that = { algorithm = "pgd" }
[[claim]]
name = "C2"
this = { learn_matrix = true }
that = { learn_matrix = false }
"""


def start_command(directory: Path, *arguments: str) -> subprocess.Popen[bytes]:
    env = os.environ | {"ABLATOR_CHECKPOINT_SECONDS": "0.05"}
    return subprocess.Popen([ABLATOR, *arguments], cwd=directory, env=env, stdout=DEVNULL, stderr=DEVNULL)


def find_study_processes(directory: Path) -> list[psutil.Process]:
    """Return the Python processes (commands, jobs and workers) that run in the study's temporary `directory`."""
    found = (p for p in psutil.process_iter(["cwd", "cmdline"]) if Path(p.info["cwd"] or "/").is_relative_to(directory))
    return [process for process in found if "python" in "".join(process.info["cmdline"][:1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slurm", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--kills", type=int, default=100)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    launch = ["submit", "--device", "cpu", "--max-jobs", "2", "--runs-per-job", "25"] if options.slurm else ["run"]
    with tempfile.TemporaryDirectory() as root:
        reference, interrupted = Path(root, "reference"), Path(root, "interrupted")
        for directory in (reference, interrupted):
            directory.mkdir()
            (directory / "grid.toml").write_text(GRID.replace("MAX_SEED_COUNT", str(options.seeds)))
            start_command(directory, "plan", "grid.toml").wait()
        start_command(reference, "run").wait()
        run_count = len(list(reference.glob("jobs/*/result.json")))

        kills: Counter[str] = Counter()
        commands: list[subprocess.Popen[bytes]] = []
        while (result_count := len(list(interrupted.glob("jobs/*/result.json")))) < run_count:
            commands = [command for command in commands if command.poll() is None]
            if not commands or (len(commands) < 2 and rng.random() < 0.2):
                commands.append(start_command(interrupted, *rng.choice([launch, ["retry"], ["sync"]])))
            # The kill count is proportional to the result count, so that kills are spread over the whole study.
            target_kills = 1.25 * options.kills * result_count / run_count
            time.sleep(rng.uniform(0, 0.5))
            if kills.total() < min(target_kills, options.kills) and (processes := find_study_processes(interrupted)):
                with suppress(psutil.NoSuchProcess):
                    rng.choice(processes).send_signal(number := rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]))
                    kills[number.name] += 1
        while find_study_processes(interrupted):
            time.sleep(0.2)

        columns = ["run_id", "state", "psnr_db", "mse", "ssim", "val_psnr_db", "best_epoch"]
        expected, actual = (ablator.results(db=path / "results.db")[columns] for path in (reference, interrupted))
        logs = [path.read_text() for path in interrupted.glob("jobs/*/log.txt")]
        cells = [ablator.Study(db=path / "results.db").cells() for path in (reference, interrupted)]
        has_same_choices = cells[0].equals(cells[1]) and len(expected) == len(actual)
        repeated = sum(log.count("done: test") > 1 for log in logs)
        identical = len(expected.merge(actual))
        resumed = sum(log.count("resumed from") for log in logs)
        print(f"kills: {dict(kills)}; {resumed} resumes; {identical}/{run_count} identical; {repeated} repeated")
        print(f"the same choices and seed counts: {has_same_choices}")
        sys.exit(not has_same_choices or identical != run_count or repeated > 0 or kills.total() < options.kills)


if __name__ == "__main__":
    main()

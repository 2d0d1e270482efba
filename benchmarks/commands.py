"""Time each command with the whole paper in the database.

    python benchmarks/commands.py PHOTOS [--seeds 10]

It writes fake results, with 300 epochs of history each, to a temporary directory.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ablator.api.database import open_for_reading
from ablator.schema.formats import serialize_spec
from ablator.schema.records import Kind
from ablator.storage.atomic_files import write_json
from ablator.storage.workspace import Workspace

ABLATOR = str(Path(sys.executable).with_name("ablator"))


def write_fake_results(workspace: Workspace) -> None:
    with open_for_reading(workspace) as store:
        specs = store.get_specs(list(store.get_states(Kind.TRAIN)))
    uniform = random.Random(0).uniform
    epoch = {"train_loss": 0.01, "val_mse": 0.01, "val_psnr_db": 20.0, "seconds": 1.0}
    history = [epoch | {"epoch": number, "updates": 563 * number} for number in range(1, 301)]
    for spec in specs:
        curve = [{"step": i + 1, "psnr_db": 20 + i**0.5 + uniform(0, 1)} for i in range(spec["settings"]["steps"])]
        scores = {"psnr_db": curve[-1]["psnr_db"], "val_psnr_db": uniform(20, 30), "linear_psnr_db": 20.0}
        scores |= {"linear_kind": "mmse", "train_seconds": 100.0, "device": "fake"}
        result = {"format": 1, "spec": serialize_spec(spec), "state": "done", "note": None, "scores": scores}
        (run_directory := workspace.get_run(spec["id"])).path.mkdir()
        write_json(run_directory.result_file, result | {"curve": curve, "history": history}, durable=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    overrides = ["--set", f"data={options.photos.resolve()}", "--set", f"seed={[*range(options.seeds)]}"]
    plan = ["plan", "paper", *overrides]
    with tempfile.TemporaryDirectory() as directory:

        def time_command(name: str, command: list[str], repeat_count: int = 3) -> None:
            durations = []
            for _ in range(repeat_count):
                start_time = time.perf_counter()
                subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
                durations.append(time.perf_counter() - start_time)
            print(f"{name:32}{statistics.median(durations):7.2f} s", flush=True)

        time_command("plan, extracting patches", [ABLATOR, *plan], repeat_count=1)
        time_command("plan, nothing trained", [ABLATOR, *plan])
        write_fake_results(Workspace(Path(directory, "results.db")))
        time_command("sync of every result", [ABLATOR, "sync"], repeat_count=1)
        time_command("plan", [ABLATOR, *plan])
        for command in ("--help", "status", "report --table 7"):
            time_command(command, [ABLATOR, *command.split()])
        time_command("report --all", [ABLATOR, "report", "--all"], repeat_count=1)
        time_command("ablator.curves()", [sys.executable, "-c", "import ablator; ablator.curves()"])


if __name__ == "__main__":
    main()

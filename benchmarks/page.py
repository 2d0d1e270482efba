"""Time `report --all`, `show` and the opening of index.html, with the whole paper in the database.

    python benchmarks/page.py PHOTOS [--seeds 3] [--directory DIR]

Every run gets a fake result, with three metrics a step, 300 epochs and 64 test subjects. Needs Chromium and playwright.
"""

import argparse
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import ablator
from ablator.api.database import open_for_reading
from ablator.schema.formats import FORMAT, serialize_spec
from ablator.schema.records import Kind, Spec, State
from ablator.storage.atomic_files import write_json
from ablator.storage.workspace import Workspace

REPEAT_COUNT = 3
ATTEMPT = {
    "started_at": "2026-01-01T10:00:00+00:00", "ended_at": "2026-01-01T11:00:00+00:00", "device": "fake",
    "revision": "1.0.0+0123456789abcdef", "versions": {"python": "3.11.7", "torch": "2.11.0", "numpy": "2.0.0"},
}  # fmt: skip
# Resolves once the frame after the next one begins, when the browser has painted the current state.
WAIT_FOR_PAINT = "new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))"


def build_fake_result(spec: Spec) -> dict[str, object]:
    uniform, step_count = random.Random(spec["id"]).uniform, spec["settings"]["steps"]

    def draw_scores(psnr_db: float) -> dict[str, float]:
        return {"psnr_db": psnr_db + uniform(0, 0.3), "mse": uniform(0.001, 0.01), "ssim": uniform(0.7, 0.9)}

    curve = [{"step": i + 1, **draw_scores(20 + i**0.5 + 10 * spec["settings"]["rate"])} for i in range(step_count)]
    psnr_db = curve[-1]["psnr_db"]
    history = [
        {"epoch": n, "updates": 563 * n, "train_loss": uniform(1, 2) / n, "val_mse": uniform(0.001, 0.01)}
        | {"val_psnr_db": psnr_db - uniform(1, 2) / n, "seconds": 12.0 * n}
        for n in range(1, 301)
    ]
    scores = {name: curve[-1][name] for name in ("psnr_db", "mse", "ssim")}
    scores |= {"val_psnr_db": psnr_db, "best_epoch": 299, "linear_psnr_db": 20.0, "train_seconds": uniform(1e3, 4e3)}
    scores |= {"flop": 1e9 * step_count, "parameters": 2e5 * step_count, "linear_kind": "mmse", "device": "fake"}
    groups = {"numbers": [*range(64)], "sizes": [39] * 64, "psnr_db": [psnr_db + uniform(-1, 1) for _ in range(64)]}
    result = {"format": FORMAT, "spec": serialize_spec(spec), "state": "done", "note": None, "scores": scores}
    return result | {"curve": curve, "history": history, "test_groups": groups}


def write_fake_results(workspace: Workspace) -> None:
    with open_for_reading(workspace) as store:
        specs = store.get_specs([i for i, state in store.get_states(Kind.TRAIN).items() if state == State.PLANNED])
    for spec in specs:
        (run_directory := workspace.get_run(spec["id"])).path.mkdir()
        write_json(run_directory.path / "attempt-1.json", ATTEMPT, durable=False)
        write_json(run_directory.result_file, build_fake_result(spec), durable=False)


def time_command(directory: Path, *arguments: str) -> None:
    start_time, start_cpu_seconds = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-m", "ablator", *arguments], cwd=directory, check=True, stdout=subprocess.DEVNULL)
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_seconds
    print(f"{' '.join(arguments):32}{time.perf_counter() - start_time:7.2f} s, {cpu_seconds:.2f} CPU-s", flush=True)


def time_page(path: Path, width: int) -> None:
    """Print the median time to load and paint the page in a new tab, and to show the first run after that."""
    timings = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(REPEAT_COUNT):
            page = browser.new_page(viewport={"width": width, "height": 1000})
            session = page.context.new_cdp_session(page)
            session.send("Performance.enable", {"timeDomain": "threadTicks"})
            page.goto(path.as_uri())
            open_seconds = page.evaluate(f"{WAIT_FOR_PAINT}.then(() => performance.now() / 1000)")
            metrics = {item["name"]: item["value"] for item in session.send("Performance.getMetrics")["metrics"]}
            click_seconds = page.evaluate(
                f"""async () => {{
                  const start = performance.now();
                  document.querySelector("#table-7 td a").click();
                  await {WAIT_FOR_PAINT};
                  return document.querySelector("dialog[open] .chart") && (performance.now() - start) / 1000;
                }}"""
            )
            timings.append((open_seconds, metrics["ProcessTime"], click_seconds))
            page.close()
    open_seconds, cpu_seconds, click_seconds = map(statistics.median, zip(*timings, strict=True))
    print(f"{f'open at {width} px':32}{open_seconds:7.2f} s, {cpu_seconds:.2f} CPU-s in the renderer")
    print(f"{'first click on a cell':32}{click_seconds:7.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--directory", type=Path, help="Keep the study here, and reuse it. Default: a temporary one.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        (directory := Path(options.directory or temporary_directory).resolve()).mkdir(exist_ok=True)
        workspace = Workspace(directory / "results.db")
        overrides = {"data": str(options.photos.resolve()), "seed": [*range(options.seeds)]}
        ablator.Study.plan("paper", overrides, db=workspace.db)
        write_fake_results(workspace)
        run_ids = list(ablator.sync(db=workspace.db))
        time_command(directory, "report", "--all")
        time_command(directory, "show", run_ids[0])
        page_file = directory / "report/index.html"
        print(f"{len(run_ids):,} runs; index.html has {page_file.stat().st_size / 1e6:.1f} MB")
        for width in (1920, 360):
            time_page(page_file, width)


if __name__ == "__main__":
    main()

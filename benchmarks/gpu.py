"""Run every GPU benchmark, and write the results to one file.

    python benchmarks/gpu.py [--out gpu.md] [--data PHOTOS] [--device cpu]

Each benchmark has a timeout and the file is written after each, so a failure or a hang loses only that one's result.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE, STDOUT

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
SHAPES = "T15", "T15-batch16", "paper", "amp", "small"


def list_benchmarks(device: str, data: Path | None) -> list[tuple[str, int, list[str]]]:
    """Return each benchmark's title, timeout in s and Python arguments."""
    device_arguments = ["--device", device]
    cell_keys = ["crop=centre", "split=patch", "rate=0.4", "updates=513", *([f"data={data.resolve()}"] if data else [])]
    return [
        ("Seconds per update", 120, [f"{BENCHMARK_DIRECTORY}/update.py", *device_arguments, "--only", *SHAPES]),
        ("One cell of Table 8", 60, [f"{BENCHMARK_DIRECTORY}/run.py", *device_arguments, "--runs", "2", *cell_keys]),
        ("Small runs per hour", 150, [f"{BENCHMARK_DIRECTORY}/sharing.py", *device_arguments]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--data", type=Path, help="photos for the cell of Table 8. Default: the sample photos")
    parser.add_argument("--out", type=Path, default=Path("gpu.md"))
    options = parser.parse_args()
    report, exit_codes = "", []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        for title, timeout, arguments in list_benchmarks(options.device, options.data):
            start_time = time.monotonic()
            # `timeout` kills the whole process group, including the benchmark's workers.
            command = ["timeout", "--signal=KILL", str(timeout), sys.executable, "-u", *arguments]
            process = subprocess.run(command, cwd=directory, stdout=PIPE, stderr=STDOUT, text=True)
            exit_codes.append(process.returncode)
            outcome = f"{time.monotonic() - start_time:.0f} s of {timeout}, exit status {process.returncode}"
            print(section := f"## {title} ({outcome})\n\n```\n{process.stdout.strip()}\n```\n", flush=True)
            options.out.write_text(report := f"{report}{section}\n")
    sys.exit(any(exit_codes))


if __name__ == "__main__":
    main()

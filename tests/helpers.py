"""Synthetic data, and a driver that runs the real command line on tiny studies."""

import contextlib
import csv
import io
import json
import logging
import os
import re
import sqlite3
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pydicom
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from ablator import cli
from ablator.api.database import open_for_reading
from ablator.schema.formats import serialize_spec
from ablator.schema.records import Kind
from ablator.storage.atomic_files import write_json
from ablator.storage.workspace import Workspace
from core.data.coils import simulate_coil_maps
from core.data.espirit import centered_fft

REPOSITORY = Path(__file__).parents[1]
ABLATOR_EXECUTABLE = str(Path(sys.executable).with_name("ablator"))
TINY_SETTINGS = {"size": 8, "steps": 2, "layers": 1, "channels": 4, "rate": 0.5, "updates": 20, "batch_size": 8}


def make_smooth_image(seed, shape=(32, 32)):
    """Return low-pass filtered noise, scaled to [0, 1]."""
    image = gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    return (image - image.min()) / np.ptp(image)


def write_images(directory, count=12, shape=(32, 32), first_seed=0):
    directory.mkdir(parents=True, exist_ok=True)
    for seed in range(first_seed, first_seed + count):
        Image.fromarray((255 * make_smooth_image(seed, shape)).astype(np.uint8)).save(directory / f"{seed:03}.png")
    return directory


def write_dicom(path, pixels, photometric="MONOCHROME2", bits=None, **tags):
    scan = pydicom.Dataset()
    scan.set_pixel_data(pixels, photometric, bits or 8 * pixels.itemsize)
    scan.update({"SOPClassUID": pydicom.uid.CTImageStorage, "PatientID": "anyone", **tags})
    scan.save_as(path, enforce_file_format=True)


def wait_until(condition, timeout=120):
    """Poll `condition` for up to `timeout` seconds and return its first truthy value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition was still false after timeout={timeout} s"
        time.sleep(0.1)
    return value


class StudyDriver:
    """Runs commands in `directory` and reads the files and database rows that they leave."""

    def __init__(self, directory, image_directory):
        self.directory, self.image_directory = directory, image_directory
        self.workspace = Workspace(directory / "results.db")

    def write_grid(self, extra="", name="grid.toml", **keys):
        """Write TINY_SETTINGS, overridden by `keys` (None omits a key), then the TOML in `extra`. Return `name`."""
        keys = {"data": str(self.image_directory), **TINY_SETTINGS, **keys}
        lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items() if value is not None]
        (self.directory / name).write_text("\n".join(["[grid]", *lines, extra]))
        return name

    def __call__(self, *arguments, exit_code=0):
        """Run a command in this process and assert its exit code. Return stderr if `exit_code` is 2, else stdout."""
        stdout, stderr = io.StringIO(), io.StringIO()
        with (
            contextlib.chdir(self.directory),
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
            mock.patch.object(sys, "argv", ["ablator", *map(str, arguments)]),
            mock.patch.object(logging.getLogger("ablator"), "handlers", []),
        ):
            try:
                cli.main()
            except SystemExit as exit:
                assert exit.code == exit_code, stderr.getvalue()
        self.stdout, self.stderr = stdout.getvalue(), stderr.getvalue()
        return self.stderr if exit_code == 2 else self.stdout

    def start_command(self, *arguments, **env):
        """Start a command in a new process group, as a shell would. `env` adds environment variables."""
        return subprocess.Popen(
            [ABLATOR_EXECUTABLE, *arguments],
            cwd=self.directory,
            env=os.environ | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def query_rows(self, query="select * from results order by run_id"):
        with contextlib.closing(sqlite3.connect(self.workspace.db, timeout=60)) as db:
            db.row_factory = sqlite3.Row
            return [dict(row) for row in db.execute(query)]

    def read_csv(self, *arguments):
        return list(csv.DictReader(io.StringIO(self(*arguments, "--format", "csv"))))

    def get_run_ids(self):
        return [row["run_id"] for row in self.query_rows()]

    def get_status(self):
        return json.loads(self("status", "--json"))

    def get_state_counts(self):
        return {state: count for state, count in self.get_status()["counts"].items() if count}

    def wait_until_idle(self, timeout=200):
        """Wait until no run is queued or running, then return the state counts."""
        wait_until(lambda: time.sleep(0.4) or not self.get_state_counts().keys() & {"queued", "running"}, timeout)
        return self.get_state_counts()

    def get_deterministic_results(self):
        """Return the scores, curves and history, none of which may depend on interruptions or scheduling."""
        self("sync")
        return (
            self.query_rows(
                "select run_id, state, psnr_db, mse, ssim, val_psnr_db, best_epoch from results order by run_id"
            ),
            self.query_rows("select * from curves order by run_id, step"),
            self.query_rows("select run_id, epoch, updates, train_loss, val_mse from history order by run_id, epoch"),
        )

    def read_log(self, run_id):
        path = self.workspace.get_run(run_id).log_file
        return path.read_text() if path.exists() else ""

    def store_results(self, get_psnr, state="planned", sync=True):
        """Write a fake result for each run in `state`.

        `get_psnr(settings)` returns the PSNR in dB, "diverged", or None to leave the run as it is.
        """
        with open_for_reading(self.workspace) as store:
            specs = store.get_specs([i for i, other in store.get_states(Kind.TRAIN).items() if other == state])
        for spec in specs:
            if (psnr := get_psnr(spec["settings"])) is None:
                continue
            result = {
                "format": 1,
                "spec": serialize_spec(spec),
                "state": "diverged",
                "note": "diverged",
                "curve": [],
                "history": [],
            }
            result["scores"] = {"linear_psnr_db": 5.0, "linear_kind": "mmse", "train_seconds": 9.0, "device": "a GPU"}
            if psnr != "diverged":
                steps = spec["settings"]["steps"]
                result |= {"state": "done", "note": None}
                result["scores"] |= {"psnr_db": psnr, "val_psnr_db": 100 - psnr, "mse": 1 / psnr, "ssim": psnr / 1000}
                result["curve"] = [{"step": i, "psnr_db": psnr - (steps - i)} for i in range(1, steps + 1)]
                result["history"] = [{"epoch": i, "updates": 10 * i, "val_psnr_db": psnr - 1 / i} for i in (1, 2, 3)]
            (run_directory := self.workspace.get_run(spec["id"])).create(spec)
            write_json(run_directory.result_file, result, durable=False)
        if sync:
            self("sync")


# Sleeps in each training pass while the file $THROTTLE_FILE exists. Its dropout makes results depend on RNG state.
THROTTLED_PROJECTOR_SOURCE = """
import os, time
import torch
from core.models.projectors import DnCNN

class Gated(DnCNN):
    def forward(self, x):
        is_pretraining = len(x) == 4
        if self.training and not is_pretraining and os.path.exists(os.environ.get("THROTTLE_FILE", "")):
            time.sleep(0.15)
        return super().forward(torch.nn.functional.dropout(x, 0.01, self.training))
"""


def plan_throttled_grid(study, monkeypatch, **keys):
    """Plan runs that train slowly until the returned file is deleted."""
    (study.directory / "gated.py").write_text(THROTTLED_PROJECTOR_SOURCE)
    (throttle_file := study.directory.parent / "throttle").touch()
    monkeypatch.setenv("THROTTLE_FILE", str(throttle_file))
    study(
        "plan",
        study.write_grid(**{"projector": "gated:Gated", "updates": 150, "denoising": 20, "seed": [0, 1], **keys}),
    )
    return throttle_file


def get_training_run_ids(study, start_count=1):
    """Return the runs that are training now and have been started at least `start_count` times."""
    directories = (study.workspace.get_run(run_id) for run_id in study.get_run_ids())
    alive = (directory.path.name for directory in directories if directory.lease.is_alive())
    return [run_id for run_id in alive if study.read_log(run_id).count(" updates on ") >= start_count]


def get_progress(study, run_id, field="update"):
    """Return a field of the run's progress, or 0 before its first report, which follows its first log line."""
    return (study.workspace.get_run(run_id).read_progress() or {}).get(field, 0)


def get_worker_pid(study, run_id):
    return int((study.workspace.get_run(run_id).path / "lock").read_text().split("^^")[-2])


def assert_each_run_finished_once(study, expected):
    assert study.get_deterministic_results() == expected
    for run_id in study.get_run_ids():
        wait_until(lambda run_id=run_id: "done: test" in study.read_log(run_id))
        assert study.read_log(run_id).count("done: test") == 1


def write_kspace(path, seed, coil_count, gain=1.0, slice_count=2):
    """Write k-space in fastMRI's HDF5 layout: 48×48 images, oversampled by 2 along the rows."""
    images = np.stack([0.3 + make_smooth_image(10 * seed + i, (96, 48)) for i in range(slice_count)])
    images = gain * images * np.exp(1j * np.linspace(0, 2, 48))
    images = images[:, None] * simulate_coil_maps(coil_count, 96, 48) if coil_count > 1 else images[:, None]
    target = np.linalg.norm(images[:, :, 24:72], axis=1).astype(np.float32)
    with h5py.File(path, "w") as file:
        file["kspace"] = centered_fft(images if coil_count > 1 else images[:, 0]).astype(np.complex64)
        file["reconstruction_rss" if coil_count > 1 else "reconstruction_esc"] = target
        file.attrs.update(max=target.max(), patient_id=f"patient {seed}")


def read_documented_source(name):
    """Return the manual's Python block whose first line is `# name`."""
    manual = "".join(path.read_text() for path in sorted(REPOSITORY.glob("docs/**/*.md")))
    return re.search(rf"```python\n(# {name}\n.*?)```", manual, re.S)[1]


def require_program(is_available, description):
    """Skip the test if a program is missing. Fail instead in CI, which installs every program."""
    if not is_available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {description}")


def write_scan(path, seed, coil_count=3, width=20, slice_count=2, gain=1e-4, patient=None):
    """Write noisy k-space of 32×`width` with 16×16 targets, in fastMRI's layout. Return the k-space and the targets."""
    images = np.stack([make_smooth_image(10 * seed + i, (32, width)) * (i + 1) for i in range(slice_count)])
    kspace = centered_fft(images[:, None] * simulate_coil_maps(coil_count, 32, width))
    noise = np.random.default_rng(seed).normal(0, 0.02, (*kspace.shape, 2)).view(complex)[..., 0]
    kspace, left = (gain * (kspace + noise)).astype(np.complex64), (width - 16) // 2
    target = np.linalg.norm(centered_fft(kspace, inverse=True), axis=1)[:, 8:24, left : left + 16]
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(kspace=kspace, reconstruction_rss=target)
        file.attrs.update(max=target.max(), patient_id=patient or f"patient {seed}")
    return kspace, target

"""Peak resident memory, as the kernel measures it."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ABLATOR_EXECUTABLE
from PIL import Image

import ablator

pytestmark = pytest.mark.slow


def measure_peak_bytes(study, *arguments):
    """Return the peak RSS of a command or of its largest worker."""
    # A child's peak starts at its parent's, so the command is started from a small process.
    program = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); print(r.getrusage(-1)[2])"
    command = [sys.executable, "-c", program, ABLATOR_EXECUTABLE, *arguments]
    return 1024 * int(subprocess.check_output(command, cwd=study.directory).split()[-1])


@pytest.mark.parametrize(
    "keys",
    [
        {"steps": 12, "batch_size": 9},
        {"coils": 15, "phase": "simulated", "rate": 0.25, "steps": 4, "layers": 2, "channels": 32, "batch_size": 2}
        | {"precision": "fp32", "denoising": 0},
    ],
    ids=["one coil", "15 coils"],
)
def test_large_run_stays_within_the_estimate_of_plan(study, keys):
    grid = study.write_grid(size=320, crop="whole", matrix="fourier", updates=1, **keys)
    estimate = ablator.Study.plan(grid).planned.peak_bytes
    assert estimate / 2 < measure_peak_bytes(study, "run") < estimate
    assert study.get_state_counts() == {"done": 1}


def test_reconstruct_keeps_one_band_of_a_large_image_in_memory(study):
    study("run", study.write_grid(steps=8, layers=0, channels=1, start="linear", updates=1))
    (run_id,), peaks = study.get_run_ids(), []
    for size in (600, 2001):
        (image := Image.open(study.image_directory / "000.png").resize((size, size))).save("a.png")
        peaks.append(measure_peak_bytes(study, "reconstruct", run_id, "a.png", "--out", "x"))
    assert peaks[1] - peaks[0] < 25 * 2001**2  # the iterates of the whole image alone would take 32 bytes per pixel
    tile, network = torch.tensor(np.asarray(image)[1600:1608, 800:808]).view(1, 64) / 255, ablator.load(run_id)
    expected = 255 * network(network.operator(tile))[0].clamp(0, 1)
    np.testing.assert_allclose(np.load("x.npy")[1600:1608, 800:808], expected, atol=0.1)

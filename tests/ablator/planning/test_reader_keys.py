"""`plan` passes the readers' keys on, prints their notes, and accepts a pool of masks."""

import numpy as np
import pytest
from helpers import make_smooth_image

from core.data.espirit import centered_fft

pytestmark = pytest.mark.slow

MRI_KEYS = {"matrix": "fourier", "crop": "whole", "batch_size": 2}


def make_images(count, first_seed=0):
    return np.stack([make_smooth_image(first_seed + i, (16, 16)) for i in range(count)])


def test_axes_apply_to_the_training_data_and_to_a_test_set(study):
    for seed in range(4):
        np.save(f"scan{seed}.npy", centered_fft(make_images(2, 2 * seed)))
    np.save("holdout.npy", centered_fft(make_images(3, 50)).transpose(1, 2, 0))
    keys = MRI_KEYS | {"data": "scan*.npy", "protocol": "simulated"}
    assert 'set axes = "slice ky kx"' in study("plan", study.write_grid(**keys), exit_code=2)
    test = '[[test]]\nname = "holdout"\ndata = "holdout.npy"\naxes = "ky kx slice"\nfftshift = "none"\n'
    table = '[[table]]\nnumber = 1\ntest = "holdout"'
    stdout = study("plan", study.write_grid(test + table, **keys, axes="slice ky kx", fftshift="none"))
    assert "8 of the images are resized from 16×16 to 8×8" in stdout
    assert "3 of the images are resized from 16×16 to 8×8" in stdout
    assert "complex pixels" in stdout


def test_a_pool_of_masks_serves_any_number_of_images(study):
    np.save("scans.npy", make_images(12))
    np.save("masks.npy", masks := (np.random.default_rng(0).random((5, 1, 16)) < 0.3) | (abs(np.arange(16) - 8) < 3))
    keys = MRI_KEYS | {"data": "scans.npy", "mask": "masks.npy", "size": 16, "rate": None, "phase": "simulated"}
    study("run", study.write_grid(**keys, updates=2))
    assert study.stderr.count("a pool of 5 masks for 12 images") == 1
    (row,) = study.query_rows()
    with np.load(study.workspace.get_patches_file(row["data_id"])) as patches:
        indices, planes = patches["origins"][patches["test"]], patches["pixels"][patches["test"]] / patches["peak"]
    truth = planes[:, 0] + 1j * planes[:, 1]
    zero_filled = centered_fft(centered_fft(truth) * masks[indices % 5], inverse=True)
    errors = np.square(np.abs(zero_filled) - np.abs(truth)).mean((1, 2))
    assert row["linear_psnr_db"] == pytest.approx(-10 * np.log10(errors).mean(), abs=1e-3)
    np.save("masks.npy", np.moveaxis(masks.repeat(16, 1), 0, 2))
    grid = study.write_grid(**keys | {"size": None}, centred=True)
    assert "move the axis of the masks to the front" in study("plan", grid, exit_code=2)

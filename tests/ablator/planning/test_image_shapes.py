"""Complex, multi-coil, color and rectangular studies, and plugins with deepinv's interface."""

import re

import numpy as np
import pytest
from helpers import make_smooth_image, read_documented_source, write_kspace
from PIL import Image

import ablator
from core.data.coils import simulate_coil_maps
from core.data.espirit import centered_fft

pytestmark = pytest.mark.slow

MRI_KEYS = {"matrix": "fourier", "crop": "whole", "size": None, "rate": None, "batch_size": 2}
BASELINES = 'baselines = ["adjoint", "cg", "tv"]'


def make_column_mask(width=24):
    return (np.arange(width) % 2 == 0) | (abs(np.arange(width) - width // 2) <= 6)


def compute_psnr_db(estimate, truth):
    return -10 * np.log10(np.mean((np.abs(estimate) - np.abs(truth)) ** 2) / np.abs(truth).max() ** 2)


def test_measured_kspace_is_reconstructed_in_its_original_units(study):
    mask, maps = np.tile(make_column_mask(), (30, 1)), simulate_coil_maps(4, 30, 24)
    np.save("mask.npy", mask)
    np.save("maps.npy", 7 * maps)
    keys = MRI_KEYS | {"mask": "mask.npy", "coils": "maps.npy", "phase": "simulated"}
    keys |= {"algorithm": "admm", "updates": 12}
    stdout = study("run", study.write_grid(f"[[table]]\nnumber = 1\n{BASELINES}", **keys))
    assert "30x24" in stdout
    assert "on 30×24 complex pixels" in study.stderr
    (row,) = ablator.Study().table(1).to_numpy()
    assert min(row[0], row[2], row[3]) > row[1] + 3

    truth = 5e-4 * (0.2 + make_smooth_image(99, (30, 24))) * np.exp(1j * np.linspace(0, 1, 24))
    np.save("full.npy", kspace := centered_fft(truth * maps))
    np.save("scan.npy", kspace * mask)
    np.save("maps.npy", maps)
    (run_id,), zero_filled = study.get_run_ids(), (centered_fft(kspace * mask, inverse=True) * maps.conj()).sum(0)
    study("reconstruct", run_id, "full.npy", "--mask", "mask.npy", "--coils", "maps.npy", "--out", "given")
    study("reconstruct", run_id, "scan.npy", "--out", "estimated")
    assert np.linalg.norm(np.load("given.npy") - truth) < 0.05 * np.linalg.norm(truth)
    assert compute_psnr_db(np.load("given.npy"), truth) > compute_psnr_db(zero_filled, truth) + 3
    assert compute_psnr_db(np.load("estimated.npy"), truth) > 25
    np.save("corner.npy", np.fft.ifftshift(kspace))
    assert "fftshift" in study("reconstruct", run_id, "corner.npy", exit_code=2)


def test_fastmri_files_need_no_coils_key(study):
    for name, seeds, coil_counts in (("train", (0, 1, 2), (3, 4, 4)), ("holdout", (3, 4), (2, 5))):
        (study.directory / name).mkdir()
        for seed, count in zip(seeds, coil_counts, strict=True):
            write_kspace(study.directory / name / f"file{seed}.h5", seed, count, gain=10.0**-seed)
    sections = '[[test]]\nname = "holdout"\ndata = "holdout"\n'
    sections += '[[table]]\nnumber = 1\ntest = "holdout"\nrows = "image"\nbaselines = ["adjoint", "cg"]'
    keys = MRI_KEYS | {"data": "train", "size": 48, "rate": 0.5, "backprojection": "pinv", "protocol": "simulated"}
    study("run", study.write_grid(sections, **keys))
    assert [(row["coils"], row["phase"], row["peak"]) for row in study.query_rows()] == [("data", "measured", 1)]
    table = ablator.Study().table(1)
    assert list(table.index) == ["file3[0]", "file3[1]", "file4[0]", "file4[1]", "mean"]
    assert table.to_numpy().min() > 12
    assert (table["Aᵀy"] < table.CG).all()
    stdout = study("reconstruct", study.get_run_ids()[0], "holdout/file4.h5")
    assert f"file4[1]: {table.iloc[3, 0]:.2f} dB" in stdout
    assert "one mask" in study("plan", study.write_grid(**keys, start="linear"), exit_code=2)
    assert 'crop = "whole"' in study("plan", study.write_grid(**keys | {"crop": "tiles"}), exit_code=2)


def test_per_image_masks_and_coil_maps(study):
    rng = np.random.default_rng(0)
    np.save("scans.npy", [make_smooth_image(i, (12, 16)) * np.exp(1j * i) * (i != 3) for i in range(20)])
    np.save("masks.npy", masks := (rng.random((20, 1, 16)) < 0.3) | (abs(np.arange(16) - 8) < 2))
    np.save("maps.npy", maps := np.stack([np.roll(simulate_coil_maps(3, 12, 16), i, 1) for i in range(20)]))
    keys = MRI_KEYS | {"data": "scans.npy", "mask": "masks.npy", "coils": "maps.npy", "size": 12, "slice_axis": 0}
    study("run", study.write_grid(**keys))
    (row,) = study.query_rows()
    assert (row["phase"], row["width"], row["rate"]) == ("measured", 16, pytest.approx(masks.mean()))
    with np.load(study.workspace.get_patches_file(row["data_id"])) as patches:
        indices, peak = patches["origins"][patches["test"]], float(patches["peak"])
    truth = np.load("scans.npy")[indices] / peak
    coil_images = centered_fft(centered_fft(truth[:, None] * maps[indices]) * masks[indices, None], inverse=True)
    errors = np.square(np.abs((coil_images * maps[indices].conj()).sum(1)) - np.abs(truth)).mean((1, 2))
    assert row["linear_psnr_db"] == pytest.approx(-10 * np.log10(errors).mean(), abs=1e-3)
    np.save("maps.npy", maps[1:])
    assert re.search(r"\b19\b.*\b20\b", study("plan", "grid.toml", exit_code=2))


def test_documented_gray_plugins_work_on_color_images(study):
    for name in ("heavy_ball.py", "parts.py"):
        (study.directory / name).write_text(read_documented_source(name))
    (study.directory / "images").mkdir()
    for seed in range(13):
        pixels = (255 * np.dstack([make_smooth_image(3 * seed + c, (20, 27)) for c in range(3)])).astype(np.uint8)
        Image.fromarray(pixels).save(f"images/{seed}.png" if seed else "new.png")
    keys = {"data": "images", "colour": True, "algorithm": "heavy_ball:HeavyBall", "matrix": "parts:Blur", "rate": 1}
    study("run", study.write_grid(projector=["parts:Small", "dncnn"], start="linear", **keys))
    for run_id in study.get_run_ids():
        stdout = study("reconstruct", run_id, "new.png", "--out", "output")
        error = np.mean((np.load("output.npy") - np.asarray(Image.open("new.png"))) ** 2)
        assert error < 25**2
        assert f"step 2: {10 * np.log10(255**2 / error):.2f} dB" in stdout
    study("report", "--all")
    assert "`shape`" in study("plan", study.write_grid(width=6, **keys), exit_code=2)


DEEPINV_STYLE_SOURCE = """
import torch
from torch import nn

class Pooling:
    def __init__(self, shape, factor=2):
        self.factor = factor

    def A(self, x):
        return nn.functional.avg_pool2d(x, self.factor)

    def A_adjoint(self, y):
        return nn.functional.interpolate(y, scale_factor=self.factor) / self.factor**2

pooling = Pooling(None)

class Denoiser(nn.Module):
    def __init__(self, in_channels=3, out_channels=3, width=4):
        super().__init__()
        first = nn.Conv2d(in_channels, width, 3, padding=1)
        self.body = nn.Sequential(first, nn.ReLU(), nn.Conv2d(width, out_channels, 1))

    def forward(self, x, sigma):
        return x + sigma.view(-1, 1, 1, 1) * self.body(x)
"""


def test_deepinv_style_operators_and_denoisers(study):
    (study.directory / "plugins.py").write_text(DEEPINV_STYLE_SOURCE)
    lines = 'matrix = ["plugins:pooling", { name = "plugins:Pooling", factor = [2, 4] }]'
    study("run", study.write_grid(lines, projector="plugins:Denoiser", residual=[False, True], width=12, rate=None))
    results = ablator.results().sort_values("rate")
    assert results.rate.tolist() == [1 / 16] * 2 + [1 / 4] * 4
    assert np.ptp(results.psnr_db[2:]) < 0.01  # a denoiser outputs the image, with or without `residual`
    assert results.psnr_db.iloc[2] > results.psnr_db.iloc[0] + 3

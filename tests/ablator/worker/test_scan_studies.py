"""Studies on raw k-space, which follow fastMRI's protocol by default."""

import shutil

import h5py
import numpy as np
import pytest
import torch
from helpers import write_scan

import ablator
from core.data.espirit import centered_fft
from core.data.scan_masks import draw_column_mask

pytestmark = pytest.mark.slow

KEYS = {"data": "knee", "matrix": "fourier", "size": None, "rate": None, "batch_size": 2, "updates": 3}
SECTIONS = """
[[test]]
name = "holdout"
data = "holdout"
[[test]]
name = "faster"
acceleration = 2.5
[[table]]
number = 1
test = "holdout"
rows = "image"
columns = "algorithm"
baselines = ["adjoint", "cg", "tv"]
[[table]]
number = 2
test = "faster"
columns = "algorithm"
metric = ["nmse", "own:compute_error"]
baselines = ["own:scale_adjoint"]
[[figure]]
number = 1
kind = "images"
test = "holdout"
lines = "algorithm"
"""
PLUGINS = """
def compute_error(estimate, truth):
    return (estimate - truth).abs().mean((1, 2, 3))

def scale_adjoint(y, operator, weight):
    return operator.adjoint(y) / (1 + weight)
"""


@pytest.fixture
def study(study):
    for seed, split in enumerate(["train", "train", "val", "val"]):
        write_scan(study.directory / f"knee/multicoil_{split}/file{seed}.h5", seed, 2 + seed % 2, 20 + seed)
    return study


def compute_psnr_db(estimate, target):
    return 10 * np.log10(target.max() ** 2 / np.mean((estimate - target) ** 2))


def test_scores_tests_and_reconstructions_follow_the_protocol(study):
    kspace, target = write_scan(study.directory / "holdout/new.h5", 9, coil_count=4, gain=50, slice_count=3)
    (study.directory / "own.py").write_text(PLUGINS)
    stdout = study("run", study.write_grid(SECTIONS, **KEYS, acceleration=2, algorithm=["pgd", "varnet"]))
    assert "4 / 2 / 2 slices of 2 / 1 / 1 volumes" in study.stderr
    assert "fastMRI protocol" in stdout
    assert "simulated" not in stdout
    rows = study.query_rows("select * from results order by algorithm")
    assert {(r["protocol"], r["mask"], r["rate"], r["center_fraction"], r["size"]) for r in rows} == {
        ("fastmri", "random", 0.5, 0.16, 16)
    }
    assert [(row["projector"], 0 < row["nmse"] < 10) for row in rows] == [("dncnn", True), ("varnet", True)]
    assert study.query_rows("select distinct rate, center_fraction from runs where acceleration = 2.5") == [
        {"rate": 0.4, "center_fraction": 0.128}
    ]
    assert max(path.stat().st_size for path in study.workspace.get_cache_path("patches", "").iterdir()) < kspace.nbytes
    study("report", "--all")
    assert "mean over 1 volume" in study("report", "--table", 2)

    mask = draw_column_mask("random", 20, 2, 0.16, list(map(ord, "new.h5"))).is_sampled
    zero_filled = np.linalg.norm(centered_fft(kspace * mask, inverse=True), axis=1)[:, 8:24, 2:18]
    scores = ablator.Study().table(1).loc["new"]
    assert scores["Aᵀy"] == pytest.approx(compute_psnr_db(zero_filled, target), abs=0.01)

    run_id = rows[0]["run_id"]
    assert f"step 2: {scores['PGD']:.2f} dB" in study("reconstruct", run_id, "holdout/new.h5", "--out", "full")
    expected = np.load("full.npy")
    assert compute_psnr_db(expected, target) == pytest.approx(scores["PGD"], abs=0.01)
    (study.directory / "scanner").mkdir()
    with h5py.File("scanner/undersampled.h5", "w") as file:
        file.update(kspace=kspace * mask, mask=mask[0])
    np.save("scan.npy", kspace * mask)
    np.save("mask.npy", mask[0])
    assert "dB" not in study("reconstruct", run_id, "scanner", "--out", "stored")
    study("reconstruct", run_id, "scan.npy", "--mask", "mask.npy", "--out", "array")
    loaded = ablator.load(run_id)(torch.from_numpy(kspace * mask))
    for actual in (np.load("stored/undersampled.npy"), np.load("array.npy"), loaded):
        np.testing.assert_allclose(actual, expected, atol=1e-3 * target.max())
    assert "--coils" in study("reconstruct", run_id, "scan.npy", "--coils", "mask.npy", exit_code=2)
    assert "cannot be exported" in study("export-model", run_id, "model.pt2", exit_code=2)


def test_masks_in_a_file_have_the_encoded_size(study):
    for seed in range(3):
        write_scan(study.directory / f"scans/{seed}.h5", seed)
    masks = np.random.default_rng(0).random((5, 32, 20)) < 0.2
    masks[:, 13:19, 7:13] = True
    np.save("pool.npy", masks)
    np.save("columns.npy", abs(np.arange(20) - 10) < 4)
    study("run", study.write_grid(**KEYS | {"data": "scans", "mask": ["columns.npy", "pool.npy"]}))
    rows = study.query_rows("select * from results order by mask")
    assert [(row["size"], row["rate"]) for row in rows] == [(16, 0.35), (16, pytest.approx(masks.mean()))]
    assert "is 32×21" in study("plan", study.write_grid(**KEYS, mask="columns.npy"), exit_code=2)


def test_a_changed_file_fails_the_run_and_moved_data_keeps_its_id(study):
    study("plan", study.write_grid(**KEYS))
    run_ids = study.get_run_ids()
    shutil.move("knee", "moved")
    study("plan", study.write_grid(**KEYS | {"data": "moved"}))
    assert study.get_run_ids() == run_ids
    write_scan(study.directory / "moved/multicoil_train/file0.h5", 7)
    study("run", exit_code=1)
    assert "file0.h5 has changed" in study.query_rows()[0]["note"]
    assert "1 run added" in study("plan", "grid.toml")


def test_simulation_is_chosen_explicitly_and_is_marked(study):
    stdout = study("run", study.write_grid(**KEYS | {"size": 8, "rate": 0.5}, crop="whole", protocol="simulated"))
    assert "K-space is simulated" in stdout
    assert study.query_rows()[0]["protocol"] == "simulated"


@pytest.mark.parametrize(
    ("keys", "sections", "message"),
    [
        ({"size": 8}, "", "not resized"),
        ({"crop": "tiles"}, "", 'crop = "whole"'),
        ({"rate": 0.5, "acceleration": 4}, "", "contradicts"),
        ({"acceleration": 8}, "", "fully sampled center"),
        ({}, '[[test]]\nname = "noisy"\nsigma = 0.1', "sigma = 0.1 cannot be combined"),
        ({}, '[[test]]\nname = "visit"\ndata = "visit.h5"', "same patient"),
        ({}, '[[table]]\nnumber = 1\nmetric = "input_snr_db"', "simulated noise"),
    ],
)
def test_plan_refuses(study, keys, sections, message):
    write_scan(study.directory / "visit.h5", 8, patient="patient 0")
    assert message in study("plan", study.write_grid(sections, **KEYS | keys), exit_code=2)

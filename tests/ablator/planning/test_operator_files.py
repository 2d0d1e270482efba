"""Matrices and masks from files: what they imply at `plan`, and reconstruction in their units and pixel order."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from helpers import StudyDriver, make_smooth_image
from PIL import Image

from ablator.storage.atomic_files import read_json

_RNG = np.random.default_rng(0)
MATRICES = {
    "sparse.npz": 50 * _RNG.normal(size=(30, 64)),
    "complex.npy": 50 * (_RNG.normal(size=(30, 64)) + 1j * _RNG.normal(size=(30, 64))),
    "ct.mat": np.random.default_rng(0).normal(size=(40, 64)),
}
_IS_LOW_FREQUENCY = np.abs(np.fft.fftfreq(16)) < 0.2
MASK = np.outer(_IS_LOW_FREQUENCY, _IS_LOW_FREQUENCY) | (np.random.default_rng(0).random((16, 16)) < 0.1)
TABLE = """
[[table]]
number = 1
columns = [
    { matrix = ["sparse.npz", "complex.npy"], data = "scans.npy", crop = "whole" },
    { matrix = "ct.mat", backprojection = "adjoint" },
    { matrix = "fourier", mask = "mask.npy", start = "zero" },
    { matrix = "gaussian", size = 8, rate = 0.5 },
]
"""


def make_scan(seed):
    return 3000 * make_smooth_image(seed, (8, 8)) - 1000


@pytest.fixture(scope="module")
def _trained_study(tmp_path_factory, image_directory):
    study = StudyDriver(directory := tmp_path_factory.mktemp("operator_files"), image_directory)
    scipy.sparse.save_npz(directory / "sparse.npz", scipy.sparse.coo_array(MATRICES["sparse.npz"]))
    np.save(directory / "complex.npy", MATRICES["complex.npy"])
    scipy.io.savemat(directory / "ct.mat", {"A": MATRICES["ct.mat"], "x": np.ones((8, 8))})
    np.save(directory / "mask.npy", MASK)
    np.save(directory / "scans.npy", [make_scan(seed) for seed in range(300)])
    study("run", study.write_grid(TABLE, size=None, rate=None, start="linear", backprojection="pinv"))
    return study


@pytest.fixture
def trained_study(_trained_study, monkeypatch):
    monkeypatch.chdir(_trained_study.directory)
    return _trained_study


def get_result(study, matrix):
    (row,) = study.query_rows(f"select * from results where matrix = '{matrix}'")
    return row


def reconstruct_measurements(study, matrix, y):
    np.save("y.npy", y)
    study("reconstruct", get_result(study, matrix)["run_id"], "y.npy", "--out", "x")
    return np.load("x.npy")


@pytest.mark.slow
def test_a_matrix_file_sets_size_and_rate_and_is_identified_by_its_contents(study):
    np.save("A.npy", matrix := np.random.default_rng(0).normal(size=(80, 64)))
    study("plan", study.write_grid(matrix="A.npy", size=None, rate=None))
    assert [(row["matrix"], row["size"], row["rate"]) for row in study.query_rows()] == [("A.npy", 8, 1.25)]
    np.save("B.npy", np.asfortranarray(matrix))
    assert "no run added" in study("plan", study.write_grid(matrix="B.npy", rate=None))
    assert "size = 16 contradicts A.npy" in study("plan", study.write_grid(matrix="A.npy", size=16), exit_code=2)
    assert "rate = 0.5 contradicts A.npy" in study("plan", study.write_grid(matrix="A.npy"), exit_code=2)


@pytest.mark.slow
def test_a_mask_sets_size_and_rate_and_is_rejected_as_a_matrix(study):
    def plan_grid(exit_code=0, **keys):
        return study("plan", study.write_grid(size=None, rate=None, **keys), exit_code=exit_code)

    np.save("mask.npy", MASK)
    Image.fromarray(np.fft.fftshift(MASK)).save("centered.png")
    for name in ("mask.npy", "centered.png"):
        assert "`mask`" in plan_grid(matrix=name, exit_code=2)
    assert 'matrix = "fourier"' in plan_grid(mask="mask.npy", exit_code=2)
    plan_grid(matrix="fourier", mask="mask.npy")
    assert [(row["size"], row["rate"], row["mask"]) for row in study.query_rows()] == [(16, MASK.mean(), "mask.npy")]
    assert "no run added" in plan_grid(matrix="fourier", mask="centered.png")


@pytest.mark.slow
def test_pixel_order_defaults_to_column_for_matlab_and_counts_in_the_id(study):
    scipy.io.savemat("ct.mat", {"A": MATRICES["ct.mat"]})
    study("plan", study.write_grid(matrix="ct.mat", rate=None))
    assert [row["pixel_order"] for row in study.query_rows()] == ["column"]
    assert "1 run added" in study("plan", "grid.toml", "--set", "pixel_order=row")


@pytest.mark.slow
@pytest.mark.parametrize("matrix", ["sparse.npz", "complex.npy"])
def test_raw_measurements_reconstruct_in_the_units_of_the_data(trained_study, matrix):
    truth = make_scan(999)
    assert (
        np.abs(reconstruct_measurements(trained_study, matrix, MATRICES[matrix] @ truth.ravel()) - truth).mean() < 100
    )
    assert Image.open("x.png").width > 100
    np.save("y.npy", np.ones(7))
    run_id = get_result(trained_study, matrix)["run_id"]
    assert "measurements" in trained_study("reconstruct", run_id, "y.npy", exit_code=2)


@pytest.mark.slow
def test_measurements_of_a_matlab_matrix_reconstruct_in_column_major_order(trained_study):
    truth = 255 * make_smooth_image(99)[:8, :8]
    y = MATRICES["ct.mat"] @ truth.ravel(order="F")
    assert np.abs(reconstruct_measurements(trained_study, "ct.mat", y) - truth).mean() < 6


@pytest.mark.slow
def test_masked_kspace_reconstructs_in_fft_order(trained_study):
    truth = 255 * make_smooth_image(99, (16, 16))
    y = np.fft.fft2(truth, norm="ortho")[MASK]
    assert np.abs(reconstruct_measurements(trained_study, "fourier", y) - truth).mean() < 12


@pytest.mark.slow
def test_an_image_of_any_size_is_reconstructed_by_tiles(trained_study):
    run_id = get_result(trained_study, "gaussian")["run_id"]
    Image.fromarray(truth := (255 * make_smooth_image(99, (21, 43))).astype(np.uint8)).save("photo.png")
    output = trained_study("reconstruct", run_id, "photo.png")
    psnr = 10 * np.log10(255**2 / np.mean((np.load(f"photo-{run_id[:8]}.npy") - truth) ** 2))
    assert psnr > 26
    assert f"step 2: {psnr:.2f} dB" in output
    assert "--out photo.png" in trained_study("reconstruct", run_id, "photo.png", "--out", "photo", exit_code=2)
    assert read_json(trained_study.workspace.get_run(run_id).result_file)["scores"]["linear_kind"] == "mmse"

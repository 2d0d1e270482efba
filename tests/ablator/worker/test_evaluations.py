"""`[[test]]` sections: evaluation on whole images and other measurements, baselines, costs, tables and figures."""

import csv
import shutil
import subprocess

import numpy as np
import pytest
import torch
from helpers import StudyDriver, make_smooth_image, require_program
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import ablator

pytestmark = pytest.mark.slow

IMAGE_SHAPES = {"bird": (21, 43), "boat_1": (32, 32), "house": (30, 17)}
TEST_SECTIONS = """
[[test]]
name = "set"
data = "set/"

[[test]]
name = "noisy"
sigma = [0, 0.05, 0.2]

[[test]]
name = "sparser"
rate = 0.25
"""
REPORT_SECTIONS = """
[[table]]
number = 1
test = "set"
rows = "image"
columns = "algorithm"
metric = ["psnr_db", "ssim", "parameters", "flop", "inference_ms"]
baselines = ["adjoint", "linear", "tv"]

[[table]]
number = 2
test = ["noisy", "sparser"]
rows = "algorithm"
columns = "test"

[[figure]]
number = 1
kind = "robustness"
test = "noisy"
lines = "algorithm"

[[figure]]
number = 2
kind = "images"
test = "set"
image = "House.png"
lines = "algorithm"
baselines = ["linear", "tv"]

[[figure]]
number = 3
test = "set"
lines = "algorithm"

[[claim]]
name = "C"
test = "set"
this = { algorithm = "demun" }
that = { algorithm = "pgd" }
"""
GRID_KEYS = {"algorithm": ["demun", "pgd"], "start": "linear", "seed": [0, 1]}


def write_image_set(directory):
    directory.mkdir()
    for seed, (name, shape) in enumerate(IMAGE_SHAPES.items(), start=50):
        # Saturated pixels make the scores depend on whether the estimate is clipped.
        pixels = np.clip(330 * make_smooth_image(seed, shape) - 40, 0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{name}.png")


@pytest.fixture(scope="module")
def template_study(tmp_path_factory, image_directory):
    """Train four runs, then add the tests to the grid and evaluate them."""
    study = StudyDriver(tmp_path_factory.mktemp("evaluated"), image_directory)
    write_image_set(study.directory / "set")
    study("run", study.write_grid(**GRID_KEYS))
    study("plan", study.write_grid(TEST_SECTIONS + REPORT_SECTIONS, **GRID_KEYS))
    assert "Runs: 4 done\nEvaluations: " in study.stdout
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOKY_MAX_CPU_COUNT", "1")  # one worker, so that its cache of measured images is observable
        study("run")
    return study


@pytest.fixture
def evaluated(template_study, study):
    """Return a private copy of the evaluated study."""
    shutil.copytree(template_study.directory, study.directory, dirs_exist_ok=True)
    return study


def reconstruct_blockwise(network, truth):
    """Apply the standard protocol: zero-pad, reconstruct each 8×8 block, crop, and clip to [0, 255]."""
    padded = np.pad(truth / 255, [(0, -size % 8) for size in truth.shape])
    estimate = np.zeros_like(padded)
    for top in range(0, padded.shape[0], 8):
        for left in range(0, padded.shape[1], 8):
            block = torch.tensor(padded[top : top + 8, left : left + 8]).float().reshape(1, 64)
            estimate[top : top + 8, left : left + 8] = network(network.operator(block))[0]
    return 255 * estimate[: truth.shape[0], : truth.shape[1]].clip(0, 1)


def test_scores_match_scikit_image(evaluated):
    rows = evaluated.query_rows("select * from evaluations where test = 'set'")
    expected_pairs = [(run_id, name) for run_id in evaluated.get_run_ids() for name in IMAGE_SHAPES]
    assert sorted((row["run_id"], row["image"]) for row in rows) == expected_pairs
    for row in rows:
        truth = np.asarray(Image.open(f"set/{row['image']}.png"))
        estimate = reconstruct_blockwise(ablator.load(row["run_id"]), truth)
        assert row["psnr_db"] == pytest.approx(peak_signal_noise_ratio(truth * 1.0, estimate, data_range=255), abs=1e-3)
        assert row["ssim"] == pytest.approx(structural_similarity(truth * 1.0, estimate, data_range=255), abs=1e-4)


def test_reconstruct_command_matches_the_test_scores(evaluated):
    run_id = evaluated.get_run_ids()[0]
    printed = evaluated("reconstruct", run_id, "set", "--out", "output")
    for row in evaluated.query_rows(f"select * from evaluations where test = 'set' and run_id = '{run_id}'"):
        assert f"{row['image']}: {row['psnr_db']:.2f} dB, SSIM {row['ssim']:.4f}" in printed
        assert np.load(f"output/{row['image']}.npy").shape == IMAGE_SHAPES[row["image"]]
    assert "lies among the images" in evaluated("reconstruct", run_id, "set", "--out", "set", exit_code=2)


def test_unchanged_problem_matches_the_run_and_harder_ones_score_lower(evaluated):
    means = ablator.Study().evaluations().groupby(["test", "run_id"]).psnr_db.mean()
    run_psnr = ablator.results().set_index("run_id").psnr_db
    np.testing.assert_allclose(means["noisy sigma=0"], run_psnr, atol=1e-4)
    assert (means["noisy sigma=0.2"] < means["noisy sigma=0.05"] - 3).all()
    assert (
        means["sparser"].between(15, run_psnr.min() - 1)
    ).all()  # the linear initial estimate is refitted to the new matrix


def test_nothing_is_trained_or_measured_twice(evaluated):
    assert [len(evaluated.workspace.get_run(run_id).read_attempts()) for run_id in evaluated.get_run_ids()] == [1] * 4
    logs = "".join(path.read_text() for path in evaluated.directory.glob("jobs/*/log.txt"))
    assert logs.count("read and measured 3 images") == 2  # once for the baselines, and once for all runs
    attempt_files = sorted(evaluated.directory.glob("jobs/*/attempt*"))
    evaluated("run", evaluated.write_grid((TEST_SECTIONS + REPORT_SECTIONS).replace('"set"', '"renamed"'), **GRID_KEYS))
    assert sorted(evaluated.directory.glob("jobs/*/attempt*")) == attempt_files
    assert len(evaluated.query_rows("select * from evaluations where test = 'renamed'")) == 12


def test_table_has_images_baselines_and_costs(evaluated):
    table, scores = ablator.Study().table(1), ablator.Study().evaluations().query("test == 'set'")
    assert list(table.columns) == ["DeMUN", "PGD", "Aᵀy", "linear", "TV"]
    pgd_scores = scores.query("algorithm == 'pgd'")
    assert table.PGD["house", "SSIM"] == pytest.approx(pgd_scores.query("image == 'house'").ssim.mean())
    assert table.PGD["mean", "PSNR (dB)"] == pytest.approx(pgd_scores.psnr_db.mean(), abs=1e-4)
    assert table.TV["mean", "PSNR (dB)"] > table["Aᵀy"]["mean", "PSNR (dB)"] + 10
    assert table.PGD["", "Parameters"] == 2 * (40 + 152 + 36) + 2
    assert table.PGD["", "FLOP a patch"] == 2 * (2 * 64 * (36 + 144 + 36) + 5 * 32 * 64)
    assert table.PGD["", "ms a patch"] > 0
    cells = list(csv.DictReader(evaluated("report", "--table", "1", "--format", "csv").splitlines()))
    (tv,) = (c for c in cells if (c["column"], c["image"], c["metric"]) == ("TV", "bird", "ssim"))
    assert (float(tv["value"]), tv["source"]) == (table.TV["bird", "SSIM"], "baseline")


def test_claim_uses_the_scores_of_its_test(evaluated):
    (row,) = ablator.Study().claims().to_dict("records")
    means = ablator.Study().evaluations().query("test == 'set'").groupby("algorithm").psnr_db.mean()
    assert row["difference_db"] == pytest.approx(means["demun"] - means["pgd"], abs=1e-4)
    assert (row["test"], row["test_subjects"]) == ("set", 3)
    assert "on set" in evaluated("report", "--claims", "--compare")


def test_figures_show_the_scores(evaluated):
    table = (results := ablator.Study()).table(2)
    line = results.figure(1).axes[0].lines[0]
    assert list(line.get_xdata()) == [0, 0.05, 0.2]
    np.testing.assert_allclose(list(line.get_ydata()), table.iloc[0, :3])
    (first,) = results.evaluations().query("image == 'house' and algorithm == 'pgd' and seed == 0").itertuples()
    titles = [axes.get_title() for axes in results.figure(2).axes]
    assert f"PGD\n{first.psnr_db:.2f} dB / {first.ssim:.4f}" in titles
    final_psnr = results.figure(3).axes[0].lines[0].get_ydata()[-1]
    assert final_psnr == pytest.approx(results.table(1).DeMUN["mean", "PSNR (dB)"])
    assert results.figure(4).axes[0].get_xlabel() == "FLOP a patch"


def test_evaluations_survive_export_and_database_rebuild(evaluated, tmp_path):
    query = "select * from evaluations order by 1, 2, 3"
    printed, rows = evaluated("report", "--compare"), evaluated.query_rows(query)
    evaluated("clean")
    evaluated.workspace.db.unlink()
    assert evaluated("report", "--compare") == printed
    assert ablator.export("all.jsonl") == 4
    (other := StudyDriver(tmp_path / "other", evaluated.image_directory)).directory.mkdir()
    other("import", evaluated.directory / "all.jsonl")
    assert (other("report", "--compare"), other.query_rows(query)) == (printed, rows)
    assert "There is no picture here" in other("report", "--figure", "2")


def test_full_report_compiles(evaluated):
    evaluated("report", "--all")
    require_program(shutil.which("pdflatex"), "LaTeX")
    subprocess.run(["pdflatex", "-halt-on-error", "report.tex"], cwd="report", check=True, capture_output=True)


def test_changed_image_needs_new_evaluations_and_archives_the_table(evaluated):
    old_table = evaluated("report", "--table", "1")
    Image.fromarray((255 * make_smooth_image(7, (9, 9))).astype(np.uint8)).save("set/bird.png")
    assert "test set has changed" in evaluated("plan", "grid.toml", "--table", "2", exit_code=2)
    assert "--study grid.2" in evaluated("plan", "grid.toml")
    assert "missing" in evaluated("report", "--table", "1")
    assert evaluated("report", "--table", "1", "--study", "grid.2") == old_table
    assert not evaluated.query_rows("select * from evaluations where test = 'set'")


def test_evaluation_stays_planned_after_a_failed_run_and_diverges_after_a_diverged_one(study):
    (study.directory / "bad.py").write_text(
        "from core.models.projectors import DnCNN\nclass Broken(DnCNN):\n    forward = None\n"
        "class Diverging(DnCNN):\n    def forward(self, x):\n        return super().forward(x) / 0\n"
    )
    sections = (
        '[[test]]\nname = "t"\nsigma = 0.1\n[[table]]\nnumber = 1\ntest = "t"\ncolumns = "projector"\nbaselines = []'
    )
    printed = study("run", study.write_grid(sections, projector=["bad:Broken", "bad:Diverging"]), exit_code=1)
    assert printed.split("\n\n")[1].split()[-2:] == ["missing", "diverged"]
    assert sorted(task["state"] for task in study.get_status()["evaluations"]) == ["diverged", "planned"]

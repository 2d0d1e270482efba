"""Learned operators, mixed rates and whole-image operators, from a grid file to tables, figures and loaded networks."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write_images
from PIL import Image
from scipy import ndimage

import ablator

pytestmark = pytest.mark.slow

PLUGIN_SOURCE = """
import torch
from core.operators import Operator

class Learned(Operator):
    def __init__(self, size, rate):
        super().__init__(size, rate)
        self.phi = torch.nn.Parameter(torch.randn(round(rate * size**2), size**2) / size)

    def forward(self, x):
        return x @ self.phi.T

class Box(Operator):
    def forward(self, x):
        return torch.nn.functional.avg_pool2d(x.view(-1, 1, self.size, self.size), 3, 1, 1).flatten(1)
"""
IMAGE_TEST = '[[test]]\nname = "set"\ndata = "set/"\n'
TABLE = '[[table]]\nnumber = 1\ntest = "set"\nrows = "rate"\ncolumns = {columns}\nbaselines = {baselines}\n'
SHORT_RUN = {"updates": 8, "denoising": 0, "lr": 0.01}


@pytest.fixture
def image(study):
    """Write the plugins and a test set of one image, and return that image in [0, 1]."""
    Path("ops.py").write_text(PLUGIN_SOURCE)
    (path,) = write_images(Path("set"), count=1, shape=(16, 24), first_seed=100).iterdir()
    return np.asarray(Image.open(path), np.float32) / 255


def compute_psnr(estimate, truth):
    return -10 * np.log10(np.mean((np.clip(np.asarray(estimate), 0, 1) - truth) ** 2))


def get_test_scores(study):
    return {row["run_id"]: row["psnr_db"] for row in study.query_rows("select * from evaluations")}


def test_learned_operator_is_used_by_tests_baselines_and_loaded_networks(study, image):
    columns = '[{ learn_matrix = false }, { learn_matrix = true }, { matrix = "ops:Learned", label = "own" }]'
    sections = IMAGE_TEST + TABLE.format(columns=columns, baselines='"adjoint"')
    output = study("run", study.write_grid(sections, **SHORT_RUN, rate=0.25, start="linear", backprojection="wiener"))
    fixed, *learned = study.query_rows("select * from results order by learn_matrix, matrix")
    scores = get_test_scores(study)
    baselines = [float(row["value"]) for row in study.read_csv("report", "--table", "1") if row["source"] == "baseline"]
    assert "Aᵀy, learned matrix" in output
    blocks = torch.from_numpy(image).view(2, 8, 3, 8).transpose(1, 2).reshape(1, 2, 3, 64)
    for row in (fixed, *learned):
        network = ablator.load(row["run_id"])
        y = network.operator(blocks.view(6, 64))
        assert compute_psnr(network(y.view(1, 2, 3, -1))[0], image) == pytest.approx(scores[row["run_id"]], abs=1e-3)
        adjoint_psnr = compute_psnr(network.operator.adjoint(y), blocks.view(6, 64).numpy())
        assert pytest.approx(adjoint_psnr, abs=1e-3) in baselines
    for row in learned:
        assert row["learn_matrix"]
        assert row["linear_psnr_db"] > fixed["linear_psnr_db"] + 0.5
        assert f"{scores[row['run_id']]:.2f} dB" in study("reconstruct", row["run_id"], "set", "--out", "made")

    study("export-model", learned[0]["run_id"], "model.pt2")
    exported, operator = (torch.export.load(name).module() for name in ("model.pt2", "model.operator.pt2"))
    network, x = ablator.load(learned[0]["run_id"]), blocks.view(6, 64)
    torch.testing.assert_close(operator(x), x @ network.operator.matrix.T)
    torch.testing.assert_close(exported(operator(x)), network(network.operator(x)), atol=1e-3, rtol=0)
    figure = ablator.Study().figure(4)
    assert [axes.images[0].get_array().shape for axes in figure.axes] == [(9, 16 * 9, 3)] * 2


def test_mixed_run_is_scored_at_each_rate_beside_a_plain_run(study):
    rates = "rate = [0.5, { mix = [0.125, 0.5] }]"
    study("run", study.write_grid(rates, **SHORT_RUN | {"updates": 60}, rate=None, patches=2000, batch_size=2))
    plain, mixed = study.query_rows("select * from results order by rate_mix")
    assert (plain["rate_mix"], mixed["rate_mix"], mixed["rate"]) == (None, "0.125+0.5", 0.5)
    query = "select test, avg(psnr_db) as psnr_db from evaluations where run_id = '{}' group by test order by test"
    low, high = study.query_rows(query.format(mixed["run_id"]))
    assert low["psnr_db"] < high["psnr_db"] == pytest.approx(mixed["psnr_db"], abs=1e-3)
    report = study("report")
    assert all(text in report for text in ("mix of rates 0.125+0.5", f"{low['psnr_db']:.2f}"))

    history = study.query_rows("select * from history order by run_id, epoch")
    assert [row["updates"] for row in history] == [20, 40, 60] * 2
    study("export", "all.jsonl")
    study("import", "all.jsonl", "--db", "other/results.db")
    assert ablator.Study(db="other/results.db").history().epoch.tolist() == [row["epoch"] for row in history]


def test_blur_acts_on_whole_images(study, image):
    np.save("kernel.npy", kernel := np.array([[0.1, 0.6, 0.3]]))
    rows = '[{ matrix = { name = "blur", kernel = "kernel.npy" } }, { matrix = "ops:Box" }]'
    table = f'[[table]]\nnumber = 1\ntest = "set"\nrows = {rows}\nbaselines = "adjoint"\n'
    output = study("run", study.write_grid(IMAGE_TEST + table, **SHORT_RUN, rate=None))
    blurred = ndimage.convolve(image, kernel, mode="wrap")
    assert f"{compute_psnr(ndimage.correlate(blurred, kernel, mode='wrap'), image):.2f}" in output
    built_in, plugin = (row["run_id"] for row in study.query_rows("select * from results order by matrix"))
    padded = np.pad(image, [(0, 8), (0, 0)])
    twice = ndimage.uniform_filter(ndimage.uniform_filter(padded, 3, mode="constant"), 3, mode="constant")
    assert f"{compute_psnr(twice[:16] / ablator.load(plugin).operator.scale ** 2, image):.2f}" in output

    np.save("blurred.npy", 255 * blurred)
    study("reconstruct", built_in, "blurred.npy", "--out", "sharp")
    assert compute_psnr(np.load("sharp.npy") / 255, image) == pytest.approx(get_test_scores(study)[built_in], abs=0.01)


def test_downsampling_has_a_bicubic_baseline_and_a_luma_score(study, image):
    table = TABLE.format(columns='"algorithm"', baselines='"bicubic"') + 'metric = "psnr_y"\n'
    keys = SHORT_RUN | {"matrix": "downsample", "colour": True, "photons": 1e4, "backprojection": "pinv"}
    study("run", study.write_grid(IMAGE_TEST + table, **keys))
    network, bicubic = (float(row["value"]) for row in study.read_csv("report", "--table", "1"))
    assert network > next(iter(get_test_scores(study).values())) + 1.3  # luma spans only 219 of 255
    assert 30 < bicubic < 45


@pytest.mark.parametrize(
    ("sections", "keys", "message"),
    [
        ('[[test]]\nname = "less"\nrate = 0.25', {"learn_matrix": True}, "scored with that matrix"),
        (IMAGE_TEST, {"matrix": "blur", "start": "linear"}, "fitted to one patch"),
        (IMAGE_TEST + TABLE.format(columns='"algorithm"', baselines='"bicubic"'), {}, 'needs matrix = "downsample"'),
        ('matrix = { name = "blur", kernel = "missing.npy" }', {}, "no such file"),
        ("rate = { mix = [0.1, 2] }", {"rate": None}, "two or more different rates"),
        ("", {"matrix": "pca", "size": 65}, "≤ 4096"),
        ("", {"matrix": "dct", "learn_matrix": True, "size": 128}, "the limit is"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_plan_refuses(study, image, sections, keys, message):
    assert message in study("plan", study.write_grid(sections, **keys), exit_code=2)

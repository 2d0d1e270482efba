"""CT from a grid file to tables and exported programs, and the shipped grid's stored results."""

import re
from pathlib import Path

import pytest
import torch
from helpers import REPOSITORY, write_images

import ablator
from core.config.keys import KEYS

ELLIPSES = {"data": "random ellipses", "matrix": "radon", "size": 16, "patches": 20, "rate": None}


def test_rates_with_one_view_count_share_a_run(study):
    output = study("plan", study.write_grid(**ELLIPSES | {"rate": [0.3, 0.31, 0.5]}))
    assert re.findall(r"rate ([\d.]+), (\d+) views", output) == [("0.3", "5"), ("0.31", "5"), ("0.5", "8")]
    assert len(run_ids := study.get_run_ids()) == 2
    study("plan", study.write_grid(**ELLIPSES, views=[5, 8]))
    assert study.get_run_ids() == run_ids
    assert sorted(row["views"] for row in study.query_rows()) == [5, 8]


def test_fbp_and_views_need_radon(study):
    study("plan", study.write_grid(views=3), "--dry-run")
    assert "`views` has no effect" in study.stderr
    grid = study.write_grid('[[table]]\nnumber = 1\nrows = "rate"\ncolumns = "steps"\nbaselines = "fbp"')
    assert 'the baseline fbp needs matrix = "radon", not "gaussian"' in study("plan", grid, exit_code=2)


@pytest.mark.slow
def test_network_is_tested_at_other_views_and_noise_and_is_exported(study):
    write_images(Path("scans"), count=2, shape=(16, 16))
    tests = {"sparse": "views = 3", "half": "rate = 0.5", "dim": "photons = 30", "own": 'data = "scans/"\npeak = 255'}
    sections = "".join(f'[[test]]\nname = "{name}"\n{keys}\n' for name, keys in tests.items())
    sections += f'[[table]]\nnumber = 1\ntest = {list(tests)}\nrows = "test"\ncolumns = "steps"\nbaselines = "fbp"\n'
    keys = {"views": 24, "photons": 1e4, "backprojection": "fbp", "start": "fbp", "augment": "dihedral", "updates": 6}
    study("run", study.write_grid(sections, **ELLIPSES | keys, denoising=2))
    values = [float(row["value"]) for row in study.read_csv("report", "--table", "1") if row["source"] == "baseline"]
    fbp_scores = dict(zip(tests, values, strict=True))
    assert fbp_scores["sparse"] < fbp_scores["half"]
    assert len(set(values)) == 4

    (run_id,) = study.get_run_ids()
    network = ablator.load(run_id)
    assert network.fbp.log_gains.any()
    y = network.operator(torch.rand(2, 256))
    assert y.shape == (2, 24 * 24)
    study("export-model", run_id, "ct.pt2")
    torch.testing.assert_close(torch.export.load("ct.pt2").module()(y), network(y), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_export_matches_the_shipped_grid_and_the_documented_scores(study):
    study("import", REPOSITORY / "results/ct.jsonl")
    rows = [row for row in study.read_csv("report", "--table", "1") if row["metric"] == "psnr_db" and row["value"]]
    page = (REPOSITORY / "docs/how-to/ct.md").read_text()
    assert len(rows) == 10
    assert [row for row in rows if f"| {float(row['value']):.2f} |" not in page] == []
    assert "TV, chosen on validation, is 0.0003, 3e-07, in the order" in study("report", "--table", "1")
    designs = f"select {', '.join(KEYS.keys() - {'patches'})} from results"
    exported = {tuple(row.values()) for row in study.query_rows(designs)}
    study("plan", "ct", "--set", "patches=10")
    assert {tuple(row.values()) for row in study.query_rows(f"{designs} where state = 'planned'")} == exported

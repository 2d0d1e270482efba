"""Verdicts on claims, under several conditions, and beside the paper's results."""

import csv
from statistics import fmean

import pytest
from helpers import REPOSITORY, StudyDriver

from ablator.analysis.claims import evaluate_claims
from ablator.analysis.study_results import StudyResults
from ablator.api.database import open_for_reading
from ablator.report.findings import OTHER_TRAINING_NOTICE

ALGORITHM_CLAIM = "[[claim]]\nname = 'C'\nthis = {algorithm = 'pgd'}\nthat = {algorithm = 'admm'}\n"
CONDITIONAL_CLAIM = """
[[claim]]
name = "C"
each = { denoising = [0, 5], updates = [10, 20] }
this = { residual = true }
that = { residual = false }
"""
CONDITIONAL_GRID = {"residual": [False, True], "denoising": [0, 5], "updates": [10, 20], "seed": [0, 1, 2]}


def read_claims(study, *options):
    return list(csv.DictReader(study("report", "--claims", "--format", "csv", *options).splitlines()))


@pytest.fixture(scope="module")
def definition(tmp_path_factory, image_directory):
    """Return a planned study that has one claim about two algorithms for each value of `expect`."""
    study = StudyDriver(tmp_path_factory.mktemp("claims"), image_directory)
    claims = [ALGORITHM_CLAIM.replace("'C'", repr(e)) + f"expect = '{e}'\n" for e in ("better", "worse", "equal")]
    study("plan", study.write_grid("".join(claims), algorithm=["admm", "pgd"], steps=[1, 2], seed=[0, 1, 2, 3]))
    with open_for_reading(study.workspace) as store:
        return store.get_study()


@pytest.mark.parametrize(
    ("expect", "differences", "verdict"),
    [
        ("better", [1, 1.1, 0.9, 1], "supported"),
        ("better", [-1, -1.1, -0.9, -1], "contradicted"),
        ("better", [3, -1, 2, 0.1], "inconclusive"),
        ("better", [1, 1.1, 0.9, "diverged"], "inconclusive"),
        ("better", [1, "planned", "planned", "planned"], "one seed"),
        ("worse", [-1, -1.1, -0.9, "diverged"], "supported"),
        ("equal", [0.05, -0.05, 0.1, 0], "supported"),
        ("equal", [1, -1, 0.5, -0.5], "inconclusive"),
        ("equal", [0.5, 0.6, 0.5, 0.55], "contradicted"),
    ],
)
def test_verdict_follows_from_interval_and_divergence(definition, expect, differences, verdict):
    task_rows = {}
    for cell in definition["tables"][0]["cells"]:
        for seed, run_id in zip(cell["seeds"], cell["ids"], strict=True):
            difference = differences[seed] if cell["settings"]["algorithm"] == "pgd" else 0
            if isinstance(difference, str):
                task_rows[run_id] = {"state": difference}
            else:
                task_rows[run_id] = {"state": "done", "psnr_db": 20 + cell["settings"]["steps"] + seed + difference}
    (row,) = (row for row in evaluate_claims(StudyResults(definition, task_rows)) if row["expect"] == expect)
    assert (row["verdict"], row["pairs"], row["diverged_this"]) == (verdict, 2, 2 * differences.count("diverged"))
    assert row["difference_db"] == pytest.approx(fmean(d for d in differences if not isinstance(d, str)))


@pytest.mark.slow
def test_claim_counts_diverged_runs_and_needs_both_sides(study):
    study("plan", study.write_grid(ALGORITHM_CLAIM, algorithm=["admm", "pgd"], seed=[0, 1, 2]))
    study.store_results(lambda s: [21, "diverged", None][s["seed"]] if s["algorithm"] == "pgd" else 20)
    (row,) = read_claims(study)
    assert (row["verdict"], row["difference_db"], row["diverged_this"]) == ("one seed", "1.0", "1")
    study("plan", "grid.toml", "--set", "algorithm=pgd")
    assert "not judged" in study("report", "--claims")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gain_with_pretraining", "verdict", "summary"),
    [
        (2, "supported", "Supported under every condition: C."),
        (-2, "contradicted", "Supported under one condition and contradicted under another: C."),
        (0, "inconclusive", "Supported under some conditions, and undecided under the others: C."),
    ],
)
def test_claim_is_judged_for_each_condition(study, gain_with_pretraining, verdict, summary):
    def compute_psnr(settings):
        gain = gain_with_pretraining if settings["denoising"] else settings["updates"] / 10
        return 20 + settings["residual"] * (gain + (settings["seed"] - 1) / 100)

    study("plan", study.write_grid(CONDITIONAL_CLAIM, **CONDITIONAL_GRID))
    study.store_results(compute_psnr)
    verdicts = {row["condition"]: (round(float(row["difference_db"]), 6), row["verdict"]) for row in read_claims(study)}
    assert verdicts == {
        "denoising=0, updates=10": (1, "supported"),
        "denoising=0, updates=20": (2, "supported"),
        "denoising=5, updates=10": (gain_with_pretraining, verdict),
        "denoising=5, updates=20": (gain_with_pretraining, verdict),
    }
    assert summary in " ".join(study("report", "--claims").split())


@pytest.mark.parametrize(("each", "key"), [("residual = [true]", "residual"), ("seed = [0, 1]", "seed")])
def test_each_rejects_the_compared_key_and_the_seed(study, each, key):
    grid = study.write_grid(CONDITIONAL_CLAIM.replace("denoising = [0, 5]", each), **CONDITIONAL_GRID)
    assert key in study("plan", grid, exit_code=2)


def plan_table_4(study, *options):
    study("plan", "paper", "--table", 4, "--set", f"data={study.image_directory}", "--set", "size=8", *options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "training"),
    [
        ("layers=5", "as published"),
        ("epochs=3", "epochs=3"),
        ("recipe=fast", "recipe=fast, updates=1600, batch_size=16, lr=0.002"),
    ],
)
def test_compare_reports_training_that_differs_from_the_paper(study, override, training):
    plan_table_4(study, "--set", override)
    study.store_results(lambda settings: 20.0 - settings["residual"])
    assert [row["training"] for row in read_claims(study, "--compare") if row["claim"] == "H2"] == [training]
    text = " ".join(study("report", "--claims", "--compare").split())
    assert (OTHER_TRAINING_NOTICE in text) == (training != "as published")
    assert "size 8 (paper: 50)" in text


@pytest.mark.slow
def test_compare_uses_only_published_counterparts_of_finished_cells(study):
    plan_table_4(study)
    study.store_results(lambda settings: 20.0 + settings["residual"] if settings["rate"] < 0.4 else None)
    rows = {row["claim"]: row for row in read_claims(study, "--compare")}
    published = csv.DictReader((REPOSITORY / "ablator/analysis/paper/tables.csv").read_text().splitlines())
    cells = [row for row in published if (row["table"], row["algorithm"]) == ("4", "demun") and row["rate"] != "0.4"]
    expected = sum(float(row["value"]) * (1 if row["residual"] == "true" else -1) for row in cells) / 3
    assert (float(rows["H2"]["difference_db"]), float(rows["H2"]["published_db"])) == pytest.approx((1, expected))
    assert rows["H1a"]["published_db"] == ""
    assert f"{expected:+.2f}" in study("report", "--claims", "--compare")


@pytest.mark.slow
def test_published_claims_need_no_database(study):
    rows = {(row["claim"], row["this"]): row for row in read_claims(study, "--published")}
    for claim, this, difference_db, wins in [
        ("H1a", "intermediate loss", 3.29, "48/48"), ("H1b", "DeMUN", 0.67, "12/12"), ("H2", "residual", 0.58, "12/12"),
        ("H3a", "omega=0.95", -0.10, "3/12"), ("H3a", "omega=0.85", -0.07, "4/12"),
        ("H3b", "omega=0.5", -0.45, "0/12"), ("H3b", "omega=0.1", -1.01, "0/12"),
        ("H4a", "L=10", 0.04, "8/12"), ("H4a", "L=15", -0.08, "2/12"), ("H4b", "L=3", -0.18, "2/12"),
    ]:  # fmt: skip
        row = rows[claim, this]
        assert float(row["difference_db"]) == pytest.approx(difference_db, abs=0.0051)
        assert (f"{row['wins']}/{row['pairs']}", row["verdict"]) == (wins, "one seed")
    assert not list(study.directory.iterdir())

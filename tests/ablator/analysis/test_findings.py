"""The answer, the claims, the effects and the best run agree with the tables and with each other."""

import itertools
from statistics import fmean

import numpy as np
import pytest

from ablator.analysis.best_design import select_best_design
from ablator.analysis.cells import iter_cell_rows
from ablator.analysis.claims import evaluate_claims
from ablator.analysis.effects import compute_effects, find_best_runs
from ablator.report.answer import format_best_design
from ablator.report.findings import format_claims, format_effects
from ablator.schema.studies import PENDING_ID_PREFIX

SEED_NOISE = [0.01, -0.01, 0]


@pytest.mark.parametrize("test", [None, "held"])
@pytest.mark.parametrize("seed", range(8))
def test_findings_take_their_numbers_from_the_table_cells(create_builder, test, seed):
    rng = np.random.default_rng(seed)
    depths, rates, seed_count = range(rng.integers(2, 5)), [0.1, 0.2, 0.4][: rng.integers(1, 4)], 1 + seed % 3
    builder = create_builder(lambda _: 25 + rng.normal(), seed_count)
    builder.add_layout([{"layers": n, "rate": rate} for n, rate in itertools.product(depths, rates)], test=test)
    results = builder.add_claim({"layers": 1}, {"layers": 0}).build()
    table_rows = list(iter_cell_rows(results, results.study["tables"], None))
    means = {f"L={n}": fmean(row["value"] for row in table_rows if row["layers"] == n) for n in depths}
    test_set = "held (2 whole images)" if test else "100 test patches"

    best, effects = select_best_design(results), [row for row in compute_effects(results) if row["key"] == "layers"]
    assert len(effects) == len(best.comparison_rows) == len(depths) - 1
    for row in [*evaluate_claims(results), *effects, *best.comparison_rows]:
        assert row["difference_db"] == pytest.approx(means[row["this"]] - means[row["that"]])
        assert (row["seeds"], row["test_set"]) == (seed_count, test_set)
    answer = format_best_design(results)
    assert f"{means[best.design.label]:.2f} dB on {test_set}" in answer.caption
    score = answer.caption_numbers[0]
    scores = [results.select_test(score.test).get_run_score(i, score.metric) for i in score.run_ids.split()]
    assert score.text == f"{fmean(scores):.2f} dB"
    assert all(test_set in table.caption for table in format_effects(results))
    assert test_set in format_claims(results).panels[0].title
    for run in find_best_runs(results):
        (cell,) = (cell for cell in results.study["tables"][0]["cells"] if run.task_row["run_id"] in cell["ids"])
        assert run.task_row["psnr_db"] == results.get_cell_value(cell).by_seed[run.task_row["seed"]]


@pytest.mark.slow
def test_identical_designs_rarely_differ(create_builder, rng):
    rows, error_count = [{"layers": layers} for layers in range(12)], 0
    for _ in range(120):
        best = select_best_design(create_builder(lambda _: 25 + rng.normal(), 10).add_layout(rows).build())
        error_count += any(row["verdict"] != "inconclusive" for row in best.comparison_rows)
    assert error_count <= 0.05 * 120


@pytest.mark.parametrize("rows", [[{"layers": 1}, {"layers": 2}], [{"steps": 1}, {"steps": 1, "shared": True}]])
def test_design_ties_with_its_copy(create_builder, rows):
    results = create_builder(lambda s: 25 + s["seed"] + 1e-9 * s["layers"]).add_layout(rows).build()
    assert "a tie with" in format_best_design(results).caption
    assert [row["verdict"] for row in compute_effects(results)] == ["tie"]


@pytest.mark.parametrize(("lead", "expected"), [(0.01, "small"), (2, "large")])
def test_one_seed_wins_only_by_more_than_seeds_vary(create_builder, lead, expected):
    builder = create_builder(lambda s: {1: 24, 2: 25, 3: 25 + lead, 4: 40}[s["layers"]] + SEED_NOISE[s["seed"]])
    builder.add_layout([{"layers": 1}, {"layers": 2, "label": "small"}, {"layers": 3, "label": "large", "seeds": 1}])
    answer = format_best_design(builder.add_layout([{"layers": 4}], kind="curves").build())
    assert answer.caption.startswith(f"Build {expected}.")
    assert ("large is 0.02 dB higher on validation, but with one seed" in answer.caption) == (expected == "small")
    assert "Left out: 1 design that no table shows." in answer.notes


@pytest.mark.parametrize(("gain_of_deepest", "has_conflict"), [(0.5, True), (-0.5, False)])
def test_answer_states_a_conflict_with_a_claim(create_builder, gain_of_deepest, has_conflict):
    def compute_psnr(s):
        return 25 + s["layers"] + s["residual"] * ({1: -2, 2: gain_of_deepest}[s["layers"]] + SEED_NOISE[s["seed"]])

    builder = create_builder(compute_psnr).add_layout(
        [{"layers": n, "residual": r} for n in (1, 2) for r in (True, False)]
    )
    results = builder.add_claim({"residual": True}, {"residual": False}).build()
    assert ("This conflicts with C1 (contradicted)" in format_best_design(results).caption) == has_conflict


def test_claim_names_what_it_averages_over(create_builder):
    def compute_psnr(s):
        return 25 + (s["layers"] == 2) * ({0.001: 0.5, 0.01: -1.5}[s["lr"]] + SEED_NOISE[s["seed"]])

    rows = [{"layers": n, "lr": lr, "rate": rate} for n in (1, 2) for lr in (0.001, 0.01) for rate in (0.1, 0.2)]
    table = format_claims(create_builder(compute_psnr).add_layout(rows).add_claim({"layers": 2}, {"layers": 1}).build())
    assert table.panels[0].title.endswith("averaged over rate, lr")
    assert table.notes[0] == "C1 changes sign with lr: from -1.50 at lr=0.01 to +0.50 at lr=0.001."
    assert table.notes[1].startswith("C1 averages over lr,")
    assert "[tune]" in table.notes[1]


@pytest.mark.parametrize(("metric", "sign"), [("ssim", 1), ("mse", -1)])
def test_claim_follows_the_direction_of_its_metric(create_builder, metric, sign):
    builder = create_builder(lambda s: 25 + s["layers"] * (1 + SEED_NOISE[s["seed"]]))
    builder.add_layout([{"layers": 1}, {"layers": 2}])
    for expect in ("better", "worse", "equal"):
        builder.add_claim({"layers": 2}, {"layers": 1}, metric=metric, expect=expect, margin=0.05)
    rows = evaluate_claims(results := builder.build())
    first, second = (results.get_cell_value(cell, metric).mean for cell in results.study["tables"][0]["cells"])
    assert [row["verdict"] for row in rows] == ["supported", "contradicted", "supported"]
    assert (rows[0]["difference"], rows[0]["difference_db"]) == (pytest.approx(second - first), None)
    assert (rows[0]["wins"], np.sign(rows[0]["ci_low"])) == (1, sign)
    assert rows[0]["ci_low"] < rows[0]["difference"] < rows[0]["ci_high"]


def test_supported_claim_counts_the_pairs_that_agree(create_builder):
    builder = create_builder(lambda s: 25 + s["layers"] * (1 + SEED_NOISE[s["seed"]]))
    builder.add_layout([{"layers": 1}, {"layers": 2}]).add_claim({"layers": 1}, {"layers": 2}, expect="worse")
    (row,) = format_claims(builder.build()).panels[0].rows
    assert {"L=1 worse than L=2", "supported", "behind in 1 of 1"} <= {cell.text for cell in row}
    assert {len(cell.run_ids.split()) for cell in row} == {0, 6}


def test_tuned_cells_pair_whatever_was_chosen(create_builder):
    chosen = {(1, 0.1): 0.001, (1, 0.2): 0.002, (2, 0.1): 0.004, (2, 0.2): 0.001}
    rows = [{"layers": n, "rate": rate, "lr": lr, "tuned": ["lr"]} for (n, rate), lr in chosen.items()]
    builder = create_builder(lambda s: 25 + s["layers"]).add_layout(rows).add_claim({"layers": 2}, {"layers": 1})
    results = builder.build()
    assert [(row["pairs"], row["averaged_over"]) for row in evaluate_claims(results)] == [(2, "rate")]
    assert [row["key"] for row in compute_effects(results)] == ["layers", "rate"]
    best = select_best_design(results)
    assert (best.design.label, best.problems) == ("L=2", ["rate=0.1", "rate=0.2"])
    assert [run.design for run in find_best_runs(results)] == ["L=2, seed=0"] * 2

    builder.study["tables"][0]["cells"][0]["ids"] = [f"{PENDING_ID_PREFIX}{seed}" for seed in range(3)]
    assert [(row["pairs"], row["pairs_missing"]) for row in evaluate_claims(builder.build())] == [(1, 1)]


def test_plugin_metric_has_subject_intervals_and_its_own_direction(create_builder, rng):
    builder = create_builder(lambda _: 25).add_layout([{"layers": 1}, {"layers": 2}])
    task_ids = {run_id: f"metric:{run_id}" for run_id in builder.results}
    groups = {"numbers": [*range(8)], "sizes": [1] * 8, "psnr_db": [25] * 8}
    for run_id, task_id in task_ids.items():
        result = builder.results[run_id] = builder.results[run_id] | {"test_groups": groups}
        values = (10 - result["spec"]["settings"]["layers"] + 0.1 * rng.normal(size=8)).tolist()
        evaluation = {"spec": result["spec"] | {"id": task_id}, "test_groups": groups | {"plugin_metric": values}}
        builder.results[task_id] = result | evaluation
    builder.study["metrics"] = {"user:error": {"ids": task_ids, "lower_is_better": True}}
    (row,) = evaluate_claims(builder.add_claim({"layers": 2}, {"layers": 1}, metric="user:error").build())
    assert (row["verdict"], row["test_subjects"]) == ("supported", 8)
    assert row["ci_low"] < -1 < row["ci_high"] < 0

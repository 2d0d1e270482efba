"""Which runs a comparison pairs, and what it reports about them."""

import csv
import json
import re

import numpy as np
import pytest
import scipy.stats
from helpers import write_images

import ablator

pytestmark = pytest.mark.slow

CLAIM = "[[claim]]\nname = 'C'\nthis = {algorithm = 'pgd'}\nthat = {algorithm = 'demun'}\n"


def test_inconclusive_claim_advises_a_seed_range(study):
    differences = [0.3, 0.0, 0.15]
    study("plan", study.write_grid(CLAIM, algorithm=["demun", "pgd"], seed=[0, 1, 2]))
    study.store_results(lambda s: 20 + s["seed"] + (differences[s["seed"]] if s["algorithm"] == "pgd" else 0))
    (advice,) = re.findall(r"seed = \{.*?\}", study("report", "--claims"))
    study("plan", study.write_grid(f"{advice}\n{CLAIM}", algorithm=["demun", "pgd"], seed=None))
    (row,) = study.read_csv("report", "--claims")
    assert (row["look"], row["more_seeds"], row["seed_range"]) == ("3", "1", "")


def test_seed_effect_shared_by_all_pairs_counts_once(study):
    seed_effects = np.random.default_rng(0).normal(0.5, 0.15, 10)
    study("plan", study.write_grid(CLAIM, algorithm=["demun", "pgd"], steps=[1, 2, 3, 4], seed=[*range(10)]))
    study.store_results(lambda s: 20 + s["steps"] + (seed_effects[s["seed"]] if s["algorithm"] == "pgd" else 0))
    (row,) = ablator.Study().claims().itertuples()
    expected = scipy.stats.ttest_1samp(seed_effects, 0).confidence_interval()
    assert (row.ci_low, row.ci_high) == pytest.approx(tuple(expected))
    study("plan", "grid.toml", "--set", "steps=1")
    assert ablator.Study().claims()[["verdict", "pairs"]].values.tolist() == [["supported", 1]]
    study("plan", "grid.toml", "--set", "seed=3")
    (row,) = ablator.Study().claims().itertuples()
    assert (row.verdict, row.wins, row.ci_low) == ("one seed", 4, None)
    assert row.difference_db == pytest.approx(seed_effects[3])


def test_only_common_seeds_are_paired(study):
    first_table = "[[table]]\nnumber = 1\nset = {seed = 0}\n"
    study("plan", study.write_grid(first_table + "[[table]]\nnumber = 2\nset = {algorithm = 'pgd', seed = [0, 1, 2]}"))
    study.store_results(lambda settings: 20.0 + settings["seed"] + (settings["algorithm"] == "pgd"))
    columns = ["difference_db", "verdict", "unpaired_runs"]
    assert ablator.Study().effects()[columns].values.tolist() == [[1, "one seed", 2]]


@pytest.mark.parametrize("keys", [{"patches": [60, 180], "split": "patch"}, {"size": [4, 8]}])
def test_different_test_sets_are_not_paired(study, keys):
    study("plan", study.write_grid(**keys))
    study.store_results(lambda settings: 20.0)
    assert ablator.Study().effects()[["verdict", "pairs_unpaired"]].values.tolist() == [["not judged", 1]]


def test_equivalent_settings_count_once(study):
    study("plan", study.write_grid(algorithm=["demun", "pgd"], loss=["last", "skip"], skip=2))
    study.store_results(lambda settings: 20.0 + (settings["algorithm"] == "pgd"))
    assert ablator.Study().effects().set_index("key")[["pairs", "pairs_same"]].to_dict("index") == {
        "algorithm": {"pairs": 1, "pairs_same": 1},
        "loss": {"pairs": 0, "pairs_same": 2},
    }
    study("plan", study.write_grid("[[table]]\nnumber = 1\ncolumns = 'loss'", loss=["last", "skip"], skip=2))
    assert "last-layer loss and skip loss compute the same thing" in study("report")


def test_effects_are_paired_and_best_run_is_selected_on_validation(study):
    study("plan", study.write_grid(layers=[1, 2], recipe=["fast", "paper"], rate=[0.25, 0.5]))
    study.store_results(lambda s: 20 + s["layers"] - 3 * (s["recipe"] == "paper") + 8 * s["rate"])
    rows = csv.DictReader(study("report", "--effects", "--format", "csv").splitlines())
    effects = {row["this"]: (float(row["difference_db"]), row["pairs"]) for row in rows}
    assert effects == {"L=2": (1, "4"), "recipe=paper": (-3, "4"), "rate=0.5": (2, "4")}
    # store_results sets the validation PSNR to 100 minus the test PSNR, so the best run has the worst test score.
    assert re.search(r"rate=0.5 +L=1, recipe=paper.* 78.00 +22.00", study("report"))


def test_subject_scores_survive_database_and_export(study):
    image_directory = write_images(study.directory / "images", 60)
    study("run", study.write_grid(CLAIM, data=str(image_directory), algorithm=["demun", "pgd"], seed=[0, 1]))
    claims_csv = study("report", "--claims", "--format", "csv")
    (row,) = csv.DictReader(claims_csv.splitlines())
    assert 5 <= float(row["test_subjects"]) <= 6
    for run in study.query_rows("select psnr_db, content from results join test_groups using (run_id)"):
        groups = json.loads(run["content"])
        assert np.average(groups["psnr_db"], weights=groups["sizes"]) == pytest.approx(run["psnr_db"], abs=1e-4)
    study("export", "all.jsonl")
    study("import", "all.jsonl", "--db", "other/results.db")
    assert study("report", "--claims", "--format", "csv", "--db", "other/results.db") == claims_csv

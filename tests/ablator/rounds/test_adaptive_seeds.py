"""`seed = { min, max }`: rounds add seeds only to the cells of open claims."""

import random
from collections import Counter

import pytest
from helpers import StudyDriver

SEEDS = "seed = { min = 3, max = 9 }\n"
CLAIMS = """
[[claim]]
name = "clear"
this = { algorithm = "demun" }
that = { algorithm = "amp" }
[[claim]]
name = "close"
this = { algorithm = "pgd" }
that = { algorithm = "nesterov" }
"""
MEANS = {"demun": 25, "amp": 20, "pgd": 22.1, "nesterov": 22, "admm": 21}


def get_psnr(settings):
    noise = (-1) ** settings["seed"] * (0.15 if settings["algorithm"] == "pgd" else 0.01 * len(settings["algorithm"]))
    return MEANS[settings["algorithm"]] + noise + settings["lr"]


def count_seeds(study):
    return Counter(row["algorithm"] for row in study.query_rows("select * from study_runs join results using (run_id)"))


def finish_rounds(study, get_score=get_psnr):
    while "planned" in study.get_state_counts():
        study.store_results(get_score)


def test_only_an_open_claim_gets_more_seeds(study):
    assert "15 to 39 runs in all" in study("plan", study.write_grid(SEEDS + CLAIMS, algorithm=list(MEANS)))
    study.store_results(get_psnr)
    assert count_seeds(study) == {"demun": 3, "amp": 3, "admm": 3, "pgd": 4, "nesterov": 4}
    finish_rounds(study)
    counts = count_seeds(study)
    assert (counts["demun"], counts["amp"], counts["admm"]) == (3, 3, 3)
    assert 4 < counts["pgd"] == counts["nesterov"] <= 9
    output = study("plan", "grid.toml")
    assert "no run added or dropped" in output
    assert "Later rounds" not in output


def test_a_fixed_design_keeps_its_runs_when_it_gets_a_range(study):
    study("plan", study.write_grid(CLAIMS, algorithm=list(MEANS), seed=[0, 1, 2]))
    study.store_results(get_psnr)
    assert "2 runs added, 0 dropped" in study("plan", "grid.toml", "--set", "seed={min=3,max=9}")


@pytest.mark.slow
def test_choices_do_not_depend_on_the_order_of_results_or_on_the_database(study, tmp_path):
    (directory := tmp_path / "other").mkdir()
    other, rng = StudyDriver(directory, study.image_directory), random.Random(0)
    for driver in (study, other):
        driver("plan", driver.write_grid(SEEDS + "[tune]\nlr = [0.001, 0.002]" + CLAIMS, algorithm=list(MEANS)))
    finish_rounds(study)
    while "planned" in other.get_state_counts():
        other.store_results(lambda settings: get_psnr(settings) if rng.random() < 0.5 else None)
        if rng.random() < 0.3:
            other.workspace.db.unlink()
    for query in ("select run_id from results order by 1", "select * from study_runs order by run_id"):
        assert other.query_rows(query) == study.query_rows(query)


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        (SEEDS, "there is no claim"),
        ("seed = { min = 1, max = 9 }" + CLAIMS, "2 <= min <= max"),
        ("seed = { min = 5, max = 4 }" + CLAIMS, "2 <= min <= max"),
        ("seed = { min = 3, max = 1000000000000 }" + CLAIMS, "max <= 200"),
        ("seed = { min = 3 }" + CLAIMS, "expected two counts"),
        ("seed = { min = 3, max = 4.5 }" + CLAIMS, "expected two counts"),
        (SEEDS + CLAIMS + '[[table]]\nnumber = 1\nrows = "seed"', "cannot be on an axis"),
        (
            SEEDS + CLAIMS + "[[table]]\nnumber = 1\n[[table]]\nnumber = 2\nset.seed = { min = 2, max = 9 }",
            "same counts",
        ),
    ],
)
def test_bad_input_is_refused_at_plan(study, extra, expected):
    assert expected in study("plan", study.write_grid(extra), "--dry-run", exit_code=2)

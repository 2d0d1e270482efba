"""`[tune]`, from planning to the report. Fake results have a validation PSNR of 100 minus their test PSNR."""

import math

import pytest
from helpers import StudyDriver, write_images

LRS = [0.0005, 0.001, 0.002, 0.004, 0.008]
TUNE = f"[tune]\nlr = {LRS}\n"
CLAIM = '[[claim]]\nname = "C1"\nthis = { algorithm = "demun" }\nthat = { algorithm = "pgd" }\n'
BEST_LRS = {"demun": 0.001, "pgd": 0.008}


def get_psnr(settings):
    """Return a test PSNR that is lowest, and so a validation PSNR that is highest, at BEST_LRS."""
    distance = abs(math.log2(settings["lr"] / BEST_LRS[settings["algorithm"]]))
    return 20 + (settings["algorithm"] == "demun") + distance + 0.01 * settings["seed"] * (1 + settings["lr"] * 50)


def plan_tuned(study, extra=TUNE + CLAIM, **keys):
    return study("plan", study.write_grid(extra, **{"algorithm": ["demun", "pgd"], "seed": [0, 1, 2], **keys}))


def list_planned(study, columns="algorithm, lr, seed"):
    rows = study.query_rows(f"select {columns} from results where state = 'planned' order by {columns}")
    return [tuple(row.values()) for row in rows]


def test_remaining_seeds_train_only_the_candidate_that_is_best_on_validation(study):
    assert "14 runs in all" in plan_tuned(study)
    assert list_planned(study) == [(algorithm, lr, 0) for algorithm in BEST_LRS for lr in LRS]
    study.store_results(get_psnr)
    assert list_planned(study) == [(algorithm, lr, seed) for algorithm, lr in BEST_LRS.items() for seed in (1, 2)]
    study.store_results(get_psnr)
    assert study.get_state_counts() == {"done": 14}
    chosen = study.query_rows(
        "select algorithm, lr, count(*) n from study_runs join results using (run_id) group by 1, 2"
    )
    assert chosen == [{"algorithm": algorithm, "lr": lr, "n": 3} for algorithm, lr in BEST_LRS.items()]
    cells = {row["algorithm"]: row for row in study.read_csv("report", "--table", "1") if row["source"] == "measured"}
    assert {algorithm: float(row["lr"]) for algorithm, row in cells.items()} == BEST_LRS
    (claim,) = study.read_csv("report", "--claims")
    assert (claim["verdict"], claim["pairs"]) == ("supported", "1")
    assert float(claim["difference_db"]) == pytest.approx(float(cells["demun"]["value"]) - float(cells["pgd"]["value"]))
    choices = [line for line in study("report").partition("Tuning")[2].splitlines() if "lr=0.00" in line][1:3]
    assert ["at the edge" in line for line in choices] == [False, True]
    assert "no run added or dropped" in plan_tuned(study)


def test_cell_shows_no_score_until_all_its_trials_have_finished(study):
    plan_tuned(study)
    study.store_results(lambda s: None if (s["algorithm"], s["lr"]) == ("pgd", 0.008) else get_psnr(s))
    assert list_planned(study) == [("demun", 0.001, 1), ("demun", 0.001, 2), ("pgd", 0.008, 0)]
    values = {
        row["algorithm"]: row["value"]
        for row in study.read_csv("report", "--table", "1")
        if row["source"] == "measured"
    }
    assert values == {"demun": "21.0", "pgd": ""}
    assert "not yet" in study("report")


def test_short_trials_prune_the_candidates_that_trail(study):
    assert "16 to 24 runs in all" in plan_tuned(study, updates=500)
    assert {*list_planned(study, "updates, denoising, seed")} == {(100, 200, 0)}
    study.store_results(lambda s: 21.03 if (s["algorithm"], s["lr"]) == ("demun", 0.004) else get_psnr(s))
    survivors = [("demun", 0.0005), ("demun", 0.001), ("demun", 0.004), ("pgd", 0.004), ("pgd", 0.008)]
    assert list_planned(study, "algorithm, lr") == survivors
    study.store_results(lambda s: "diverged" if s["algorithm"] == "pgd" else get_psnr(s))
    assert [run for run in list_planned(study) if run[0] == "pgd"] == [("pgd", lr, 0) for lr in LRS[:-2]]
    study.store_results(get_psnr)
    assert list_planned(study) == [("pgd", 0.002, 1), ("pgd", 0.002, 2)]
    plan_tuned(study, TUNE + "prune = false", updates=600)
    assert list_planned(study, "updates").count((600,)) == 10


def test_a_longer_list_keeps_the_finished_trials(study):
    plan_tuned(study, f"[tune]\nlr = {LRS[:3]}")
    study.store_results(get_psnr)
    study.store_results(get_psnr)
    plan_tuned(study, f"[tune]\nlr = {LRS[:4]}")
    assert list_planned(study) == [("demun", 0.004, 0), ("pgd", 0.004, 0)]


def test_a_key_is_tuned_only_where_it_has_an_effect(study):
    plan_tuned(study, "[tune]\nomega = [1, 0.5]", algorithm="pgd", loss=["intermediate", "last"], seed=[4, 5])
    expected = [("intermediate", 0.5, 4), ("intermediate", 1, 4), ("last", None, 4), ("last", None, 5)]
    assert list_planned(study, "loss, omega, seed") == expected


def test_an_override_or_a_child_grid_replaces_what_it_inherits(study):
    study.write_grid(TUNE, "tuned.toml")
    study("plan", "tuned.toml", "--set", "lr=0.003")
    assert list_planned(study, "lr") == [(0.003,)]
    study.write_grid(name="fixed.toml", lr=[0.1, 0.2])
    (study.directory / "child.toml").write_text('name = "tuned"\nextends = "fixed.toml"\n[tune]\nlr = [0.3, 0.4]')
    study("plan", "child.toml")
    assert list_planned(study, "lr") == [(0.3,), (0.4,)]


def test_an_export_between_rounds_continues_elsewhere(study, tmp_path):
    plan_tuned(study)
    study.store_results(lambda settings: get_psnr(settings) if settings["algorithm"] == "demun" else None)
    study("export", "half.jsonl")
    (directory := tmp_path / "other").mkdir()
    other = StudyDriver(directory, study.image_directory)
    other("import", study.directory / "half.jsonl")
    for driver in (study, other):
        driver.store_results(get_psnr)
        driver.store_results(get_psnr)
    assert other.get_state_counts() == {"done": 14}
    assert other.read_csv("report", "--claims") == study.read_csv("report", "--claims")
    study("import", "half.jsonl")
    assert study.query_rows("select name from studies") == [{"name": "grid"}]


@pytest.mark.parametrize(
    ("extra", "keys", "expected"),
    [
        (TUNE, {"lr": [0.1, 0.2]}, "lr is tuned, so [grid] cannot also"),
        (TUNE, {"lr": 0.1}, "lr is tuned, so [grid] cannot also"),
        ("[tune]\nepochs = [1, 2]", {}, "cannot also set or sweep updates"),
        (TUNE + '[[table]]\nnumber = 3\ncolumns = "lr"', {}, "table 3 cannot"),
        (TUNE + CLAIM + "where = { lr = 0.001 }", {}, "claim C1 cannot"),
        ("[tune]\nsigma = [0, 0.1]", {}, "sigma changes the problem"),
        ("[tune]\npatches = [100, 200]", {}, "patches changes the problem"),
        ("[tune]\nseed = [0, 1]", {}, "seed cannot be tuned"),
        ("[tune]\nlr = 0.1", {}, "at least two values"),
        ("[tune]\nlr = [0.1, -1]", {}, "lr = -1"),
        ("[tune]\nlearning_rate = [0.1, 1]", {}, "unknown key"),
        ('[tune]\nloss = ["last", "intermediate"]', {"omega": [1, 0.5]}, "omega is swept and depends on loss"),
        ('[tune]\nshared = [true, false]\n[[figure]]\nnumber = 2\nkind = "unrolled"', {}, "figure 2 draws one network"),
    ],
)
def test_bad_input_is_refused_at_plan(study, extra, keys, expected):
    assert expected in study("plan", study.write_grid(extra, **keys), "--dry-run", exit_code=2)


@pytest.mark.slow
def test_one_run_tunes_then_tests_only_the_chosen_networks(study):
    write_images(study.directory / "held_out", 2, (16, 16), first_seed=100)
    extra = """
        [tune]
        lr = [1e-6, 0.002]
        projector = ["dncnn", { name = "unet", depth = 1 }]
        [[test]]
        name = "whole"
        data = "held_out"
        [[table]]
        number = 1
        test = "whole"
        [[figure]]
        number = 1
        kind = "images"
        test = "whole"
    """
    study("plan", study.write_grid(extra, seed=[0, 1], denoising=0))
    study("report", "--all", "--out", "before")
    study("run")
    trials = study.query_rows("select * from results where seed = 0 order by val_psnr_db desc")
    (repeat,) = study.query_rows("select * from results where seed = 1")
    assert len(trials) == 4
    assert (repeat["lr"], repeat["projector"]) == (trials[0]["lr"], trials[0]["projector"])
    tested = {row["run_id"] for row in study.query_rows("select run_id from evaluations")}
    assert tested == {trials[0]["run_id"], repeat["run_id"]}
    study("report", "--all", "--out", "after")
    assert "Tuning" in (study.directory / "after/index.html").read_text()

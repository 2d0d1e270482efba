"""The content of a table's cells: intervals, missing runs, the best value, and the paper's values."""

import csv

import pytest
import scipy.stats

import ablator
from ablator.analysis.study_results import StudyResults
from ablator.report.report import Report


@pytest.mark.slow
def test_cells_show_interval_and_diverged_count(study):
    study("plan", study.write_grid(algorithm=["demun", "pgd", "amp", "admm"], seed=[0, 1, 2]))
    values = {"demun": [20, 21, 25], "pgd": [19, "diverged", None], "amp": ["diverged"] * 3, "admm": [None] * 3}
    study.store_results(lambda settings: values[settings["algorithm"]][settings["seed"]])
    low, high = scipy.stats.ttest_1samp(values["demun"], 0).confidence_interval()
    text = " ".join(study("report", "--table", "1").split())
    assert f"22.00 ± {high - 22:.2f}* 19.00 (n=1, 1 diverged) diverged missing 5.00" in text
    demun, pgd, amp, _ = csv.DictReader(study("report", "--format", "csv").splitlines())
    assert (float(demun["ci_low"]), float(demun["ci_high"])) == pytest.approx((low, high))
    columns = "value", "n", "n_diverged", "ci_low"
    assert [pgd[column] for column in columns] == ["19.0", "1", "1", ""]
    assert [amp[column] for column in columns] == ["", "0", "3", ""]


@pytest.mark.slow
def test_best_value_is_marked_per_problem_and_may_be_the_baseline(study):
    table = "[[table]]\nnumber = 1\nrows = 'rate'\ncolumns = ['sigma', 'steps']"
    study("plan", study.write_grid(table, sigma=[0, 0.1], steps=[1, 2], rate=[0.25, 0.5]))
    study.store_results(lambda s: 40 * s["rate"] - 80 * s["sigma"] + s["steps"])  # the linear baseline is 5 dB
    marked = [word for word in study("report", "--table", "1").split() if word[:-1] and word.endswith("*")]
    assert marked == ["12.00*", "5.00*", "5.00*", "22.00*", "14.00*"]  # the baseline is repeated below each cell


@pytest.mark.slow
def test_compare_lists_departures_and_never_fills_missing_cells(study):
    study("plan", "quickstart", "--set", "rate=0.4", "--set", "steps=5")
    study.store_results(lambda settings: 30.0 if settings["omega"] == 1 else None)
    text = " ".join(study("report", "--table", "7", "--compare").split())
    assert "measured 30.00 missing missing 5.00 published 32.52 32.31 31.97 difference -2.52 Missing: 2 of 3" in text
    assert "size 24 (paper: 50)" in text
    assert "steps 5 (" not in text
    assert "no counterpart" in study("report", "--table", "33", "--compare")


def test_csv_rejects_several_kinds_of_rows():
    with pytest.raises(ablator.InputError, match="claims and effects"):
        Report(StudyResults({}, {}), [], claims=True, effects=True).render("csv")

"""Cited values and display names, from the grid file to the table."""

import csv
import re

import pytest
from synthetic_results import build_results

from ablator import InputError
from ablator.report.default_figures import build_cost_figure
from ablator.report.report import Report
from ablator.report.tables import format_table

GRID = "[grid]\nsteps = [1, 2]\nrate = [0.1, 0.25]\n"
REFERENCE = '[[reference]]\ntable = 1\nlabel = "COAST"\ncitation = "You et al., 2021"\nvalues = '


def format_first_table(text, **options):
    results = build_results(text, **options)
    return format_table(results, results.study["tables"][0])


def test_cited_value_is_marked_as_published_and_never_best():
    results = build_results(f"{GRID}{REFERENCE}[{{ rate = 0.25, psnr_db = 28.695 }}]")
    table = format_table(results, results.study["tables"][0])
    (panel,) = table.panels
    assert panel.header == [["rate", "1 step", "2 steps", "linear", "COAST (published)"]]
    assert [row[-1].text for row in panel.rows] == ["", "28.695"]
    assert [cell.text for row in panel.rows for cell in row if cell.is_best] == ["22.00", "22.00"]
    assert "COAST (You et al., 2021)" in table.notes[0]
    rows = csv.DictReader(Report(results, results.study["tables"]).render("csv").splitlines())
    cited = [[row[key] for key in ("rate", "value", "source", "run_ids", "steps")] for row in rows if row["citation"]]
    assert cited == [["0.25", "28.695", "published", "", ""]]


def test_cited_values_follow_rows_of_designs_once_for_each_metric():
    table = '[[table]]\nnumber = 1\nrows = "steps"\ncolumns = "rate"\nmetric = ["psnr_db", "ssim"]\n'
    values = "[{ rate = 0.1, psnr_db = 28.7, ssim = 0.862 }, { rate = 0.25, psnr_db = 33 }]"
    (panel,) = format_first_table(GRID + table + REFERENCE + values).panels
    assert [[cell.text for cell in row] for row in panel.rows[-panel.footer_row_count :]] == [
        ["linear", "PSNR (dB)", "15.00", "15.00"],
        ["COAST (published)", "PSNR (dB)", "28.70", "33.00"],
        ["COAST (published)", "SSIM", "0.862", ""],
    ]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("{ rate = 0.3, psnr_db = 28 }", "matches no cell; the table has rate = 0.1; rate = 0.25"),
        ("{ psnr_db = 28 }", "matches several problems; add rate"),
        ("{ rate = 0.1, ssim = 0.9 }", "add ssim to its `metric`"),
        ("{ rate = 0.1 }", "has no score"),
        ("{ rate = 0.1, psnr = 28 }", "psnr_db"),
        ("{ rate = 0.1, psnr_db = nan }", "expected a finite number"),
        ("{ rate = [0.1, 0.25], psnr_db = 28 }", "rate needs one value"),
        ("{ rate = 0.1, steps = 1, psnr_db = 28 }", "steps is not a key of the problem"),
        ('{ rate = 0.1, test = "set11", psnr_db = 28 }', "matches no cell"),
        ('{ rate = 0.1, image = "a", psnr_db = 28 }', 'needs a table with "image" on an axis'),
        ("{ rate = 0.1, psnr_db = 28 }, { rate = 0.1, sigma = 0, psnr_db = 29 }", "second psnr_db for one problem"),
    ],
)
def test_bad_cited_value_is_refused(values, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build_results(f"{GRID}{REFERENCE}[{values}]")


def test_cited_value_of_an_overridden_key_is_left_out_with_a_warning(caplog):
    table = format_first_table(f"{GRID}{REFERENCE}[{{ rate = 0.3, psnr_db = 28 }}]", overridden={"rate"})
    assert table.panels[0].header == [["rate", "1 step", "2 steps", "linear"]]
    assert "rate = 0.3, psnr_db = 28 } is left out" in caplog.text


def test_display_names_apply_to_tables_notes_claims_and_figures():
    results = build_results("""
        [grid]
        algorithm = ["pgd", "demun"]
        rate = [0.1, 0.25]
        [labels]
        algorithm = { pgd = "ISTA" }
        rate = { 0.1 = "10%", "0.250" = "25%" }
        residual = { true = "with skips" }
        metric = { psnr_db = "PSNR" }
        baselines = { linear = "LMMSE" }
        [[claim]]
        name = "C1"
        this = { algorithm = "pgd" }
        that = { algorithm = "demun" }
    """)
    table = format_table(results, results.study["tables"][0])
    assert table.panels[0].header == [["", "ISTA", "DeMUN", "LMMSE"]]
    assert [row[0].text for row in table.panels[0].rows] == ["10%", "25%"]
    assert table.caption.startswith("Test PSNR, mean")
    assert "with skips" in table.notes[-1]
    cells = build_cost_figure(results, 1)["cells"]
    assert {(*cell["panel"], *cell["row"]) for cell in cells} == {
        (r, a) for r in ("10%", "25%") for a in ("ISTA", "DeMUN")
    }
    findings = Report(results, [], claims=True, includes_summary=True).render()
    assert "ISTA" in findings
    assert not re.search("PGD|rate=", findings)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ('steps = { 1 = "2 steps" }', 'steps = 1 and steps = 2 would both be shown as "2 steps"'),
        ('algorithm = { pdg = "ours" }', "pgd"),
        ('stepz = { 1 = "one" }', "steps"),
        ('steps = "few"', "expected a table"),
        ("steps = { 1 = 1 }", "must be a non-empty string"),
        ('baselines = { tvv = "TV" }', "unknown baseline"),
    ],
)
def test_bad_display_name_is_refused(labels, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build_results(f"{GRID}[labels]\n{labels}")

"""The figures in the README and docs/results.md are those of the exports in results/."""

import csv
import re
import shlex

import pytest
from helpers import REPOSITORY

from core.config.keys import KEYS

README = (REPOSITORY / "README.md").read_text()
RESULTS_PAGE = (REPOSITORY / "docs/results.md").read_text()


@pytest.mark.slow
def test_paper_small_export_matches_the_grid_and_the_documented_figures(study):
    (study.directory / "results").symlink_to(REPOSITORY / "results")
    commands = re.findall(r"^    ablator (import .*|report --study .*)", README, re.M)
    output = "".join(study(*shlex.split(command, comments=True)) for command in commands)
    assert re.search(r"0\.4 +measured +30\.68 .*\n +published +32\.52 ", output)
    assert study.get_state_counts() == {"done": 204}

    claims = csv.DictReader(study("report", "--claims", "--compare", "--format", "csv").splitlines())
    documented_rows = {
        "| {:+z.2f} | {:+z.2f} |".format(*(float(row[key]) for key in ("difference_db", "published_db"))): (
            f" {float(row['ci_low']):+z.2f} to {float(row['ci_high']):+z.2f} | {row['verdict']} |"
        )
        for row in claims
        if row["difference_db"]
    }
    assert all(prefix + suffix in RESULTS_PAGE for prefix, suffix in documented_rows.items())
    headlines = re.findall(r"\| [+-][\d.]+ \| [+-][\d.]+ \|", README)
    assert headlines
    assert set(headlines) <= documented_rows.keys()

    designs = f"select {', '.join(KEYS.keys() - {'data'})}, recipe_version from results"
    exported_designs = {tuple(row.values()) for row in study.query_rows(designs)}
    study("plan", "paper-small", "--set", f"data={study.image_directory}")
    assert {tuple(row.values()) for row in study.query_rows(f"{designs} where state = 'planned'")} == exported_designs


@pytest.mark.slow
def test_replication_export_gives_the_documented_verdicts(study):
    study("import", REPOSITORY / "results/replication.jsonl")
    rows = list(csv.DictReader(study("report", "--claims", "--compare", "--format", "csv").splitlines()))
    marks, comparisons = {"supported": "✓", "contradicted": "✗", "inconclusive": "?"}, {}
    for row in rows:
        comparisons.setdefault((row["claim"], row["this"]), []).append(row)
    assert len(comparisons) == 8
    for conditions in comparisons.values():
        cells = [f"{float(row['difference_db']):+z.2f} {marks[row['verdict']]}" for row in conditions]
        assert f"| {' | '.join(cells)} | {float(conditions[0]['published_db']):+z.2f} |" in RESULTS_PAGE
    assert "360 runs" in study("plan", "replication", "--dry-run")


@pytest.mark.parametrize("name", ["beyond", "champion", "champion-large", "learned"])
def test_export_gives_the_documented_scores(study, name):
    study("import", REPOSITORY / f"results/{name}.jsonl")
    assert study.get_state_counts().keys() == {"done"}
    lines = study("report", "--format", "markdown").partition("Which choices")[0].splitlines()
    means = [line for line in lines if re.match(r"\| (mean +\| PSNR|.* ± )", line)]
    scores = re.findall(r"\d\d\.\d\d(?: ± [\d.]+)?", "".join(means))
    assert scores
    assert not [score for score in scores if score not in RESULTS_PAGE]


def test_table_4_export_gives_the_documented_scores(study):
    study("import", REPOSITORY / "results/paper-table-4.jsonl")
    rows = csv.DictReader(study("report", "--table", "4", "--format", "csv").splitlines())
    scores = " | ".join(f"{float(row['value']):.2f}" for row in rows)
    assert f"| Ours | {scores} |" in RESULTS_PAGE


@pytest.mark.parametrize(
    ("name", "tables", "page"),
    [("learned", [1, 3], "results.md"), ("tuned", [33], "results.md"), ("ct", [1], "how-to/ct.md")],
)
def test_tables_of_an_export_are_documented(study, name, tables, page):
    study("import", REPOSITORY / f"results/{name}.jsonl")
    rows = [row for table in tables for row in study.read_csv("report", "--table", table)]
    scores = [f" {float(row['value']):.2f} |" for row in rows if row["metric"] == "psnr_db" and row["value"]]
    assert len(scores) >= 4
    assert not [score for score in scores if score not in (REPOSITORY / "docs" / page).read_text()]

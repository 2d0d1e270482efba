"""A trained study with a test set, from its grid to a two-column article."""

import csv
import re
import shutil
import subprocess

import pytest
from helpers import StudyDriver, require_program, write_images

import ablator

pytestmark = pytest.mark.slow

SECTIONS = """
[labels]
steps = { 2 = "deep & slow" }

[[test]]
name = "held out"
data = "held_out"

[[table]]
number = 7
test = "held out"
rows = "image"
columns = "steps"
metric = ["psnr_db", "val_psnr_db", "train_seconds"]

[[table]]
number = 8
test = "held out"
rows = "steps"

[[reference]]
table = 7
label = "COAST"
citation = "You et al., 2021"
values = [{ psnr_db = 99.5 }, { image = "101", psnr_db = 98.5 }]

[[claim]]
name = "C1"
this = { steps = 2 }
that = { steps = 1 }
"""
ARTICLE = r"""\documentclass[twocolumn]{article}
\usepackage{booktabs,graphicx}
\graphicspath{{report/}}
\input{report/results}
\begin{document}
See Table~\ref{tab:grid-8} and Figure~\ref{fig:grid-3}.

Score \ablator{grid/8/deep-slow/PSNR-dB}, verdict \ablator{grid/C1}.

\input{report/table-08}
\input{report/table-07}
\input{report/figure-03}
\begin{table}\centering\input{report/table-08-bare}\end{table}
\end{document}
"""


@pytest.fixture(scope="module")
def trained_study(tmp_path_factory, image_directory):
    study = StudyDriver(tmp_path_factory.mktemp("article"), image_directory)
    write_images(study.directory / "held_out", count=2, shape=(16, 16), first_seed=100)
    study("run", study.write_grid(SECTIONS, steps=[1, 2], seed=[0, 1], updates=4, denoising=0))
    study("report", "--all")
    return study


def compile_article(study, text):
    require_program(shutil.which("pdflatex"), "LaTeX")
    (study.directory / "article.tex").write_text(text)
    command = ["pdflatex", "-halt-on-error", "article.tex"]
    return subprocess.run(command, cwd=study.directory, capture_output=True, errors="replace")


def test_two_column_article_inputs_tables_a_figure_and_macros(trained_study):
    for _ in range(2):  # the second pass resolves the references
        process = compile_article(trained_study, ARTICLE)
        assert process.returncode == 0, process.stdout[-2000:]
    assert "Overfull" not in process.stdout
    text = " ".join(
        subprocess.check_output(["pdftotext", trained_study.directory / "article.pdf", "-"], text=True).split()
    )
    (score,) = (float(row["value"]) for row in trained_study.read_csv("report", "--table", 8) if row["steps"] == "2")
    (claim,) = trained_study.read_csv("report", "--claims")
    assert "See Table 1 and Figure 1." in text
    assert f"Score {score:.2f}, verdict {claim['verdict']}." in text


def test_unknown_macro_is_a_latex_error(trained_study):
    process = compile_article(trained_study, ARTICLE.replace("grid/C1", "grid/C2"))
    assert process.returncode != 0
    assert "results.tex defines no grid/C2" in process.stdout


def test_bare_latex_is_one_tabular(trained_study):
    lines = trained_study("report", "--table", 7, "--format", "latex", "--bare").splitlines()
    assert [line.partition("}")[0] for line in lines if line.startswith((r"\begin", r"\end"))] == [
        r"\begin{tabular",
        r"\end{tabular",
    ]
    assert (lines[0][:6], lines[-1][:4]) == (r"\begin", r"\end")


def test_recorded_metrics_have_one_row_and_csv_rows_name_their_runs(trained_study):
    runs = trained_study.query_rows("select * from results where steps = 2 order by seed")
    rows = [
        row
        for row in trained_study.read_csv("report", "--table", 7)
        if row["metric"] != "psnr_db" and row["steps"] == "2"
    ]
    assert [row["metric"] for row in rows] == ["val_psnr_db", "train_seconds"]
    for row in rows:
        assert float(row["value"]) == pytest.approx(sum(run[row["metric"]] for run in runs) / 2)
        assert row["run_ids"].split() == [run["run_id"] for run in runs]
    header, *shown = csv.reader(trained_study("report", "--table", 7, "--format", "csv", "--bare").splitlines())
    assert header == ["", "", "1 step", "deep & slow", "linear", "COAST (published)"]
    assert [(row[0], bool(row[4]), row[5]) for row in shown] == [
        ("100", True, ""), ("101", True, "98.50"), ("mean", True, "99.50"), ("", False, ""), ("", False, ""),
    ]  # fmt: skip
    assert shown[3][3].startswith(f"{float(rows[0]['value']):.2f} ± ")


def test_default_figures_use_the_test_set_and_the_seeds_of_the_table(trained_study):
    study = ablator.Study(db=trained_study.workspace.db)
    scores = [
        float(row["value"]) for row in trained_study.read_csv("report", "--table", 8) if row["source"] == "measured"
    ]
    assert [line.get_ydata()[-1] for line in study.figure(1).axes[0].lines] == pytest.approx(scores)
    assert [bars.lines[0].get_ydata()[0] for bars in study.figure(3).axes[0].containers] == pytest.approx(scores)
    captions = [(trained_study.directory / f"report/figure-0{number}.tex").read_text() for number in (1, 2, 3)]
    subjects = [re.search(r"\.} (.*); mean and 95\\% interval over 2 seeds", caption)[1] for caption in captions]
    on_test = "Test PSNR (dB) on held out, mean over 2 whole images"
    assert subjects == [on_test, "Validation PSNR (dB) during training", on_test]

"""Every output format escapes the characters of titles, labels and notes."""

import csv
import html
import re
import shutil
import subprocess

import pytest
from helpers import StudyDriver, require_program

from ablator.report.formatted_table import FormattedCell, FormattedTable, Panel
from ablator.report.latex_document import render_latex_document

pytestmark = pytest.mark.slow

MARKUP = r"=1+1 <script>x</script> \input{a} $_^ 50% | [b](c) & é ω 漢"
TABLE = f"""
[[table]]
number = 1
title = '{MARKUP}'
rows = [{{rate = 0.5, label = '[x] *'}}, {{rate = 0.25, label = '[y'}}]
columns = [{{steps = 2, label = '{MARKUP}'}}, {{steps = 3}}]
"""


@pytest.fixture(scope="module")
def markup_study(tmp_path_factory, image_directory):
    """Return a study whose labels contain markup, with its full report in report/."""
    study = StudyDriver(tmp_path_factory.mktemp("markup"), image_directory)
    study("plan", study.write_grid(TABLE, seed=[0, 1]))
    study.store_results(lambda settings: 20 + settings["steps"] + settings["seed"])
    study("report", "--all")
    return study


def assert_latex_compiles(path):
    command = ["pdflatex", "-halt-on-error", "-draftmode", path.name]
    process = subprocess.run(command, cwd=path.parent, capture_output=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]


def test_labels_are_escaped_and_report_is_reproducible(markup_study):
    files = {path.name: path.read_bytes() for path in (markup_study.directory / "report").iterdir()}
    page, markdown = files["index.html"].decode(), files["table-01.md"].decode()
    assert "<script>x" not in page + markdown
    assert MARKUP in html.unescape(page)
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert r"\| \[b\](c)" in markdown
    assert r"\input" not in files["table-01.tex"].decode()
    assert next(csv.DictReader(files["tables.csv"].decode().splitlines()))["column"] == f"'{MARKUP}"
    assert {f"figure-0{number}.{suffix}" for number in (1, 2) for suffix in ("pdf", "svg", "png")} <= files.keys()
    assert markup_study.start_command("report", "--all", "--out", "second").wait() == 0
    assert files == {path.name: path.read_bytes() for path in (markup_study.directory / "second").iterdir()}


def test_labels_with_markup_compile(markup_study, tmp_path):
    require_program(shutil.which("pdflatex"), "LaTeX")
    assert_latex_compiles(shutil.copytree(markup_study.directory / "report", tmp_path / "report") / "report.tex")


def test_every_printable_character_compiles(tmp_path):
    require_program(shutil.which("pdflatex"), "LaTeX")
    characters = "".join(filter(str.isprintable, map(chr, [*range(0x20, 0x3000), 0x4E2D, 0x1D49C, 0x1F600])))
    notes = [characters[i : i + 40] for i in range(0, len(characters), 40)]
    panel = Panel("", [["", "Базовый"]], [[FormattedCell("ω"), FormattedCell("1")]], 1)
    tables = [FormattedTable("Table 1", "", "", [panel], notes[i : i + 20], 1) for i in range(0, len(notes), 20)]
    (tmp_path / "t.tex").write_text(text := render_latex_document(tables))
    assert "Bazovyy" in text
    assert_latex_compiles(tmp_path / "t.tex")

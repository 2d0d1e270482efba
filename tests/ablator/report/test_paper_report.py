"""The report of the whole `paper` grid, with a distinct fake PSNR for each run."""

import csv
import re
import shutil
import subprocess
import sys

import pytest
from helpers import REPOSITORY, StudyDriver, require_program, write_images

from ablator.analysis.cells import TABLE_KEYS
from ablator.analysis.study_results import StudyResults
from ablator.api.database import open_for_reading
from ablator.report.figures import list_figures, load_figure_data
from ablator.report.plots import plot_lines
from ablator.schema.labels import format_csv_value

pytestmark = pytest.mark.slow


def parse_csv(text):
    return list(csv.DictReader(text.splitlines()))


def get_key(settings):
    return tuple(format_csv_value(settings[key]) for key in TABLE_KEYS)


PUBLISHED_ROWS = parse_csv((REPOSITORY / "ablator/analysis/paper/tables.csv").read_text())
PSNR_ROWS = [row for row in PUBLISHED_ROWS if row["metric"] == "psnr_db"]
PSNR_BY_KEY = {key: round(40 + index / 100, 2) for index, key in enumerate(sorted(set(map(get_key, PSNR_ROWS))))}
FIGURE_DESIGNS = {  # (algorithm, residual, loss, omega, skip)
    4: ("demun", False, "last", None, None), 5: ("pgd", False, "last", None, None),
    6: ("demun", False, "intermediate", 1.0, None), 7: ("pgd", False, "intermediate", 1.0, None),
    8: ("demun", True, "intermediate", 1.0, None), 9: ("pgd", True, "intermediate", 1.0, None),
    10: ("demun", True, "intermediate", 0.75, None), 11: ("demun", True, "intermediate", 0.85, None),
    12: ("demun", True, "intermediate", 0.95, None), 13: ("demun", True, "skip", None, 5),
}  # fmt: skip


@pytest.fixture(scope="module")
def paper_study(tmp_path_factory):
    image_directory = write_images(tmp_path_factory.mktemp("large"), shape=(150, 150))
    study = StudyDriver(tmp_path_factory.mktemp("paper"), image_directory)
    study("plan", "paper", "--set", f"data={image_directory}")
    study.store_results(lambda settings: PSNR_BY_KEY[get_key(settings)])
    study("run")  # only the SNR measurements are left
    return study


@pytest.fixture(scope="module")
def full_report_output(paper_study):
    """Plan and write the full report in a new interpreter. Its last line: the run count, and whether torch loaded."""
    commands = (
        ["plan", "paper", "--set", f"data={paper_study.image_directory}"],
        ["status"],
        ["report", "--all", "--compare"],
    )
    program = (
        "import sys, ablator, ablator.cli\n"
        f"for command in {commands}:\n"
        "    ablator.cli.app(command, standalone_mode=False)\n"
        "print(len(ablator.results()), 'torch' in sys.modules)"
    )
    return subprocess.check_output([sys.executable, "-c", program], cwd=paper_study.directory, text=True)


def test_plan_status_and_report_do_not_import_torch(full_report_output):
    assert full_report_output.splitlines()[-1] == "696 False"


def test_latex_compiles(paper_study, full_report_output):
    require_program(shutil.which("pdflatex"), "LaTeX")
    assert "32 tables, 13 figures" in full_report_output
    command = ["pdflatex", "-halt-on-error", "report.tex"]
    process = subprocess.run(command, cwd=paper_study.directory / "report", capture_output=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]


@pytest.mark.parametrize("format_name", ["text", "markdown", "latex"])
def test_every_run_is_in_its_table_cell(paper_study, format_name):
    expected, options = [], []
    for number in sorted({int(row["table"]) for row in PSNR_ROWS}):
        rows = [row for row in PSNR_ROWS if row["table"] == str(number)]
        panels, columns = (list(dict.fromkeys(row[axis] for row in rows)) for axis in ("panel", "column"))
        rows.sort(key=lambda r: (panels.index(r["panel"]), r["rate"], r["matrix"] == "dct", columns.index(r["column"])))
        expected += [PSNR_BY_KEY[get_key(row)] for row in rows]
        options += ["--table", number]
    output = paper_study("report", *options, "--format", format_name)
    assert list(map(float, re.findall(r"4\d\.\d\d", output))) == expected


def test_csv_has_every_value_and_the_measured_snr(paper_study):
    rows = parse_csv(paper_study("report", "--format", "csv"))
    assert len(rows) == 968
    assert all(float(row["value"]) == PSNR_BY_KEY[get_key(row)] for row in rows if row["metric"] == "psnr_db")
    measurements = paper_study.query_rows("select * from measurements")
    snr_db = {(row["matrix"], row["rate"], row["sigma"]): row["value"] for row in measurements}
    snr_rows = [row for row in rows if row["table"] == "14"]
    expected = [snr_db[row["matrix"], float(row["rate"]), float(row["sigma"])] for row in snr_rows]
    assert [float(row["value"]) for row in snr_rows] == expected
    assert snr_db["dct", 0.2, 0.01] - snr_db["dct", 0.2, 0.1] == pytest.approx(20)


def test_every_run_is_on_its_figure_line(paper_study):
    with open_for_reading(paper_study.workspace) as store:
        results = StudyResults.load(store, store.get_study())
        load_figure_data(results, store, layouts := list_figures(results), paper_study.workspace)
    assert [layout["number"] for layout in layouts[3:]] == list(FIGURE_DESIGNS)
    for layout in layouts[3:]:
        for axes, step_count in zip(plot_lines(results, layout).axes, (15, 30), strict=True):
            assert axes.get_title() == f"{step_count} steps"
            for line, rate in zip(axes.lines, (0.1, 0.2, 0.3, 0.4), strict=True):
                values = rate, *FIGURE_DESIGNS[layout["number"]], step_count, 5, "gaussian", 0.0, 50
                final_psnr = PSNR_BY_KEY[tuple(map(format_csv_value, values))]
                expected = [[step, final_psnr - (step_count - step)] for step in range(1, step_count + 1)]
                assert (line.get_label(), line.get_xydata().tolist()) == (f"rate={rate}", expected)
    lines = plot_lines(results, layouts[7], compare=True).axes[0].lines
    assert sum(line.get_linestyle() == "--" for line in lines) == 4


@pytest.mark.parametrize("number", [1, 7, 21])
def test_narrow_terminal_splits_table_and_keeps_every_cell(paper_study, monkeypatch, number):
    wide = paper_study("report", "--table", number, "--compare")
    monkeypatch.setattr("ablator.cli.report.get_terminal_width", lambda: 50)
    narrow = paper_study("report", "--table", number, "--compare")
    assert max(map(len, narrow.splitlines())) <= 50 < max(map(len, wide.splitlines()))
    cell_pattern = re.compile(r"[+-]?\d+\.\d\d\b\*?")
    assert sorted(cell_pattern.findall(narrow)) == sorted(cell_pattern.findall(wide))


def test_published_tables_need_no_database(study):
    def index_values(rows):
        return {(row["table"], get_key(row)): float(row["value"]) for row in rows}

    assert index_values(parse_csv(study("report", "--published", "--format", "csv"))) == index_values(PUBLISHED_ROWS)
    assert "Table 7 (published)" in study("report", "--published", "--table", "7")
    assert not list(study.directory.iterdir())

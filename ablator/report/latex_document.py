"""The LaTeX files of the full report: a float for each figure, report.tex and results.tex."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ablator.analysis.study_results import StudyResults
from ablator.report.formatted_table import FormattedTable
from ablator.report.latex import (
    build_latex_label,
    escape_latex,
    render_caption_text,
    render_latex,
    render_notes,
    render_table_reference,
)
from ablator.report.latex_macros import render_macros

if TYPE_CHECKING:
    from ablator.report.figures import RenderedFigure

MAX_COLUMN_FIGURE_INCHES = 4.7  # a wider figure would be unreadable in one column of a two-column document
MAX_QUEUED_FLOAT_COUNT = 12  # a \clearpage after this many keeps LaTeX's queue of floats from overflowing


def render_latex_files(
    results: StudyResults, tables: list[FormattedTable], figures: Sequence["RenderedFigure"]
) -> dict[str, str | bytes]:
    """Return the files by name. Figures without content get no float."""
    study_name, figures = results.study["name"], [figure for figure in figures if figure.has_content]
    return {
        **{figure.get_file_name("tex"): _render_figure(figure, study_name) for figure in figures},
        "report.tex": render_latex_document(tables, figures, study_name),
        "results.tex": render_macros(results, tables),
    }


def _render_figure(figure: "RenderedFigure", study_name: str) -> str:
    environment = "figure" if figure.width_inches <= MAX_COLUMN_FIGURE_INCHES else "figure*"
    title = re.sub(
        r"(?<=: the runs of )Table \d+$", lambda m: render_table_reference(study_name, m[0]), escape_latex(figure.title)
    )
    label = build_latex_label("fig", study_name, figure.name)
    size = r"width=\linewidth,height=0.65\textheight,keepaspectratio"
    lines = [rf"\begin{{{environment}}}[!htbp]", r"\centering"]
    lines += [rf"\includegraphics[{size}]{{{figure.get_file_name('pdf')}}}"]
    lines += [rf"\caption{{{render_caption_text(title, figure.caption)}}}\label{{{label}}}\smallskip"]
    return "\n".join([*lines, *render_notes(figure.notes), rf"\end{{{environment}}}"]) + "\n"


def render_latex_document(
    tables: list[FormattedTable], figures: Sequence["RenderedFigure"] = (), study_name: str = ""
) -> str:
    """Return an article in which tables and figures have the numbers that the grid gives them."""
    floats = [
        _set_number("table", table.number) + render_latex(table, study_name, is_numbered=table.number is not None)
        for table in tables
    ]
    floats += [_set_number("figure", figure.number) + _render_figure(figure, study_name) for figure in figures]
    body = "".join(text + "\\clearpage\n" * (i % MAX_QUEUED_FLOAT_COUNT == 0) for i, text in enumerate(floats, start=1))
    preamble = "\\documentclass{article}\n\\usepackage{booktabs}\n\\usepackage{graphicx}\n"
    return f"{preamble}\\begin{{document}}\n{body}\\end{{document}}\n"


def _set_number(counter: str, number: int | None) -> str:
    return "" if number is None else f"\\setcounter{{{counter}}}{{{number - 1}}}\n"

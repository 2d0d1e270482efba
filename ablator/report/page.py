"""HTML output: the self-contained index.html, and tables for a notebook."""

import base64
import io
import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from PIL import Image

from ablator.analysis.effects import BestRun, find_best_runs
from ablator.analysis.study_results import StudyResults
from ablator.report.figures import RenderedFigure
from ablator.report.formatted_table import FormattedTable, replace_greek_names
from ablator.report.html_tables import HtmlTable
from ablator.report.page_data import PageData
from ablator.schema.labels import format_state_counts
from ablator.schema.records import State
from ablator.schema.studies import list_run_ids
from ablator.storage.atomic_files import is_intact
from ablator.storage.workspace import Workspace
from core.utils.text import escape_undecodable

MAX_SAMPLED_RUN_COUNT = 8
MEDIA_TYPES = {
    "png": "image/png", "svg": "image/svg+xml", "pdf": "application/pdf", "csv": "text/csv", "tex": "text/x-tex",
    "md": "text/markdown",
}  # fmt: skip
# The text of each download link, by what follows the stem in its file's name.
TABLE_DOWNLOADS = {
    "-bare.csv": "CSV as shown", ".csv": "tidy CSV", ".tex": "LaTeX", "-bare.tex": "LaTeX tabular", ".md": "Markdown",
}  # fmt: skip
FIGURE_DOWNLOADS = {"png": "PNG", "pdf": "PDF", "svg": "SVG", "tex": "LaTeX"}
ANSWER_STEM = "answer"


class _Section(NamedTuple):
    stem: str  # of the names of its files
    tables: list[HtmlTable]

    @property
    def anchor(self) -> str:
        return self.stem if self.tables[0].is_summary else f"table-{self.tables[0].source.number}"


def _encode_data_uri(content: str | bytes, file_name: str) -> str:
    encoded = base64.b64encode(escape_undecodable(content).encode() if isinstance(content, str) else content).decode()
    return f"data:{MEDIA_TYPES[file_name.rpartition('.')[2]]};base64,{encoded}"


def _encode_thumbnail(pixels: np.ndarray) -> str:
    image = Image.fromarray((np.nan_to_num(pixels).clip(0, 1) * 255).round().astype(np.uint8))
    image.thumbnail((256, 256))
    image.save(content := io.BytesIO(), format="png")
    return _encode_data_uri(content.getvalue(), ".png")


def _load_samples(workspace: Workspace, results: StudyResults) -> Iterator[tuple[BestRun, dict[str, list[str]]]]:
    """Yield each problem's best run with its sample images as data URIs, if its scores file exists."""
    for run in () if results.is_published else find_best_runs(results):
        if (path := workspace.get_run(run.task_row["run_id"]).scores_file).exists() and not is_intact(path):
            logging.getLogger("ablator").warning("%s is damaged, so the page shows none of its reconstructions", path)
        elif path.exists():
            baseline_label = "linear" if run.task_row["linear_kind"] == "mmse" else "Aᵀy"
            labels = {"truth": "truth", "linear": baseline_label, "estimate": "network"}
            with np.load(path) as arrays:
                yield run, {label: list(map(_encode_thumbnail, arrays[name])) for name, label in labels.items()}


_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,  # a misspelled attribute raises instead of rendering as ""
)
_environment.filters.update(replace_greek_names=replace_greek_names, format_state_counts=format_state_counts)
_environment.filters.update(encode_data_uri=_encode_data_uri)
_environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def render_notebook_html(tables: list[FormattedTable]) -> str:
    return _environment.get_template("notebook.html.jinja").render(tables=list(map(HtmlTable, tables)))


def render_page(
    workspace: Workspace,
    results: StudyResults,
    tables_by_stem: dict[str, list[FormattedTable]],
    figures: list[RenderedFigure],
    files: dict[str, str | bytes],
) -> str:
    """Render index.html. `files` holds the report's other files by name, which the page embeds as downloads."""
    page_data, state_counts = PageData(results), Counter(map(results.get_state, list_run_ids(results.study)))
    sections = {
        stem: _Section(stem, [HtmlTable(table, page_data) for table in tables])
        for stem, tables in tables_by_stem.items()
    }
    answer = sections.pop(ANSWER_STEM, None)
    return _environment.get_template("index.html.jinja").render(
        results=results,
        study=results.study,
        state_counts={state: state_counts[state] for state in State if state_counts[state]},
        answer=answer,
        tables=[section for section in sections.values() if not section.tables[0].is_summary],
        findings=[section for section in sections.values() if section.tables[0].is_summary],
        figures=figures,
        samples=list(itertools.islice(_load_samples(workspace, results), MAX_SAMPLED_RUN_COUNT)),
        page_data=page_data,
        files=files,
        table_downloads=TABLE_DOWNLOADS,
        figure_downloads=FIGURE_DOWNLOADS,
    )

"""Render a figure's files and caption. The output is deterministic: equal results give equal bytes."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from ablator.analysis.published import describe_departures, find_published_figure_cell
from ablator.analysis.study_results import StudyResults
from ablator.report import matrix_rows
from ablator.report.captions import build_caption, build_measurement_notes, build_missing_notes, build_settings_notes
from ablator.report.default_figures import MAX_DESIGN_COUNT, build_cost_figure, build_default_figures, omits_designs
from ablator.report.diagrams import DIAGRAMS
from ablator.report.image_comparison import get_labels_by_task, has_images, plot_image_comparison
from ablator.report.plots import (
    describe_missing_data,
    has_lines,
    has_published_line,
    list_point_lists,
    plot_lines,
    truncate_layout,
)
from ablator.report.tradeoffs import has_points, plot_scores
from ablator.schema.labels import format_count
from ablator.schema.records import FINISHED
from ablator.schema.studies import Layout, list_scored_ids
from ablator.storage.atomic_files import is_intact
from ablator.storage.database.store import Store
from ablator.storage.workspace import Workspace

# For each file suffix, the savefig metadata that omits the timestamp.
FIGURE_FORMATS: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
LINE_KINDS = ("curves", "history")
RC_PARAMS = {
    "font.size": 9, "axes.titlesize": 9, "axes.grid": True, "grid.color": "#E5E5E5", "legend.frameon": False,
    "axes.spines.top": False, "axes.spines.right": False, "lines.linewidth": 1.2, "lines.markersize": 2.8,
    "legend.handlelength": 1.6, "legend.handletextpad": 0.4, "legend.columnspacing": 1, "legend.labelspacing": 0.3,
    "savefig.dpi": 300, "pdf.fonttype": 42, "svg.hashsalt": "ablator", "text.parse_math": False,
}  # fmt: skip


@dataclass(frozen=True)
class RenderedFigure:
    number: int
    name: str  # such as "Figure 4"
    title: str
    caption: str
    notes: list[str]
    width_inches: float
    files: dict[str, bytes]  # by suffix
    has_content: bool

    @property
    def heading(self) -> str:
        return ". ".join(filter(None, [self.name, self.title]))

    def get_file_name(self, suffix: str) -> str:
        return f"figure-{self.number:02}.{suffix}"


def list_figures(results: StudyResults) -> list[Layout]:
    figures = results.study["figures"] or build_default_figures(results)
    if results.is_published or not figures:
        return figures
    if not any(figure["kind"] == "cost" for figure in figures):
        figures = [*figures, *filter(None, [build_cost_figure(results, figures[-1]["number"] + 1)])]
    return [*figures, *filter(None, [matrix_rows.build_matrix_figure(results, figures[-1]["number"] + 1)])]


def load_figure_data(results: StudyResults, store: Store, figures: list[Layout], workspace: Workspace) -> None:
    """Load the curves, histories and images that `figures` show into `results`."""
    task_ids: dict[str, list[str]] = {"curves": [], "history": [], "images": []}
    for layout in map(truncate_layout, figures):
        if layout["kind"] == "images":
            task_ids["images"] += get_labels_by_task(layout["cells"]).keys()
        elif layout["kind"] == matrix_rows.KIND:
            matrix_rows.load_matrix_rows(results, layout, workspace)
        elif layout["kind"] in LINE_KINDS:
            task_ids[layout["kind"]] += (i for cell in layout["cells"] for i in list_scored_ids(cell, results.tests))
    results.curves, results.histories = store.get_curves(task_ids["curves"]), store.get_histories(task_ids["history"])
    for task_id in task_ids["images"]:
        if is_intact(path := workspace.get_run(task_id).images_file):
            with np.load(path) as arrays:
                results.images[task_id] = arrays["truth"], arrays["estimate"]


def _has_content(results: StudyResults, layout: Layout, compare: bool) -> bool:
    if layout["kind"] in LINE_KINDS:
        return has_lines(results, layout, compare)
    if layout["kind"] == matrix_rows.KIND:
        return matrix_rows.has_matrix_rows(results, layout)
    return layout["kind"] in DIAGRAMS or (has_images if layout["kind"] == "images" else has_points)(results, layout)


@contextmanager
def _use_style() -> Iterator[None]:
    with matplotlib.style.context(["default", RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


@_use_style()
def create_figure(results: StudyResults, layout: Layout, compare: bool) -> Figure:
    if layout["kind"] in DIAGRAMS:
        return DIAGRAMS[layout["kind"]](layout["cells"][0]["settings"])
    if not _has_content(results, layout := truncate_layout(layout), compare):
        figure = Figure(figsize=(4.6, 0.6))
        figure.text(0.5, 0.5, describe_missing_data(results, layout), ha="center", va="center", wrap=True)
    elif layout["kind"] in LINE_KINDS:
        figure = plot_lines(results, layout, compare)
    elif layout["kind"] == matrix_rows.KIND:
        figure = matrix_rows.plot_matrix_rows(results, layout)
    else:
        figure = (plot_image_comparison if layout["kind"] == "images" else plot_scores)(results, layout)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # compute the layout once, for all file formats
    return figure


@_use_style()
def _encode_figure(figure: Figure, suffix: str, **options: Any) -> bytes:
    figure.savefig(content := io.BytesIO(), format=suffix, metadata=FIGURE_FORMATS[suffix], **options)
    return content.getvalue()


class NotebookFigure(Figure):
    """Jupyter displays a plain Figure only after pyplot has been used."""

    def _repr_png_(self) -> bytes:
        return _encode_figure(self, "png", dpi=120)


def render_figure(
    results: StudyResults, layout: Layout, compare: bool, suffixes: Sequence[str] = tuple(FIGURE_FORMATS)
) -> RenderedFigure:
    figure, is_diagram = create_figure(results, layout, compare), layout["kind"] in DIAGRAMS
    files = {suffix: _encode_figure(figure, suffix) for suffix in suffixes}
    caption, notes = "", []
    if not (has_content := _has_content(results, truncate_layout(layout), compare)):
        caption, notes = describe_missing_data(results, layout), build_missing_notes(results, layout)
    elif layout["kind"] == matrix_rows.KIND:
        caption = matrix_rows.describe_matrix_rows(results, layout)
    elif not is_diagram:
        caption, notes = _build_figure_caption(results, layout, compare), _build_figure_notes(results, layout, compare)
    name = f"Figure {layout['number']}" + (" (published)" if results.is_published and not is_diagram else "")
    width_inches = float(figure.get_figwidth())
    return RenderedFigure(layout["number"], name, layout["title"], caption, notes, width_inches, files, has_content)


def _build_figure_caption(results: StudyResults, layout: Layout, compare: bool) -> str:
    """Describe what is drawn: the cells that fit, and the seeds that have a result."""
    kind, cells = layout["kind"], (layout := truncate_layout(layout))["cells"]
    if kind in LINE_KINDS:
        seed_counts = {len(list_point_lists(results, cell, kind)) for cell in cells}
    else:
        seed_counts = (
            {1} if kind == "images" else {len(results.get_cell_value(c, layout["metric"]).by_seed) for c in cells}
        )
    quantity = "Training loss and validation MSE" if compare and has_published_line(layout) else "Validation PSNR (dB)"
    subject = f"{quantity} during training" if kind == "history" else None
    return build_caption(results, layout, subject, seed_counts - {0})


def _build_figure_notes(results: StudyResults, layout: Layout, compare: bool) -> list[str]:
    notes, cells = [], (truncated := truncate_layout(layout))["cells"]
    if len(cells) < len(layout["cells"]):
        notes.append(f"Shows the first {len(cells)} of {len(layout['cells']):,} lines.")
    if layout["kind"] == "cost" and not layout["declared"] and omits_designs(results):
        notes.append(f"Of more than {MAX_DESIGN_COUNT} designs, only those that no cheaper one beats are shown.")
    if layout["kind"] == "history":
        run_ids = {run_id for cell in cells for run_id in cell["ids"] if results.histories.get(run_id)}
        if unfinished_count := sum(results.get_state(run_id) not in FINISHED for run_id in run_ids):
            notes.append(f"Includes {format_count(unfinished_count, 'unfinished run')}, as far as trained.")
        if 0 < (point_count := max((len(results.histories[run_id]) for run_id in run_ids), default=0)) < 3:
            notes.append(f"No run was validated more than {'once' if point_count == 1 else 'twice'}.")
    if compare and layout["kind"] in LINE_KINDS:
        matches = [find_published_figure_cell(cell, layout["kind"]) for cell in cells]
        notes.append(describe_departures(cells, matches) if any(matches) else "We hold no published curve for these.")
    notes += build_measurement_notes(results, layout) + build_missing_notes(results, layout)
    return notes + build_settings_notes(results, truncated)

"""The image comparison figure: ground truth, baselines and runs on one image, with zoomed insets and error maps."""

import itertools
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ablator.analysis.study_results import StudyResults, group_cells
from ablator.report.formatted_table import format_label, replace_greek_names
from ablator.schema.labels import DisplayNames, get_baseline_label
from ablator.schema.records import State
from ablator.schema.studies import Cell, Layout, is_being_tuned
from core.config.registry import LEARNED_SUFFIX

MAX_ESTIMATES_PER_ROW = 5
IMAGE_WIDTH_INCHES = 1.15  # six images fill the width of a paper's page
MAX_TITLE_LENGTH = 18
INSET_FRACTION = 0.45  # of the image's shorter side
INSET_COLOR = "#F0E442"


class _Estimate(NamedTuple):
    title: str
    truth: np.ndarray
    pixels: np.ndarray

    @property
    def error(self) -> np.ndarray:
        return np.atleast_3d(np.abs(self.pixels - self.truth)).mean(2)


def get_labels_by_task(cells: list[Cell], names: DisplayNames | None = None) -> dict[str, str]:
    baselines = {
        task_id: get_baseline_label(name + LEARNED_SUFFIX * bool(cell["settings"].get("learn_matrix")), names)
        for cell in cells
        for name, task_id in cell["baselines"].items()
    }
    chosen = (cell for cell in cells if not is_being_tuned(cell))
    return baselines | {cell["picture"]: replace_greek_names("\n".join(cell["row"])) or "network" for cell in chosen}


def _iter_estimates(results: StudyResults, cells: list[Cell]) -> Iterator[_Estimate]:
    names = results.study.get("labels")
    for task_id, label in get_labels_by_task(cells, names).items():
        if task_id in results.images and results.get_state(task_id) == State.DONE:
            scores = results.task_rows[task_id]
            label = get_baseline_label("adjoint", names) if scores.get("linear_kind") == "adjoint" else label
            label = "\n".join(textwrap.fill(line, MAX_TITLE_LENGTH) for line in label.split("\n"))
            yield _Estimate(f"{label}\n{scores['psnr_db']:.2f} dB / {scores['ssim']:.4f}", *results.images[task_id])  # type: ignore[typeddict-item]


def has_images(results: StudyResults, layout: Layout) -> bool:
    return any(_iter_estimates(results, layout["cells"]))


def plot_image_comparison(results: StudyResults, layout: Layout) -> Figure:
    rows: list[tuple[str, np.ndarray, list[_Estimate]]] = []  # (title, truth, estimates)
    for label, cells in group_cells(layout["cells"], "panel").items():
        estimates, title = list(_iter_estimates(results, cells)), format_label(label)
        for start in range(0, len(estimates), MAX_ESTIMATES_PER_ROW):
            rows.append((title, estimates[0].truth, estimates[start : start + MAX_ESTIMATES_PER_ROW]))
    estimates = [estimate for *_, row in rows for estimate in row]
    # All error maps share one scale, set by the best estimate: a poor baseline's scale would leave the others black.
    max_error = float(f"{max(min(np.quantile(estimate.error, 0.99) for estimate in estimates) * 1.5, 1e-3):.1g}")
    height, width = rows[0][1].shape[:2]
    column_count = 1 + max(len(row) for *_, row in rows)
    title_line_count = max(estimate.title.count("\n") + 1 for estimate in estimates)
    row_inches = 2 * IMAGE_WIDTH_INCHES * min(2, height / width) + 0.16 * title_line_count + 0.1
    figure = Figure(figsize=(IMAGE_WIDTH_INCHES * column_count, row_inches * len(rows)), layout="constrained")
    grid = figure.add_gridspec(2 * len(rows), column_count)
    for index, (title, truth, row) in enumerate(rows):
        _draw_image(figure.add_subplot(grid[2 * index, 0]), "truth\nPSNR / SSIM", truth, _select_zoom(layout, truth))
        (legend_axes := figure.add_subplot(grid[2 * index + 1, 0])).set_axis_off()
        legend_axes.text(
            0.5,
            0.85,
            textwrap.fill(title, MAX_TITLE_LENGTH),
            ha="center",
            va="center",
            size=7.5,
            transform=legend_axes.transAxes,
        )
        for column, estimate in enumerate(row, start=1):
            image_axes, error_axes = (figure.add_subplot(grid[2 * index + offset, column]) for offset in (0, 1))
            _draw_image(image_axes, estimate.title, estimate.pixels, _select_zoom(layout, estimate.truth))
            error_axes.set_axis_off()
            error_map = error_axes.imshow(estimate.error, cmap="magma", vmin=0, vmax=max_error)
        bar, ticks = legend_axes.inset_axes((0.1, 0.55, 0.8, 0.06)), [0, max_error]
        figure.colorbar(error_map, bar, orientation="horizontal", label="absolute error", ticks=ticks, extend="max")
    return figure


def _select_zoom(layout: Layout, truth: np.ndarray) -> list[int]:
    """Return [left, top, size]: the declared `zoom`, or the square with the largest gradients outside the inset."""
    if "zoom" in layout:
        return layout["zoom"]
    gray = np.atleast_3d(truth).mean(2)
    size, inset_corner = max(2, min(gray.shape) // 6), np.array(gray.shape) - INSET_FRACTION * min(gray.shape)
    gradient = np.hypot(*np.gradient(gray))
    corners = itertools.product(*(range(0, length - size, max(1, size // 2)) for length in gray.shape))
    visible = (corner for corner in corners if (np.add(corner, size) <= inset_corner).any())
    top, left = max(visible, key=lambda corner: gradient[corner[0] :, corner[1] :][:size, :size].sum(), default=(0, 0))
    return [left, top, size]


def _draw_image(axes: Axes, title: str, pixels: np.ndarray, zoom: list[int]) -> None:
    pixels, (left, top, size), (height, width) = pixels.clip(0, 1), zoom, pixels.shape[:2]
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=1)
    axes.set_title(title, size=7.5)
    axes.set_axis_off()
    axes.add_patch(Rectangle((left - 0.5, top - 0.5), size, size, fill=False, color=INSET_COLOR, linewidth=0.8))
    inset_width, inset_height = (INSET_FRACTION * min(height, width) / length for length in (width, height))
    inset = axes.inset_axes((1 - inset_width, 0, inset_width, inset_height), xticks=[], yticks=[])
    inset.imshow(pixels[top : top + size, left : left + size], cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    inset.spines[:].set(visible=True, color=INSET_COLOR)

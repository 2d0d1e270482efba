"""Line plots of PSNR by step and of training histories, and the panel grid that all plots use."""

import itertools
import math
import statistics
import textwrap
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from ablator.analysis.published import get_published_line
from ablator.analysis.study_results import StudyResults, compute_half_width, group_cells
from ablator.report.formatted_table import format_label
from ablator.schema.labels import flatten_label, get_metric
from ablator.schema.records import State
from ablator.schema.studies import Cell, Layout, list_scored_ids

# The Okabe-Ito palette is colorblind-safe. The markers distinguish lines in grayscale print.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
MARKERS = "osD^vP"
MAX_PANEL_COUNT, MAX_LINE_COUNT = 12, 24
# One panel fills a column of a paper at its true size, two fit it with 6.5 pt text, and three fill the page's width.
PANEL_WIDTH_INCHES, PANEL_HEIGHT_INCHES, MIN_FIGURE_WIDTH_INCHES = 2.3, 1.9, 3.4
CHARACTER_WIDTH_INCHES, LINE_HEIGHT_INCHES = 0.07, 0.19
AXIS_LABELS = {"val_psnr_db": "Validation PSNR (dB)", "train_loss": "Training loss", "val_mse": "Validation MSE"}

Style = dict[str, Any]  # keyword arguments of Line2D


def truncate_layout(layout: Layout) -> Layout:
    """Keep the first `MAX_PANEL_COUNT` panels, and the first `MAX_LINE_COUNT` lines of each."""
    panels = list(group_cells(layout["cells"], "panel").values())[:MAX_PANEL_COUNT]
    lines = (line for cells in panels for line in list(group_cells(cells, "row").values())[:MAX_LINE_COUNT])
    return {**layout, "cells": [cell for line in lines for cell in line]}


def list_point_lists(results: StudyResults, cell: Cell, kind: str) -> list[list[Any]]:
    """Return the points of each seed of `cell` that has any."""
    points_by_task: dict[str, Any] = results.histories if kind == "history" else results.curves
    return [points for task_id in list_scored_ids(cell, results.tests) if (points := points_by_task.get(task_id))]


def has_lines(results: StudyResults, layout: Layout, compare: bool) -> bool:
    has_measured_line = any(list_point_lists(results, cell, layout["kind"]) for cell in layout["cells"])
    return has_measured_line or (compare and has_published_line(layout))


def has_published_line(layout: Layout) -> bool:
    return any(get_published_line(cell, layout["kind"]) for cell in layout["cells"])


def describe_missing_data(results: StudyResults, layout: Layout) -> str:
    if any(results.get_state(cell["picture"]) == State.DONE for cell in layout["cells"] if "picture" in cell):
        return "There is no picture here. Reconstructions are stored only in the jobs/ directory of their test."
    if layout["kind"] == "matrix":
        return "There is no matrix here. Its rows are stored only in the jobs/ directory of a finished run."
    if layout["kind"] in ("cost", "robustness", "images"):
        return "There is no result yet."
    return "We hold no published curve for this." if results.is_published else "There is no curve yet."


def assign_line_styles(layout: Layout) -> dict[str, Style]:
    return {
        format_label(label): {"color": COLORS[i % len(COLORS)], "marker": MARKERS[i % len(MARKERS)]}
        for i, label in enumerate(group_cells(layout["cells"], "row"))
    }


def create_panels(layout: Layout, legend: dict[str, Style], axes_per_panel: int = 1) -> tuple[Figure, list[list[Cell]]]:
    """Return a figure with titled axes above a legend, and the cells for each of `figure.axes`."""
    panels = [panel for panel in group_cells(layout["cells"], "panel").items() for _ in range(axes_per_panel)]
    column_count = axes_per_panel if axes_per_panel > 1 else min(len(panels), 2 if len(panels) == 4 else 3)
    row_count, width = (
        math.ceil(len(panels) / column_count),
        max(PANEL_WIDTH_INCHES * column_count, MIN_FIGURE_WIDTH_INCHES),
    )
    labels, legend_column_count, legend_line_count = _arrange_legend([label for label in legend if label], width)
    title_length = int((width / column_count - 0.65) / CHARACTER_WIDTH_INCHES)
    titles = [textwrap.fill(format_label(label), title_length) for label, _ in panels]
    panel_height = (
        PANEL_HEIGHT_INCHES + 0.3 * (len(panels) == 1) + LINE_HEIGHT_INCHES * max(t.count("\n") for t in titles)
    )
    height = panel_height * row_count + LINE_HEIGHT_INCHES * legend_line_count
    figure = Figure(figsize=(width, height), layout="constrained")
    for index, title in enumerate(titles, start=1):
        figure.add_subplot(row_count, column_count, index, title=title)
    if labels:
        handles = [Line2D([], [], **style) for label, style in legend.items() if label]
        figure.legend(handles=handles, labels=labels, loc="outside lower center", ncols=legend_column_count)
    return figure, [cells for _, cells in panels]


def _arrange_legend(labels: list[str], width_inches: float) -> tuple[list[str], int, int]:
    """Return the wrapped `labels`, the most columns that fit in `width_inches`, and their height in lines."""
    handle_inches = 0.4  # with the space around it
    wrapped = [textwrap.fill(label, int((width_inches - handle_inches) / CHARACTER_WIDTH_INCHES)) for label in labels]
    for column_count in range(len(labels), 0, -1):
        columns = ["\n".join(column).split("\n") for column in np.array_split(wrapped, column_count)]
        widths = (handle_inches + CHARACTER_WIDTH_INCHES * max(map(len, lines)) for lines in columns)
        if column_count == 1 or sum(widths) <= width_inches:
            return wrapped, column_count, max(map(len, columns))
    return [], 1, 0


def plot_lines(results: StudyResults, layout: Layout, compare: bool = False) -> Figure:
    styles, is_history = assign_line_styles(layout), layout["kind"] == "history"
    compare = compare and has_published_line(layout)
    # The authors logged no PSNR, and a mean PSNR cannot be derived from their mean squared errors.
    shows_losses = compare and is_history
    y_fields = ["train_loss", "val_mse"] if shows_losses else ["val_psnr_db" if is_history else "psnr_db"]
    legend = styles | ({"published": {"color": "grey", "linestyle": "--"}} if compare else {})
    figure, panels = create_panels(layout, legend, len(y_fields))
    x = "updates" if is_history else "step"
    for axes, cells, y in zip(figure.axes, panels, itertools.cycle(y_fields)):
        for cell in cells:
            style = styles[format_label(cell["row"])]
            point_lists = list_point_lists(results, cell, layout["kind"])
            points = [(p[x], p[y]) for point_list in point_lists for p in point_list if p[y] is not None]
            _draw_mean_line(axes, cell, points, style)
            if compare and (line := get_published_line(cell, layout["kind"])):
                axes.plot([point[x] for point in line], [point[y] for point in line], "--", color=style["color"])
        if not axes.lines:
            message = textwrap.fill(describe_missing_data(results, layout), 24)
            axes.text(0.5, 0.5, message, ha="center", transform=axes.transAxes)
            axes.set_axis_off()
        axes.set(
            xlabel="update" if is_history else "step", ylabel=AXIS_LABELS.get(y) or label_score_axis(results, cells, y)
        )
        if shows_losses and axes.lines:
            _set_logarithmic_scales(axes)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(4 if is_history else 6, integer=True, steps=[1, 2, 5, 10]))
            if is_history and axes.lines:
                axes.set_xlim(0, 1.05 * axes.dataLim.x1)
    if results.is_published:
        figure.suptitle("Published curves")
    return figure


def label_score_axis(results: StudyResults, cells: list[Cell], metric_name: str) -> str:
    """Return an axis label such as "PSNR (dB) on set11", so that a figure names its test set without its caption."""
    metric = get_metric(metric_name, results.study.get("labels"))
    tests = (results.tests[cell["test"]] for cell in cells if "test" in cell)
    groups = {test["group"] for test in tests if test["data"]}
    return textwrap.fill(f"{metric.short_label} on {groups.pop()}" if len(groups) == 1 else metric.label, 22)


def _set_logarithmic_scales(axes: Axes) -> None:
    """Label the ticks with plain numbers: the default labels need mathtext, which `RC_PARAMS` disables."""
    axes.set(xscale="log", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.tick_params(which="minor", labelleft=False, labelbottom=False)


def _draw_mean_line(axes: Axes, cell: Cell, points: list[tuple[int, float]], style: Style) -> None:
    """Draw the mean over seeds at each x of `points`, with a band for its 95% confidence interval."""
    y_by_x: dict[int, list[float]] = defaultdict(list)
    for x, y in points:
        y_by_x[x].append(y)
    if not (xs := sorted(y_by_x)):
        return
    means = np.array([statistics.fmean(y_by_x[x]) for x in xs])
    axes.plot(xs, means, label=flatten_label(cell["row"]), markevery=max(1, len(xs) // 30), **style)
    if len(cell["ids"]) > 1:
        half_widths = [compute_half_width(y_by_x[x]) or 0 for x in xs]
        if len(xs) == 1:  # a band would have no width
            axes.vlines(xs, means - half_widths, means + half_widths, color=style["color"], linewidth=0.7)
        else:
            axes.fill_between(xs, means - half_widths, means + half_widths, color=style["color"], alpha=0.15, lw=0)

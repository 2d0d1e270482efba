"""Plots with one point per cell: a score against cost, or against the setting that a `[[test]]` sweeps."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from ablator.analysis.study_results import StudyResults, group_cells
from ablator.report.formatted_table import GREEK_LETTERS, format_label
from ablator.report.plots import Style, assign_line_styles, create_panels, label_score_axis
from ablator.schema.labels import find_varying_keys, get_baseline_label, get_metric
from ablator.schema.studies import Cell, Layout
from core.config.keys import KEYS

BASELINE_LINESTYLES = ("--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)), (0, (1, 4)))


def _find_x_key(results: StudyResults, layout: Layout) -> str | None:
    """Return the key in which the figure's tests differ, if there is exactly one and it is numeric."""
    changes = [results.tests[cell["test"]]["changes"] for cell in layout["cells"]]
    keys = find_varying_keys(changes)
    return keys[0] if len(keys) == 1 and all(isinstance(c.get(keys[0]), int | float) for c in changes) else None


def _get_test_x(results: StudyResults, cell: Cell, x_key: str | None) -> float | str:
    return results.tests[cell["test"]]["changes"][x_key] if x_key else format_label(cell["column"])


def _iter_points(
    results: StudyResults, layout: Layout, cells: list[Cell], x_key: str | None
) -> Iterator[tuple[float | str, float, float]]:
    """Yield (x, mean score, half width of its confidence interval) for each cell that has a score."""
    for cell in cells:
        value = results.get_cell_value(cell, layout["metric"])
        x = results.get_cell_value(cell, layout["cost"]).mean if "cost" in layout else _get_test_x(results, cell, x_key)
        if x is not None and value.mean is not None:
            yield x, value.mean, value.half_width or 0


def has_points(results: StudyResults, layout: Layout) -> bool:
    return any(_iter_points(results, layout, layout["cells"], None))


def plot_scores(results: StudyResults, layout: Layout) -> Figure:
    styles, is_cost = assign_line_styles(layout), "cost" in layout
    x_key = None if is_cost else _find_x_key(results, layout)
    baseline_names = dict.fromkeys(name for cell in layout["cells"] for name in cell.get("baselines", ()))
    baselines: dict[str, Style] = {
        name: {"color": "#555555", "linestyle": linestyle}
        for name, linestyle in zip(baseline_names, itertools.cycle(BASELINE_LINESTYLES))
    }
    names = results.study.get("labels")
    figure, panels = create_panels(layout, styles | {get_baseline_label(n, names): s for n, s in baselines.items()})
    for axes, cells in zip(figure.axes, panels, strict=True):
        for label, line in group_cells(cells, "row").items():
            if points := list(_iter_points(results, layout, line, x_key)):
                x, y, half_widths = zip(*(sorted(points) if x_key or is_cost else points), strict=True)
                style: Style = styles[format_label(label)] | ({"markersize": 5} if is_cost else {})
                axes.errorbar(x, y, half_widths if any(half_widths) else None, elinewidth=0.7, **style)
        for name, style in baselines.items():
            for line_points in _list_baseline_lines(results, cells, layout["metric"], name, x_key):
                axes.plot(*zip(*line_points, strict=True), **style)
        axes.set(ylabel=label_score_axis(results, cells, layout["metric"]))
        if is_cost:
            _set_cost_axis(axes, layout["cost"])
            axes.set(xlabel=get_metric(layout["cost"], names).label)
        elif x_key:
            axes.set(xlabel=f"{GREEK_LETTERS.get(x_key) or KEYS[x_key].symbol or x_key} in the test")
        else:
            axes.tick_params("x", labelrotation=20)
    return figure


def _list_baseline_lines(
    results: StudyResults, cells: list[Cell], metric: str, name: str, x_key: str | None
) -> list[list[Any]]:
    """Return the distinct lines of baseline `name`, for the problems that the panel's runs were trained on."""
    lines = set()
    for line in group_cells(cells, "row").values():
        points = ((_get_test_x(results, c, x_key), results.get_baselines([c], metric)[name].value) for c in line)
        lines.add(tuple(point for point in points if point[1] is not None))
    return [sorted(points) if x_key else list(points) for points in sorted(filter(None, lines))]


def _set_cost_axis(axes: Axes, cost_metric: str) -> None:
    low, high = axes.dataLim.intervalx
    if low > 0 and math.isfinite(low) and high / low >= 5:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(
            LogLocator(subs=(1, 2, 5) if high / low < 20 else (1, 3) if high / low < 100 else (1,))
        )
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0, 1.1 * high if math.isfinite(high) and high > 0 else 1)
        axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter("{x:g}" if cost_metric == "inference_ms" else EngFormatter(sep=""))

"""The figures that a report adds without a `[[figure]]` declaration."""

import itertools
import math
from collections.abc import Iterator

from ablator.analysis.design_labels import label_designs, varies_design
from ablator.analysis.reported_test import get_reported_test
from ablator.analysis.study_results import StudyResults, group_cells, list_trained_cells
from ablator.analysis.table_cells import list_base_cells
from ablator.schema.labels import build_label, find_varying_keys, flatten_label
from ablator.schema.records import Kind
from ablator.schema.studies import Axis, Cell, Layout, get_task_kind, iter_cells
from core.config.keys import select_problem_values

MAX_DESIGN_COUNT = 7  # per panel of the cost figure, one for each color; with more, it shows only the Pareto front
MAX_LEGEND_LENGTH = 45  # with a longer label, lines are numbered, and the notes give their settings
TITLES = {"curves": "PSNR by step", "history": "Training history"}


def build_default_figures(results: StudyResults) -> list[Layout]:
    """Return a PSNR-by-step figure and a training history figure for each table, with a line per design."""
    trained = [table for table in results.study["tables"] if get_task_kind(table) == Kind.TRAIN]
    untested = [table for table in trained if "test" not in table["cells"][0]]
    figures = []
    for number, (table, kind) in enumerate(itertools.product(untested or trained[:1], TITLES), start=1):
        title = f"{TITLES[kind]}: the runs of Table {table['number']}"
        figures.append(_build_layout(kind, number, title, _convert_to_lines(results, table, kind)))
    return figures


def _build_layout(kind: str, number: int, title: str, cells: list[Cell]) -> Layout:
    return Layout(kind=kind, number=number, title=title, metric="psnr_db", declared=False, cells=cells)


def _convert_to_lines(results: StudyResults, table: Layout, kind: str) -> list[Cell]:
    """Return the cells of one of the table's tests. Its columns become lines, unless only its rows are designs."""
    cells, test_name = list_base_cells(table), get_reported_test(results, [table])
    cells = [cell for cell in cells if cell.get("test") == test_name] or [
        cell for cell in cells if cell.get("test") == cells[0].get("test")
    ]
    is_transposed = varies_design(cells, "row") and not varies_design(cells, "column")
    axes: tuple[Axis, Axis] = ("row", "column") if is_transposed else ("column", "row")
    labels = {label: list(label) for label in group_cells(cells, axes[0])}
    if max(len(flatten_label(label)) for label in labels.values()) > MAX_LEGEND_LENGTH:
        labels = {label: [f"{axes[0]} {number}"] for number, label in enumerate(labels, start=1)}
    panels = [cell["panel"] + cell[axes[1]] for cell in cells]
    common_entries = set(panels[0]).intersection(*panels)  # the notes give them once
    for cell, panel in zip(cells, panels, strict=True):
        title = [entry for entry in panel if entry not in common_entries]
        cell |= {"panel": title, "row": labels[tuple(cell[axes[0]])], "column": []}
        cell.pop("baselines", None)
        if kind == "history":
            cell.pop("test", None)
    return cells


def _list_cost_panels(results: StudyResults) -> list[list[Cell]]:
    """Return the cells of each problem that has two designs with a FLOP count, the largest panel first."""
    cells = [c for c in _list_reported_cells(results) if results.get_cell_value(c, "flop").by_seed]
    problem_keys = find_varying_keys([select_problem_values(cell["settings"]) for cell in cells])
    for cell in cells:
        cell["panel"] = build_label({key: cell["settings"][key] for key in problem_keys}, results.study.get("labels"))
    return sorted((panel for panel in group_cells(cells, "panel").values() if len(panel) > 1), key=len, reverse=True)


def omits_designs(results: StudyResults) -> bool:
    return any(len(panel) > MAX_DESIGN_COUNT for panel in _list_cost_panels(results))


def build_cost_figure(results: StudyResults, number: int) -> Layout | None:
    """Return a figure of PSNR against FLOP for the whole study, or None if no problem has two designs."""
    cells: list[Cell] = []
    for panel in _list_cost_panels(results):
        cells += panel if len(panel) <= MAX_DESIGN_COUNT else _iter_pareto_front(results, panel)
    if not cells:
        return None
    labels = label_designs(results, cells)
    if max(map(len, labels)) > MAX_LEGEND_LENGTH:
        labels = [f"design {list(dict.fromkeys(labels)).index(label) + 1}" for label in labels]
    for cell, label in zip(cells, labels, strict=True):
        cell |= {"row": [label], "column": []}
    return {**_build_layout("cost", number, "PSNR against cost", cells), "cost": "flop"}


def _list_reported_cells(results: StudyResults) -> Iterator[Cell]:
    """Yield the trained cells, scored on the study's reported test, of each problem that a table shows on that test."""
    test_name, tables = get_reported_test(results), results.study["tables"]
    shown = (cell for cell in iter_cells(tables, Kind.TRAIN) if cell.get("test") == test_name)
    sizes = {tuple(select_problem_values(cell["settings"]).items()): cell["n_test"] for cell in shown}
    for cell in list_trained_cells(tables):
        is_tested = test_name is None or results.tests[test_name]["ids"].keys() >= set(cell["ids"])
        if is_tested and (size := sizes.get(tuple(select_problem_values(cell["settings"]).items()))):
            cell["n_test"] = size
            yield {**cell, "test": test_name} if test_name else cell


def _iter_pareto_front(results: StudyResults, cells: list[Cell]) -> Iterator[Cell]:
    """Yield the cells whose PSNR no other cell reaches with the same FLOP count or less."""
    flop_counts = [round(results.get_cell_value(cell, "flop").mean or 0) for cell in cells]
    psnrs, best_psnr = [results.get_cell_value(cell).mean or 0 for cell in cells], -math.inf
    for index in sorted(range(len(cells)), key=lambda i: (flop_counts[i], -psnrs[i])):
        if psnrs[index] > best_psnr:
            best_psnr = psnrs[index]
            yield cells[index]

"""The paper's published values, and the matching of a study's cells to them."""

import csv
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ablator.analysis.cells import TABLE_KEYS, PublishedValues
from ablator.analysis.study_results import StudyResults
from ablator.planning.expansion import expand_declarations
from ablator.planning.grid_file import get_shipped_grid_path, read_grid
from ablator.schema.labels import find_varying_keys, format_csv_value, format_value
from ablator.schema.records import CurvePoint, Epoch, State, Values
from ablator.schema.studies import Cell, Layout, StudyDefinition, TestDefinition
from core.config.keys import LEGACY_VALUES
from core.config.settings import Settings

CURVE_KEYS = TABLE_KEYS[:7]
TEST_PATCH_COUNT = 2500
UPDATES_PER_EPOCH = 563  # 18,000 patches in batches of 32
HISTORY_KEYS = ("algorithm", "residual", "loss", "steps", "rate")
TRAINING_KEYS = ("recipe", "updates", "epochs", "denoising", "batch_size", "lr", "sampling", "distance")


def _read_csv(file_name: str) -> list[dict[str, str]]:
    with (Path(__file__).parent / "paper" / file_name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _join_values(settings: Values, keys: Sequence[str]) -> str:
    return "|".join(format_csv_value(settings.get(key)) for key in keys)


def _resolve_settings(values: Values) -> Values:
    settings = Settings(**LEGACY_VALUES | values).resolve_values()
    return settings | {"data": Path(values["data"]).name, "precision": "fp32"}  # the authors trained in fp32


@cache
def load_published_results() -> StudyResults:
    """Return the shipped `paper` grid with the published values as its results."""
    grid = read_grid(str(get_shipped_grid_path("paper")))
    tables = expand_declarations(grid, list(grid.tables.values()), _resolve_settings)
    figures = expand_declarations(grid, list(grid.figures.values()), _resolve_settings)
    study = StudyDefinition(
        name="paper", title=grid.title, planned_at="", overrides={}, slurm={},
        tables=tables, figures=figures, claims=grid.list_claims(), dropped=[],
    )  # fmt: skip
    # The id includes the table number, because the paper prints two runs with different values in different tables.
    task_rows: dict[str, Any] = {
        f"{row['table']}|{_join_values(row, TABLE_KEYS)}": {"state": State.DONE, row["metric"]: float(row["value"])}
        for row in _read_csv("tables.csv")
    }
    curves: dict[str, list[CurvePoint]] = defaultdict(list)
    for row in _read_csv("curves.csv"):
        curves[_join_values(row, CURVE_KEYS)].append({"step": int(row["step"]), "psnr_db": float(row["psnr_db"])})
    task_rows |= {run_id: {"state": State.DONE, "psnr_db": curve[-1]["psnr_db"]} for run_id, curve in curves.items()}
    for layout in tables + figures:
        for cell in layout["cells"]:
            cell["n_test"] = TEST_PATCH_COUNT
            if layout["kind"] == "table":
                cell["ids"] = [f"{layout['number']}|{_join_values(cell['settings'], TABLE_KEYS)}"]
            elif layout["kind"] == "curves":
                cell["ids"] = [_join_values(cell["settings"], CURVE_KEYS)]
    return StudyResults(study, task_rows, is_published=True, curves=dict(curves))


def find_published_cells(table: Layout) -> list[Cell | None]:
    """Return, for each cell of `table`, the published cell with the same design and problem, or None.

    A table with the number of one of the paper's is matched on that table's swept keys alone if this finds more cells,
    so that a scaled-down replication can be compared.
    """
    if "more_metrics" in table or any("test" in cell for cell in table["cells"]):
        return [None] * len(table["cells"])

    def match_cells(candidates: list[Cell], keys: Sequence[str]) -> list[Cell | None]:
        by_values = {_join_values(cell["settings"], keys): cell for cell in candidates}  # the last duplicate wins
        return [by_values.get(_join_values(cell["settings"], keys)) for cell in table["cells"]]

    tables = [t for t in reversed(load_published_results().study["tables"]) if t["metric"] == table["metric"]]
    same_table = [cell for t in tables if table["declared"] and t["number"] == table["number"] for cell in t["cells"]]
    exact_matches = match_cells([cell for t in tables for cell in t["cells"]] + same_table, TABLE_KEYS)
    scaled_matches = match_cells(same_table, find_varying_keys([cell["settings"] for cell in same_table]))
    return min(exact_matches, scaled_matches, key=lambda matches: matches.count(None))


def get_published_values(tables: list[Layout]) -> PublishedValues:
    return {
        id(cell): mean
        for table in tables
        for cell, match in zip(table["cells"], find_published_cells(table), strict=True)
        if match and (mean := load_published_results().get_cell_value(match, table["metric"]).mean) is not None
    }


def substitute_published_values(results: StudyResults) -> StudyResults:
    """Return the study's finished cells with the values of their published counterparts instead of their own."""
    tables: list[Layout] = []
    for table in results.study["tables"]:
        cells: list[Cell] = [
            {**cell, "seeds": match["seeds"], "ids": match["ids"]}
            for cell, match in zip(table["cells"], find_published_cells(table), strict=True)
            if match and results.get_cell_value(cell, table["metric"]).by_seed
        ]
        tables.append({**table, "cells": cells})
    tests: list[TestDefinition] = [{**test, "ids": {}} for test in results.tests.values()]  # the paper has no [[test]]
    study: StudyDefinition = {**results.study, "tables": tables, "tests": tests}
    return StudyResults(study, load_published_results().task_rows, is_published=True)


@cache
def _read_histories() -> dict[str, list[Epoch]]:
    histories: dict[str, list[Epoch]] = defaultdict(list)
    for row in _read_csv("training_logs.csv"):
        epoch, train_loss, val_mse = int(row["epoch"]), float(row["train_loss"]), float(row["val_mse"])
        record = Epoch(epoch=epoch, updates=epoch * UPDATES_PER_EPOCH, train_loss=train_loss, val_mse=val_mse)
        histories[_join_values(row, HISTORY_KEYS)].append(record)
    return dict(histories)


def get_published_line(cell: Cell, kind: str) -> Sequence[Mapping[str, Any]]:
    """Return the authors' points for a figure of kind "curves" or "history", or []. All are Gaussian and noiseless."""
    settings = cell["settings"]
    if (settings["matrix"], settings["sigma"]) != ("gaussian", 0):
        return []
    if kind == "history":
        is_same_loss = settings["distance"] == "mse" and settings["omega"] in (1, None)
        return _read_histories().get(_join_values(settings, HISTORY_KEYS), []) if is_same_loss else []
    return [] if "test" in cell else load_published_results().curves.get(_join_values(settings, CURVE_KEYS), [])


def find_published_figure_cell(cell: Cell, kind: str) -> Cell | None:
    template = load_published_results().study["figures"][-1]["cells"][0]
    settings = template["settings"] | {key: cell["settings"][key] for key in CURVE_KEYS}
    return {**template, "settings": settings} if get_published_line(cell, kind) else None


def describe_training(cells: list[Cell]) -> str:
    """Return the training settings in which `cells` differ from the paper, or "" if there are none."""
    published_settings = load_published_results().study["tables"][0]["cells"][0]["settings"]
    values_by_key = {key: dict.fromkeys(cell["settings"][key] for cell in cells) for key in TRAINING_KEYS}
    return ", ".join(
        f"{key}={'/'.join(format_value(value) for value in values if value is not None)}"
        for key, values in values_by_key.items()
        if values.keys() - {None, published_settings[key]}
    )


def describe_departures(cells: list[Cell], matches: list[Cell | None]) -> str:
    """List each setting in which `cells` differ from `matches`, their published counterparts."""
    if not any(matches):
        return "The paper has no counterpart to these."
    departures: dict[str, tuple[dict[str, None], dict[str, None]]] = defaultdict(lambda: ({}, {}))  # ordered sets
    for cell, match in ((cell, match) for cell, match in zip(cells, matches, strict=True) if match):
        measured = cell["settings"] | {"data": Path(cell["settings"]["data"]).name, "test patches": cell["n_test"]}
        published = dict.fromkeys(cell["settings"]) | match["settings"] | {"test patches": TEST_PATCH_COUNT}
        for key in (key for key in published if measured.get(key) != published[key]):
            for texts, value in zip(departures[key], (measured.get(key), published[key]), strict=True):
                texts["unset" if value is None else format_value(value)] = None
    text = "; ".join(f"{key} {'/'.join(ours)} (paper: {'/'.join(paper)})" for key, (ours, paper) in departures.items())
    return f"Departs from the paper in: {text}." if text else "Every setting is the paper's."


def describe_table_departures(tables: list[Layout]) -> str:
    matches = [match for table in tables for match in find_published_cells(table)]
    return describe_departures([cell for table in tables for cell in table["cells"]], matches)

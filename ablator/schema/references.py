"""Matching of a table's cells to the published values that `[[reference]]` cites."""

from collections.abc import Mapping
from typing import Any

from ablator.schema.labels import format_lookup_value
from ablator.schema.records import Values
from ablator.schema.studies import Cell, Layout, Reference, TestDefinition
from core.config.keys import select_problem_values


def get_tested_problem(cell: Cell, tests: Mapping[str, TestDefinition]) -> Values:
    """Return the problem keys under which `cell` is scored, and under "test" the name of its `[[test]]` or None."""
    test = tests[cell["test"]] if "test" in cell else None
    changes = {**test["changes"], "test": test["group"]} if test else {"test": None}
    return select_problem_values(cell["settings"]) | changes


def format_selector_value(key: str, value: Any) -> str:
    """Format `value` as tables show it, so that rate = 0.1 selects a matrix file with 109 of 1,089 rows."""
    return str(value) if key == "test" else format_lookup_value(key, value)


def is_selected(problem: Values, where: Mapping[str, str]) -> bool:
    return all(format_selector_value(key, problem.get(key)) == text for key, text in where.items())


def find_reference_score(
    reference: Reference, table: Layout, cell: Cell, tests: Mapping[str, TestDefinition]
) -> float | None:
    """Return the score that `reference` gives for the problem, image and metric of `cell`, or None."""
    image = tests[cell["test"]]["images"][cell["image"]] if "image" in cell else None
    problem, metric = get_tested_problem(cell, tests), cell.get("metric", table["metric"])
    values = (value for value in reference["values"] if (value["metric"], value["image"]) == (metric, image))
    return next((value["score"] for value in values if is_selected(problem, value["where"])), None)

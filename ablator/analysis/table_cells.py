"""A stored study's layouts as reports show them: a cell for each image and metric, and labels with display names."""

import itertools
from collections.abc import Iterator, Mapping

from ablator.schema.labels import DisplayNames, format_setting, get_metric
from ablator.schema.studies import Axis, Cell, Label, Layout, StudyDefinition, TestDefinition, index_tests

AXES: tuple[Axis, ...] = "panel", "row", "column"
MEAN_LABEL = "mean"  # follows the images of a table that lists them

Tests = Mapping[str, TestDefinition]


def prepare_layouts(study: StudyDefinition) -> StudyDefinition:
    """Return `study` with its display names applied, and a cell for each image and metric of its tables."""
    names, tests = study.get("labels"), index_tests(study)
    tables = [_expand_table_cells(apply_display_names(table, tests, names), tests, names) for table in study["tables"]]
    return {**study, "tables": tables, "figures": [apply_display_names(f, tests, names) for f in study["figures"]]}


def apply_display_names(layout: Layout, tests: Tests, names: DisplayNames | None) -> Layout:
    """Replace each label entry, and each setting in the title, that shows a value with a display name."""
    renames: dict[str, str] = {}
    changes = (tests[name]["changes"] for name in {cell["test"] for cell in layout["cells"] if "test" in cell})
    for values in itertools.chain((cell["settings"] for cell in layout["cells"]), changes):
        for key in (key for key in ("rate", *(names or ())) if values.get(key) is not None):
            renames[format_setting(key, values[key])] = text = format_setting(key, values[key], names)
            if key == "rate" and isinstance(rate := values[key], float):
                renames.setdefault(f"rate={rate:.4g}", text)  # as formats 1 to 4 stored a computed rate

    def rename(label: Label) -> Label:
        return [renames.get(entry, entry) for entry in label]

    title, separator, subtitle = layout["title"].rpartition(": ")
    cells: list[Cell] = [
        {**cell, "panel": rename(cell["panel"]), "row": rename(cell["row"]), "column": rename(cell["column"])}
        for cell in layout["cells"]
    ]
    return {**layout, "title": title + separator + ", ".join(rename(subtitle.split(", "))), "cells": cells}


def list_base_cells(layout: Layout) -> list[Cell]:
    """Return each cell of `layout` once for each test, without the label entries of its test, image and metric."""
    cells: dict[object, Cell] = {}
    test_axis = _find_test_axis(layout["cells"])
    for cell in (cell.copy() for cell in layout["cells"] if "image" not in cell):
        if cell.pop("metric", None):
            cell["row"] = cell["row"][:-1]
        if image_axis := layout.get("images_along"):
            cell[image_axis] = cell[image_axis][:-1]
        if test_axis:
            cell[test_axis] = cell[test_axis][1:]
        cells.setdefault((cell.get("test"), *(tuple(cell[axis]) for axis in AXES)), cell)
    return list(cells.values())


def _find_test_axis(cells: list[Cell]) -> Axis | None:
    """Return the axis whose first label entry names the test, if there is one."""
    test_count = len({cell["test"] for cell in cells if "test" in cell})
    for axis in AXES if test_count else ():
        pairs = {(cell["test"], cell[axis][0] if cell[axis] else None) for cell in cells}
        is_one_to_one = len(pairs) == len({entry for _, entry in pairs}) == test_count
        if is_one_to_one and all(entry and (test_count > 1 or test.endswith(entry)) for test, entry in pairs):
            return axis
    return None


def _expand_table_cells(table: Layout, tests: Tests, names: DisplayNames | None) -> Layout:
    """Give each image and metric its own cell. A metric that does not use the test set has no cell for an image."""
    cells, image_axis = table["cells"], table.get("images_along")
    metrics = [get_metric(name, names) for name in (table["metric"], *table.get("more_metrics", ()))]
    if image_axis and any(metric.uses_test_set for metric in metrics):
        test_names = dict.fromkeys(cell["test"] for cell in cells)
        cells = [cell for name in test_names for cell in _expand_images(table, tests[name])]
    elif image_axis:
        table, image_axis = table.copy(), None
        del table["images_along"]
    if len(metrics) > 1:
        row_indices = {row: index for index, row in enumerate(dict.fromkeys(tuple(cell["row"]) for cell in cells))}
        metric_cells: list[Cell] = [
            {**cell, "row": [*cell["row"], metric.short_label], "metric": metric.name}
            for metric in metrics
            for cell in cells
            if metric.uses_test_set or "image" not in cell
        ]
        cells = sorted(metric_cells, key=lambda cell: row_indices[tuple(cell["row"][:-1])])
        for cell in (cell for cell in cells if image_axis == "row" and not get_metric(cell["metric"]).uses_test_set):
            cell["row"][-2] = ""
    return {**table, "cells": cells}


def _expand_images(table: Layout, test: TestDefinition) -> Iterator[Cell]:
    axis, cells = table["images_along"], [cell for cell in table["cells"] if cell["test"] == test["name"]]
    labels = dict.fromkeys(tuple(cell[axis]) for cell in cells)
    for label, (image_index, image_name) in itertools.product(labels, enumerate([*test["images"], MEAN_LABEL])):
        for cell in (cell.copy() for cell in cells if tuple(cell[axis]) == label):
            cell[axis] = [*label, image_name]
            yield {**cell, "image": image_index} if image_index < len(test["images"]) else cell

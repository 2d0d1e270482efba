"""The test set that a study's claims, effects, answer and default figures report: the one that its tables show."""

from collections import defaultdict
from collections.abc import Iterable

from ablator.analysis.study_results import StudyResults
from ablator.schema.labels import format_count, get_metric
from ablator.schema.records import Kind
from ablator.schema.studies import Cell, Layout, get_design_settings, get_task_kind


def list_shown_tests(tables: list[Layout]) -> list[str | None]:
    """Return the tests in `tables`, by decreasing count of trained cells. None is the runs' own test patches."""
    designs_by_test: dict[str | None, set[object]] = defaultdict(set)
    for table in (table for table in tables if get_task_kind(table) == Kind.TRAIN):
        for cell in table["cells"]:
            if "image" not in cell and get_metric(cell.get("metric", table["metric"])).uses_test_set:
                designs_by_test[cell.get("test")].add(tuple(get_design_settings(cell).values()))
    return sorted(designs_by_test, key=lambda name: -len(designs_by_test[name]))


def get_reported_test(results: StudyResults, tables: list[Layout] | None = None) -> str | None:
    """Return the name of the `[[test]]` that most cells show, or None for the runs' own test patches.

    If `tables` are given and none of them shows that test, return the one that most of their cells show.
    """
    if not results.study.get("tests"):
        return None
    study_test = next(iter(list_shown_tests(results.study["tables"])), None)
    shown_tests = list_shown_tests(tables or [])
    return shown_tests[0] if shown_tests and study_test not in shown_tests else study_test


def describe_test_set(results: StudyResults, test_name: str | None, cells: Iterable[Cell]) -> str:
    """Return the name and the sample size of that test of `cells`: "set11 (11 whole images)", "1,736 test patches"."""
    if test_name and (images := results.tests[test_name]["images"]):
        return f"{test_name} ({format_count(len(images), 'whole image')})"
    run_ids = {run_id for cell in cells for run_id in cell["ids"]}
    shown = (cell for layout in results.study["tables"] + results.study["figures"] for cell in layout["cells"])
    # A test without whole images uses the runs' test patches, so its cells have the same count.
    on_patches = (cell for cell in shown if "test" not in cell or not results.tests[cell["test"]]["images"])
    sizes = sorted({size for cell in on_patches if (size := cell.get("n_test")) and run_ids.intersection(cell["ids"])})
    lower_limit = f"{sizes[0]:,} to " if len(sizes) > 1 else ""
    patches = lower_limit + format_count(sizes[-1], "test patch") if sizes else "the test patches"
    return f"{test_name} ({patches})" if test_name else patches

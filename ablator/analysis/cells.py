"""A table's cells as tidy data: the keys behind its row labels, and one CSV row per cell."""

from collections.abc import Collection, Iterator
from typing import Any

from ablator.analysis.study_results import Baseline, Row, StudyResults, get_declared_problem
from ablator.schema.labels import flatten_label, format_setting, get_baseline_label, get_metric
from ablator.schema.references import find_reference_score
from ablator.schema.studies import Cell, Layout, is_being_tuned
from core.config.keys import KEYS, PROBLEM_KEYS, drop_legacy_values, get_parent_key

# The setting columns of the paper's tables.csv. They come first in our CSV too, so that the two files align.
TABLE_KEYS = ("rate", "algorithm", "residual", "loss", "omega", "skip", "steps", "layers", "matrix", "sigma", "size")

PublishedValues = dict[int, float]  # keyed by id(cell)


def get_row_levels(rows: list[Cell]) -> list[tuple[str, list[Any]]]:
    """Return (key, values) for each level of the row labels, given one cell per row.

    A level whose labels are not all "key=value" for a single key is returned as ("", labels).
    """
    levels: list[tuple[str, list[Any]]] = []
    for depth in range(max(1, *(len(cell["row"]) for cell in rows))):
        labels = [cell["row"][depth] if depth < len(cell["row"]) else "" for cell in rows]
        for key in dict.fromkeys([*KEYS, *rows[0]["settings"]]):
            values = [cell["seeds"][0] if key == "seed" else cell["settings"].get(key) for cell in rows]
            if all(
                value is not None and not KEYS[key].label(value) and format_setting(key, value) == label
                for value, label in zip(values, labels, strict=True)
            ):
                levels.append((key, values))
                break
        else:
            levels.append(("", labels))
    return levels


def iter_cell_rows(results: StudyResults, tables: list[Layout], published: PublishedValues | None) -> Iterator[Row]:
    """Yield a row per cell, baseline and cited value. `published` adds the columns "published" and "difference"."""
    used_keys = (key for table in tables for cell in table["cells"] for key in drop_legacy_values(cell["settings"]))
    keys = dict.fromkeys([*TABLE_KEYS, *used_keys])
    has_tests = any("test" in cell for table in tables for cell in table["cells"][:1])
    has_tuning = any("tuned" in cell for table in tables for cell in table["cells"])
    has_references = any("references" in table for table in tables)
    for table in tables:
        seen_baselines: set[object] = set()
        for cell in table["cells"]:
            value = results.get_cell_value(cell, metric := cell.get("metric", table["metric"]))
            mean, half_width = value.mean, value.half_width
            settings = cell["settings"] | dict.fromkeys(cell["tuned"]) if is_being_tuned(cell) else cell["settings"]
            row: Row = {
                "table": table["number"],
                "panel": flatten_label(cell["panel"]),
                "column": flatten_label(cell["column"]),
                **{key: settings.get(key) for key in keys},
                "metric": metric,
                "value": mean,
                "n": len(value.by_seed),
                "n_diverged": value.diverged_count,
                "ci_low": None if mean is None or half_width is None else mean - half_width,
                "ci_high": None if mean is None or half_width is None else mean + half_width,
                "linear_psnr_db": _get_linear_psnr_db(results, cell),
                "row": flatten_label(cell["row"]),
                "source": "published" if results.is_published else "measured",
                "run_ids": " ".join(list_value_run_ids(results, cell, value.by_seed)),
                "seeds": "" if results.is_published else " ".join(map(str, value.by_seed)),
            }
            row |= {"tuned": " ".join(cell.get("tuned", ()))} if has_tuning else {}
            row |= {"citation": None} if has_references else {}
            if has_tests:
                image = results.tests[cell["test"]]["images"][cell["image"]] if "image" in cell else None
                row |= {"test": cell.get("test"), "image": image}
            if published is not None:
                row["published"] = reference = published.get(id(cell))
                row["difference"] = None if mean is None or reference is None else mean - reference
            yield row
            for identity, other_row in _iter_comparison_rows(results, table, cell, row):
                if (
                    baseline_key := (identity, metric, cell.get("image"), row["panel"], row["row"])
                ) not in seen_baselines:
                    seen_baselines.add(baseline_key)
                    yield other_row


def list_value_run_ids(results: StudyResults, cell: Cell, seeds: Collection[int]) -> list[str]:
    """Return the run ids of `cell` for `seeds`. Published values and cells that are being tuned have none."""
    if results.is_published or is_being_tuned(cell):
        return []
    return [run_id for seed, run_id in zip(cell["seeds"], cell["ids"], strict=True) if seed in seeds]


def _iter_comparison_rows(results: StudyResults, table: Layout, cell: Cell, row: Row) -> Iterator[tuple[object, Row]]:
    """Yield the rows of the baselines and cited values for the problem of `cell`, each with a unique key."""
    names, copied_keys = (
        results.study.get("labels"),
        ("table", "panel", "metric", "linear_psnr_db", "row", "test", "image"),
    )
    blank = {key: v if key in copied_keys or get_parent_key(key) in PROBLEM_KEYS else None for key, v in row.items()}
    for name, task_id in cell.get("baselines", {}).items() if get_metric(row["metric"]).uses_test_set else ():
        value, is_adjoint = results.get_baselines([cell], row["metric"])[name]
        label = get_baseline_label("adjoint" if is_adjoint else name, names)
        yield task_id, blank | {"column": label, "value": value, "n": int(value is not None), "source": "baseline"}
    for reference in table.get("references", ()):
        if (score := find_reference_score(reference, table, cell, results.tests)) is not None:
            fields = {"column": reference["label"], "value": score, "citation": reference["citation"]}
            yield (reference["label"], get_declared_problem(cell)), blank | fields | {"source": "published"}


def _get_linear_psnr_db(results: StudyResults, cell: Cell) -> float | None:
    if "test" in cell:
        return results.get_baselines([{**cell, "metric": "psnr_db"}], "psnr_db").get("linear", Baseline(None)).value
    return results.get_linear_baseline([cell]).value

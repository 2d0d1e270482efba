"""Format the scores of cells, baselines and cited values, and mark the best of those that are comparable."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from decimal import Decimal

from ablator.analysis.cells import list_value_run_ids
from ablator.analysis.study_results import Baseline, CellValue, StudyResults, have_same_problem
from ablator.report.formatted_table import FormattedCell
from ablator.schema.labels import get_baseline_label, get_metric
from ablator.schema.references import find_reference_score
from ablator.schema.studies import Cell, Layout, Reference, is_being_tuned, is_lower_better

ADJOINT_MARK, EARLY_STOP_MARK = "‡", "†"
TUNING_TEXT = "tuning"

Comparisons = dict[str, FormattedCell]  # the baselines and cited values of one problem, by label


def format_scores(
    results: StudyResults, table: Layout, seed_counts: Collection[int], cells: list[Cell], problems: list[Cell]
) -> tuple[list[FormattedCell], list[Comparisons]]:
    """Format `cells`, which share a metric, and the comparisons for the problem of each of `problems`.

    The best measured value of each problem is marked. Values are compared as printed, so that cells that look equal
    are marked alike. `seed_counts` are the planned counts that the caption states.
    """
    metric, names = get_metric(cells[0].get("metric", table["metric"])), results.study.get("labels")
    values = [results.get_cell_value(cell, metric.name) for cell in cells]
    if metric.is_cost:  # a cost does not depend on the seed
        values, seed_counts = [replace(v, by_seed={0: v.mean}) if v.mean is not None else v for v in values], [1]
    entries = [(cell, value.mean) for cell, value in zip(cells, values, strict=True)]
    formatted = [
        FormattedCell(
            TUNING_TEXT if is_being_tuned(cell) else _format_score(value, seed_counts, metric.format),
            run_ids=" ".join(list_value_run_ids(results, cell, cell["seeds"])),
            metric=metric.name,
            test=cell.get("test"),
            image=cell.get("image"),
        )
        for cell, value in zip(cells, values, strict=True)
    ]
    baselines = [_get_baselines(results, cells, problem, metric.name) for problem in problems]
    for problem, by_name in zip(problems, baselines, strict=True):
        entries += [(problem, baseline.value) for baseline in by_name.values()]
        for name, baseline in by_name.items():
            task_id, text = problem.get("baselines", {}).get(name, ""), format_baseline(baseline, metric.format)
            formatted.append(FormattedCell(text, run_ids=task_id, metric=metric.name, image=problem.get("image")))
    lower_is_better = is_lower_better(results.study, metric.name)  # None if a plugin does not declare it
    if metric.needs_training and not metric.is_cost and lower_is_better is not None:
        printed = [
            (cell, None if v is None else float(format(v, metric.format).replace(",", ""))) for cell, v in entries
        ]
        for index in _find_best_indices(results, printed, len(cells), lower_is_better):
            formatted[index] = formatted[index]._replace(is_best=True)
    baseline_cells = iter(formatted[len(cells) :])
    return formatted[: len(cells)], [
        {get_baseline_label(name, names): next(baseline_cells) for name in by_name}
        | _format_references(results, table, problem)
        for problem, by_name in zip(problems, baselines, strict=True)
    ]


def _get_baselines(results: StudyResults, cells: list[Cell], problem: Cell, metric: str) -> dict[str, Baseline]:
    if not get_metric(metric).uses_test_set:
        return {}
    return results.get_baselines([cell for cell in cells if have_same_problem([problem, cell])], metric)


def _find_best_indices(
    results: StudyResults, entries: list[tuple[Cell, float | None]], network_count: int, lower_is_better: bool
) -> list[int]:
    """Return the indices of each problem's best scores. The first `network_count` entries are networks."""
    scores_by_problem: dict[object, dict[int, float]] = defaultdict(dict)
    for index, (cell, score) in enumerate(entries):
        if score is not None:
            scores_by_problem[results.get_problem_key(cell)][index] = score
    indices = []
    for scores in scores_by_problem.values():
        best_score = (min if lower_is_better else max)(scores.values())
        count = sum(index < network_count for index in scores)
        # A problem's only network is not marked, but a baseline that beats it is.
        indices += [
            i for i, score in scores.items() if score == best_score and count >= (2 if i < network_count else 1)
        ]
    return indices


def _format_score(value: CellValue, seed_counts: Collection[int], number_format: str) -> str:
    if value.mean is None:
        if value.diverged_count and value.missing_count:
            return f"{value.diverged_count} diverged, {value.missing_count} missing"
        return "diverged" if value.diverged_count else "missing"
    text = format(value.mean, f"z{number_format}")
    if (half_width := value.half_width) is not None:
        text += f" ± {half_width:{number_format}}"
    if {len(value.by_seed)} != set(seed_counts):
        text += f" (n={len(value.by_seed)}" + (f", {value.diverged_count} diverged)" if value.diverged_count else ")")
    return text + EARLY_STOP_MARK if value.stopped_early else text


def format_baseline(baseline: Baseline, number_format: str = ".2f") -> str:
    if baseline.value is None:
        return "missing"
    return format(baseline.value, number_format) + (ADJOINT_MARK if baseline.is_adjoint else "")


def label_reference(reference: Reference) -> str:
    return f"{reference['label']} (published)"


def _format_references(results: StudyResults, table: Layout, cell: Cell) -> Comparisons:
    scores = ((r, find_reference_score(r, table, cell, results.tests)) for r in table.get("references", ()))
    metric = cell.get("metric", table["metric"])
    return {label_reference(r): FormattedCell(format_cited_score(s, metric)) for r, s in scores if s is not None}


def format_cited_score(score: float, metric: str) -> str:
    """Format `score` with the digits that were cited. TOML drops trailing zeros, so two decimals are the minimum."""
    if not (number_format := get_metric(metric).format).endswith("f") or (isinstance(score, int) and score >= 1000):
        return format(score, number_format if number_format.endswith("f") else "g")
    return f"{score:,.{max(2, -int(Decimal(repr(score)).as_tuple().exponent))}f}"

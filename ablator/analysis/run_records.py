"""Collect each task's `RunRecord` from the database. Cell values come from `StudyResults`, as in every table."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ablator.analysis.study_results import StudyResults
from ablator.analysis.table_cells import AXES
from ablator.schema.labels import flatten_label, get_metric
from ablator.schema.records import Attempt, Spec, TaskRow
from ablator.schema.run_records import CellRecord, CellScores, CodeRecord, DataRecord, RunRecord, SeedScore, TestRecord
from ablator.schema.studies import Cell, TestDefinition, list_run_ids, list_scored_ids
from core.config.registry import METRICS, list_step_metrics

if TYPE_CHECKING:
    from ablator.storage.database.store import Store

AUXILIARY_SCORES = ("linear_psnr_db", "weight")  # scores that are not metrics
PAGE_EPOCH_BUDGET = 40_000  # over all runs of a page
MIN_PAGE_EPOCH_COUNT = 20  # per run


class LocatedCell(NamedTuple):
    cell: Cell
    metric: str
    location: str  # such as "Table 7"
    label: str


def iter_located_cells(results: StudyResults) -> Iterator[LocatedCell]:
    """Yield every cell of the study's tables and declared figures."""
    for noun, layouts in (("Table", results.study["tables"]), ("Figure", results.study["figures"])):
        for layout in layouts:
            for cell in layout["cells"]:
                labels = (flatten_label([*filter(None, cell[axis])]) for axis in AXES)
                metric = cell.get("metric", layout["metric"])
                yield LocatedCell(cell, metric, f"{noun} {layout['number']}", ", ".join(filter(None, labels)))


def get_cell_scores(results: StudyResults, cell: Cell, metric: str) -> CellScores:
    value, uses_test_set = results.get_cell_value(cell, metric), get_metric(metric).uses_test_set
    task_ids = list_scored_ids(cell, results.tests) if uses_test_set else cell["ids"]
    seeds = [
        SeedScore(seed=seed, run_id=run_id, state=results.get_state(task_id), value=value.by_seed.get(seed))
        for seed, run_id, task_id in zip(cell["seeds"], cell["ids"], task_ids, strict=True)
    ]
    test = cell.get("test") if uses_test_set else None
    return CellScores(metric=metric, test=test, mean=value.mean, half_width=value.half_width, seeds=seeds)


def load_run_records(
    store: "Store", task_ids: Sequence[str], studies: Sequence[StudyResults], max_epoch_count: int | None = None
) -> dict[str, RunRecord]:
    """Return the records of `task_ids`, with their tests and cells in `studies`.

    `max_epoch_count` subsamples each history. The first, best and last epochs are always included.
    """
    rows = store.get_task_rows(task_ids)
    for results in studies:  # their rows also hold the plugin metrics
        rows |= {task_id: row | rows.get(task_id, TaskRow()) for task_id, row in results.task_rows.items()}
    task_ids = [task_id for task_id in task_ids if task_id in rows]
    tests, cells = _load_tests(store, task_ids, studies, rows), _index_cells(task_ids, studies)
    curves, attempts = store.get_curves(task_ids), store.get_attempts(task_ids)
    histories = store.sample_histories(task_ids, max_epoch_count) if max_epoch_count else store.get_histories(task_ids)
    records = {}
    for task_id, spec in zip(task_ids, store.get_specs(task_ids), strict=True):
        row = rows[task_id]
        records[task_id] = RunRecord(
            run_id=task_id,
            kind=spec["kind"],
            state=row["state"],
            note=row["note"],
            method=spec.get("method"),
            settings=spec["settings"],
            scores=_select_scores(row),
            best_epoch=row.get("best_epoch"),
            linear_kind=row.get("linear_kind"),
            curve=curves[task_id],
            history=histories[task_id],
            tests=tests[task_id],
            data=_build_data_record(spec),
            device=row.get("device") or _find_last_value(attempts[task_id], "device"),
            trained_in=row.get("trained_in"),
            code=CodeRecord(
                revisions=_list_revisions(attempts[task_id]),
                components=spec["versions"],
                libraries=_find_last_value(attempts[task_id], "versions") or {},
            ),
            attempts=attempts[task_id],
            cells=cells[task_id],
        )
    return records


def load_page_records(store: "Store", results: StudyResults) -> dict[str, RunRecord]:
    """Return the records of the study's runs, baselines and input SNRs. A large study's histories are subsampled."""
    cells = (located.cell for located in iter_located_cells(results))
    cell_ids = (task_id for cell in cells for task_id in (*cell["ids"], *cell.get("baselines", {}).values()))
    run_ids = list_run_ids(results.study)
    max_epoch_count = max(MIN_PAGE_EPOCH_COUNT, PAGE_EPOCH_BUDGET // max(1, len(run_ids)))
    return load_run_records(store, list(dict.fromkeys([*run_ids, *cell_ids])), [results], max_epoch_count)


def _select_scores(row: Mapping[str, Any]) -> dict[str, float]:
    """Return the built-in metrics, the "module:function" metrics and `AUXILIARY_SCORES` that have a value."""
    names = (name for name in row if name in METRICS or name in AUXILIARY_SCORES or ":" in name)
    return {name: row[name] for name in names if row[name] is not None}


def _find_last_value(attempts: Sequence[Mapping[str, Any]], field: str) -> Any:
    return next((attempt[field] for attempt in reversed(attempts) if attempt.get(field)), None)


def _list_revisions(attempts: list[Attempt]) -> list[str]:
    """An attempt without a device ended before it loaded the task, so its code has no part in the result."""
    return list(dict.fromkeys(a["revision"] for a in attempts if a.get("revision") and a.get("device")))


def _build_data_record(spec: Spec) -> DataRecord:
    return DataRecord(
        data_id=spec["data_id"],
        test_id=spec.get("test_id", spec["data_id"]),
        n_train=spec["n_train"],
        n_val=spec["n_val"],
        n_test=spec["n_test"],
        range=spec.get("range"),
        sources=spec["sources"],
    )


def _index_cells(task_ids: Sequence[str], studies: Sequence[StudyResults]) -> dict[str, list[CellRecord]]:
    """Return the cells of each task. A cell of a single image is omitted, because `TestRecord` has its value."""
    cells_by_task: dict[str, list[CellRecord]] = {task_id: [] for task_id in task_ids}
    for results in studies:
        for cell, metric, location, label in iter_located_cells(results):
            if "image" not in cell and (run_ids := cells_by_task.keys() & cell["ids"]):
                scores = get_cell_scores(results, cell, metric)
                record: CellRecord = {"study": results.study["name"], "location": location, "label": label, **scores}
                for run_id in run_ids:
                    cells_by_task[run_id].append(record)
    return cells_by_task


def _load_tests(
    store: "Store", run_ids: Sequence[str], studies: Sequence[StudyResults], rows: Mapping[str, TaskRow]
) -> dict[str, list[TestRecord]]:
    """Return each run's evaluations. One that several studies share under the same name is listed once."""
    tests: dict[tuple[str, str, str], TestDefinition] = {
        (run_id, name, task_id): test
        for results in studies
        for name, test in results.tests.items()
        for run_id in run_ids
        if (task_id := test["ids"].get(run_id, "")) in rows
    }
    task_ids = [task_id for _, _, task_id in tests]
    curves, attempts = store.get_curves(task_ids), store.get_attempts(task_ids)
    image_scores = store.get_image_scores(task_id for (_, _, task_id), test in tests.items() if test["images"])
    columns, tests_by_run = ["image", *list_step_metrics()], defaultdict(list)
    for (run_id, name, task_id), spec in zip(tests, store.get_specs(task_ids), strict=True):
        record = TestRecord(
            name=name,
            evaluation_id=task_id,
            state=rows[task_id]["state"],
            sample_count=spec["n_test"],
            has_whole_images=bool(tests[run_id, name, task_id]["images"]),
            scores=_select_scores(rows[task_id]),
            curve=curves[task_id],
            images=[dict(zip(columns, row, strict=False)) for row in image_scores.get(task_id, ())],
            revisions=_list_revisions(attempts[task_id]),
        )
        tests_by_run[run_id].append(record)
    return tests_by_run

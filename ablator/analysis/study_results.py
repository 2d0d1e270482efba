"""A study's definition with its tasks' database rows, and the value of each cell."""

import json
import math
import statistics
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar, cast

from ablator.analysis.plugin_scores import attach_plugin_scores, get_image_score, list_metric_task_ids
from ablator.analysis.table_cells import prepare_layouts
from ablator.schema import studies
from ablator.schema.labels import get_metric
from ablator.schema.records import CurvePoint, Epoch, Kind, Result, State, TaskRow
from ablator.schema.run_records import RunRecord
from ablator.schema.studies import Axis, Cell, Layout, StudyDefinition, TestDefinition, list_scored_ids
from core.config.keys import DATA_KEYS, canonicalize_settings, select_problem_values
from core.config.registry import LEARNED_SUFFIX, list_step_metrics

if TYPE_CHECKING:
    from ablator.analysis.intervals import ScoreVector

Parameters = ParamSpec("Parameters")
Value = TypeVar("Value")
Row = dict[str, Any]  # a row of a CSV file or a DataFrame, by column name
_TRAINED_CELL_KEYS = Cell.__required_keys__ | {"tuned"}


@dataclass(frozen=True)
class CellValue:
    by_seed: dict[int, float]
    diverged_count: int
    missing_count: int
    stopped_early: bool

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.by_seed.values()) if self.by_seed else None

    @property
    def half_width(self) -> float | None:
        return compute_half_width(self.by_seed.values())


class Baseline(NamedTuple):
    value: float | None
    is_adjoint: bool = False  # True if Aᵀy was computed instead of the linear estimate


class ResultStore(Protocol):
    """The queries of the database's `Store`, which is not imported because SLURM jobs use this module."""

    def get_task_rows(self, ids: Iterable[str]) -> dict[str, TaskRow]: ...

    def get_test_groups(self, ids: Iterable[str]) -> dict[str, str]: ...

    def get_image_scores(self, ids: Iterable[str]) -> dict[str, list[list[Any]]]: ...


@dataclass
class StudyResults:
    """The dictionaries are keyed by task id."""

    study: StudyDefinition
    task_rows: dict[str, TaskRow]
    is_published: bool = False
    curves: dict[str, list[CurvePoint]] = field(default_factory=dict)
    histories: dict[str, list[Epoch]] = field(default_factory=dict)
    test_groups: dict[str, str] = field(default_factory=dict)  # TestGroups as JSON
    image_scores: dict[str, list[list[Any]]] = field(default_factory=dict)  # only for tables that list each image
    images: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # (truth, estimate)
    run_records: dict[str, RunRecord] = field(default_factory=dict)  # only for the HTML page
    warnings: list[str] = field(default_factory=list)  # about the whole study, such as a plugin's later edit
    _score_cache: "dict[tuple[str, str], tuple[ScoreVector, float]]" = field(default_factory=dict, init=False)
    _analysis_cache: dict[object, Any] = field(default_factory=dict, init=False)
    _test_cache: "dict[str, StudyResults]" = field(default_factory=dict, init=False)
    _computation_cache: dict[tuple[str, ...], tuple[object, ...]] = field(default_factory=dict, init=False)

    @classmethod
    def load(cls, store: ResultStore, study: StudyDefinition) -> "StudyResults":
        task_ids, tests = studies.list_task_ids(study), studies.index_tests(study)
        image_cells = (cell for table in study["tables"] if "images_along" in table for cell in table["cells"])
        image_task_ids = {
            i for cell in image_cells for i in (*list_scored_ids(cell, tests), *cell["baselines"].values())
        }
        image_task_ids |= set(list_metric_task_ids(study, image_task_ids))
        test_groups, image_scores = store.get_test_groups(task_ids), store.get_image_scores(image_task_ids)
        task_rows = store.get_task_rows(task_ids)
        attach_plugin_scores(study, task_rows, test_groups)
        return cls(prepare_layouts(study), task_rows, test_groups=test_groups, image_scores=image_scores)

    @classmethod
    def from_results(cls, study: StudyDefinition, results: Iterable[Result]) -> "StudyResults":
        """Build the same scores as `load` without a database. A task that is not in `results` counts as planned."""
        instance = cls(prepare_layouts(study), {})
        for result in results:
            spec, task_id = result["spec"], result["spec"]["id"]
            row = {"run_id": task_id, "kind": spec["kind"], "state": result["state"], "note": result["note"]}
            inputs = {"data_id": spec["data_id"], "test_id": spec.get("test_id", spec["data_id"])}
            seed = {"seed": spec["settings"].get("seed")}
            instance.task_rows[task_id] = cast(TaskRow, {**result["scores"], **row, **inputs, **seed})
            if "test_groups" in result:
                instance.test_groups[task_id] = json.dumps(result["test_groups"])
            if "images" in result:
                instance.image_scores[task_id] = result["images"]
        attach_plugin_scores(study, instance.task_rows, instance.test_groups)
        return instance

    @cached_property
    def tests(self) -> dict[str, TestDefinition]:
        return studies.index_tests(self.study)

    def select_test(self, test_name: str | None) -> "StudyResults":
        """Return a copy in which each run has its test scores from that `[[test]]`, and its own validation scores.

        None selects the runs' own test patches.
        """
        if not test_name:
            return self
        if test_name not in self._test_cache:
            task_ids = self.tests[test_name]["ids"]
            columns = "state", "test_id", *list_step_metrics(), *self.study.get("metrics", ())
            baselines, task_rows = self._index_linear_baselines(test_name), {}
            for run_id, task_id in task_ids.items():
                if run_id in self.task_rows and (row := self.task_rows.get(task_id)):
                    baseline = baselines.get(run_id, TaskRow())
                    linear = {"linear_psnr_db": baseline.get("psnr_db"), "linear_kind": baseline.get("linear_kind")}
                    scores = {key: row.get(key) for key in columns}
                    task_rows[run_id] = cast(TaskRow, {**self.task_rows[run_id], **scores, **linear})
            groups = {run_id: self.test_groups[i] for run_id, i in task_ids.items() if i in self.test_groups}
            self._test_cache[test_name] = replace(self, task_rows=task_rows, test_groups=groups)
        return self._test_cache[test_name]

    def _index_linear_baselines(self, test_name: str) -> dict[str, TaskRow]:
        """Return, by run id, the row of the linear baseline that a table shows beside the run under that test."""
        cells = (cell for table in self.study["tables"] for cell in table["cells"] if cell.get("test") == test_name)
        return {
            run_id: row
            for cell in cells
            if (row := self.task_rows.get(cell.get("baselines", {}).get("linear", "")))
            for run_id in cell["ids"]
        }

    def get_run_score(self, run_id: str, metric: str) -> float | None:
        """Return None unless the run is done and has a value of `metric`."""
        return self._get_score(run_id, metric, None) if self.get_state(run_id) == State.DONE else None

    def _get_score(self, task_id: str, metric: str, image_index: int | None) -> float | None:
        if image_index is None or not get_metric(metric).uses_test_set:
            return cast(float | None, self.task_rows[task_id].get(metric))
        if metric in self.study.get("metrics", ()):
            return get_image_score(self.study, self.image_scores, metric, task_id, image_index)
        return dict(zip(list_step_metrics(), self.image_scores[task_id][image_index][1:], strict=False)).get(metric)

    def get_state(self, task_id: str) -> str:
        if task_id in self.task_rows:
            return self.task_rows[task_id]["state"]
        return "not published" if self.is_published else State.PLANNED

    def get_cell_value(self, cell: Cell, metric: str = "psnr_db") -> CellValue:
        by_seed, diverged_count, stopped_early = {}, 0, False
        metric = cell.get("metric", metric)
        task_ids = list_scored_ids(cell, self.tests) if get_metric(metric).uses_test_set else cell["ids"]
        for seed, run_id, task_id in zip(cell["seeds"], cell["ids"], task_ids, strict=True):
            if (state := self.get_state(task_id)) == State.DIVERGED:
                diverged_count += 1
            elif state == State.DONE:
                if (score := self._get_score(task_id, metric, cell.get("image"))) is not None:  # old runs lack some
                    by_seed[seed] = score
                    stopped_early |= bool(self.task_rows[run_id].get("note"))
                elif not get_metric(metric).needs_training:  # without noise the SNR is infinite
                    by_seed[seed] = math.inf
        return CellValue(by_seed, diverged_count, len(task_ids) - len(by_seed) - diverged_count, stopped_early)

    def get_subject_scores(self, run_id: str, metric: str) -> "tuple[ScoreVector, float]":
        """Return the run's score vector and its effective test subject count, which is 0 if unknown or only one."""
        if (key := (run_id, metric)) not in self._score_cache:
            from ablator.analysis.intervals import build_score_vector, compute_effective_subject_count  # slow to import

            stored = json.loads(self.test_groups.get(run_id, "{}"))
            groups = stored | {"psnr_db": stored[metric]} if metric in stored else None  # PSNR, or a plugin metric
            score, count = cast(float, self.get_run_score(run_id, metric)), compute_effective_subject_count(groups)
            self._score_cache[key] = build_score_vector(score, groups), count if count > 1 else 0
        return self._score_cache[key]

    def get_test_set_key(self, cell: Cell) -> object:
        test_id = self.task_rows.get(cell["ids"][0], TaskRow()).get("test_id")
        return test_id or tuple(cell["settings"][key] for key in DATA_KEYS)

    def get_problem_key(self, cell: Cell) -> tuple[object, ...]:
        """Return a key that is equal for cells scored on the same measurements of the same test patches."""
        if "test" in cell:
            return get_declared_problem(cell)
        problem = select_problem_values(cell["settings"])
        return self.get_test_set_key(cell), *(value for key, value in problem.items() if key not in DATA_KEYS)

    def get_computation_key(self, cell: Cell) -> tuple[object, ...]:
        """Return a key that is equal for cells whose runs compute the same thing, even if their settings differ."""
        if (run_ids := tuple(cell["ids"])) not in self._computation_cache:
            settings, first_run = canonicalize_settings(cell["settings"]), self.task_rows.get(run_ids[0], TaskRow())
            if "data_id" in first_run:  # two values of `patches` give the same data if both exceed what the images hold
                settings |= {"patches": first_run["data_id"]}
            if first_run.get("trained_in") == "fp32":
                settings |= {"precision": "fp32"}
            self._computation_cache[run_ids] = tuple(settings.values())
        return self._computation_cache[run_ids]

    def get_linear_baseline(self, cells: list[Cell]) -> Baseline:
        """Return the best linear PSNR among the runs of `cells`, which share a problem. It varies only by release."""
        run_ids = [run_id for cell in cells if not _learns_matrix(cell) for run_id in cell["ids"]]
        # Each learned matrix has a baseline of its own. The first run's is shown, as for a declared baseline.
        rows = (self.task_rows.get(run_id, TaskRow()) for run_id in run_ids or cells[0]["ids"][:1])
        scored_rows = (row for row in rows if row.get("linear_psnr_db") is not None)
        best = max(scored_rows, key=lambda row: row["linear_psnr_db"], default=None)
        return Baseline(best["linear_psnr_db"], best["linear_kind"] == "adjoint") if best else Baseline(None)

    def get_baselines(self, cells: list[Cell], metric: str) -> dict[str, Baseline]:
        """Return the declared baselines of `cells`, which share a problem, or by default the linear estimate's PSNR."""
        learned, fixed = ([cell for cell in cells if _learns_matrix(cell) == flag] for flag in (True, False))
        if learned and fixed:
            renamed = {name + LEARNED_SUFFIX: value for name, value in self.get_baselines(learned, metric).items()}
            return self.get_baselines(fixed, metric) | renamed
        cell, baselines = cells[0], {}
        metric = cell.get("metric", metric)
        if "baselines" not in cell:
            return {} if metric != "psnr_db" or self.is_published else {"linear": self.get_linear_baseline(cells)}
        for name, task_id in cell["baselines"].items():
            is_done = self.get_state(task_id) == State.DONE
            value = self._get_score(task_id, metric, cell.get("image")) if is_done else None
            is_adjoint = value is not None and self.task_rows[task_id].get("linear_kind") == "adjoint"
            baselines[name] = Baseline(value, is_adjoint)
        return baselines


def _learns_matrix(cell: Cell) -> bool:
    return bool(cell["settings"].get("learn_matrix"))


def get_declared_problem(cell: Cell) -> tuple[object, ...]:
    if "test" in cell:
        return cell["tested_on"], cell.get("image")
    return tuple(select_problem_values(cell["settings"]).values())


def cache_by_results(
    function: Callable[Concatenate[StudyResults, Parameters], Value],
) -> Callable[Concatenate[StudyResults, Parameters], Value]:
    """Compute `function` once for each `StudyResults` and arguments. Callers must not modify its value."""

    def get_cached(results: StudyResults, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Value:
        if (key := (function, *args, *kwargs.items())) not in results._analysis_cache:
            results._analysis_cache[key] = function(results, *args, **kwargs)
        return results._analysis_cache[key]

    return wraps(function)(get_cached)


def compute_half_width(values: Collection[float]) -> float | None:
    """Return half the width of the 95% Student's t interval of the mean, or None for fewer than two values."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit  # slow to import, and most tables have one seed

    mean = statistics.fmean(values)
    variance = math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)
    return float(stdtrit(len(values) - 1, 0.975)) * math.sqrt(variance / len(values))


def group_cells(cells: list[Cell], axis: Axis) -> dict[tuple[str, ...], list[Cell]]:
    groups: dict[tuple[str, ...], list[Cell]] = {}
    for cell in cells:
        groups.setdefault(tuple(cell[axis]), []).append(cell)
    return groups


def have_same_problem(cells: list[Cell]) -> bool:
    return len(set(map(get_declared_problem, cells))) == 1


def list_trained_cells(layouts: list[Layout]) -> list[Cell]:
    """Return each distinct trained cell once, with the union of its seeds and without a test, image or metric."""
    cells: dict[tuple[object, ...], Cell] = {}
    for cell in (cell for layout in layouts if studies.get_task_kind(layout) == Kind.TRAIN for cell in layout["cells"]):
        if cell["ids"] and "image" not in cell:
            key = tuple(studies.get_design_settings(cell).values())
            first = cells.get(key) or cast(Cell, {name: v for name, v in cell.items() if name in _TRAINED_CELL_KEYS})
            run_ids = dict(zip(cell["seeds"] + first["seeds"], cell["ids"] + first["ids"], strict=True))
            cells[key] = {**first, "seeds": list(run_ids), "ids": list(run_ids.values())}
    return list(cells.values())

"""The cells and runs behind the page's numbers, as compact JSON that details.js renders on demand."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Any, NamedTuple, cast

from ablator.analysis.reported_test import get_reported_test
from ablator.analysis.run_records import LocatedCell, get_cell_scores, iter_located_cells
from ablator.analysis.study_results import StudyResults
from ablator.report import run_details
from ablator.report.formatted_table import FormattedCell, replace_greek_names
from ablator.schema.labels import (
    describe_settings,
    find_varying_keys,
    get_baseline_label,
    get_metric,
    strip_directories,
)
from ablator.schema.records import FINISHED, Attempt, Kind
from ablator.schema.run_records import RunRecord
from ablator.schema.studies import Cell

Json = dict[str, Any]
OMITTED_TEXT = "see `ablator show`"


class _CellKey(NamedTuple):
    run_ids: tuple[str, ...]
    metric: str
    test: str | None
    image: int | None


class PageData:
    """Assigns a URL fragment to each number, and collects what the fragments refer to."""

    def __init__(self, results: StudyResults) -> None:
        self._results, self._records, self._names = results, results.run_records, results.study.get("labels")
        self._default_test = get_reported_test(results)
        self._cell_indices: dict[_CellKey, int] = {}
        self._summary_indices: dict[tuple[str, tuple[int, ...]], int] = {}  # by (title, cell indices)
        design_indices: dict[Hashable, int] = {}
        self._designs = {  # equal for runs that differ only in their seed
            run_id: _assign_index(design_indices, tuple(i for i in record["settings"].items() if i[0] != "seed"))
            for run_id, record in self._records.items()
        }
        self._locations: dict[str, list[LocatedCell]] = defaultdict(list)  # by task id
        for located in iter_located_cells(results):
            for run_id in located.cell["ids"]:
                self._locations[run_id].append(located)
            for name, task_id in located.cell.get("baselines", {}).items():
                self._locations[task_id].append(located._replace(label=get_baseline_label(name, self._names)))

    def list_runs(self, cell: FormattedCell) -> list[RunRecord]:
        return [self._records[run_id] for run_id in dict.fromkeys(cell.run_ids.split()) if run_id in self._records]

    def link_cell(self, cell: FormattedCell) -> str | None:
        """Return the fragment of a table's cell, or None if it has no task."""
        run_ids = [run["run_id"] for run in self.list_runs(cell)]
        return f"#cell-{self._add_cell(run_ids, cell)}" if run_ids else None

    def link_summary(self, cell: FormattedCell, title: str) -> str | None:
        """Return the fragment of a number that is computed from one or more cells, or None if it has no run."""
        ids_by_design = defaultdict(list)
        for run in self.list_runs(cell):
            ids_by_design[self._designs[run["run_id"]]].append(run["run_id"])
        indices = tuple(self._add_cell(run_ids, cell) for run_ids in ids_by_design.values())
        if len(indices) < 2:
            return f"#cell-{indices[0]}" if indices else None
        return f"#cells-{_assign_index(self._summary_indices, (title, indices))}"

    def _add_cell(self, run_ids: Iterable[str], source: FormattedCell) -> int:
        metric, test = (source.metric, source.test) if source.metric else ("psnr_db", self._default_test)
        run_ids = sorted(run_ids, key=self._get_seed)
        # A trial of `[tune]` has no evaluation under a `[[test]]`.
        is_tested = test and get_metric(metric).uses_test_set and run_ids[0] in self._results.tests[test]["ids"]
        key = _CellKey(tuple(run_ids), metric, test if is_tested else None, source.image)
        return _assign_index(self._cell_indices, key)

    def _get_seed(self, run_id: str) -> int:
        return self._records[run_id]["settings"].get("seed") or 0

    def serialize(self) -> Json:
        """Call after every number has been linked. Equal sections, and equal columns of text, are stored once."""
        columns: dict[str, int] = {}
        sections: dict[tuple[Any, ...], int] = {}

        def add_column(texts: Iterable[str]) -> int:
            return _assign_index(columns, "\0".join(texts))

        def add_section(section: run_details.Section) -> int:
            header = add_column(section.header) if section.header else None
            fields = section.title, section.series, tuple(section.plots), header, *map(add_column, section.columns)
            return _assign_index(sections, fields)

        runs = {}
        for run_id, record in zip(self._records, map(_redact_record, self._records.values()), strict=True):
            sources = (FormattedCell("", metric=cell["metric"], test=cell["test"]) for cell in record["cells"])
            seed_ids = ({seed["run_id"]: None for seed in cell["seeds"]} for cell in record["cells"])
            runs[run_id] = {
                "heading": run_details.format_heading(record),
                "note": record["note"],
                "revision": run_details.format_revisions(record["code"]["revisions"]) if record["scores"] else "",
                "revisions": record["code"]["revisions"],
                "sections": list(map(add_section, run_details.list_sections(record))),
                "cells": list(dict.fromkeys(map(self._add_cell, seed_ids, sources))),
            }
        return {
            "runs": runs,
            "cells": list(map(self._serialize_cell, self._cell_indices)),
            "summaries": list(self._summary_indices),
            "sections": list(sections),
            "columns": list(columns),
        }

    def _serialize_cell(self, key: _CellKey) -> Json:
        first_run = self._records[key.run_ids[0]]
        is_run = first_run["kind"] == Kind.TRAIN
        seeds = list(map(self._get_seed, key.run_ids)) if is_run else list(range(len(key.run_ids)))
        fields = {"seeds": seeds, "ids": key.run_ids, "test": key.test, "image": key.image}
        cell = cast(Cell, {name: value for name, value in fields.items() if value is not None})
        scores = get_cell_scores(self._results, cell, key.metric)
        return {
            "subject": self._describe_subject(key, first_run),
            "mean": run_details.format_mean(scores),
            "series": run_details.name_curve_series(key.test),
            "locations": self._list_locations(key),
            "seeds": [
                [seed["run_id"], seed["seed"] if is_run else None, run_details.format_seed_value(seed, key.metric)]
                for seed in scores["seeds"]
            ],
        }

    def _describe_subject(self, key: _CellKey, run: RunRecord) -> str:
        metric = get_metric(key.metric, self._names)
        if not metric.uses_test_set:
            return metric.short_label
        test, test_set = key.test, run_details.describe_test_set(run, key.test)
        if run["method"] and (test := self._locations[run["run_id"]][0].cell.get("test")):  # a baseline
            test_set = f"{test} ({test_set})"
        if test and key.image is not None:
            test_set = f"{self._results.tests[test]['images'][key.image]} of {test}"
        return f"{metric.short_label} on {test_set}"

    def _list_locations(self, key: _CellKey) -> list[tuple[str, str]]:
        """Return (location, label) of the cells that show this score of these runs.

        If there is none, return one entry without a location, whose label identifies the design.
        """
        candidates = [located for run_id in key.run_ids for located in self._locations[run_id]]
        is_baseline = bool(self._records[key.run_ids[0]]["method"])
        ignores_test = is_baseline or not get_metric(key.metric).uses_test_set
        matches = [
            located
            for located in candidates
            if (located.metric, located.cell.get("image")) == (key.metric, key.image)
            and (ignores_test or located.cell.get("test") == key.test)
        ]
        exact_matches = [located for located in matches if is_baseline or {*located.cell["ids"]} == {*key.run_ids}]
        suffix = "" if exact_matches else " (over a different set of seeds)"
        locations = dict.fromkeys((match.location, match.label + suffix) for match in exact_matches or matches)
        entries = list(locations) or [("", self._describe_design(key.run_ids[0]))]
        return [(location, replace_greek_names(label)) for location, label in entries]

    def _describe_design(self, run_id: str) -> str:
        settings = self._records[run_id]["settings"]
        return describe_settings(strip_directories({k: settings.get(k) for k in self._swept_keys}), self._names)

    @cached_property
    def _swept_keys(self) -> list[str]:
        all_settings = [record["settings"] for record in self._records.values() if record["kind"] == Kind.TRAIN]
        return [key for key in find_varying_keys(all_settings) if key != "seed"]


def _assign_index(indices: dict[Any, int], key: Hashable) -> int:
    """Return the index of `key` in insertion order, and insert it if it is new."""
    return indices.setdefault(key, len(indices))


def _redact_record(record: RunRecord) -> RunRecord:
    """Remove what can name a directory or a host, because the page is made to be shared."""
    attempts = [
        cast(Attempt, {**attempt, "host": None, "job_id": None})
        | cast(Attempt, {name: OMITTED_TEXT for name in ("error", "eager_because") if attempt.get(name)})
        for attempt in record["attempts"]
    ]
    note = record["note"] if record["state"] in FINISHED else None
    return {**record, "settings": strip_directories(record["settings"]), "attempts": attempts, "note": note}

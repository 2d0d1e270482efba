"""All database queries and writes, within one open transaction."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from sqlalchemy import ColumnElement, Connection, Table, delete, func, select, update
from sqlalchemy.dialects.sqlite import insert

from ablator.schema import formats, records
from ablator.schema.records import FINISHED, Attempt, Epoch, Kind, Result, Spec, State, TaskRow, TaskState, Timing
from ablator.schema.studies import StudyDefinition, list_run_ids, list_task_ids
from ablator.storage.database import tables
from ablator.storage.database.tables import SCORE_TYPES, attempts, history, members, runs, steps, studies, tested
from core.utils.errors import InputError, format_unknown_choice

# Dict lookups are faster than enum calls, which matters for thousands of rows.
_STATES, _KINDS = {state.value: state for state in State}, {kind.value: kind for kind in Kind}


def _is_in(column: ColumnElement[Any], ids: Iterable[str]) -> ColumnElement[bool]:
    """Build `column IN ids` from one JSON parameter, which avoids SQLite's limit on the parameter count."""
    return column.in_(select(func.json_each(json.dumps(list(ids))).table_valued("value").c.value))


def _serialize_arguments(spec: Spec) -> str | None:
    """Return the components' constructor arguments, such as `projector.depth`, as JSON."""
    arguments = {key: value for key, value in spec["settings"].items() if "." in key and value is not None}
    return json.dumps(arguments) if arguments else None


class Store:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def _fetch_rows(self, query: Any) -> list[Any]:
        cursor = self.connection.execute(query)
        names = list(cursor.keys())
        return [dict(zip(names, row, strict=True)) for row in cursor]

    def _insert(self, table: Table, rows: Sequence[Mapping[str, Any]], on_conflict: str = "REPLACE") -> None:
        if rows:
            names = table.columns.keys()
            padded_rows = [{name: row.get(name) for name in names} for row in rows]
            self.connection.execute(insert(table).prefix_with(f"OR {on_conflict}"), padded_rows)

    def _group_by_task(self, table: Table, ids: Iterable[str]) -> dict[str, list[Any]]:
        rows_by_task = defaultdict(list)
        for row in self._fetch_rows(select(table).where(_is_in(table.c.run_id, ids)).order_by(*table.primary_key)):
            rows_by_task[row.pop("run_id")].append(row)
        return rows_by_task

    # Studies

    def list_study_names(self) -> list[str]:
        """Return the names in the order in which the studies were planned."""
        return list(self.connection.scalars(select(studies.c.name).order_by(studies.c.planned_at)))

    def find_study(self, name: str) -> StudyDefinition | None:
        stored = self.connection.scalar(select(studies.c.definition).where(studies.c.name == name))
        return stored and formats.deserialize_study(stored, f"study {name}")

    def get_study(self, name: str | None = None) -> StudyDefinition:
        """Return the study called `name`, by default the most recently planned one."""
        if not (names := self.list_study_names()):
            raise InputError("no study has been planned here; start with `ablator plan GRID`")
        if study := self.find_study(name or names[-1]):
            return study
        raise InputError(format_unknown_choice("study", name, names))

    def list_studies_with_rounds_left(self) -> list[str]:
        has_rounds_left = func.json_extract(studies.c.definition, "$.has_rounds_left")
        return list(self.connection.scalars(select(studies.c.name).where(has_rounds_left == 1)))

    def get_study_stamps(self) -> dict[str, str]:
        return {row["name"]: row["stamp"] for row in self._fetch_rows(select(tables.study_files))}

    def put_study(self, study: StudyDefinition, specs: list[Spec], file_name: str, stamp: str) -> None:
        self._insert(tables.study_files, [{"name": file_name, "stamp": stamp}])
        planned_at = self.connection.scalar(select(studies.c.planned_at).where(studies.c.name == study["name"]))
        if planned_at and planned_at > study["planned_at"]:  # jobs/ was restored from an older copy
            return
        self._insert(studies, [{**study, "definition": formats.serialize_study(study)}])
        self.connection.execute(delete(members).where(members.c.study == study["name"]))
        task_ids, trial_ids = set(list_task_ids(study)), {*list_run_ids(study)} - {*list_run_ids(study, False)}
        self._insert(members, [{"study": study["name"], "run_id": i, "is_trial": i in trial_ids} for i in task_ids])
        specs = [spec for spec in specs if spec["id"] in task_ids]  # the others are for rounds that may never come
        self.connection.execute(delete(tested).where(tested.c.study == study["name"]))
        links = (
            (study["name"], test["name"], *pair) for test in study.get("tests", ()) for pair in test["ids"].items()
        )
        self._insert(tested, [dict(zip(tested.columns.keys(), link, strict=True)) for link in links])
        self.add_tasks(specs)
        # A default argument does not change a run's id, so a later study can add arguments to an existing row.
        for spec in specs:
            if arguments := _serialize_arguments(spec):
                merged = func.json_patch(func.coalesce(runs.c.arguments, "{}"), arguments)
                self.connection.execute(update(runs).where(runs.c.run_id == spec["id"]).values(arguments=merged))

    def get_studies_by_task(self) -> dict[str, list[str]]:
        """Return the names of the studies that contain each task, oldest first."""
        query = select(members.c.run_id, members.c.study).join(studies, studies.c.name == members.c.study)
        studies_by_task: dict[str, list[str]] = {}
        for run_id, name in self.connection.execute(query.order_by(studies.c.planned_at)):
            studies_by_task.setdefault(run_id, []).append(name)
        return studies_by_task

    def delete_study(self, name: str, file_name: str, ids: Sequence[str]) -> None:
        """Delete the study, and every row of the tasks `ids`."""
        conditions = ((column, name) for column in (studies.c.name, members.c.study, tested.c.study))
        for column, value in (*conditions, (tables.study_files.c.name, file_name)):
            self.connection.execute(delete(column.table).where(column == value))
        for table in (runs, steps, history, attempts, tables.test_groups, tables.image_scores):
            self.connection.execute(delete(table).where(_is_in(table.c.run_id, ids)))

    # Tasks

    def add_tasks(self, specs: Iterable[Spec]) -> None:
        existing = self.get_states()
        rows = [
            spec["settings"]
            | {"run_id": spec["id"], "kind": spec["kind"], "state": State.PLANNED, "spec": formats.serialize_spec(spec)}
            | {"data_id": spec["data_id"], "n_test": spec["n_test"], "recipe_version": spec["versions"].get("recipe")}
            | {"test_id": spec.get("test_id", spec["data_id"]), "arguments": _serialize_arguments(spec)}
            | dict(zip(("low", "peak"), spec.get("range", ()), strict=False))
            for spec in specs
            if spec["id"] not in existing
        ]
        self._insert(runs, rows, "IGNORE")

    def delete_orphaned_plans(self, keep: Iterable[str]) -> None:
        """Delete the tasks that never started and belong to no study, except those in `keep`."""
        is_orphaned = runs.c.run_id.not_in(select(members.c.run_id)) & ~_is_in(runs.c.run_id, keep)
        self.connection.execute(delete(runs).where(runs.c.state == State.PLANNED, is_orphaned))

    def get_states(self, kind: Kind | None = None) -> dict[str, State]:
        query = select(runs.c.run_id, runs.c.state)
        rows = self.connection.execute(query.where(runs.c.kind == kind) if kind else query)
        return {run_id: _STATES[state] for run_id, state in rows}

    def get_task_rows(self, ids: Iterable[str]) -> dict[str, TaskRow]:
        names = "run_id", "kind", "state", "note", "job_id", "seed", "data_id", "test_id", "low", "peak", *SCORE_TYPES
        columns = (runs.c[name] for name in names)
        rows = self._fetch_rows(select(*columns).where(_is_in(runs.c.run_id, ids)))
        for row in rows:
            row["state"], row["kind"] = _STATES[row["state"]], _KINDS[row["kind"]]
        return {row["run_id"]: row for row in rows}

    def get_specs(self, ids: Sequence[str]) -> list[Spec]:
        """Return the specs in the order of `ids`."""
        stored = self.connection.scalars(select(runs.c.spec).where(_is_in(runs.c.run_id, ids)))
        specs = {spec["id"]: formats.deserialize_spec(spec) for spec in stored}
        return [specs[task_id] for task_id in ids]

    def find_task(self, prefix: str) -> str:
        matches = [run_id for run_id in self.get_states() if run_id.startswith(prefix.lower())]
        if not matches:
            raise InputError(f'no run id begins with "{prefix}"')
        if len(matches) > 1:
            raise InputError(f'"{prefix}" begins {len(matches)} run ids, such as {matches[0]} and {matches[1]}')
        return matches[0]

    def get_timings(self) -> list[Timing]:
        query = select(*runs.c["spec", "state", "note", "device", "device_kind", "train_seconds"])
        rows = self._fetch_rows(query.where(runs.c.train_seconds > 0))
        return formats.extract_timings(row | {"spec": formats.deserialize_spec(row["spec"])} for row in rows)

    def set_task_state(self, run_id: str, state: TaskState) -> None:
        self.connection.execute(update(runs).where(runs.c.run_id == run_id), state._asdict())

    def put_result(self, result: Result) -> None:
        run_id = result["spec"]["id"]
        values = {name: result["scores"].get(name) for name in SCORE_TYPES}
        values |= {"state": result["state"], "note": result["note"]}
        self.connection.execute(update(runs).where(runs.c.run_id == run_id), values)
        self._insert(steps, [{**point, "run_id": run_id} for point in result["curve"]])
        self.put_history(run_id, result["history"])
        for table, field in ((tables.test_groups, "test_groups"), (tables.image_scores, "images")):
            if (content := result.get(field)) is not None:
                self._insert(table, [{"run_id": run_id, "content": json.dumps(content)}])

    def put_history(self, run_id: str, epochs: list[Epoch]) -> None:
        """Replace the whole history, because resuming from a checkpoint discards the later epochs."""
        self.connection.execute(delete(history).where(history.c.run_id == run_id))
        self._insert(history, [{**epoch, "run_id": run_id} for epoch in epochs])

    def get_results(self, ids: Sequence[str]) -> list[Result]:
        """Return the results of the finished tasks among `ids`, sorted by id."""
        rows = {run_id: row for run_id, row in self.get_task_rows(ids).items() if row["state"] in FINISHED}
        curves, histories = self.get_curves(rows), self.get_histories(rows)
        groups, images = self.get_test_groups(rows), self.get_image_scores(rows)
        results = []
        for spec in self.get_specs(sorted(rows)):
            row = rows[run_id := spec["id"]]
            scores = cast(records.Scores, {name: row.get(name) for name in SCORE_TYPES})
            curve, epochs = curves[run_id], histories[run_id]
            result = Result(spec=spec, state=row["state"], note=row["note"], scores=scores, curve=curve, history=epochs)
            if content := groups.get(run_id):
                result["test_groups"] = json.loads(content)
            if run_id in images:
                result["images"] = images[run_id]
            results.append(result)
        return results

    def get_test_groups(self, ids: Iterable[str]) -> dict[str, str]:
        """Return each task's `TestGroups` as unparsed JSON."""
        return {run_id: rows[0]["content"] for run_id, rows in self._group_by_task(tables.test_groups, ids).items()}

    def get_image_scores(self, ids: Iterable[str]) -> dict[str, list[list[Any]]]:
        rows_by_task = self._group_by_task(tables.image_scores, ids)
        return {run_id: json.loads(rows[0]["content"]) for run_id, rows in rows_by_task.items()}

    def get_curves(self, ids: Iterable[str]) -> dict[str, list[records.CurvePoint]]:
        return self._group_by_task(steps, ids)

    def get_histories(self, ids: Iterable[str]) -> dict[str, list[Epoch]]:
        return self._group_by_task(history, ids)

    def sample_histories(self, ids: Iterable[str], max_epoch_count: int) -> dict[str, list[Epoch]]:
        """Return at most `max_epoch_count` evenly spaced epochs of each run, plus its first, best and last."""
        last_epochs = select(history.c.run_id, func.max(history.c.epoch).label("epoch"), runs.c.best_epoch)
        last_epochs = last_epochs.join(runs, runs.c.run_id == history.c.run_id).where(_is_in(history.c.run_id, ids))
        last = last_epochs.group_by(history.c.run_id).subquery()
        stride = (last.c.epoch + max_epoch_count - 1) // max_epoch_count
        is_sampled = (history.c.epoch % stride == 0) | history.c.epoch.in_([1, last.c.best_epoch, last.c.epoch])
        query = select(history).join(last, last.c.run_id == history.c.run_id).where(is_sampled)
        epochs_by_run = defaultdict(list)
        for row in self._fetch_rows(query.order_by(*history.primary_key)):
            epochs_by_run[row.pop("run_id")].append(row)
        return epochs_by_run

    def get_attempts(self, ids: Iterable[str]) -> dict[str, list[Attempt]]:
        return self._group_by_task(attempts, ids)

    def list_finished_with_open_attempt(self) -> list[str]:
        """Return the finished tasks whose last attempt has no `ended_at`."""
        # SQLite takes the bare column `ended_at` from the row that has the maximum.
        per_task = select(attempts.c.run_id, attempts.c.ended_at, func.max(attempts.c.started_at))
        last = per_task.group_by(attempts.c.run_id).subquery()
        query = select(runs.c.run_id).join(last, last.c.run_id == runs.c.run_id)
        return list(self.connection.scalars(query.where(last.c.ended_at.is_(None), runs.c.state.in_(FINISHED))))

    def put_attempts(self, run_id: str, task_attempts: list[Attempt]) -> None:
        self._insert(attempts, [{**attempt, "run_id": run_id} for attempt in task_attempts])

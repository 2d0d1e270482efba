"""Writing, reading and validating export files: a header line, then one JSON record per line."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from sqlalchemy import JSON, Column, Table

from ablator.api.database import get_possible_specs, open_for_reading
from ablator.api.output_paths import EXPORT_HEADER, is_export_file
from ablator.api.redaction import redact_records, restore_local_paths
from ablator.schema import formats
from ablator.schema.records import FINISHED, Attempt, Kind, Result, Spec, TestGroups, get_prerequisite_run
from ablator.schema.studies import StudyDefinition, list_task_ids
from ablator.storage.atomic_files import open_user_output
from ablator.storage.database import tables
from ablator.storage.database.store import Store
from ablator.storage.workspace import Workspace
from core.data import TEST_GROUP_COUNT
from core.utils.errors import InputError

_get_type_adapter = cache(TypeAdapter)


class ExportContents(NamedTuple):
    studies: list[StudyDefinition]
    specs: dict[str, Spec]
    results: list[tuple[Result, list[Attempt]]]


def write_export(workspace: Workspace, path: Path, study_name: str | None) -> int:
    """Export one study, or everything if `study_name` is None. Return the number of training results written."""
    if path.is_dir() or (path.is_file() and path.stat().st_size and not is_export_file(path)):
        raise InputError(f"{path} exists and is not an export; choose another file name")
    with open_for_reading(workspace) as store:
        records = redact_records(list(_generate_records(workspace, store, study_name)))
    with open_user_output(path) as file:
        header = {"is": EXPORT_HEADER, "format": formats.FORMAT}
        file.writelines(json.dumps(record).encode() + b"\n" for record in [header, *records])
    return sum("result" in record and "method" not in record["result"]["spec"] for record in records)


def _is_measurement(result: Result) -> bool:
    return result["spec"]["kind"] == Kind.EVALUATE and "method" not in result["spec"]


def _generate_records(workspace: Workspace, store: Store, study_name: str | None) -> Iterator[formats.Json]:
    studies = [store.get_study(name) for name in ([study_name] if study_name else store.list_study_names())]
    specs = {i: spec for study in studies for i, spec in get_possible_specs(workspace, store, study).items()}
    results = store.get_results(sorted(specs if study_name else store.get_states()))
    results_by_id = {result["spec"]["id"]: result for result in results}
    attempts = store.get_attempts(results_by_id)
    yield from ({"study": formats.serialize_study({**study, "dropped": [], "slurm": {}})} for study in studies)
    for task_id in sorted(specs.keys() - results_by_id.keys()):
        yield {"planned": formats.serialize_spec(specs[task_id])}
    yield from ({"measurement": formats.serialize_measurement(result)} for result in results if _is_measurement(result))
    for task_id, result in results_by_id.items():
        if not _is_measurement(result):
            stored_attempts = list(map(formats.drop_nulls, attempts[task_id]))
            yield {"result": formats.serialize_result(result), "attempts": stored_attempts}


def read_export(path: Path) -> ExportContents:
    """Read and validate the whole file. An invalid value, once written to jobs/, would fail every later sync."""
    if not path.is_file() or not is_export_file(path):
        raise InputError(f"{path} is not a file written by `ablator export`")
    contents = ExportContents([], {}, [])
    for line_number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            if line_number == 1:
                formats.check_format(json.loads(line), path)
            elif line.strip():
                _add_record(contents, json.loads(line), path)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path}, line {line_number}, is damaged; nothing was imported") from None
    for spec in contents.specs.values():
        optional_ids = filter(None, (spec.get("classes"), get_prerequisite_run(spec)))
        for name in (spec["id"], spec["data_id"], *spec["sources"].values(), *optional_ids):
            if not re.fullmatch(r"[0-9a-f]{16}(\.np[yz])?", name):  # each becomes part of a path
                raise InputError(f"{path} contains the invalid id {name!r}; nothing was imported")
    for study in contents.studies:
        if missing_ids := sorted(set(list_task_ids(study)) - contents.specs.keys()):
            raise InputError(f"{path} is cut short: it has no record of task {missing_ids[0]}; nothing was imported")
    return contents


def adopt_local_paths(contents: ExportContents, store: Store) -> ExportContents:
    """Replace the shortened paths in `contents` by those under which `store` knows the same inputs."""
    local_specs = store.get_specs(sorted(store.get_states()))
    fields: list[Any] = list(contents)
    return ExportContents(*restore_local_paths(fields, contents.specs.values(), local_specs))


def _add_record(contents: ExportContents, record: formats.Json, path: Path) -> None:
    if record.keys() == {"study"}:
        contents.studies.append(study := formats.deserialize_study(record["study"], path))
        _validate_type(StudyDefinition, study)
        list_task_ids(study)  # raises for an unknown metric
        return
    if record.keys() == {"planned"}:
        spec = formats.deserialize_spec(record["planned"])
    else:
        if record.keys() == {"measurement"}:
            result = formats.deserialize_measurement(record["measurement"])
        else:
            result = formats.deserialize_result(record["result"], path)
        spec, attempts = result["spec"], record.get("attempts", [])
        _validate_result(result)
        _validate_rows(tables.attempts, attempts)
        contents.results.append((result, attempts))
    _validate_type(Spec, spec)
    _validate_rows(tables.runs, [{key: value for key, value in spec["settings"].items() if "." not in key}])
    _validate_type(dict[str, bool | int | float | str | None], spec["settings"])
    contents.specs[spec["id"]] = spec


def _validate_result(result: Result) -> None:
    if result["state"] not in FINISHED:
        raise ValueError(f"a result cannot have state={result['state']}")
    _validate_type(str | None, result["note"])
    if "test_groups" in result:
        _validate_type(TestGroups, groups := result["test_groups"])
        for number, size, _ in zip(groups["numbers"], groups["sizes"], groups["psnr_db"], strict=True):
            if not (0 <= number < TEST_GROUP_COUNT and size > 0):
                raise ValueError(f"invalid test group: number={number}, size={size}")
    for row in result.get("images", ()):
        _validate_type(tuple[str | int, float, float, float], tuple(row[:4]))
    _validate_rows(tables.runs, [result["scores"]])
    _validate_rows(tables.steps, result["curve"])
    _validate_rows(tables.history, result["history"])


def _validate_type(expected_type: Any, value: object) -> None:
    _get_type_adapter(expected_type).validate_python(value, strict=True)


def _validate_rows(table: Table, rows: Iterable[Any]) -> None:
    for row in rows:
        for name in (*row, *(key.name for key in table.primary_key if key.name != "run_id")):
            _get_column_adapter(table.c[name]).validate_python(row[name], strict=True)


@cache
def _get_column_adapter(column: Column[Any]) -> TypeAdapter[Any]:
    python_type: Any = dict if isinstance(column.type, JSON) else column.type.python_type
    return _get_type_adapter(python_type if column.primary_key else python_type | None)

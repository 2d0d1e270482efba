"""Serialization of records to JSON. Every released format is read; only the current format is written."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from typing import Any, cast

from ablator.schema.records import Kind, Result, Spec, State, Timing, Values
from ablator.schema.studies import Layout, StudyDefinition, get_task_kind
from core.config import keys
from core.config.keys import KEYS
from core.utils.errors import InputError

FORMAT = 5

Json = dict[str, Any]


def check_format(stored: Json, source: object) -> None:
    if stored["format"] > FORMAT:
        raise InputError(
            f"{source} has format {stored['format']}, from a newer release of ablator; upgrade to read formats "
            f"above {FORMAT}"
        )


def serialize_spec(spec: Spec) -> Json:
    """Omit keys that have their legacy value, so that the frozen code of an older study can still read the spec."""
    stored = {name: value for name, value in spec.items() if name != "kind"}
    return stored | {"settings": keys.drop_legacy_values(spec["settings"])}


def deserialize_spec(stored: Json) -> Spec:
    kind = Kind.TRAIN if "recipe" in stored["settings"] else Kind.EVALUATE
    return cast(Spec, stored | {"kind": kind, "settings": _fill_legacy_values(stored["settings"], kind)})


def serialize_study(study: StudyDefinition) -> Json:
    return {"format": FORMAT, **_map_cell_settings(dict(study), lambda settings, _: keys.drop_legacy_values(settings))}


def deserialize_study(stored: Json, source: object) -> StudyDefinition:
    check_format(stored, source)
    layouts = stored["tables"] + stored["figures"]
    names = {name for layout in layouts for cell in layout["cells"] for name in cell["settings"]}
    fill = partial(_fill_legacy_values, argument_keys=sorted(filter(keys.is_argument_key, names)))
    return cast(StudyDefinition, _map_cell_settings({k: v for k, v in stored.items() if k != "format"}, fill))


def serialize_result(result: Result) -> Json:
    fields = {"scores": drop_nulls(result["scores"]), "curve": list(map(drop_nulls, result["curve"]))}
    return {"format": FORMAT, **result, **fields, "spec": serialize_spec(result["spec"])}


def deserialize_result(stored: Json, source: object) -> Result:
    check_format(stored, source)
    fields = {name: stored[name] for name in ("note", "scores", "curve", "history")}
    fields |= {name: stored[name] for name in ("test_groups", "images") if name in stored}
    return cast(Result, {"spec": deserialize_spec(stored["spec"]), "state": State(stored["state"]), **fields})


def serialize_measurement(result: Result) -> Json:
    """Return the short form in which an export holds an input SNR."""
    value = result["scores"].get("input_snr_db")
    return {"spec": serialize_spec(result["spec"]), "metric": "input_snr_db", "value": value}


def deserialize_measurement(stored: Json) -> Result:
    """Read an input SNR from an export, or from format 1's jobs/_measurements."""
    spec, scores = deserialize_spec(stored["spec"]), cast(Any, {stored["metric"]: stored["value"]})
    return Result(spec=spec, state=State.DONE, note=None, scores=scores, curve=[], history=[])


def get_device_kind(scores: Mapping[str, Any]) -> str:
    """Return "cpu" or "cuda". Format 1 has no `device_kind`, so it is inferred from the device name."""
    return scores.get("device_kind") or ("cpu" if " CPU, " in scores["device"] else "cuda")


def extract_timings(runs: Iterable[Mapping[str, Any]]) -> list[Timing]:
    """Return the timings of those `runs`, each with its spec, state, note and scores, that made all their updates."""
    return [
        Timing(spec=r["spec"], device=r["device"], device_kind=get_device_kind(r), train_seconds=r["train_seconds"])
        for r in runs
        if r["state"] == State.DONE and not r["note"] and r.get("train_seconds")
    ]


def drop_nulls(record: Mapping[str, Any]) -> Json:
    return {name: value for name, value in record.items() if value is not None}


def _fill_legacy_values(settings: Values, kind: Kind, argument_keys: Collection[str] = ()) -> Values:
    """Add each omitted key with its legacy value, and each omitted one of `argument_keys` with None."""
    expected = KEYS if kind == Kind.TRAIN else keys.PROBLEM_KEYS
    added = {k: v if KEYS[k].has_effect(settings) else None for k, v in keys.LEGACY_VALUES.items() if k in expected}
    added |= {name: None for name in argument_keys if keys.get_parent_key(name) in expected}
    return {name: settings.get(name, added.get(name)) for name in _sort_known_keys((*settings, *added))}


@cache
def _sort_known_keys(names: tuple[str, ...]) -> list[str]:
    return keys.sort_keys(name for name in names if name in KEYS or keys.is_argument_key(name))


def _map_cell_settings(study: Json, transform: Callable[[Values, Kind], Values]) -> Json:
    def map_layout(layout: Layout) -> Layout:
        kind = get_task_kind(layout)
        return {**layout, "cells": [{**c, "settings": transform(c["settings"], kind)} for c in layout["cells"]]}

    return study | {field: list(map(map_layout, study[field])) for field in ("tables", "figures")}

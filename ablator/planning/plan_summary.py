"""Summarize a plan's datasets and operators, for the user to check before training."""

import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ablator.planning.inputs import InputResolver, OperatorDimensions
from ablator.plugins import subprocess_rpc
from ablator.schema.hashing import compute_digest
from ablator.schema.labels import describe_settings, strip_directories
from ablator.schema.records import Spec, Values
from core.config.keys import DATA_KEYS, drop_legacy_values, get_parent_key
from core.config.registry import is_plugin
from core.data.patch_extraction import DatasetSummary

MAX_CONTACT_SHEET_PROBLEMS = 6
_OPERATOR_KEYS = ("matrix", "mask", "size", "width", "coils", "rate", "protocol", "center_fraction")


class PlannedDataset(NamedTuple):
    settings: Values
    patch_counts: list[int]  # for training, validation and test
    summary: DatasetSummary


class PlanSummary(NamedTuple):
    datasets: list[PlannedDataset]
    operators: list[tuple[Values, OperatorDimensions]]
    contact_sheet: Path | None = None
    test_notes: Mapping[str, list[str]] = {}  # by the `data` of a test


def _deduplicate_specs(specs: Iterable[Spec], keys: Collection[str]) -> list[Spec]:
    first_specs: dict[tuple[object, ...], Spec] = {}
    for spec in specs:
        values = tuple(value for key, value in spec["settings"].items() if get_parent_key(key) in keys)
        first_specs.setdefault(values, spec)
    return list(first_specs.values())


def summarize_plan(inputs: InputResolver) -> PlanSummary:
    specs = [spec for spec in inputs.specs if "images" not in spec["sources"]]
    datasets = []
    for spec in _deduplicate_specs([spec for spec in specs if "test_id" not in spec] or specs, DATA_KEYS):
        if "account" in (record := inputs.patch_cache.get_record(spec["settings"])):
            datasets.append(PlannedDataset(spec["settings"], record["counts"], record["account"]))
    operator_specs = _deduplicate_specs(specs, _OPERATOR_KEYS)
    operators = [(spec["settings"], inputs.get_operator_dimensions(spec)) for spec in operator_specs]
    notes_by_data = inputs.patch_cache.test_notes.items()
    test_notes = {inputs.get_display_path(data): list(dict.fromkeys(notes)) for data, notes in notes_by_data}
    return PlanSummary(datasets, operators, test_notes=test_notes)


def update_contact_sheet(db: Path, path: Path, specs: list[Spec], client: subprocess_rpc.SubprocessClient) -> None:
    """Draw each dataset under each operator at its first rate. Drawing imports torch, so skip an unchanged sheet."""
    file_keys = "matrix", "mask", "coils"
    specs = _deduplicate_specs(specs, {*DATA_KEYS, *file_keys} - {"patches"})[:MAX_CONTACT_SHEET_PROBLEMS]
    settings = ({key: spec["settings"][key] for key in ("data", "crop", *_OPERATOR_KEYS)} for spec in specs)
    titles = [describe_settings(strip_directories(drop_legacy_values(values))) for values in settings]
    stamp = compute_digest([titles, [[spec["data_id"], *map(spec["sources"].get, file_keys)] for spec in specs]])
    with suppress(OSError), Image.open(path) as existing:
        if existing.info.get("stamp") == stamp:
            return
    needs_subprocess = "torch" not in sys.modules or any(is_plugin(spec["settings"]["matrix"]) for spec in specs)
    call = client if needs_subprocess else subprocess_rpc.call_in_process
    call("worker.contact_sheet:render_contact_sheet", str(db), str(path), list(zip(titles, specs, strict=True)), stamp)

"""Validate and record a grid, and estimate its cost.

Example: ablator plan paper --table 7 --set data=photos/ --set recipe=fast"""

import os
import shlex
from collections.abc import Iterable, Iterator
from typing import Annotated

from rich.filesize import decimal as format_bytes
from typer import Argument, Option

import ablator
from ablator.api.planning import Plan, PlanChanges
from ablator.cli.options import DatabasePath, Figures, Overrides, Tables
from ablator.planning.plan_summary import PlannedDataset, PlanSummary
from ablator.planning.values import parse_assignments
from ablator.schema import labels
from ablator.schema.labels import describe_settings, find_varying_keys, format_count, format_setting, format_value
from ablator.schema.records import State
from core.config.keys import DATA_KEYS, FASTMRI, drop_legacy_values
from core.config.settings import ResolvedSettings

MAX_DATASETS = 4
MAX_OPERATORS = 8
MAX_SHAPES_PER_OPERATOR = 4


def run_command(
    grid: Annotated[str, Argument(help="A grid file, or the name of a shipped grid.")],
    overrides: Overrides = [],
    tables: Tables = [],
    figures: Figures = [],
    dry_run: Annotated[bool, Option("--dry-run", help="Record nothing. The data need not exist.")] = False,
    db: DatabasePath = None,
) -> None:
    plan_grid = ablator.Study.preview if dry_run else ablator.Study.plan
    result = plan_grid(grid, parse_assignments(overrides), tables=tables, figures=figures, db=db)
    print(*format_plan(result.planned if isinstance(result, ablator.Study) else result), sep="\n")


def format_plan(plan: Plan) -> Iterator[str]:
    study = plan.definition
    runs = format_count(sum(plan.counts.values()), "run")
    cells = format_count(sum(len(table["cells"]) for table in study["tables"]), "cell")
    figures = f" and {format_count(len(study['figures']), 'figure')}" if study["figures"] else ""
    yield f"Study {study['name']}: {runs}, {cells}, {format_count(len(study['tables']), 'table')}{figures}"
    yield "Runs: " + ", ".join(f"{n:,} {state}" for state, n in plan.counts.items() if n or state == State.DONE)
    if study.get("has_rounds_left"):
        run_counts = _format_range(f"{count:,}" for count in plan.run_count_range)
        yield f"Later rounds depend on the results: {run_counts} runs in all"
    if plan.evaluations:
        yield f"Evaluations: {labels.format_state_counts(plan.evaluations)}"
    for test in {test["data"]: test for test in study.get("tests", ()) if test["images"]}.values():
        yield f"Test {test['group']}: {format_count(len(test['images']), 'whole image')} of {test['data']}"
        yield from (f"  {note}" for note in plan.summary.test_notes.get(test["data"] or "", ()))
    yield from _format_summary(plan.summary)
    if plan.changes:
        yield from _format_changes(plan.changes, study["dropped"])
    if plan.max_flop:
        memory, disk = format_bytes(plan.peak_bytes), format_bytes(plan.disk_bytes)
        flop = _format_range(map(_format_flop, (plan.flop, plan.max_flop)))
        yield f"Left to train: {flop}, at most {memory} of memory a run, {disk} of disk"
        for device, seconds in plan.seconds.items():
            name, run_count = labels.parse_device_share(device)
            sharing = f", training {run_count} at a time" if run_count > 1 else ""
            durations = (labels.format_duration(total / run_count) for total in (seconds, plan.max_seconds[device]))
            yield f"Time: about {_format_range(durations)} on one {name}{sharing}"


def _format_range(limits: Iterable[str]) -> str:
    return " to ".join(dict.fromkeys(limits))


def _format_changes(changes: PlanChanges, dropped_in_flight: list[str]) -> list[str]:
    lines = [f"Changed: {format_count(changes.added, 'run')} added, {changes.dropped:,} dropped (results are kept)"]
    if changes.other_version:
        lines.append(f"The dropped runs used another version of {changes.other_version}")
    if name := changes.kept_as:
        lines.append(f"The earlier plan stays as study {name}: ablator report --study {shlex.quote(name)}")
    for label, overrides in (("Dropped", changes.dropped_overrides), ("New", changes.new_overrides)):
        lines += [f"{label}: --set {key}={','.join(map(format_value, values))}" for key, values in overrides.items()]
    if dropped_in_flight:
        lines.append(labels.format_dropped_runs(dropped_in_flight))
    return lines if changes.added or changes.dropped or len(lines) > 1 else ["Changed: no run added or dropped"]


def _format_flop(flop: float) -> str:
    prefix, unit = next((pair for pair in (("E", 1e18), ("P", 1e15), ("T", 1e12)) if flop >= pair[1]), ("G", 1e9))
    return f"{float(f'{flop / unit:.3g}'):g} {prefix}FLOP"


def _format_summary(summary: PlanSummary) -> Iterator[str]:
    varying_keys = find_varying_keys([dataset.settings for dataset in summary.datasets])
    for dataset in summary.datasets[:MAX_DATASETS]:
        yield from _format_dataset(dataset, [key for key in varying_keys if key in DATA_KEYS and key != "data"])
    if len(summary.datasets) > MAX_DATASETS:
        yield f"… and {format_count(len(summary.datasets) - MAX_DATASETS, 'more data set')}"
    operators = list(_format_operators(summary))
    yield from operators[:MAX_OPERATORS]
    if len(operators) > MAX_OPERATORS:
        yield f"… and {format_count(len(operators) - MAX_OPERATORS, 'more operator')}"
    if path := summary.contact_sheet:
        yield f"Patches and their back-projections: {min(os.path.relpath(path), str(path), key=len)}"


def _format_splits(counts: Iterable[int]) -> str:
    return " / ".join(f"{count:,}" for count in counts)


def _format_dataset(dataset: PlannedDataset, swept_keys: list[str]) -> Iterator[str]:
    summary, settings = dataset.summary, dataset.settings
    name = ", ".join(filter(None, [settings["data"], describe_settings({key: settings[key] for key in swept_keys})]))
    files = ", ".join(f"{count:,} {suffix}" for suffix, count in summary["files"].items())
    shape = "×".join(map(str, summary["shape"]))
    value_range = f"{format_value(summary['low'])} to {format_value(summary['peak'])}"
    excluded = ", ".join(f"{count:,} {reason}" for reason, count in summary["left_out"].items())
    origin = f"in {files}" if files else "generated"
    line = f"Data {name}: {format_count(summary['found'], 'image')} {origin}, the first {shape}; "
    line += "measured k-space, by fastMRI's protocol" if "volumes" in summary else f"range {value_range}"
    yield f"{line}; left out {excluded}" if excluded else line
    yield from (f"  {note}" for note in summary["notes"])
    if padding := summary["padding"]:
        values = _format_range(map(format_value, (padding[0], padding[-1])))
        yield f"  padding of {values} in {format_count(summary['padded'], 'image')} is set to the darkest real value"
    patches, images = _format_splits(dataset.patch_counts), _format_splits(summary["images"])
    line = f"  train / val / test: {patches} patches of {images} images"
    if "volumes" in summary:
        line = f"  train / val / test: {images} slices of {_format_splits(summary['volumes'])} volumes"
    if settings["split"] == "patch":
        yield f"{line}, split by patch, so an image can be in several splits"
    else:
        grouping = f"told apart by {' and '.join(summary['told_by'])}" if summary["told_by"] else "each image its own"
        suffix = ", split as named" if summary["is_split_by_name"] else ""
        yield f"{line} and {_format_splits(summary['subjects'])} subjects ({grouping}){suffix}"


def _format_operators(summary: PlanSummary) -> Iterator[str]:
    """Yield one line per operator, with its matrix shape at each sampling rate."""
    shapes_by_name: dict[str, list[str]] = {}
    for settings, (row_count, nonzero_row_count, is_complex, column_count) in summary.operators:
        arguments = {k: v for k, v in drop_legacy_values(settings).items() if k == "coils" or k.startswith("matrix.")}
        name = format_setting("matrix", settings["matrix"]) + (f" with {settings['mask']}" if settings["mask"] else "")
        name += f" ({describe_settings(arguments)})" if arguments else ""
        name += f" on {ResolvedSettings.from_values(settings).shape} pixels"
        name += f", {order} by {order}" if (order := settings["pixel_order"]) else ""
        rows = f"{row_count:,}{' complex' if is_complex else ''}"
        rate = f"rate {nonzero_row_count / column_count:.3g}"
        if settings["views"]:  # its rate is a fraction of views, not of pixels
            rate = f"rate {format_value(settings['rate'])}, {format_count(settings['views'], 'view')}"
        shape = f"{rows} × {column_count:,} ({rate})"
        if settings["acceleration"]:
            shape = f"acceleration {settings['acceleration']:g} (center_fraction {settings['center_fraction']:g})"
        elif settings["protocol"] == FASTMRI:
            shape = f"rate {settings['rate']:.3g}"
        if shape not in (shapes := shapes_by_name.setdefault(name, [])):
            shapes.append(shape)
    for name, shapes in shapes_by_name.items():
        ellipsis = ", …" if len(shapes) > MAX_SHAPES_PER_OPERATOR else ""
        yield f"Operator {name}: {', '.join(shapes[:MAX_SHAPES_PER_OPERATOR])}{ellipsis}"

"""Format a `RunRecord` as sections of text, which `ablator show` prints and the HTML page displays."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

from ablator.report.formats import render_text
from ablator.report.formatted_table import FormattedCell, FormattedTable, Panel, replace_control_characters
from ablator.schema.labels import format_count, format_duration, format_value, get_baseline_label, get_metric
from ablator.schema.records import NETWORK, Attempt, CurvePoint, Kind
from ablator.schema.run_records import CellRecord, CellScores, RunRecord, SeedScore, TestRecord

UNKNOWN_REVISION = "not recorded"
LABELS_AND_FORMATS = {  # of the fields that are not metrics
    "linear_psnr_db": ("Linear baseline's PSNR (dB)", ".2f"),
    "adjoint_psnr_db": ("Aᵀy's PSNR (dB)", ".2f"),
    "weight": ("Regularization weight", ".2g"),
    "step": ("step", ".0f"),
    "image": ("image", ""),
    "epoch": ("epoch", ".5g"),
    "updates": ("updates", ""),
    "train_loss": ("Training loss", "#.4g"),
    "val_mse": ("Validation MSE", ".2e"),
}
SAMPLE_NOUNS = {True: "whole image", False: "test patch"}
HISTORY_FIELDS = ("epoch", "updates", "train_loss", "val_mse", "val_psnr_db")


class Section(NamedTuple):
    """A titled table, stored by column. Without a `header`, it has two columns: names and values."""

    title: str
    columns: list[list[str]]
    header: Sequence[str] = ()
    plots: Sequence[tuple[int, int]] = ()  # the (x, y) column indices of each chart
    series: str = ""  # equal for the sections of different runs that can share a chart


def format_heading(record: RunRecord) -> str:
    if record["kind"] == Kind.TRAIN:
        return f"Run {record['run_id']}, seed {record['settings']['seed']}: {record['state']}"
    if not (method := record["method"]):
        subject = "the input SNR"
    else:
        subject = f"run {method['run']}" if method["name"] == NETWORK else get_baseline_label(method["name"])
    return f"Evaluation {record['run_id']} of {subject}: {record['state']}"


def format_revisions(revisions: Sequence[str]) -> str:
    return " and ".join(revisions) or UNKNOWN_REVISION


def format_mean(scores: CellScores) -> str:
    if scores["mean"] is None:
        return "no result"
    half_width, number_format = scores["half_width"], get_metric(scores["metric"]).format
    has_interval = half_width is not None and not get_metric(scores["metric"]).is_cost
    return format(scores["mean"], f"z{number_format}") + (f" ± {half_width:{number_format}}" if has_interval else "")


def format_seed_value(seed: SeedScore, metric: str) -> str:
    if seed["value"] is None:
        return "not recorded" if seed["state"] == "done" else seed["state"]
    return format(seed["value"], f"z{get_metric(metric).format}")


def describe_test_set(record: RunRecord, test_name: str | None) -> str:
    """Return "set11 (11 whole images)" for a `[[test]]`, or "1,736 test patches" for the task's own test set."""
    if not test_name:
        has_whole_images = "images" in record["data"]["sources"]
        return format_count(record["data"]["n_test"], SAMPLE_NOUNS[has_whole_images])
    tests = (test for test in record["tests"] if test["name"] == test_name)
    return next(map(_describe_test, tests), test_name)


def _describe_test(test: TestRecord) -> str:
    return f"{test['name']} ({format_count(test['sample_count'], SAMPLE_NOUNS[test['has_whole_images']])})"


def name_curve_series(test_name: str | None) -> str:
    return f"curve {test_name or ''}"


@cache
def _get_label_and_format(field: str) -> tuple[str, str]:
    return LABELS_AND_FORMATS.get(field) or (get_metric(field).short_label, get_metric(field).format)


def _build_pairs(title: str, values: Mapping[str, object]) -> Section:
    shown = {name: str(value) for name, value in values.items() if value not in (None, "")}
    return Section(title, [list(shown), list(shown.values())])


def _format_scores(scores: Mapping[str, float]) -> dict[str, str]:
    return {_get_label_and_format(name)[0]: format(v, _get_label_and_format(name)[1]) for name, v in scores.items()}


def _build_table(
    title: str, rows: Sequence[Mapping[str, Any]], fields: Sequence[str], plots: Sequence[tuple[str, str]] = ()
) -> Section:
    """Format the `fields` of `rows`, except those without any value. `plots` are the (x, y) fields of each chart."""
    columns = {}
    for field in fields:
        number_format = _get_label_and_format(field)[1]
        if any(texts := ["" if (value := row.get(field)) is None else format(value, number_format) for row in rows]):
            columns[field] = texts
    shown = list(columns)
    indices = [(shown.index(x), shown.index(y)) for x, y in plots if x in columns and y in columns]
    return Section(title, list(columns.values()), [_get_label_and_format(field)[0] for field in shown], indices)


def _build_curve(test_set: str, test_name: str | None, curve: list[CurvePoint]) -> Section:
    section = _build_table(f"By step, on {test_set}", curve, list(curve[0]) if curve else [], [("step", "psnr_db")])
    return section._replace(series=name_curve_series(test_name))


def _iter_test_sections(test: TestRecord) -> Iterator[Section]:
    test_set, state = _describe_test(test), {"evaluation": f"{test['evaluation_id']} ({test['state']})"}
    version = {"code version": " and ".join(test["revisions"])}
    yield _build_pairs(f"Scores on {test_set}", _format_scores(test["scores"]) | state | version)
    yield _build_curve(test_set, test["name"], test["curve"])
    if images := test["images"]:
        yield _build_table(f"By image of {test['name']}", images, list(images[0]))


def _iter_score_sections(record: RunRecord) -> Iterator[Section]:
    is_adjoint, is_run = record["linear_kind"] == "adjoint", record["kind"] == Kind.TRAIN
    test_scores: dict[str, float] = {}
    run_scores: dict[str, float] = {}
    for name, value in record["scores"].items():
        is_test_score = name in LABELS_AND_FORMATS or get_metric(name).uses_test_set
        field = "adjoint_psnr_db" if is_adjoint and name == "linear_psnr_db" else name
        (test_scores if is_test_score else run_scores)[field] = value
    test_set = describe_test_set(record, None)
    method = {"computed as": "Aᵀy" if is_adjoint and not is_run else None}
    for test in record["tests"]:
        yield from _iter_test_sections(test)
    yield _build_pairs(f"Scores on {test_set}", _format_scores(test_scores) | method)
    yield _build_curve(test_set, None, record["curve"])
    hardware = {"best epoch": record["best_epoch"], "device": record["device"], "precision": record["trained_in"]}
    yield _build_pairs("Training and cost" if is_run else "Hardware", _format_scores(run_scores) | hardware)


def _build_history(record: RunRecord) -> Section:
    history, title = record["history"], "Training history"
    if history and len(history) < history[-1]["epoch"]:
        title += f" ({len(history)} of {history[-1]['epoch']:,} epochs)"
    plots = [("updates", "val_psnr_db"), ("updates", "train_loss")]
    return _build_table(title, history, HISTORY_FIELDS, plots)._replace(series="history")


def _build_data(record: RunRecord) -> Section:
    data = record["data"]
    counts = f"{data['n_train']:,} training, {data['n_val']:,} validation, {data['n_test']:,} test"
    values = {"source": record["settings"].get("data"), "samples": counts, "hash of the patches": data["data_id"]}
    values["hash of the test set"] = data["test_id"] if data["test_id"] != data["data_id"] else None
    values["range"] = data["range"] and " to ".join(map(format_value, data["range"]))
    return _build_pairs("Data", values | {f"hash of {key}": digest for key, digest in data["sources"].items()})


def _build_code(record: RunRecord) -> Section:
    code = record["code"]
    components = ", ".join(f"{name} {version}" for name, version in code["components"].items())
    version = format_revisions(code["revisions"]) if record["attempts"] or record["scores"] else None
    return _build_pairs("Code", {"code version": version, "component versions": components, **code["libraries"]})


def _describe_attempt(attempt: Attempt) -> str:
    duration = None
    with suppress(KeyError, TypeError, ValueError):  # `ended_at` is missing, or an import holds an invalid time
        elapsed = datetime.fromisoformat(attempt["ended_at"]) - datetime.fromisoformat(attempt["started_at"])
        duration = format_duration(elapsed.total_seconds())
    details = [
        duration or "no end recorded",
        attempt.get("from_update") and f"from update {attempt['from_update']:,}",
        attempt.get("host") and f"host {attempt['host']}",
        attempt.get("job_id") and f"job {attempt['job_id']}",
        attempt.get("device"),
        attempt.get("revision"),
        attempt.get("eager_because") and f"no CUDA graph: {attempt['eager_because']}",
        attempt.get("error") and f"error: {attempt['error']}",
    ]
    return "; ".join(map(str, filter(None, details)))


def list_sections(record: RunRecord) -> list[Section]:
    """Return the non-empty sections of `record`, except its cells."""
    settings = {key: format_value(v) for key, v in record["settings"].items() if v is not None and key != "seed"}
    start_times = [f"{attempt['started_at'][:19].replace('T', ' ')} UTC" for attempt in record["attempts"]]
    sections = [
        *_iter_score_sections(record),
        _build_history(record),
        _build_pairs("Settings", settings),
        _build_data(record),
        _build_code(record),
        Section("Attempts", [start_times, list(map(_describe_attempt, record["attempts"]))]),
    ]
    return [section for section in sections if any(section.columns)]


def _build_cells(cells: list[CellRecord], run_id: str) -> Section:
    """List each cell with its mean, and beneath it each seed's value."""
    rows = []
    for cell in cells:
        subject = get_metric(cell["metric"]).short_label + (f" on {cell['test']}" if cell["test"] else "")
        location = ", ".join(filter(None, [cell["location"], cell["label"]]))
        rows.append((f"{cell['study']}: {location}", f"{format_mean(cell)}, {subject}"))
        for seed in cell["seeds"] if len(cell["seeds"]) > 1 else ():
            name = "this run" if seed["run_id"] == run_id else f"run {seed['run_id']}"
            rows.append((f"  seed {seed['seed']}, {name}", format_seed_value(seed, cell["metric"])))
    return Section("Cells", list(map(list, zip(*rows, strict=True))))


def render_run_text(record: RunRecord) -> str:
    blocks = [[format_heading(record), *(record["note"] or "").splitlines()]]
    cell_sections = [_build_cells(record["cells"], record["run_id"])] if record["cells"] else []
    for section in list_sections(record) + cell_sections:
        rows = [list(map(FormattedCell, row)) for row in zip(*section.columns, strict=True)]
        header = list(section.header) or ["", ""]
        panel = Panel("", [header], rows, 1 if section.header else 2)
        lines = render_text(FormattedTable("", "", "", [panel]), bare=True).splitlines()  # header, rule, rows
        blocks.append([section.title, *(f"  {line}" for line in lines[0 if section.header else 2 :])])
    return "\n\n".join("\n".join(map(replace_control_characters, block)) for block in blocks)

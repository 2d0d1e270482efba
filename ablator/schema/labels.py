"""Text formatting of settings, counts, durations and progress, for reports and messages."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from ablator.schema.records import Progress, Values, estimate_remaining_seconds
from ablator.schema.studies import Label
from core.config.keys import KEYS
from core.config.registry import BASELINES, METRICS, MetricMetadata
from core.utils.text import escape_undecodable

# A grid's `[labels]`: {key: {formatted value: display name}}. The keys "metric" and "baselines" name those too.
DisplayNames = Mapping[str, Mapping[str, str]]

_FLAG_LABELS = {key.label(value) for key in KEYS.values() if key.type is bool for value in (False, True)}


def format_value(value: Any) -> str:
    if not isinstance(value, float):
        return str(value).lower() if isinstance(value, bool) else escape_undecodable(str(value))
    # A value with over 7 significant digits was computed (a matrix file's rate), not typed, so it is rounded.
    return f"{value:.10g}" if float(f"{value:.7g}") == value else f"{value:.4g}"


def format_csv_value(value: object) -> str:
    """Format a value as in the CSV files of published results."""
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def format_key_value(name: str, value: Any) -> str:
    """Format a value of the key `name`. A computed rate has 3 digits, so that 109 rows for 1,089 pixels give 0.1."""
    is_computed_rate = name == "rate" and isinstance(value, float) and float(f"{value:.7g}") != value
    return f"{value:.3g}" if is_computed_rate else format_value(value)


def format_lookup_value(name: str, value: Any) -> str:
    """Return the text under which `DisplayNames` holds this value of the key `name`."""
    return format_key_value(name, strip_directories({name: value})[name])


def find_display_name(name: str, value: Any, names: DisplayNames | None) -> str | None:
    return names[name].get(format_lookup_value(name, value)) if names and name in names else None


def format_setting(name: str, value: Any, names: DisplayNames | None = None) -> str:
    label = find_display_name(name, value, names) or KEYS[name].label(value)
    return escape_undecodable(label or "") or f"{KEYS[name].symbol or name}={format_key_value(name, value)}"


def get_metric(name: str, names: DisplayNames | None = None) -> MetricMetadata:
    """Return the metadata of a built-in or plugin metric, with the label that reports show."""
    metric = METRICS[name]
    if not (label := (names or {}).get("metric", {}).get(name)):
        return metric
    return replace(metric, label=f"Test {label}" if metric.label.startswith("Test ") else label)


def get_baseline_label(name: str, names: DisplayNames | None = None) -> str:
    return (names or {}).get("baselines", {}).get(name) or BASELINES[name]


def build_label(values: Values, names: DisplayNames | None = None) -> Label:
    """Return one entry per key that is not None. An option's entry (`omega`) replaces that of its key (`loss`)."""
    shown = {name: value for name, value in values.items() if value is not None}
    implied = {option[0] for name in shown if (option := KEYS[name].option_of)}
    implied |= {"rate"} if "rate_mix" in shown else set()
    labels = {name: format_setting(name, value, names) for name, value in shown.items() if name not in implied}
    if "size" in labels and labels.pop("width", ""):
        labels["size"] = f"{shown['size']}x{shown['width']}"
    return list(labels.values())


def flatten_label(label: Label) -> str:
    """Join the entries on one line, with those of boolean keys in parentheses: "PGD (no residual)"."""
    return " ".join(f"({entry})" if i and entry in _FLAG_LABELS else entry for i, entry in enumerate(label))


def describe_settings(values: Values, names: DisplayNames | None = None) -> str:
    return ", ".join(build_label(values, names))


def strip_directories(values: Values) -> Values:
    """Replace each path by its last component, so that reports do not show local directories."""
    return {key: (PurePath(v).name or ".") if v and KEYS[key].is_path(v) else v for key, v in values.items()}


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def format_task_counts(runs: int, evaluations: int) -> str:
    if runs and evaluations:
        return f"{format_count(runs, 'run')} and {format_count(evaluations, 'evaluation')}"
    return format_count(evaluations, "evaluation") if evaluations else format_count(runs, "run")


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def find_varying_keys(settings: list[Values]) -> list[str]:
    keys = dict.fromkeys(key for values in settings for key in values)
    return [key for key in keys if len({values.get(key) for values in settings}) > 1]


def format_progress(progress: Progress | None) -> str:
    if progress is None or (remaining := estimate_remaining_seconds(progress)) is None:
        return "starting"
    psnr = "" if progress["val_psnr_db"] is None else f", validation {progress['val_psnr_db']:.2f} dB"
    return f"epoch {progress['epoch']}/{progress['epochs']}{psnr}, {format_duration(remaining)} left"


def format_device_share(device_name: str, run_count: int) -> str:
    """Name a GPU that `run_count` runs share, so that a run's time is not taken for the whole GPU's."""
    return device_name if run_count == 1 else f"{device_name} (1/{run_count} share)"


def parse_device_share(text: str) -> tuple[str, int]:
    """Invert `format_device_share`."""
    match = re.fullmatch(r"(.*) \(1/(\d+) share\)", text)
    return (match[1], int(match[2])) if match else (text, 1)


def format_state_counts(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)


def format_dropped_runs(run_ids: list[str]) -> str:
    return f"Still in flight: {format_count(len(run_ids), 'dropped run')}; `ablator cancel --dropped` stops them"

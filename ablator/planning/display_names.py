"""Parse a grid's `[labels]`, which gives values, metrics and baselines the names that reports show."""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ablator.planning.values import check_key, parse_assignments, parse_sweep
from ablator.schema.labels import DisplayNames, format_lookup_value, format_setting, get_baseline_label, get_metric
from ablator.schema.records import Values
from ablator.schema.studies import Layout, TestDefinition
from core.config.keys import KEYS
from core.config.registry import BASELINES, METRICS, is_plugin
from core.utils.errors import InputError, format_unknown_choice

_CHOICES_BY_SECTION: dict[str, Collection[str]] = {"metric": METRICS, "baselines": BASELINES}  # not grid keys


def parse_display_names(section: Values, inherited: DisplayNames, base: Path, source: str) -> dict[str, dict[str, str]]:
    """Return `inherited` updated with the names in `section`, such as { rate = { "0.1" = "10%" } }."""
    names, context = {key: dict(by_value) for key, by_value in inherited.items()}, f"{source}: [labels]"
    for key, text, name in _iter_entries(section, context):
        if not (isinstance(name, str) and name.strip()):
            raise InputError(f"{context}: {key}: the name of {text} must be a non-empty string, not {name!r}")
        if key in _CHOICES_BY_SECTION:
            if text not in _CHOICES_BY_SECTION[key] and not is_plugin(text):
                raise InputError(f"{context}: {format_unknown_choice(key.rstrip('s'), text, _CHOICES_BY_SECTION[key])}")
        else:
            value = parse_sweep(parse_assignments([f"{key}={text}"]), base, context)[key][0]
            text = format_lookup_value(key, value)
        names.setdefault(key, {})[text] = name
    return names


def _iter_entries(section: Values, context: str) -> Iterator[tuple[str, str, Any]]:
    """Yield (key, value text, name). TOML nests unquoted dots, as in `projector.depth` and `0.1`, so join them."""
    for key, names in section.items():
        if key not in _CHOICES_BY_SECTION:
            check_key(key, context)
        if key == "seed":
            raise InputError(f"{context}: seeds cannot be named")
        if not isinstance(names, dict):
            raise InputError(f'{context}: {key} = {names!r}: expected a table, as in algorithm = {{ pgd = "ours" }}')
        for text, name in names.items():
            if not isinstance(name, dict):
                yield key, text, name
            elif key in KEYS and KEYS[key].accepts_plugins and text.isidentifier():
                yield from _iter_entries({f"{key}.{text}": name}, context)
            else:
                yield from _iter_entries({key: {f"{text}.{rest}": item for rest, item in name.items()}}, context)


def check_display_names(
    names: DisplayNames, layouts: list[Layout], tests: list[TestDefinition], warn_unused: bool
) -> None:
    """Raise InputError if two values would look alike. With `warn_unused`, log each name that no layout shows."""
    cells = [cell for layout in layouts for cell in layout["cells"]]
    all_values = [*(cell["settings"] for cell in cells), *(test["changes"] for test in tests)]
    owners: dict[str, str] = {}
    for key in names:
        if key == "metric":
            metrics = {
                name for t in layouts for name in (t["metric"], t.get("cost"), *t.get("more_metrics", ())) if name
            }
            shown = {name: get_metric(name, names).short_label for name in sorted(metrics)}
        elif key == "baselines":
            baselines = {"linear", *(name for cell in cells for name in cell.get("baselines", ()))}
            shown = {name: get_baseline_label(name, names) for name in sorted(baselines)}
        else:
            values = dict.fromkeys(values[key] for values in all_values if values.get(key) is not None)
            shown = {format_lookup_value(key, value): format_setting(key, value, names) for value in values}
        for text, name in shown.items():
            if owners.setdefault(name, owner := f"{key} = {text}") != owner:
                raise InputError(f'[labels]: {owners[name]} and {owner} would both be shown as "{name}"')
        for text in (text for text in names[key] if warn_unused and text not in shown):
            logging.getLogger("ablator").warning("[labels]: no table or figure has %s = %s", key, text)

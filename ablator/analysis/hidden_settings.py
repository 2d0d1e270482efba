"""Find the settings of a table or a figure that its labels do not show: the fixed ones, and those that differ."""

import itertools
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from ablator.analysis.table_cells import AXES
from ablator.schema.labels import DisplayNames, build_label, find_varying_keys, strip_directories
from ablator.schema.records import Values
from ablator.schema.studies import Axis, Cell
from core.config.keys import KEYS, drop_legacy_values, get_key_group, get_parent_key, sort_keys

# A comparison is unfair if these differ unnoticed, so a table shows them in its body and not in a note.
TRAINING_AMOUNT_KEYS = ("flop_budget", "updates", "epochs", "denoising", "batch_size", "lr")


class HiddenSettings(NamedTuple):
    """The hidden settings that vary along `axes`."""

    axes: tuple[Axis, ...]
    by_label: dict[tuple[str, ...], Values]  # keyed by the label entries along `axes`
    common: Values  # the values of all the labels that state no other


def list_tuned_keys(cells: list[Cell]) -> list[str]:
    return sort_keys(key for cell in cells for key in cell.get("tuned", ()))


def collect_candidate_values(cells: list[Cell]) -> dict[str, list[object]]:
    """Return the values that `[tune]` tried for each key. Other keys in a cell's `tuned` only follow from these."""
    candidates = [candidate["values"] for cell in cells for candidate in cell.get("candidates", ())]
    keys = [key for key in list_tuned_keys(cells) if not candidates or any(key in values for values in candidates)]
    return {key: list(dict.fromkeys(v[key] for v in candidates if v.get(key) is not None)) for key in keys}


def _list_values(cells: list[Cell], key: str) -> list[tuple[Cell, Any]]:
    """Return (cell, value) for the cells in which `key` has an effect."""
    parent = get_parent_key(key)
    components = {cell["settings"][parent] for cell in cells if cell["settings"].get(key) is not None}
    return [
        (cell, value)
        for cell in cells
        if (value := cell["settings"].get(key)) is not None
        or (cell["settings"][parent] in components if parent != key else KEYS[key].has_effect(cell["settings"]))
    ]


def _is_shown(cell: Cell, key: str, names: DisplayNames | None) -> bool:
    """Return True if a label of `cell` states its value of `key`, as "omega=1" does for `loss`."""
    group = ("size", "width") if key in ("size", "width") else (key,) if KEYS[key].option_of else get_key_group(key)
    candidates = ({key: cell["settings"].get(key)}, {name: cell["settings"].get(name) for name in group})
    entries = {part for axis in AXES for entry in cell[axis] for part in (entry, *entry.split(", "))}
    return any(entries.intersection(build_label(values, names)) for values in candidates)


def get_fixed_settings(cells: list[Cell], names: DisplayNames | None) -> Values:
    """Return the untuned settings with one value wherever they have an effect, apart from the unremarkable defaults."""
    varying_keys, tuned_keys = find_varying_keys([cell["settings"] for cell in cells]), list_tuned_keys(cells)
    fixed = {key: value for key, value in cells[0]["settings"].items() if key not in {*varying_keys, *tuned_keys}}
    for key in (key for key in varying_keys if key not in tuned_keys):
        pairs = _list_values(cells, key)
        if len({value for _, value in pairs}) == 1 and not all(_is_shown(cell, key, names) for cell, _ in pairs):
            fixed[key] = pairs[0][1]
    shown = drop_legacy_values(strip_directories({key: fixed[key] for key in sort_keys(fixed)}))
    return {key: value for key, value in shown.items() if not (KEYS[key].hides_default and value == KEYS[key].default)}


def find_hidden_keys(cells: list[Cell], names: DisplayNames | None) -> list[str]:
    """Return the untuned keys that differ between `cells`, and whose value some cell's labels omit."""
    keys, tuned_keys = [], list_tuned_keys(cells)
    for key in (key for key in find_varying_keys([cell["settings"] for cell in cells]) if key not in tuned_keys):
        pairs = _list_values(cells, key)
        is_omitted = (value is not None and not _is_shown(cell, key, names) for cell, value in pairs)
        if len({value for _, value in pairs}) > 1 and any(is_omitted):
            keys.append(key)
    return keys


def group_hidden_settings(cells: list[Cell], keys: list[str], names: DisplayNames | None) -> list[HiddenSettings]:
    """Attribute each of `keys` to the fewest axes that determine it. A value that most labels share is given once."""
    groups: dict[tuple[Axis, ...], HiddenSettings] = {}
    for key in keys:
        pairs = _shorten_paths(key, _list_values(cells, key))
        axes = _find_axes(pairs)
        group = groups.setdefault(axes, HiddenSettings(axes, {_get_label(cell, axes): {} for cell in cells}, {}))
        values = {_get_label(cell, axes): value for cell, value in pairs}
        hidden = {_get_label(cell, axes): v for cell, v in pairs if v is not None and not _is_shown(cell, key, names)}
        common_value, count = Counter(hidden.values()).most_common(1)[0]
        if count > 1 and 2 * count > len(values) and None not in values.values():
            group.common[key] = common_value
            hidden = {label: value for label, value in hidden.items() if value != common_value}
        for label, value in hidden.items():
            group.by_label[label][key] = value
    return [group._replace(by_label={k: v for k, v in group.by_label.items() if v}) for group in groups.values()]


def _shorten_paths(key: str, pairs: list[tuple[Cell, Any]]) -> list[tuple[Cell, Any]]:
    shortened = [(cell, strip_directories({key: value})[key]) for cell, value in pairs]
    return shortened if len({value for _, value in shortened}) == len({value for _, value in pairs}) else pairs


def _get_label(cell: Cell, axes: tuple[Axis, ...]) -> tuple[str, ...]:
    return tuple(entry for axis in axes for entry in cell[axis])


def _find_axes(pairs: list[tuple[Cell, Any]]) -> tuple[Axis, ...]:
    for axes in (axes for count in (1, 2) for axes in itertools.combinations(AXES, count)):
        values_by_label = defaultdict(set)
        for cell, value in pairs:
            values_by_label[_get_label(cell, axes)].add(value)
        if all(len(values) == 1 for values in values_by_label.values()):
            return axes
    return AXES

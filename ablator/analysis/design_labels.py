"""Short names for designs, from the grid's own labels where it has them."""

from collections import Counter, defaultdict

from ablator.analysis.study_results import StudyResults, cache_by_results, group_cells
from ablator.analysis.table_cells import AXES, list_base_cells
from ablator.schema.labels import DisplayNames, build_label, describe_settings, find_varying_keys, flatten_label
from ablator.schema.records import Kind, Values
from ablator.schema.studies import TUNED, Axis, Cell, get_design_settings, get_task_kind
from core.config.keys import KEYS, select_problem_values

COMMON_DESIGN_LABEL = "common settings"
MAX_LISTED_KEY_COUNT = 2  # designs that differ in more keys are named by their departures from the commonest values


def get_design(cell: Cell) -> Values:
    """Return the settings that do not define the problem. A tuned key has the value TUNED."""
    problem = select_problem_values(settings := get_design_settings(cell))
    return {key: value for key, value in settings.items() if key not in problem}


def _get_design_key(cell: Cell) -> tuple[object, ...]:
    return tuple(get_design(cell).values())


def varies_design(cells: list[Cell], axis: Axis) -> bool:
    """Return True if the labels along `axis` hold different sets of designs."""
    return len({frozenset(map(_get_design_key, group)) for group in group_cells(cells, axis).values()}) > 1


@cache_by_results
def _collect_grid_labels(results: StudyResults) -> dict[tuple[object, ...], str]:
    """Return each design's label on a table's axis that has a `label`. Its cell with the most seeds decides."""
    names, labeled = results.study.get("labels"), []
    for table in (table for table in results.study["tables"] if get_task_kind(table) == Kind.TRAIN):
        cells = list_base_cells(table)
        generated = [_list_entries(cell["settings"] | {"seed": cell["seeds"][0]}, names) for cell in cells]
        axes = [
            axis
            for axis in AXES
            if any(not entries.issuperset(cell[axis]) for cell, entries in zip(cells, generated, strict=True))
            and (varies_design(cells, axis) or len(group_cells(cells, axis)) == 1)
        ]
        labeled += [(cell, label) for cell in cells if (label := flatten_label([e for a in axes for e in cell[a]]))]
    labeled.sort(key=lambda pair: -len(pair[0]["seeds"]))
    return {_get_design_key(cell): label for cell, label in reversed(labeled)}


def _list_entries(values: Values, names: DisplayNames | None) -> set[str]:
    """Return every label entry that could be generated for `values`."""
    return {*build_label(values, names), *(e for key in values for e in build_label({key: values[key]}, names))}


def label_designs(results: StudyResults, cells: list[Cell]) -> list[str]:
    """Return a label for each of `cells`. Two cells have the same label only if they have the same design."""
    names, grid_labels = results.study.get("labels"), _collect_grid_labels(results)
    designs = {_get_design_key(cell): get_design(cell) for cell in cells}
    labels = dict(zip(designs, _describe_designs(list(designs.values()), names), strict=True))
    keys_by_label = defaultdict(list)
    for key in designs:
        keys_by_label[grid_labels.get(key, labels[key])].append(key)
    for label, keys in keys_by_label.items():
        for key, detail in zip(keys, _describe_designs([designs[key] for key in keys], names), strict=True):
            labels[key] = label if len(keys) == 1 or detail == COMMON_DESIGN_LABEL else f"{label}, {detail}"
    return [labels[_get_design_key(cell)] for cell in cells]


def _describe_designs(designs: list[Values], names: DisplayNames | None) -> list[str]:
    """Describe each design by the keys that differ, or if many do, by its departures from the commonest values."""
    keys = find_varying_keys(designs)
    independent_keys = [key for key in keys if not set(KEYS[key].derived_from) & set(keys)]
    if len({tuple(design.get(key) for key in independent_keys) for design in designs}) == len(designs):
        keys = independent_keys
    common = {key: Counter(design.get(key) for design in designs).most_common(1)[0][0] for key in keys}
    listed = keys if len(keys) <= MAX_LISTED_KEY_COUNT else ["algorithm"]
    shown = (
        {k: d.get(k) for k in keys if d.get(k) != TUNED and (k in listed or d.get(k) != common[k])} for d in designs
    )
    labels = [
        describe_settings(values, names) or ("" if len(designs) == 1 else COMMON_DESIGN_LABEL) for values in shown
    ]
    if len(set(labels)) == len(labels):
        return labels
    # The designs differ only in which keys are unset or tuned.
    return [", ".join(f"{key}={'unset' if d.get(key) is None else d[key]}" for key in keys) for d in designs]

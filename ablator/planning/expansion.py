"""Expand declarations into cells, each with fully resolved settings."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

from ablator.planning.declarations import AxisEntry, Declaration, Grid
from ablator.planning.reduced_designs import REDUCED_DESIGNS
from ablator.planning.tuning import build_candidates
from ablator.planning.values import AdaptiveSeeds, check_run_count, flatten_components, merge_sweeps
from ablator.schema.labels import build_label, describe_settings
from ablator.schema.records import Sweep, Values, expand_sweep
from ablator.schema.studies import Cell, Label, Layout
from core.config.keys import BUDGET_KEYS, KEYS, Role, get_key_group, get_parent_key, select_problem_values, sort_keys
from core.config.registry import METRICS
from core.utils.errors import InputError

DIAGRAM_KINDS = ("unrolled", "memory", "projector")

Resolver = Callable[[Values], Values]
_ResolvedCells = dict[tuple[int, ...], tuple[Values, list[int]]]  # settings and seeds, by (panel, row, column)


class _Choice(NamedTuple):
    """One panel, row or column."""

    values: Values
    label: str | None


def build_default_table(grid: Grid) -> Declaration:
    """Declare a table with designs as columns, problems as rows, and any other swept key as panels."""
    swept = [key for key, values in grid.sweep.items() if len(values) > 1 and key != "seed"]
    related = {key: [member for member in get_key_group(key) if member in swept] for key in swept}
    groups = [group for key, group in related.items() if key == group[0]]
    problems = [group for group in groups if group[0] in select_problem_values(grid.sweep)]
    problems.sort(key=lambda group: group != ["rate"])
    designs = [group for group in groups if group not in problems]
    columns = designs[0] if designs else problems[1] if len(problems) > 1 else ["algorithm"]
    columns = [key for key in columns if key not in grid.tune]
    rows = problems[0] if problems else designs[1] if len(designs) > 1 else ["rate"]
    axes = ([AxisEntry({key: [] for key in keys})] for keys in (rows, columns))
    return Declaration("table", 1, axes=([], *axes), declared=False)


def expand_declarations(grid: Grid, declarations: list[Declaration], resolve: Resolver) -> list[Layout]:
    """Return a layout for each declaration. `resolve` completes a cell's values to full settings."""
    scopes = [merge_sweeps(grid.sweep, item.fixed, item.overrides) for item in declarations]
    axes = [_expand_axes(item, scope) for item, scope in zip(declarations, scopes, strict=True)]
    run_counts = list(map(_count_runs, axes, scopes))
    # Fail before resolving any cell. Tables share runs, so the sum overcounts; the exact count is checked later.
    check_run_count(max([*run_counts, sum(run_counts) // 4]) * math.prod(map(len, grid.tune.values())))
    return [_build_layout(*arguments, grid.tune, resolve) for arguments in zip(declarations, scopes, axes, strict=True)]


def _count_runs(axes: list[list[_Choice]], scope: Sweep) -> int:
    has_seed_axis = any("seed" in choices[0].values for choices in axes)
    return math.prod(map(len, axes)) * (1 if has_seed_axis else len(scope.get("seed", [0])))


def _expand_axes(declaration: Declaration, scope: Sweep) -> list[list[_Choice]]:
    """Return the choices along panels, rows and columns.

    A swept key that no axis lists adds panels. In a reduced design it joins the keys of the rows, which are reduced.
    """
    if declaration.kind in DIAGRAM_KINDS:
        return [[_Choice({}, None)]] * 3
    placed_keys = {key for axis in declaration.axes for entry in axis for key in entry.sweep}
    unplaced = {key: values for key, values in scope.items() if len(values) > 1 and key not in {*placed_keys, "seed"}}
    panels, rows, columns = (axis or [AxisEntry({})] for axis in declaration.axes)
    expand_reduced, axes = REDUCED_DESIGNS.get(declaration.sweep), []
    if expand_reduced and len(rows) > 1:
        raise InputError(f'table {declaration.number}: sweep = "{declaration.sweep}" needs keys as rows, not a list')
    for axis in (panels, rows, columns):
        keys = sort_keys(key for entry in axis for key in entry.sweep)
        extra_sweep = unplaced if axis is (rows if expand_reduced else panels) else {}
        filled = [_fill_entry(entry, keys, scope, declaration.overrides, extra_sweep) for entry in axis]
        if any(isinstance(entry.sweep.get("seed"), AdaptiveSeeds) for entry in filled):
            raise InputError(f"{declaration.kind} {declaration.number}: seed = {{ min, max }} cannot be on an axis")
        if expand_reduced and axis is rows:
            axes.append([_Choice(values, None) for values in expand_reduced(filled[0].sweep)])
        else:
            axes.append([choice for entry in filled for choice in _expand_entry(entry)])
    return axes


def _fill_entry(entry: AxisEntry, axis_keys: list[str], scope: Sweep, overrides: Sweep, extra: Sweep) -> AxisEntry:
    """Fill in the values from `scope` and `overrides`. Drop the entry's label if an override changes them."""
    declared = {key: values or _get_scope_values(scope, key) for key, values in entry.sweep.items()}
    overridden = [*declared, *BUDGET_KEYS] if declared.keys() & BUDGET_KEYS else list(declared)
    effective = merge_sweeps(declared, {key: overrides[key] for key in overridden if key in overrides})
    inherited = {key: scope[key] for key in axis_keys if key not in declared and len(scope.get(key, ())) > 1}
    sweep = merge_sweeps(inherited | extra, effective) if inherited else effective | extra
    return AxisEntry(sweep, entry.label if effective == declared else None)


def _get_scope_values(scope: Sweep, key: str) -> list[object]:
    """Return the values of `key`. Those of a constructor argument may be inside a `ComponentChoice`."""
    if "." not in key:
        return scope.get(key, [None])
    return [value for value in flatten_components(scope).get(key, ()) if value is not None] or [None]


def _expand_entry(entry: AxisEntry) -> Iterator[_Choice]:
    # Expand each parent key (such as `loss`) first, so that an option that its value ignores adds no choices.
    parent_keys = [option[0] for key in entry.sweep if (option := KEYS[key].option_of)]
    parent_sweep = {key: entry.sweep[key] for key in parent_keys if None not in entry.sweep.get(key, [None])}
    for chosen in expand_sweep(parent_sweep):
        sweep = {key: [chosen[key]] if key in chosen else entry.sweep[key] for key in entry.sweep}
        sweep = {key: values for key, values in sweep.items() if KEYS[key].has_effect(chosen)}
        check_run_count(math.prod(map(len, sweep.values())))
        choices = expand_sweep(sweep)
        yield from (_Choice(values, entry.label if len(choices) == 1 else None) for values in choices)


def _build_layout(
    declaration: Declaration, scope: Sweep, axes: list[list[_Choice]], tune: Sweep, resolve: Resolver
) -> Layout:
    fixed = {key: values[0] for key, values in scope.items()}
    is_problem_metric = not METRICS[declaration.metric].needs_training
    default_seeds = scope.get("seed", [KEYS["seed"].default])
    tuned_values, tuned_keys = expand_sweep(tune), flatten_components(tune).keys()
    resolved: _ResolvedCells = {}
    round_fields: dict[tuple[int, ...], Values] = {}
    for position in itertools.product(*(range(len(choices)) for choices in axes)):
        chosen = merge_sweeps(*(choices[i].values for choices, i in zip(axes, position, strict=True)))
        values = {key: value for key, value in merge_sweeps(fixed, chosen).items() if value is not None}
        settings, *others = (resolve(merge_sweeps(values, candidate)) for candidate in tuned_values)
        seeds = [settings["seed"]] if "seed" in chosen or is_problem_metric else default_seeds
        candidates, varying_keys = build_candidates([settings, *others], tuned_keys) if others else ([], [])
        del settings["seed"]
        resolved[position] = select_problem_values(settings) if is_problem_metric else settings, list(seeds)
        if declaration.kind in DIAGRAM_KINDS:
            for key in (key for key in varying_keys if KEYS[key].role is Role.NETWORK):
                raise InputError(f"figure {declaration.number} draws one network, so {key} cannot be tuned")
        elif not is_problem_metric:
            fields = round_fields[position] = {"candidates": candidates, "tuned": varying_keys} if varying_keys else {}
            if isinstance(seeds, AdaptiveSeeds):
                fields |= {"candidates": candidates or build_candidates([settings], ())[0], "adds_seeds": True}
    panels, rows, columns = (_label_axis(choices, axis, resolved) for axis, choices in enumerate(axes))
    cells = [
        Cell(panel=panels[p], row=rows[r], column=columns[c], settings=settings, seeds=seeds, ids=[], n_test=None)
        | cast(Cell, round_fields.get((p, r, c), {}))
        for (p, r, c), (settings, seeds) in resolved.items()
        if p in panels and r in rows and c in columns
    ]
    subtitle_keys = (key for key in declaration.each if len(scope.get(key, ())) == 1)
    subtitle = describe_settings({key: cells[0]["settings"].get(key) for key in subtitle_keys})
    layout = Layout(
        kind=declaration.kind,
        number=declaration.number,
        title=": ".join(filter(None, [declaration.title, subtitle])),
        metric=declaration.metric,
        declared=declaration.declared,
        cells=cells,
    )
    return cast(Layout, layout | declaration.options)


def _label_axis(choices: list[_Choice], axis: int, resolved: _ResolvedCells) -> dict[int, Label]:
    """Label each choice by its cells' settings, by index. Omit a choice whose cells repeat an earlier one's."""
    slices: list[list[Values]] = [[] for _ in choices]
    for position, (settings, seeds) in resolved.items():
        slices[position[axis]].append(settings | {"seed": seeds[0]})
    first_indices: dict[tuple[tuple[object, ...], ...], int] = {}
    for index, cells in enumerate(slices):
        first_indices.setdefault(tuple(tuple(cell.values()) for cell in cells), index)

    def label_choice(index: int, keys: list[str]) -> Label:
        keys = [*keys, "rate_mix"] if "rate" in keys else keys
        names = [name for key in keys for name in slices[index][0] if key in (name, get_parent_key(name))]
        value_sets = {key: {cell.get(key) for cell in slices[index]} - {None} for key in names}
        return build_label({key: values.pop() for key, values in value_sets.items() if len(values) == 1})

    indices = first_indices.values()
    labels = {i: [text] if (text := choices[i].label) else label_choice(i, list(choices[i].values)) for i in indices}
    if len({tuple(label) for label in labels.values()}) < len(labels):
        # Equal labels would hide one cell behind another, so fall back on every key that the axis varies.
        keys = list(dict.fromkeys(key for choice in choices for key in choice.values))
        labels = {i: label_choice(i, keys) for i in labels}
    return labels

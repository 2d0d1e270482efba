"""Validate `[tune]` and `seed = { min, max }`, and plan every run that their rounds could need."""

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

from ablator.planning.declarations import Grid
from ablator.planning.values import check_run_count, flatten_components, parse_sweep
from ablator.schema.cost_estimates import resolve_spec_settings
from ablator.schema.labels import find_varying_keys
from ablator.schema.records import Spec, Sweep, Values
from ablator.schema.studies import Candidate, Cell, Layout
from core.config.keys import BUDGET_KEYS, KEYS, PROBLEM_KEYS, get_dependent_keys, get_parent_key, sort_keys
from core.utils.errors import InputError

# Pruning ranks the values of `lr` by short trials. Other keys are never pruned, because a short run favors a small
# network whatever a long one would show.
SHORT_TRIAL_DIVISOR = 5
MIN_SHORT_TRIAL_UPDATES = 50
MIN_PRUNED_VALUE_COUNT = 4  # with fewer, the short trials cost more than they save

SpecBuilder = Callable[[Values], Spec]


def parse_tune(section: Values, grid_section: Values, base: Path, context: str) -> Sweep:
    """Return the candidate values of each key in the `[tune]` of a file whose `[grid]` is `grid_section`."""
    tune = parse_sweep({key: values for key, values in section.items() if key != "prune"}, base, context)
    if not isinstance(section.get("prune", True), bool):
        raise InputError(f"{context}: prune = {section['prune']!r}: expected true or false")
    for key, values in tune.items():
        if key == "seed":
            raise InputError(f"{context}: seed cannot be tuned, because the best seed is not a better design")
        if get_parent_key(key) in PROBLEM_KEYS:
            raise InputError(
                f"{context}: {key} changes the problem, so its scores cannot be ranked; sweep it in [grid]"
            )
        if len(values) < 2:
            raise InputError(f"{context}: {key} needs at least two values to choose from; set one value in [grid]")
    _check_not_set(tune, parse_sweep(grid_section, base, context), context, "[grid]")
    return tune


def _check_not_set(tune: Sweep, sweep: Sweep, context: str, location: str) -> None:
    for key in flatten_components(tune):
        for other in flatten_components(sweep).keys() & (BUDGET_KEYS if key in BUDGET_KEYS else {key}):
            raise InputError(f"{context}: {key} is tuned, so {location} cannot also set or sweep {other}")


def check_tuned_keys(grid: Grid) -> None:
    """Raise InputError if a table, figure or claim relies on a value that `[tune]` chooses."""
    for declaration in (*grid.tables.values(), *grid.figures.values()):
        location = f"{'table' if declaration.kind == 'table' else 'figure'} {declaration.number}"
        for sweep in (declaration.fixed, *(entry.sweep for axis in declaration.axes for entry in axis)):
            _check_not_set(grid.tune, sweep, "[tune]", location)
    for claim in grid.list_claims():
        for sweep in (claim["where"], claim["that"], *claim["this"]):
            _check_not_set(grid.tune, sweep, "[tune]", f"claim {claim['name']}")
    swept_keys = {key for sweep in grid.list_sweeps() for key, values in sweep.items() if len(values) != 1}
    for key in (key for key in grid.tune if not KEYS[key].option_of):
        for other in sorted(get_dependent_keys(key, swept_keys) & (swept_keys - grid.tune.keys())):
            raise InputError(f"[tune]: {other} is swept and depends on {key}; tune both or neither")


def build_candidates(settings: Iterable[Values], tuned_keys: Iterable[str]) -> tuple[list[Candidate], list[str]]:
    """Return a candidate for each distinct one of `settings`, and the keys whose values differ between them."""
    distinct = list({tuple(values.items()): values for values in settings}.values())
    varying_keys = find_varying_keys(distinct)
    shown_keys = [key for key in varying_keys if key in tuned_keys]
    return [
        Candidate(
            values={key: values.get(key) for key in shown_keys},
            fields={"settings": {key: values.get(key) for key in varying_keys}},
        )
        for values in distinct
    ], sort_keys(varying_keys)


def split_candidates(layout: Layout) -> None:
    """Replace each cell that has candidates by one ordinary cell per candidate, so that each gets its own tasks."""
    check_run_count(sum(len(cell.get("candidates", [0])) * len(cell["seeds"]) for cell in layout["cells"]))
    layout["cells"] = [
        {**cell, "settings": cell["settings"] | candidate["fields"]["settings"], "ids": []} if candidate else cell
        for cell in layout["cells"]
        for candidate in cell.get("candidates", [None])
    ]


def merge_candidates(layout: Layout, grid: Grid, build_spec: SpecBuilder) -> None:
    """Invert `split_candidates`: move the fields that differ into the cell's candidates, and add their trials."""
    remaining, cells = iter(layout["cells"]), []
    for first in remaining:
        if "candidates" in first:
            variants: list[Any] = [first, *itertools.islice(remaining, len(first["candidates"]) - 1)]
            names = [
                n for n in first if n == "ids" or (n != "settings" and any(v[n] != variants[0][n] for v in variants))
            ]
            candidates = [
                Candidate(values=candidate["values"], fields=candidate["fields"] | {n: variant[n] for n in names})
                for candidate, variant in zip(first["candidates"], variants, strict=True)
            ]
            if len(candidates) > 1:
                _add_trials(candidates, [variant["settings"] for variant in variants], grid, build_spec)
            first = cast(Cell, {**first, "candidates": candidates})
        cells.append(first)
    layout["cells"] = cells


def _add_trials(candidates: list[Candidate], settings: list[Values], grid: Grid, build_spec: SpecBuilder) -> None:
    seed = grid.sweep.get("seed", [KEYS["seed"].default])[0]
    specs = [build_spec(values | {"seed": seed}) for values in settings]
    short_settings = list(map(_shorten_training, specs))
    is_pruned = grid.prunes and len(grid.tune.get("lr", ())) >= MIN_PRUNED_VALUE_COUNT
    is_pruned &= all(values["updates"] >= MIN_SHORT_TRIAL_UPDATES for values in short_settings)
    for candidate, spec, values in zip(candidates, specs, short_settings, strict=True):
        candidate["trial"] = spec["id"]
        if is_pruned:
            candidate["short_trial"] = build_spec(values)["id"]


def _shorten_training(spec: Spec) -> Values:
    """Return the settings of `spec` with its training and pre-training divided by SHORT_TRIAL_DIVISOR."""
    resolved, settings = resolve_spec_settings(spec), spec["settings"] | dict.fromkeys(BUDGET_KEYS)
    settings["updates"] = resolved.count_updates(spec["n_train"]) // SHORT_TRIAL_DIVISOR
    if pretraining_updates := resolved.count_pretraining_updates(spec["n_train"]):
        settings["denoising"] = pretraining_updates // SHORT_TRIAL_DIVISOR
    return settings

"""The tables, figures, claims and tests that a grid declares, before expansion into cells."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ablator.planning.values import merge_sweeps
from ablator.schema.records import SlurmFlags, Sweep, Values
from ablator.schema.studies import Axis, Claim, Reference
from core.utils.errors import InputError


@dataclass(frozen=True)
class AxisEntry:
    """A segment of an axis: the cross product of its keys. A key with no values takes them from the grid."""

    sweep: Sweep
    label: str | None = None


@dataclass(frozen=True)
class Declaration:
    kind: str
    number: int
    title: str = ""
    metric: str = "psnr_db"
    fixed: Sweep = field(default_factory=dict)
    each: tuple[str, ...] = ()  # the keys that distinguish it from others with the same title
    axes: tuple[list[AxisEntry], ...] = ([], [], [])  # panels, rows, columns
    overrides: Sweep = field(default_factory=dict)
    declared: bool = True
    tests: Sequence[str] = ()
    baselines: Sequence[str] | None = None
    special_axes: dict[str, Axis] = field(default_factory=dict)  # the axes that list "test" or "image"
    options: Values = field(default_factory=dict)  # copied into its layout
    image: str | None = None
    sweep: str = "full"  # or a key of REDUCED_DESIGNS


Declarations = dict[int, Declaration]  # by number


@dataclass(frozen=True)
class Grid:
    name: str = ""
    source: str = ""
    title: str = ""
    data_help: str = ""
    plugin_directories: tuple[Path, ...] = ()  # the search path for "module:Name"
    sweep: Sweep = field(default_factory=dict)
    tune: Sweep = field(default_factory=dict)
    prunes: bool = True
    slurm: SlurmFlags = field(default_factory=dict)
    tables: Declarations = field(default_factory=dict)
    figures: Declarations = field(default_factory=dict)
    claims: dict[str, list[Claim]] = field(default_factory=dict)  # one for each setting of its `each`
    tests: dict[str, Sweep] = field(default_factory=dict)
    references: Sequence[Reference] = ()
    labels: dict[str, dict[str, str]] = field(default_factory=dict)

    def list_sweeps(self) -> list[Sweep]:
        """Return every sweep that affects training, starting with the grid's own."""
        declarations = [*self.tables.values(), *self.figures.values()]
        entries = (entry.sweep for declaration in declarations for axis in declaration.axes for entry in axis)
        return [self.sweep, self.tune, *(declaration.fixed for declaration in declarations), *entries]

    def list_claims(self) -> list[Claim]:
        return [claim.copy() for variants in self.claims.values() for claim in variants]

    def apply_overrides(self, overrides: Sweep) -> "Grid":
        """Return a copy in which `overrides` replace those keys' values, in tables, figures and `[tune]` too."""
        tables, figures = self.tables.copy(), self.figures.copy()
        for declarations in (tables, figures):
            for number, declaration in declarations.items():
                declarations[number] = replace(declaration, overrides=merge_sweeps(declaration.overrides, overrides))
        sweep, tune = merge_sweeps(self.sweep, overrides), _drop_replaced(self.tune, overrides)
        return replace(self, sweep=sweep, tune=tune, tables=tables, figures=figures)

    def apply_tune(self, tune: Sweep) -> "Grid":
        """Return a copy that tunes the keys of `tune`, in place of the values that its `[grid]` gives them."""
        tables, figures = (
            {number: replace(item, overrides=_drop_replaced(item.overrides, tune)) for number, item in items.items()}
            for items in (self.tables, self.figures)
        )
        sweep = _drop_replaced(self.sweep, tune)
        return replace(self, sweep=sweep, tune=merge_sweeps(self.tune, tune), tables=tables, figures=figures)


def _drop_replaced(sweep: Sweep, replacement: Sweep) -> Sweep:
    return {key: values for key, values in merge_sweeps(sweep, replacement).items() if key not in replacement}


def select_declarations(declarations: Declarations, numbers: Sequence[int] | None, context: str) -> Declarations:
    """Return the declarations with the given `numbers`, or all if that is None."""
    for number in set(numbers or ()) - declarations.keys():
        available = ", ".join(map(str, declarations)) or "none"
        raise InputError(f"{context}: there is no number {number}; there are: {available}")
    return {number: item for number, item in declarations.items() if numbers is None or number in numbers}

"""Read a grid file, and the files that it extends, into validated declarations."""

import math
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ablator.planning.declarations import AxisEntry, Declaration, Declarations, Grid, select_declarations
from ablator.planning.display_names import parse_display_names
from ablator.planning.references import parse_references
from ablator.planning.sections import TEST_DATA_KEYS, ClaimSection, FigureSection, FileSection, Section, TableSection
from ablator.planning.tuning import parse_tune
from ablator.planning.values import ComponentChoice, check_key, flatten_components, merge_sweeps, parse_sweep
from ablator.schema.records import Sweep, Values, expand_sweep
from ablator.schema.slurm_options import SlurmOptions
from ablator.schema.studies import Axis, Claim
from ablator.schema.validation import validate_section
from core.config.keys import KEYS, Role, get_parent_key
from core.config.registry import METRICS
from core.utils.errors import InputError, format_unknown_choice
from core.utils.text import escape_undecodable

# A wheel has the grids inside the package; a checkout has them in jobs/.
_WHEEL_DIRECTORY = Path(__file__).parents[1] / "shipped"
SHIPPED_GRID_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else Path(__file__).parents[2] / "jobs"
SHIPPED_GRID_NAMES = (
    "quickstart", "paper", "paper-fast", "paper-small", "replication", "tuned", "beyond", "champion", "learned", "mri",
    "ct",
)  # fmt: skip

_AXES: tuple[Axis, ...] = "panel", "row", "column"
_SPECIAL_KEYS = ("test", "image")  # an axis may list these, though they are not grid keys
_FIGURE_KINDS_BY_OPTION = {
    "test": ("curves", "cost", "robustness", "images"), "baselines": ("robustness", "images"),
    "metric": ("cost", "robustness"), "cost": ("cost",), "image": ("images",), "zoom": ("images",),
}  # fmt: skip


def get_shipped_grid_path(name: str) -> Path:
    if name not in SHIPPED_GRID_NAMES:
        raise InputError(f"no such file, and {format_unknown_choice('shipped grid', name, SHIPPED_GRID_NAMES)}")
    return SHIPPED_GRID_DIRECTORY / f"{name}.toml"


def write_starter_grid(name: str | None, path: Path) -> None:
    source = get_shipped_grid_path(name.removesuffix(".toml")) if name else Path(__file__).with_name("starter.toml")
    try:
        with path.open("xb") as file:
            file.write(source.read_bytes())
    except FileExistsError:
        raise InputError(f"{path} exists, and was left as it is; rename it first") from None


def read_grid(name: str, directory: Path = Path(), child_files: tuple[Path, ...] = ()) -> Grid:
    """Read a file relative to `directory`, or a shipped grid. `child_files` extend it, and reveal a cycle."""
    path = directory / Path(name).expanduser()
    if not path.is_file() and (path.suffix or len(Path(name).parts) > 1):
        raise InputError(f"no such grid file: {path}")
    path = path if path.is_file() else get_shipped_grid_path(name)
    is_shipped = path.resolve().parent == SHIPPED_GRID_DIRECTORY.resolve() and path.stem in SHIPPED_GRID_NAMES
    source, base = (path.name, Path()) if is_shipped else (str(path), path.parent)
    if path.resolve() in child_files:
        raise InputError(f"{source} extends itself")
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{source} is not valid TOML in UTF-8: {error}") from None
    if not content:
        raise InputError(f"{source} is empty; `ablator init` writes a grid to start from")
    return parse_grid(content, escape_undecodable(path.stem), source, base, (*child_files, path.resolve()))


def parse_grid(content: Section, name: str, source: str, base: Path, child_files: tuple[Path, ...] = ()) -> Grid:
    """Validate parsed TOML. Relative paths start from `base`, and `source` names the grid in error messages."""
    file = validate_section(FileSection, content, source)
    parent = read_grid(file.extends, base, child_files) if file.extends else Grid()
    parent = parent.apply_overrides(parse_sweep(file.grid, base, source))
    parent = parent.apply_tune(parse_tune(file.tune, file.grid, base, f"{source}: [tune]"))
    tables = select_declarations(parent.tables, file.keep_tables, f"{source}: keep_tables")
    figures = select_declarations(parent.figures, file.keep_figures, f"{source}: keep_figures")
    tables |= _parse_declarations(TableSection, file.table, base, f"{source}: table")
    figures |= _parse_declarations(FigureSection, file.figure, base, f"{source}: figure")
    inherited_claims = {
        name: variants
        for name, variants in parent.claims.items()
        if not variants[0]["tables"] or tables.keys() & variants[0]["tables"]
    }
    # A table that this file declares again does not inherit the references of the one that it replaces.
    references = [r for r in parent.references if tables.get(r["table"]) is parent.tables.get(r["table"])]
    references = parse_references(file.reference, references, set(tables) or {1}, base, f"{source}: reference")
    slurm = validate_section(SlurmOptions, file.slurm, f"{source}: [slurm]")
    return Grid(
        name=file.name or name,
        source=source,
        title=file.title or parent.title,
        data_help=file.data_help or ("" if "data" in file.grid else parent.data_help),
        plugin_directories=(base.resolve(), *parent.plugin_directories),
        sweep=parent.sweep,
        references=references,
        labels=parse_display_names(file.labels, parent.labels, base, source),
        tune=parent.tune,
        prunes=file.tune.get("prune", parent.prunes),
        slurm=parent.slurm | slurm.model_dump(exclude_unset=True),
        tables=dict(sorted(tables.items())),
        figures=dict(sorted(figures.items())),
        claims=inherited_claims | _parse_claims(file.claim, set(tables) or {1}, base, f"{source}: claim"),
        tests=parent.tests | dict(_parse_tests(file.test, base, f"{source}: test")),
    )


def _parse_declarations(model: type[Any], sections: list[Section], base: Path, prefix: str) -> Declarations:
    declarations: Declarations = {}
    for raw_section in sections:
        context = f"{prefix} {raw_section.get('number', '')}".strip()
        section: Any = validate_section(model, raw_section, context)
        is_table = model is TableSection
        lists = (section.panels, section.rows, section.columns) if is_table else (section.panels, section.lines, [])
        special_axes = {key: _AXES[i] for i, items in enumerate(lists) for key in _SPECIAL_KEYS if key in items}
        if special_axes and not section.test:
            raise InputError(f'{context}: an axis names "{next(iter(special_axes))}", so it needs a `test`')
        options = (_parse_table_options if is_table else _parse_figure_options)(section, special_axes, context)
        axes = tuple(_parse_axis(items, base, context) for items in lists)
        fixed, each = parse_sweep(section.set, base, context), parse_sweep(section.each, base, context)
        keys = [key for axis in axes for key in {key for entry in axis for key in entry.sweep}] + list(each)
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise InputError(f"{context}: {repeated[0]} is swept in two places")
        if (count := math.prod(map(len, each.values()))) != len(section.number):
            raise InputError(f"{context}: `each` gives {count} setting(s) for {len(section.number)} number(s)")
        for number, values in zip(section.number, expand_sweep(each), strict=True):
            if number in declarations:
                raise InputError(f"{context}: number {number} is declared twice")
            declarations[number] = Declaration(
                kind="table" if is_table else section.kind,
                number=number,
                title=section.title,
                metric=section.metric[0] if is_table else section.metric,
                fixed=merge_sweeps(fixed, {key: [value] for key, value in values.items()}),
                each=tuple(each),
                axes=axes,
                tests=section.test,
                baselines=section.baselines,
                special_axes=special_axes,
                options={name: value for name, value in options.items() if value},
                image=None if is_table else section.image,
                sweep=section.sweep if is_table else "full",
            )
    return declarations


def _parse_table_options(section: TableSection, special_axes: dict[str, Axis], context: str) -> Values:
    for metric in section.metric:
        if not METRICS[metric].needs_training and (len(section.metric) > 1 or section.test or section.baselines):
            raise InputError(f"{context}: metric {metric} cannot be combined with test, baselines or another metric")
    return {"more_metrics": list(dict.fromkeys(section.metric))[1:], "images_along": special_axes.get("image")}


def _parse_figure_options(section: FigureSection, special_axes: dict[str, Axis], context: str) -> Values:
    if section.kind in ("robustness", "images") and not section.test:
        raise InputError(f"{context}: a figure of kind {section.kind} needs a `test`")
    if "image" in special_axes:
        raise InputError(f'{context}: an axis cannot name "image"; a figure shows the one image that `image` names')
    for key, kinds in _FIGURE_KINDS_BY_OPTION.items():
        if key in section.model_fields_set and section.kind not in kinds:
            raise InputError(f"{context}: {key} has no meaning for kind {section.kind}, only for {', '.join(kinds)}")
    return {"cost": section.kind == "cost" and section.cost, "zoom": section.zoom}


def _parse_tests(sections: list[Section], base: Path, prefix: str) -> Iterator[tuple[str, Sweep]]:
    names = [section.get("name") for section in sections]
    for name, section in zip(names, sections, strict=True):
        if not (isinstance(name, str) and name.strip()):
            raise InputError(f'{prefix}: each needs a name, as in name = "set11"')
        if names.count(name) > 1:
            raise InputError(f"{prefix} {name} is declared twice")
        sweep = parse_sweep({key: section[key] for key in section if key != "name"}, base, f"{prefix} {name}")
        allowed = [*TEST_DATA_KEYS, *(key for key in KEYS if KEYS[key].role is Role.PROBLEM)]
        for key in (key for key in sweep if get_parent_key(key) not in allowed):
            raise InputError(f"{prefix} {name}: {key} is fixed by training. A test can set {', '.join(allowed)}")
        yield name, sweep


def _parse_axis(items: list[Any], base: Path, context: str) -> list[AxisEntry]:
    """Parse a list of keys (nested headers) or a list of inline tables."""
    items = [item for item in items if item not in _SPECIAL_KEYS]
    if all(isinstance(item, str) for item in items):
        for key in items:
            check_key(key, context)
        return [AxisEntry({key: [] for key in items})] if items else []
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f"{context}: an axis is a list of keys or a list of inline tables, not {items!r}")
    entries = []
    for item in items:
        sweep = parse_sweep({key: value for key, value in item.items() if key != "label"}, base, context)
        if "label" in item and any(len(values) > 1 for values in sweep.values()):
            raise InputError(f'{context}: the label "{item["label"]}" needs one value for each key, not a list')
        entries.append(AxisEntry(sweep, str(item["label"]) if "label" in item else None))
    return entries


def _split_by_component(sweep: Sweep) -> list[Sweep]:
    """Split `sweep` so that a component's arguments are not crossed with the other components."""
    if not any(isinstance(value, ComponentChoice) for values in sweep.values() for value in values):
        return [sweep]
    return [flatten_components({key: [value] for key, value in values.items()}) for values in expand_sweep(sweep)]


def _parse_claims(sections: list[Section], tables: set[int], base: Path, prefix: str) -> dict[str, list[Claim]]:
    claims: dict[str, list[Claim]] = {}
    for raw_section in sections:
        context = f"{prefix} {raw_section.get('name', '')}".strip()
        claim: Any = validate_section(ClaimSection, raw_section, context).model_dump()
        if claim["metric"] == "psnr_db":
            del claim["metric"]
        elif not METRICS.get_metadata(claim["metric"]).needs_training:
            raise InputError(f"{context}: metric {claim['metric']} describes the problem, and no design changes it")
        elif claim["expect"] == "equal" and "margin" not in raw_section and not claim["metric"].endswith("_db"):
            raise InputError(f'{context}: expect = "equal" needs a `margin` in the unit of metric {claim["metric"]}')
        if claim["name"] in claims:
            raise InputError(f"{context} is declared twice")
        for number in set(claim["tables"]) - tables:
            raise InputError(f"{context}: there is no table {number}")
        for field in ("where", "each", "that"):
            claim[field] = flatten_components(parse_sweep(claim[field], base, context))
        each, sweeps = claim.pop("each"), (parse_sweep(sweep, base, context) for sweep in claim["this"])
        claim["this"] = [variant for sweep in sweeps for variant in _split_by_component(sweep)]
        claim |= {"tests": test_names} if (test_names := claim.pop("test")) else {}
        if any("seed" in sweep for sweep in (claim["where"], each, claim["that"], *claim["this"])):
            raise InputError(f"{context}: a claim compares cells, each averaged over its seeds, so it cannot name seed")
        for key in (key for sweep in (claim["where"], claim["that"], *claim["this"]) for key in sweep if key in each):
            raise InputError(f"{context}: {key} is in `each`, so it cannot also be in `where`, `this` or `that`")
        conditions = ({key: [value] for key, value in values.items()} for values in expand_sweep(each))
        claims[claim["name"]] = [claim | {"where": claim["where"] | condition} for condition in conditions]
    return claims

"""Build a study's definition and the specs of its tasks from a grid."""

from collections.abc import Sequence
from functools import cache

from ablator.planning.declarations import Declaration, Grid, select_declarations
from ablator.planning.display_names import check_display_names
from ablator.planning.evaluations import EvaluationPlanner
from ablator.planning.expansion import DIAGRAM_KINDS, build_default_table, expand_declarations
from ablator.planning.inputs import InputResolver
from ablator.planning.plugin_metrics import plan_plugin_metrics
from ablator.planning.rate_mix import add_rate_mix_test
from ablator.planning.references import attach_references
from ablator.planning.tuning import check_tuned_keys, merge_candidates, split_candidates
from ablator.planning.values import AdaptiveSeeds, check_run_count, flatten_components, merge_sweeps
from ablator.schema.records import Kind, Spec, Sweep, get_timestamp
from ablator.schema.studies import Layout, SeedRange, StudyDefinition, expand_candidates, get_task_kind, iter_cells
from core.config.keys import FASTMRI, KEYS
from core.utils.errors import InputError


def build_study(
    grid: Grid, inputs: InputResolver, overrides: Sweep, tables: Sequence[int] = (), figures: Sequence[int] = ()
) -> tuple[StudyDefinition, dict[str, Spec]]:
    """Plan the whole `grid`, or only the numbered `tables` and `figures`. Return the study and its specs by id.

    The specs cover every candidate and possible seed. `ablator.rounds` reduces the study to the tasks that are due.
    """

    @cache
    def add_run(items: tuple[tuple[str, object], ...]) -> Spec:
        spec = inputs.build_spec(dict(items), Kind.TRAIN)
        return specs.setdefault(spec["id"], spec)

    def shorten_paths(sweep: Sweep) -> Sweep:
        return {
            key: [inputs.get_display_path(value) if KEYS[key].is_path(value) else value for value in values]
            for key, values in sweep.items()
        }

    is_whole_grid = not (tables or figures)
    declared = grid.tables or {1: build_default_table(grid)}
    selected = [
        *select_declarations(declared, None if is_whole_grid else tables, f"{grid.source}: --table").values(),
        *select_declarations(grid.figures, None if is_whole_grid else figures, f"{grid.source}: --figure").values(),
    ]
    try:
        check_tuned_keys(grid)
        seed_range = _find_seed_range(grid, [*declared.values(), *grid.figures.values()])
        layouts = all_layouts = expand_declarations(grid, selected, inputs.resolve_settings)
        if not is_whole_grid and _has_shared_patches(grid):  # run ids must not depend on which tables are selected
            declarations = [*declared.values(), *grid.figures.values()]
            all_layouts = expand_declarations(grid, declarations, inputs.resolve_settings)
        cells = (cell for layout in all_layouts if layout["kind"] not in DIAGRAM_KINDS for cell in layout["cells"])
        inputs.patch_cache.share_test_sets(variant["settings"] for c in cells for variant in expand_candidates(c))
        for layout in layouts:
            split_candidates(layout)
        specs = _attach_tasks(layouts, inputs)
        grid, selected = add_rate_mix_test(grid, selected, layouts)
        evaluations = EvaluationPlanner(grid, inputs, specs)
        tests = list(evaluations.add_tests())
        for layout, declaration in zip(layouts, selected, strict=True):
            evaluations.attach_to_layout(layout, declaration)
            merge_candidates(layout, grid, lambda settings: add_run(tuple(settings.items())))
            attach_references(layout, grid.references, tests, {*overrides, *declaration.overrides})
        check_display_names(grid.labels, layouts, tests, warn_unused=is_whole_grid and not overrides)
        for claim in (claims := grid.list_claims()):
            claim["where"], claim["that"] = shorten_paths(claim["where"]), shorten_paths(claim["that"])
            claim["this"] = list(map(shorten_paths, claim["this"]))
            if "tests" in claim:
                variants = evaluations.find_variants(claim["tests"], f"claim {claim['name']}")
                claim["tests"] = [variant.name for variant in variants]
        metrics = plan_plugin_metrics(evaluations, layouts, claims, tests)
    except InputError as error:
        raise InputError(f"{grid.source}: {error}") from None

    study = StudyDefinition(
        name=grid.name,
        title=grid.title,
        planned_at=get_timestamp(),
        overrides=shorten_paths(flatten_components(overrides)),
        slurm=grid.slurm,
        tables=[layout for layout in layouts if layout["kind"] == "table"],
        figures=[layout for layout in layouts if layout["kind"] != "table"],
        claims=claims,
        dropped=[],
    )
    if seed_range:
        study["seed_range"] = seed_range
        if "seed" in overrides:
            study["overrides"]["seed"] = ["{{min={min},max={max}}}".format_map(seed_range)]
    if any("candidates" in cell for cell in iter_cells(layouts)):
        study["has_rounds_left"] = True
    if metrics:
        study["metrics"] = metrics
    if grid.labels:
        study["labels"] = grid.labels
    return {**study, "tests": tests} if tests else study, specs


def _find_seed_range(grid: Grid, declarations: list[Declaration]) -> SeedRange | None:
    seed_lists = (merge_sweeps(grid.sweep, item.fixed, item.overrides).get("seed") for item in declarations)
    ranges = [seeds.limits for seeds in seed_lists if isinstance(seeds, AdaptiveSeeds)]
    if any(limits != ranges[0] for limits in ranges):
        raise InputError("seed = { min, max } must have the same counts in every table and figure")
    if ranges and not grid.claims:
        raise InputError("seed = { min, max } adds seeds until each [[claim]] is decided, and there is no claim")
    return ranges[0] if ranges else None


def _has_shared_patches(grid: Grid) -> bool:
    """Return whether one table's patches could depend on another table's settings."""
    keys = {"patches", "blocks"}
    is_swept = any(len(grid.sweep.get(key, ())) > 1 for key in keys)
    return is_swept or any(keys & sweep.keys() for sweep in grid.list_sweeps()[1:])


def _attach_tasks(layouts: list[Layout], inputs: InputResolver) -> dict[str, Spec]:
    specs: dict[tuple[object, ...], Spec] = {}
    for layout in layouts:
        kind = get_task_kind(layout)
        for cell in () if layout["kind"] in DIAGRAM_KINDS else layout["cells"]:
            if kind == Kind.EVALUATE and cell["settings"]["protocol"] == FASTMRI:
                raise InputError("input_snr_db needs simulated noise; the noise of measured k-space is not known")
            for seed in cell["seeds"]:
                settings = cell["settings"] | ({"seed": seed} if kind == Kind.TRAIN else {})
                if (key := (kind, *settings.values())) not in specs:
                    specs[key] = inputs.build_spec(settings, kind)
                cell["ids"].append(specs[key]["id"])
                cell["n_test"] = specs[key]["n_test"]
        check_run_count(len(specs))
    return {spec["id"]: spec for spec in specs.values()}

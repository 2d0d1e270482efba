"""Plan the evaluation tasks for a grid's tests, baselines and image figures."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ablator.planning.declarations import Declaration, Grid
from ablator.planning.image_sets import ImageSetCache
from ablator.planning.inputs import InputResolver
from ablator.planning.measurements import check_test_applies
from ablator.planning.plugin_scorers import PluginScorers, get_scored_shape
from ablator.planning.sections import TEST_DATA_KEYS
from ablator.planning.values import check_run_count, flatten_components
from ablator.schema import cost_estimates
from ablator.schema.hashing import compute_digest
from ablator.schema.labels import build_label, describe_settings, strip_directories
from ablator.schema.records import NETWORK, Kind, Method, Spec, Values, expand_sweep
from ablator.schema.studies import Cell, Layout, PluginMetric, TestDefinition
from ablator.schema.task_ids import compute_evaluation_id
from core.config.keys import FASTMRI, KEYS, select_problem_values
from core.config.registry import is_plugin
from core.data.image_sets import ImageSetManifest
from core.evaluation.training_cost import estimate_baseline_flops
from core.utils.errors import InputError, format_unknown_choice


class _Variant(NamedTuple):
    """One setting of a `[[test]]`."""

    name: str
    group: str  # the name of the [[test]]
    label: list[str]  # distinguishes it within its group
    values: Values


class _TestProblem(NamedTuple):
    """A run's problem, as changed by a test."""

    spec: Spec
    images: ImageSetManifest | None


_NO_TEST = _Variant("", "", [], {})
_REQUIRED_MATRICES = {"bicubic": "downsample", "fbp": "radon"}  # by baseline


class EvaluationPlanner:
    """Adds the spec of each evaluation task to `specs`, which initially holds the runs."""

    def __init__(self, grid: Grid, inputs: InputResolver, specs: dict[str, Spec]) -> None:
        self.inputs, self.specs, self._image_sets = inputs, specs, ImageSetCache(inputs.patch_cache)
        self._problems: dict[tuple[object, ...], _TestProblem] = {}
        self._variants: dict[str, _Variant] = {}
        self._scorers = PluginScorers(inputs)
        self.run_ids = [spec["id"] for spec in specs.values() if spec["kind"] == Kind.TRAIN]
        self._task_problems: dict[str, _TestProblem] = {}  # by evaluation id
        for group, sweep in grid.tests.items():
            check_run_count(len(specs) * len(combinations := expand_sweep(sweep)))
            for values in combinations:
                swept = self._flatten_values({key: value for key, value in values.items() if len(sweep[key]) > 1})
                shortened = strip_directories(swept)
                others = (strip_directories(self._flatten_values(other)) for other in combinations)
                is_unique = sum(other.items() >= shortened.items() for other in others) == 1
                name = " ".join(filter(None, [group, describe_settings(shortened if is_unique else swept)]))
                self._variants[name] = _Variant(name, group, build_label(shortened if is_unique else swept), values)

    def _flatten_values(self, values: Values) -> Values:
        flat = {key: items[0] for key, items in flatten_components({key: [v] for key, v in values.items()}).items()}
        return flat | {key: self.inputs.get_display_path(flat[key]) for key in flat if KEYS[key].is_path(flat[key])}

    def find_variants(self, names: Iterable[str], context: str) -> list[_Variant]:
        """Return the variants with those `names`. The name of a [[test]] selects all of its variants."""
        variants = []
        for name in dict.fromkeys(names):
            matches = [variant for variant in self._variants.values() if name in (variant.name, variant.group)]
            if not matches:
                groups = {variant.group for variant in self._variants.values()}
                message = format_unknown_choice("test", name, groups) if groups else "there is no [[test]]"
                raise InputError(f"{context}: {message}")
            variants += matches
        return variants

    def add_tests(self) -> Iterator[TestDefinition]:
        """Add a task for each run under each test variant, and yield the variants' definitions."""
        runs = [self.specs[run_id] for run_id in self.run_ids]
        check_run_count(len(runs) * len(self._variants))
        for variant in self._variants.values():
            ids = {run["id"]: self._add_task(self._get_problem(run["settings"], variant), NETWORK, run) for run in runs}
            images = self._get_problem(runs[0]["settings"], variant).images if runs else None
            values = self._flatten_values(variant.values)
            changes = {key: value for key, value in values.items() if key not in TEST_DATA_KEYS}
            yield TestDefinition(
                name=variant.name,
                group=variant.group,
                changes=changes,
                data=values.get("data"),
                images=images.names if images else [],
                stamp=compute_digest([changes, images and images.content]),
                ids=ids,
            )

    def _get_problem(self, settings: Values, variant: _Variant) -> _TestProblem:
        problem = select_problem_values(settings)
        if (key := (variant.name, *problem.items())) not in self._problems:
            try:
                self._problems[key] = self._build_problem(problem, variant.values)
            except InputError as error:
                raise InputError(f"test {variant.name}: {error}") from None
        return self._problems[key]

    def _build_problem(self, settings: Values, test: Values) -> _TestProblem:
        changes = {key: value for key, value in test.items() if key not in TEST_DATA_KEYS}
        is_noise_only = changes.keys() <= (set() if settings["protocol"] == FASTMRI else {"sigma"})
        settings = settings | changes if is_noise_only else self.inputs.apply_test_changes(settings, changes)
        images = None
        if "data" not in test and (keys := test.keys() - changes.keys()):
            raise InputError(f"{min(keys)} describes the test's own images, so it needs `data`")
        if "data" in test:
            images = self._image_sets.freeze_test_images(test, settings)
        return _TestProblem(self.inputs.build_spec(settings, Kind.EVALUATE, images), images)

    def _add_task(
        self,
        problem: _TestProblem,
        name: str,
        run: Spec | None,
        image_index: int | None = None,
        metric: str | None = None,
    ) -> str:
        settings = cost_estimates.resolve_spec_settings(problem.spec)
        pixel_count = (
            problem.images.pixel_count if problem.images else problem.spec["n_test"] * settings.shape.pixel_count
        )
        pixel_count = problem.spec.get("test_slice_count", 0) * settings.shape.pixel_count or pixel_count
        pixel_count //= 1 if image_index is None else problem.spec["n_test"]
        method = Method(name=name, flop=estimate_baseline_flops(name, settings, pixel_count))
        if image_index is not None:
            method["only"] = image_index
        if (matrix := problem.spec["settings"]["matrix"]) != (required := _REQUIRED_MATRICES.get(name, matrix)):
            raise InputError(f'the baseline {name} needs matrix = "{required}", not "{matrix}"')
        if run and name != NETWORK:  # a baseline that uses the run's learned operator
            method["run"] = run["id"]
        elif run:
            is_whole = bool(problem.images) and self.inputs.measures_whole_images(problem.spec["settings"])
            check_test_applies(run["settings"], problem.spec["settings"], is_whole)
            if cost_estimates.resolve_spec_settings(run).needs_linear:
                self.inputs.check_linear_estimate(problem.spec["settings"])
            patch_flop = cost_estimates.get_network_cost(run).forward_flops
            method |= {"run": run["id"], "flop": pixel_count / settings.shape.pixel_count * patch_flop}
        if metric:
            method["metric"] = metric
        functions = {key: value for key, value in (("baseline", name), ("metric", metric or "")) if is_plugin(value)}
        plugins = {key: self._scorers.freeze_function(key, value, problem.spec) for key, value in functions.items()}
        sources = {key: plugin.name for key, plugin in plugins.items()}
        task_id = compute_evaluation_id(problem.spec["id"], method, sources)
        spec: Spec = {**problem.spec, "id": task_id, "method": method}
        if plugins:
            frozen = [*plugins.values(), *self.inputs.get_operator_plugins(spec["settings"]).values()]
            spec |= {"sources": spec["sources"] | sources, "classes": self.inputs.plugins.write_directory(frozen)}
            spec["reads"] = dict(item for plugin in frozen for item in plugin.dependency_hashes.items())
        self.specs[task_id], self._task_problems[task_id] = spec, problem
        return task_id

    def add_metric(self, name: str, scored_ids: Iterable[str]) -> PluginMetric:
        """Add a task that applies the plugin metric `name` to each of the runs and evaluations `scored_ids`."""
        ids, source, directions = {}, "", set()
        for scored_id in scored_ids:
            scored = self.specs[scored_id]
            problem = self._task_problems.get(scored_id) or self._get_problem(scored["settings"], _NO_TEST)
            method = scored.get("method") or Method(name=NETWORK, run=scored_id, flop=0)
            run = self.specs[method["run"]] if "run" in method else None
            ids[scored_id] = self._add_task(problem, method["name"], run, metric=name)
            source = self.specs[ids[scored_id]]["sources"]["metric"]
            shape = get_scored_shape(
                problem.spec, problem.images.sides[0] if problem.images and problem.images.sides else None
            )
            directions.add(self._scorers.infer_direction(source, name, shape))
        known = directions - {None}
        return PluginMetric(lower_is_better=known.pop() if len(known) == 1 else None, source=source, ids=ids)

    def attach_to_layout(self, layout: Layout, declaration: Declaration) -> None:
        """Copy the cells of `layout` for each of its tests, and add each cell's baselines."""
        context = f"{'table' if layout['kind'] == 'table' else 'figure'} {layout['number']}"
        variants = self.find_variants(declaration.tests, context)
        if not variants and declaration.baselines is None:
            return
        if declaration.special_axes.get("image") or layout["kind"] == "images":
            for variant in (variant for variant in variants if "data" not in variant.values):
                raise InputError(f"{context} shows images, and test {variant.group} has no `data` of whole ones")
        axis = declaration.special_axes.get("test", "column" if layout["kind"] == "robustness" else "panel")
        is_labeled = len(variants) > 1 or "test" in declaration.special_axes
        is_single_group, cells = len({variant.group for variant in variants}) == 1, []
        for variant in variants or [_NO_TEST]:
            label = ", ".join(variant.label) if is_single_group and variant.label else variant.name
            for cell in layout["cells"]:
                cells.append(copy := self._copy_cell(cell, variant, layout, declaration))
                copy[axis] = [label, *cell[axis]] if is_labeled else [*cell[axis]]
        layout["cells"] = cells

    def _copy_cell(self, cell: Cell, variant: _Variant, layout: Layout, declaration: Declaration) -> Cell:
        problem, copy, image_index = self._get_problem(cell["settings"], variant), cell.copy(), None
        if variant.name:
            copy |= {"test": variant.name, "tested_on": problem.spec["id"], "n_test": problem.spec["n_test"]}
        if layout["kind"] == "images" and problem.images and problem.images.names:
            image_index = _find_image_index(declaration.image, problem.images.names, f"figure {layout['number']}")
            layout["image_name"] = problem.images.names[image_index]
            _check_zoom(layout, *problem.images.sides[image_index])
            copy["picture"] = self._add_task(problem, NETWORK, self.specs[cell["ids"][0]], image_index)
        default_baselines = [] if layout["kind"] in ("curves", "cost") else ["linear"]
        baselines = default_baselines if declaration.baselines is None else declaration.baselines
        learned = self.specs[cell["ids"][0]] if cell["settings"].get("learn_matrix") else None
        copy["baselines"] = {name: self._add_task(problem, name, learned, image_index) for name in baselines}
        return copy


def _find_image_index(image: str | None, names: list[str], context: str) -> int:
    """Return the index of `image` in `names`, ignoring its suffix and its case if needed. The default is 0."""
    if image is None:
        return 0
    for candidate in (image, image.rpartition(".")[0]):
        for normalize in (str, str.lower):
            if normalize(candidate) in (normalized_names := list(map(normalize, names))):
                return normalized_names.index(normalize(candidate))
    raise InputError(f"{context}: {format_unknown_choice('image', image, names[:30])}")


def _check_zoom(layout: Layout, height: int, width: int) -> None:
    left, top, size = zoom = layout.get("zoom", (0, 0, 1))
    if not (size and top + size <= height and left + size <= width):
        limit = f"[left, top, size] must lie within the {height}×{width} image"
        raise InputError(f"figure {layout['number']}: zoom = {list(zoom)}: {limit}")

"""Resolve a cell's values to full settings, and those to a spec that names every input of a task."""

from collections.abc import Hashable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ablator.planning.component_arguments import ArgumentResolver
from ablator.planning.declarations import Grid
from ablator.planning.measurements import KernelFiles, check_dense_matrix, warn_of_unused_views
from ablator.planning.networks import NetworkPlanner
from ablator.planning.operator_files import OperatorFileCache
from ablator.planning.patch_cache import PatchCache
from ablator.planning.scans import ScanPlanner, infer_sampling, list_stale_sampling_keys
from ablator.plugins.freezing import FrozenPlugin, PluginFreezer
from ablator.plugins.subprocess_rpc import SubprocessClient
from ablator.schema.cost_estimates import resolve_spec_settings
from ablator.schema.records import Kind, Spec, Values
from ablator.schema.task_ids import compute_run_id, select_versions
from ablator.storage.workspace import Workspace
from core.config.keys import (
    DATA_MAPS,
    DRAWN_MASKS,
    FASTMRI,
    KEYS,
    SAMPLE_PHOTOS,
    get_parent_key,
    select_problem_values,
    sort_keys,
)
from core.config.measurement_rules import KERNEL_KEY, WHOLE_IMAGE_OPERATORS
from core.config.registry import OPERATORS, is_plugin
from core.config.settings import ResolvedSettings, Settings
from core.data import matrices
from core.data.espirit import COIL_MAP_SIZE
from core.data.image_sets import ImageSetManifest
from core.data.images import select_reader_values
from core.measurement import sizes
from core.utils.errors import InputError
from core.utils.shape import GRAY, Shape

_COMPONENT_KEYS = ("algorithm", "projector", "distance")
_PATH_KEYS = ("data", "matrix", "mask", "coils", "init")
_OPERATOR_KEYS = ("matrix", "size", "width", "colour", "phase", "rate")


class OperatorDimensions(NamedTuple):
    row_count: int
    nonzero_row_count: int  # rows that are not always 0
    is_complex: bool
    column_count: int


class InputResolver:
    """Reads each input of one plan once, and freezes it under jobs/. In a dry run it writes nothing."""

    def __init__(self, grid: Grid, workspace: Workspace, client: SubprocessClient, dry_run: bool) -> None:
        self.workspace = workspace
        warn_of_unused_views([*grid.list_sweeps(), *grid.tests.values()])
        self.patch_cache = PatchCache(workspace, grid.data_help, dry_run)
        self.specs: list[Spec] = []  # all that were built; two paths to the same data give two with one id
        self.get_display_path = cache(self._get_display_path)  # called for each path of each cell, and pathlib is slow
        self._scans = ScanPlanner(self.patch_cache)
        self._files = OperatorFileCache(workspace, dry_run)
        self.plugins = PluginFreezer((*grid.plugin_directories, Path.cwd()), workspace, client, dry_run)
        self._kernels = KernelFiles((*grid.plugin_directories, Path.cwd()), workspace, dry_run)
        self._arguments = ArgumentResolver(grid.list_sweeps(), self.plugins)
        self._test_arguments = ArgumentResolver([*grid.list_sweeps(), *grid.tests.values()], self.plugins)
        self._networks = NetworkPlanner(workspace, self.plugins, self.prepare_trial)
        self._operators: dict[Hashable, FrozenPlugin] = {}

    def _get_display_path(self, path: str) -> str:
        """Return `path` relative to the workspace if it is inside, so that the workspace can be moved."""
        root = self.workspace.root
        return str(Path(path).relative_to(root)) if Path(path).is_relative_to(root) else path

    def resolve_settings(self, chosen: Values, arguments: ArgumentResolver | None = None) -> Values:
        """Complete the `chosen` values with defaults and with what the data and the operator imply."""
        arguments = arguments or self._arguments
        chosen = arguments.flatten_arguments(chosen)
        if isinstance(chosen.get("rate"), str):  # from rate = { mix = [...] }
            chosen = {key: value for key, value in chosen.items() if key != "rate"} | {"rate_mix": chosen["rate"]}
        inferred = self._scans.infer_settings(chosen) or self._infer_from_data(chosen)
        values = Settings(**inferred | infer_sampling(inferred | chosen) | chosen).resolve_values()
        paths = (key for key in _PATH_KEYS if values[key] and KEYS[key].is_path(values[key]))
        values |= {key: self.get_display_path(values[key]) for key in paths}
        values["data"] = values["data"] or SAMPLE_PHOTOS
        values |= self._files.infer_settings(values, chosen)
        if arguments.keys:
            values = {key: values.get(key) for key in sort_keys([*values, *arguments.keys])}
        values |= self._kernels.resolve_kernel(values) if values["matrix"] == "blur" else {}
        has_own_parameters = False
        if is_plugin(matrix := values["matrix"]):
            frozen = self.plugins.freeze_plugin("matrix", self._drop_defaults(values) | {"rate": chosen.get("rate")})
            if frozen.operator and not frozen.operator["uses_rate"]:
                values["rate"] = frozen.operator["nonzero_row_count"] / frozen.operator["column_count"]
            self._operators[self._get_operator_key(values)] = frozen
            has_own_parameters = bool(frozen.operator and frozen.operator["is_trainable"])
        elif matrix in OPERATORS and OPERATORS[matrix].storage != "none":
            shape = Shape(GRAY, values["size"], values["width"] or values["size"])
            if (entry_count := matrices.count_stored_entries(matrix, shape, values["rate"])) > matrices.MAX_ENTRIES:
                raise InputError(
                    f"a {matrix} matrix at size = {values['size']} and rate = {values['rate']} has {entry_count:,} "
                    f"entries, and at most {matrices.MAX_ENTRIES:,} fit in memory; lower either, or use dct or fourier"
                )
        if has_own_parameters:
            values["learn_matrix"] = True
        elif values["learn_matrix"] or matrix == "pca":
            check_dense_matrix(values, any(file.is_complex for file in self._files.get_files(values).values()))
        if values["start"] == "linear" or values["backprojection"] == "wiener":
            self.check_linear_estimate(values)
        if values["init"] and not KEYS["init"].is_path(values["init"]):
            values["init"] = self._networks.find_run(values["init"])
        if values["flop_budget"]:
            values["updates"] = self._networks.count_budget_updates(self._drop_defaults(values))
        return values

    def prepare_trial(self, settings: Values) -> Values:
        """Return `settings` as the subprocess needs them: with absolute paths, and a plugin operator's own `rate`."""
        paths: Values = {key: str(self.workspace.root / v) for key, v in settings.items() if v and KEYS[key].is_path(v)}
        if is_plugin(settings["matrix"]) and (operator := self._operators[self._get_operator_key(settings)].operator):
            paths |= {"rate": operator["built_at"]}
        elif settings["matrix"] == "pca":  # it needs the patches, and a Gaussian matrix has the same shape
            paths["matrix"] = "gaussian"
        elif self._kernels.get_sources(settings):
            paths[KERNEL_KEY] = str(self._kernels.paths[settings[KERNEL_KEY]])
        return self._drop_defaults(settings) | paths

    def _infer_from_data(self, chosen: Values) -> Values:
        """Return defaults that keep the phase of complex images and the coils of multi-coil k-space."""
        scan = self.patch_cache.find_first_array(chosen.get("data"), **select_reader_values(chosen))
        if not (scan and scan.is_complex) or chosen.get("colour"):
            return {}
        has_coils = scan.coil_count > 1 and chosen.get("phase", "measured") == "measured"
        return {"phase": "measured", "coils": DATA_MAPS if has_coils else None}

    def apply_test_changes(self, problem: Values, changes: Values) -> Values:
        """Resolve `problem` with a test's `changes`, dropping the values that the replaced keys implied."""
        chosen = {key: value for key, value in problem.items() if value is not None}
        chosen |= {key: str(self.workspace.root / v) for key, v in chosen.items() if KEYS[key].is_path(v)}
        chosen["data"] = self.patch_cache.resolve_path(problem["data"])
        if "matrix" in changes:
            stale_keys = ("matrix", "mask", "pixel_order")
            chosen = {key: value for key, value in chosen.items() if get_parent_key(key) not in stale_keys}
        if changes.keys() & {"matrix", "mask"}:
            chosen.pop("centred", None)
        if isinstance(changes.get("rate"), str):
            raise InputError("rate = { mix = ... } is for training; give a test a list of rates")
        for key in list_stale_sampling_keys(problem, changes):
            del chosen[key]
        if "photons" in changes and chosen.pop("noise") == "relative":
            del chosen["sigma"]  # it would become an absolute level
        if "rate" in changes:
            chosen.pop("views", None)
        chosen |= changes
        has_new_views = "views" in changes and chosen["matrix"] == "radon"
        has_mask = "mask" in chosen or "acceleration" in chosen
        is_rate_implied = has_new_views or has_mask or KEYS["matrix"].is_path(str(chosen["matrix"]))
        if "rate" not in changes and (chosen["rate"] > 1 or is_rate_implied):
            del chosen["rate"]
        test_problem = select_problem_values(self.resolve_settings(chosen, self._test_arguments))
        if test_problem["width"] != problem["width"]:
            test_width, width = (values["width"] or values["size"] for values in (test_problem, problem))
            raise InputError(f"its operator is for width = {test_width}, but the runs have width = {width}")
        return test_problem

    def _drop_defaults(self, settings: Values) -> Values:
        return self._test_arguments.drop_defaults(settings) if self._test_arguments.keys else settings

    def _get_operator_key(self, settings: Values) -> Hashable:
        explicit = self._drop_defaults(settings)
        return frozenset((key, value) for key, value in explicit.items() if get_parent_key(key) in _OPERATOR_KEYS)

    def get_operator_dimensions(self, spec: Spec) -> OperatorDimensions:
        """Return the dimensions for one channel. `row_count` includes all coils."""
        values, settings = spec["settings"], resolve_spec_settings(spec)
        if is_plugin(settings.matrix) and (frozen := self._operators[self._get_operator_key(values)].operator):
            return OperatorDimensions(frozen["row_count"], frozen["nonzero_row_count"], False, frozen["column_count"])
        if file := next((file for key, file in self._files.get_files(values).items() if key != "coils"), None):
            count, is_complex = round(file.length), file.is_complex
        else:
            is_complex = OPERATORS[settings.matrix].sampling_unit == "lines"
            count = matrices.count_rows(settings.matrix, settings.shape, settings.rate) // (2 if is_complex else 1)
        return OperatorDimensions(count * sizes.get_coil_count(settings), count, is_complex, settings.shape.pixel_count)

    def check_linear_estimate(self, settings: Values) -> None:
        """Raise `InputError` unless a linear estimate can be fitted for `settings`."""
        prefix, files = 'start = "linear", like backprojection = "wiener", needs', self._files.get_files(settings)
        if (
            settings["coils"] == DATA_MAPS
            or settings["mask"] in DRAWN_MASKS
            or any(file.image_count > 1 for file in files.values())
        ):
            raise InputError(f"{prefix} one mask and one set of maps for all images")
        resolved = ResolvedSettings.from_values(settings, (1, int(files["coils"].length) if "coils" in files else 1))
        if not sizes.can_fit_linear(resolved):
            actual = f"{resolved.shape.n} and {sizes.get_measurement_count(resolved)}"
            raise InputError(f"{prefix} {sizes.LINEAR_LIMITS}, not {actual}")

    def get_operator_plugins(self, settings: Values) -> dict[str, FrozenPlugin]:
        """Return {"matrix": its frozen plugin}, or {} for a built-in operator."""
        return {"matrix": self._operators[self._get_operator_key(settings)]} if is_plugin(settings["matrix"]) else {}

    def measures_whole_images(self, settings: Values) -> bool:
        """Return whether a test applies the operator to each image as a whole, and not block by block."""
        operators = (plugin.operator for plugin in self.get_operator_plugins(settings).values())
        return settings["matrix"] in WHOLE_IMAGE_OPERATORS or any(item and item["is_convolution"] for item in operators)

    def build_spec(self, settings: Values, kind: Kind, images: ImageSetManifest | None = None) -> Spec:
        """Build a task's spec. If `images` is given, an evaluation scores them instead of the test patches."""
        explicit = self._drop_defaults(settings)
        plugin_keys = (key for key in _COMPONENT_KEYS if is_plugin(settings.get(key, "")))
        plugins = {key: self.plugins.freeze_plugin(key, explicit) for key in plugin_keys}
        plugins |= self.get_operator_plugins(settings)
        files, record = self._files.get_files(settings), self.patch_cache.get_record(settings)
        sources = {key: frozen.name for key, frozen in plugins.items()} | {key: f.source for key, f in files.items()}
        sources |= {"images": f"{images.digest}.npz"} if images else {}
        network = self._networks.get_inputs(explicit) if kind == Kind.TRAIN else None
        sources |= network.sources if network else {}
        sources |= self._kernels.get_sources(settings)
        hashed = {key: value for key, value in explicit.items() if key != KERNEL_KEY or key not in sources}
        if images and self.measures_whole_images(settings):  # earlier releases applied a plugin blur to each tile
            hashed["whole_images"] = True
        spec = Spec(
            id=compute_run_id(hashed, record["data_id"], sources),
            kind=kind,
            settings=settings,
            data_id=record["data_id"],
            sources=sources,
            versions=select_versions(settings),
            n_train=record["counts"][0],
            n_val=record["counts"][1],
            n_test=len(images.names) if images else record["counts"][2],
        )
        if settings["protocol"] == FASTMRI:
            spec.update(self._scans.describe_scans(spec, images))
        elif summary := record.get("account"):
            spec["range"] = [summary["low"], summary["peak"]]
            self._files.check_image_count(settings, images.found if images else summary["found"])
            if settings["coils"] == DATA_MAPS:
                if not (summary["coils"] and (images is None or images.coils)):
                    raise InputError('maps from the data need multi-coil k-space and crop = "whole"; or set coils = 1')
                spec["maps_shape"] = [sum(record["counts"]), summary["coils"], COIL_MAP_SIZE, COIL_MAP_SIZE]
        if maps := files.get("coils"):
            spec["maps_shape"] = [maps.image_count, int(maps.length), maps.height, maps.width]
        test_id = images.digest if images else self.patch_cache.get_largest_record(settings)["data_id"]
        if test_id != record["data_id"]:
            spec["test_id"] = test_id
        if plugins:
            spec["classes"] = self.plugins.write_directory(list(plugins.values()))
            spec["reads"] = dict(item for plugin in plugins.values() for item in plugin.dependency_hashes.items())
        if "matrix" in plugins and (operator := plugins["matrix"].operator):
            spec["built_at"] = operator["built_at"]
        if network and network.cost:
            spec["cost"] = network.cost._asdict()
        self.specs.append(spec)
        return spec

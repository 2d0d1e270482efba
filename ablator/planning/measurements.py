"""Plan what the measurement stage needs: kernel files, limits on learned matrices, and which tests can apply."""

import hashlib
import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from ablator.planning.values import flatten_components
from ablator.schema.hashing import compute_digest
from ablator.schema.labels import describe_settings
from ablator.schema.records import Sweep, Values
from ablator.storage.atomic_files import is_intact, open_atomic
from ablator.storage.workspace import Workspace
from core.config.keys import extract_arguments, select_problem_values
from core.config.measurement_rules import KERNEL_KEY, NOISE_KEYS, check_exact_backprojection
from core.config.registry import OPERATORS
from core.config.settings import ResolvedSettings
from core.data.kernels import build_blur_kernel
from core.data.readers.arrays import split_array_path
from core.measurement import sizes
from core.utils.errors import InputError


class KernelFiles:
    """Settings name a blur kernel's file without its directory. Its contents count in the run id."""

    def __init__(self, search_path: Sequence[Path], workspace: Workspace, dry_run: bool) -> None:
        self.search_path, self.workspace, self.dry_run = search_path, workspace, dry_run
        self.paths: dict[str, Path] = {}  # by the name in settings
        self._get_source = cache(self._freeze_kernel)

    def resolve_kernel(self, values: Values) -> Values:
        """Validate the arguments of a blur, and return the entry of its kernel if that is a file."""
        defaults = OPERATORS["blur"].argument_defaults
        arguments = defaults | extract_arguments("matrix", values)
        if not isinstance(name := arguments["kernel"], str):
            build_blur_kernel(**arguments)
            return {}
        if arguments["sigma"] != defaults["sigma"]:
            raise InputError(f"give matrix.sigma or a file as matrix.kernel, not both: {arguments['sigma']} and {name}")
        candidates = (directory / Path(name).expanduser() for directory in self.search_path)
        path = next(
            (path.resolve() for path in candidates if split_array_path(path)[0].is_file()), self.paths.get(name)
        )
        if path is None:
            raise InputError(f"matrix.kernel = {name}: there is no such file; expected an array file or an odd width")
        if self.paths.setdefault(path.name, path) != path:
            raise InputError(f"matrix.kernel names both {self.paths[path.name]} and {path}; rename one of them")
        return {KERNEL_KEY: path.name}

    def get_sources(self, values: Values) -> dict[str, str]:
        is_file = values["matrix"] == "blur" and isinstance(values.get(KERNEL_KEY), str)
        return {KERNEL_KEY: self._get_source(values[KERNEL_KEY])} if is_file else {}

    def _freeze_kernel(self, name: str) -> str:
        kernel = build_blur_kernel(0, str(self.paths[name]))
        path = self.workspace.get_source_path(
            compute_digest([kernel.shape, hashlib.sha256(kernel.data).hexdigest()]) + ".npy"
        )
        if not self.dry_run and not is_intact(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with open_atomic(path) as file:
                np.save(file, kernel)
        return path.name


def check_dense_matrix(values: Values, is_complex: bool) -> None:
    """Raise InputError if `pca` or `learn_matrix` needs a dense matrix that is too large, or complex."""
    settings = ResolvedSettings.from_values(values)
    m, n = sizes.get_measurement_count(settings), settings.shape.n
    if settings.matrix == "pca" and n > sizes.MAX_PCA_UNKNOWNS:
        raise InputError(f'matrix = "pca" needs channels × height × width ≤ {sizes.MAX_PCA_UNKNOWNS}, not {n}')
    if settings.learn_matrix and (is_complex or settings.phase != "none"):
        raise InputError(f"learn_matrix trains a real matrix, and {settings.matrix} has complex measurements")
    if settings.learn_matrix and m * n > sizes.MAX_LEARNED_ENTRIES:
        raise InputError(
            f"learn_matrix would train {m:,} × {n:,} entries, and the limit is {sizes.MAX_LEARNED_ENTRIES:,}; "
            "lower size or rate, and use blocks for a larger context"
        )


def warn_of_unused_views(sweeps: Sequence[Sweep]) -> None:
    has_radon = any("radon" in flatten_components(sweep).get("matrix", ()) for sweep in sweeps)
    if not has_radon and any("views" in sweep for sweep in sweeps):
        logging.getLogger("ablator").warning('`views` has no effect, since no run has matrix = "radon"')


def check_test_applies(run: Values, test: Values, measures_whole_images: bool) -> None:
    """Raise InputError if the network with the settings `run` cannot be scored on the problem `test`."""
    problem = select_problem_values(run)
    changes = {key: value for key, value in test.items() if key not in NOISE_KEYS and problem.get(key) != value}
    if run["learn_matrix"] and changes:
        raise InputError(
            f"a test sets {describe_settings(changes)}, but a run with a learned matrix is scored with that matrix. "
            "Its tests may change the data and the noise"
        )
    if run["backprojection"] == "exact":
        check_exact_backprojection(test)
    if measures_whole_images and (run["start"] == "linear" or run["backprojection"] == "wiener"):
        raise InputError(
            f'a test measures each image whole with matrix = "{test["matrix"]}", but start = "linear" and '
            'backprojection = "wiener" are fitted to one patch; use start = "zero" and backprojection = "pinv"'
        )

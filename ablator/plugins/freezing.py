"""Freeze plugins, with the data files that they read, under a hash of what they compute."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from ablator.plugins.edits import record_origins
from ablator.plugins.packages import find_package_files, hash_file, hash_package, locate_package
from ablator.plugins.source_discovery import PluginSource, analyze_plugin
from ablator.plugins.subprocess_rpc import SubprocessClient
from ablator.schema.hashing import compute_digest
from ablator.schema.records import Values
from ablator.storage.atomic_files import get_file_stamp, read_json, write_files, write_json
from ablator.storage.workspace import Workspace
from core.config.keys import get_parent_key
from core.utils.errors import InputError

MAX_DATA_BYTES = 2**30
RESPONSE_KEY = "response"  # in a frozen operator's .npz file. The keys of its attributes start with a slash
TRACE_VERSION = 2  # increment whenever `FrozenOperator` changes, to invalidate the cached ones
_SHAPE_KEYS = ("size", "width", "colour", "phase")
_CONSTRUCTOR_KEYS = {  # the settings that each kind of component is built from
    "algorithm": ("steps",),
    "projector": ("layers", "channels", "residual", "pass_features", "blocks", *_SHAPE_KEYS),
    "distance": _SHAPE_KEYS,
    "metric": _SHAPE_KEYS,
    "baseline": _SHAPE_KEYS,
    "matrix": ("rate", *_SHAPE_KEYS),
}

Stamps = dict[str, str | None]  # by path; None for a missing file


class Signature(TypedDict):
    """The constructor parameters that a grid may set."""

    defaults: dict[str, Any]  # None if the default is missing, or is not a number or a string
    required: list[str]
    accepts_kwargs: bool


class FrozenOperator(TypedDict):
    file_name: str  # of the .npz file with its state and its response
    row_count: int
    nonzero_row_count: int
    column_count: int
    built_at: float  # the sampling rate that its constructor receives
    uses_rate: bool
    is_trainable: bool  # whether it has parameters that require a gradient
    is_convolution: bool  # whether a test applies it to whole images


class FrozenPlugin(NamedTuple):
    name: str  # a hash, which counts in the run id
    source: PluginSource
    dependency_hashes: dict[str, str]  # of each data file and package, by the name that `plan` prints
    local_files: list[str]  # the data files that are copied with the source, relative to its directory
    operator: FrozenOperator | None


class PluginFreezer:
    """Runs a plugin once in the subprocess, and again only if a file that it depends on has changed."""

    def __init__(self, search_path: Sequence[Path], workspace: Workspace, client: SubprocessClient, dry_run: bool):
        self.workspace, self.client, self.dry_run = workspace, client, dry_run
        self._written_directories: set[str] = set()
        # Memoized for the duration of one plan, which asks once per run.
        self._get_source = cache(partial(analyze_plugin, search_directories=search_path))
        self._get_package_hashes = cache(self._hash_packages)
        self._get_frozen = cache(self._freeze)
        self.get_signature = cache(self._read_signature)

    def freeze_plugin(self, key: str, settings: Values) -> FrozenPlugin:
        """Freeze the plugin `settings[key]`. For an operator, `settings["rate"]` is None if the grid gives none."""
        names = (name for name in settings if get_parent_key(name) == key or name in _CONSTRUCTOR_KEYS[key])
        return self._get_frozen(key, **{name: settings[name] for name in names})

    def write_directory(self, plugins: Sequence[FrozenPlugin]) -> str:
        """Copy a run's `plugins` into one directory, because they may share a module, and return its name."""
        name = compute_digest(sorted(plugin.name for plugin in plugins))
        if not self.dry_run and name not in self._written_directories:
            target = self.workspace.get_source_path(name)
            for plugin in plugins:
                write_files(target, {path: text.encode() for path, text in plugin.source.texts.items()})
                for path in plugin.local_files:
                    original, copy = plugin.source.directory / path, target / path
                    if not copy.exists() or copy.stat().st_size != original.stat().st_size:
                        write_files(target, {path: original.read_bytes()})
            record_origins(self.workspace, target, [(p.source, p.dependency_hashes) for p in plugins])
            self._written_directories.add(name)
        return name

    def read_or_compute(self, cache_key: list[Any], compute: Callable[[], tuple[Any, Stamps]]) -> Any:
        """Return the value from `compute`, cached on disk until one of the files in its stamps changes."""
        path = self.workspace.get_cache_path("classes", f"{compute_digest(cache_key)}.json")
        if not (entry := read_json(path)) or get_stamps(entry["stamps"]) != entry["stamps"]:
            entry = dict(zip(("value", "stamps"), compute(), strict=True))
            if not self.dry_run:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_json(path, entry)
        return entry["value"]

    def _get_location(self, plugin: str) -> tuple[str, str, list[str]]:
        source = self._get_source(plugin)
        return plugin, str(source.directory), list(source.texts)

    def _call_validation(self, function: str, plugin: str, *arguments: Any) -> Any:
        return self.client(f"plugins.validation:{function}", self._get_location(plugin), *arguments)

    def call_trial(self, function: str, plugins: Sequence[str], *arguments: Any) -> Any:
        """Call a function of `trial_runs` in the subprocess, where it can import `plugins`."""
        return self.client(f"plugins.trial_runs:{function}", list(map(self._get_location, plugins)), *arguments)

    def _read_signature(self, key: str, plugin: str) -> Signature:
        cache_key = ["signature", key, self._get_source(plugin).code_hash, self._get_package_hashes(plugin)]
        return self.read_or_compute(cache_key, lambda: (self._call_validation("read_signature", plugin, key), {}))

    def _hash_packages(self, plugin: str) -> dict[str, str]:
        imports = self._get_source(plugin).external_imports
        roots = [str(root) for name in sorted({parts[0] for parts in imports}) for root in locate_package(name)]

        def compute_hashes() -> tuple[dict[str, str], Stamps]:
            files = find_package_files(imports)
            stamps = get_stamps(str(path) for paths in files.values() for path in paths.values())
            return {name: hash_package(files[name]) for name in sorted(files)}, stamps

        hashes = self.read_or_compute(["packages", imports, roots], compute_hashes) if roots else {}
        # These names count in the run id. They include `plugin`, as two plugins may import different modules.
        return {f"the package {name} behind {plugin}": digest for name, digest in hashes.items()}

    def _freeze(self, key: str, /, **settings: Any) -> FrozenPlugin:
        source = self._get_source(settings[key])
        cache_key = ["trace", TRACE_VERSION, source.code_hash, str(source.directory), source.named_files, settings]
        hashes, operator = self.read_or_compute(cache_key, partial(self._trace_plugin, key, settings))
        local_files = [path for path in hashes if not Path(path).is_absolute()]
        if operator:  # its response already shows whether a change to a package matters
            return FrozenPlugin(operator["file_name"], source, hashes, local_files, operator)
        hashes = hashes | self._get_package_hashes(settings[key])
        return FrozenPlugin(compute_digest([source.code_hash, hashes]), source, hashes, local_files, None)

    def _trace_plugin(self, key: str, settings: Values) -> tuple[tuple[dict[str, str], FrozenOperator | None], Stamps]:
        """Hash the data files that the plugin reads and, if it is an operator, validate and freeze it."""
        source = self._get_source(plugin := settings[key])
        # Other errors show in the first run. A bad argument would fail only some runs, possibly much later.
        is_strict = any("." in name for name in settings) or bool(settings.get("pass_features"))
        data_files, other_files = [], []
        if key == "matrix" or is_strict or source.may_read_files:
            with nullcontext() if is_strict else suppress(InputError):  # a crash recurs in the run, which reports it
                data_files, other_files = self._call_validation("trace_files", plugin, key, settings, is_strict)
        stamps, hashes, operator = get_stamps([*source.named_files, *data_files, *other_files]), {}, None
        for path in sorted({Path(os.path.normpath(name)) for name in source.named_files + data_files}):
            is_local = path.is_relative_to(source.directory)
            if is_local and path.stat().st_size > MAX_DATA_BYTES:
                raise InputError(f'"{plugin}" reads {path}, and a file beside a class may hold at most 1 GiB')
            hashes[str(path.relative_to(source.directory) if is_local else path)] = hash_file(path)
        if key == "matrix":
            arguments = settings, compute_digest([source.code_hash, hashes]), str(self.workspace.db), self.dry_run
            operator = self._call_validation("freeze_operator", plugin, *arguments)
            stamps |= get_stamps([str(self.workspace.get_source_path(operator["file_name"]))])
        return (hashes, operator), stamps


def get_stamps(paths: Iterable[str]) -> Stamps:
    return {path: get_file_stamp(Path(path)) for path in paths}

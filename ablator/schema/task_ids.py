"""Task ids, which hash what a task computes, and the component versions that enter them."""

from collections.abc import Iterable, Iterator
from functools import cache

from ablator.schema.hashing import compute_digest
from ablator.schema.records import Method, Spec, Values
from core.config.ct_geometry import canonicalize_views
from core.config.keys import DATA_KEYS, KEYS, drop_legacy_values, extract_arguments
from core.config.registry import METRICS, is_plugin
from core.utils.errors import InputError

PROTOCOL_VERSION = 1  # increment whenever the results of all tests and baselines change
BASELINE_VERSIONS = {"tv": 3}  # for a change to one baseline
Versions = dict[str, dict[str, int]]  # {grid key or "metric": {component name: version}}

_ALWAYS_VERSIONED = ("recipe", "algorithm")  # other components' versions enter an id only from version 2 on
_REGISTRIES = {name: key.registry for name, key in KEYS.items() if key.registry is not None}
_VERSIONED_CHOICES = [name for name, key in KEYS.items() if key.versions]
_PATH_KEYS = [key for key in KEYS.values() if key.is_path("any.npy")]


def get_current_versions() -> Versions:
    versions = {key: {name: entry.version for name, entry in entries.items()} for key, entries in _REGISTRIES.items()}
    versions |= {key: dict(KEYS[key].versions) for key in _VERSIONED_CHOICES}
    return versions | {"metric": {name: metric.version for name, metric in METRICS.items()}}


_get_cached_versions = cache(get_current_versions)


def select_versions(settings: Values, release_versions: Versions | None = None) -> dict[str, int]:
    """Return the versions that enter the id of `settings`, in the given release or by default in the current one."""
    available = release_versions or _get_cached_versions()
    used = {key: by_name.get(settings[key], 0) for key, by_name in available.items() if settings.get(key)}
    used |= {name: available["metric"].get(name, 1) for name in _list_metrics(settings)}
    always = {name: used[name] for name in _ALWAYS_VERSIONED if name in used}
    return always | {name: version for name, version in used.items() if version > 1}


def _list_metrics(settings: Values) -> list[str]:
    return [name for name, metric in METRICS.items() if metric.needs_training == ("recipe" in settings)]


def is_current(spec: Spec) -> bool:
    """Return whether the installed code has the component versions that `spec` was planned with."""
    return select_versions(spec["settings"]) == spec["versions"]


def compute_run_id(settings: Values, data_id: str, sources: dict[str, str]) -> str:
    """Hash the settings without their file paths: `data_id` and `sources` identify the files' contents."""
    hashed = drop_legacy_values(canonicalize_views(settings) | {"init": None})  # `sources` identifies the weights
    hashed.pop("data", None)  # generated data has no path
    for key in _PATH_KEYS:
        if hashed.get(key.name) is None or key.is_path(hashed[key.name]):
            hashed.pop(key.name, None)
    return compute_digest([hashed, data_id, sources, select_versions(settings)])


def compute_evaluation_id(problem_id: str, method: Method, plugin_sources: dict[str, str] | None = None) -> str:
    """Hash `method` with `problem_id`, which identifies the measurements and the images, and with its plugins."""
    inputs = [problem_id, method["name"], method.get("run"), method.get("only"), PROTOCOL_VERSION]
    inputs += filter(None, [BASELINE_VERSIONS.get(method["name"])])
    return compute_digest([*inputs, plugin_sources] if plugin_sources else inputs)


def check_versions(spec: Spec) -> None:
    if conflicts := describe_version_conflicts([spec, {**spec, "versions": select_versions(spec["settings"])}]):
        raise InputError(
            f"run {spec['id']} was planned with another version of {conflicts}, and jobs/ has no copy of that code. "
            "Plan the grid again; finished tables stay, under a name that `plan` prints"
        )


def describe_version_conflicts(specs: Iterable[Spec]) -> str:
    """Name the components, files and datasets of which `specs` use several versions, or return ""."""
    first_versions: dict[object, object] = {}
    conflicts: dict[str, None] = {}
    for spec in specs:
        for name, scope, version in _iter_versioned_inputs(spec):
            if first_versions.setdefault((name, scope), version) != version:
                conflicts[name] = None
    return " and ".join(conflicts)


def _iter_versioned_inputs(spec: Spec) -> Iterator[tuple[str, object, object]]:
    """Yield (name, scope, version) for each input. The scope is the settings under which its version must be unique."""
    settings, versions, sources = spec["settings"], spec["versions"], spec["sources"]
    for path, content_hash in spec.get("reads", {}).items():
        yield path, None, content_hash
    for key in (*_REGISTRIES, *_VERSIONED_CHOICES, "mask", "coils"):
        if settings.get(key):
            scope: object = tuple(extract_arguments(key, settings).items())
            if key == "mask":
                scope = settings["matrix"], settings["centred"], settings["size"]
            elif key == "matrix" and is_plugin(settings[key]):
                shape = tuple(settings[name] for name in ("size", "width", "colour", "phase"))
                scope = scope, shape, spec.get("built_at", settings["rate"])
            yield f"the {settings[key]} {key}", scope, (versions.get(key, 1), sources.get(key))
    if settings.get("init"):
        yield f"the weights of init = {settings['init']}", None, sources["init"]
    if plugins := [settings[key] for key in ("algorithm", "projector") if is_plugin(settings.get(key, ""))]:
        scope = tuple(item for item in settings.items() if item[0] != "seed" and item[1] is not None)
        yield (
            f"ablator's training of {' with '.join(plugins)}",
            (scope, *map(sources.get, ("algorithm", "projector"))),
            sources.get("revisions"),
        )
    if "baseline" in sources:
        yield f"the baseline {spec['method']['name']}", None, sources["baseline"]
    for name in _list_metrics(settings):
        yield f"the metric {name}", None, versions.get(name, 1)
    yield f"the data ({settings['data']})", tuple(settings[key] for key in DATA_KEYS), spec["data_id"]

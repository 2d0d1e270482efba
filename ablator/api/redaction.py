"""Remove private details from the records of an export, and restore the local paths of known inputs on import."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import count
from pathlib import PurePosixPath
from typing import Any, TypeVar

from ablator.schema.formats import Json
from ablator.schema.records import Spec
from core.config.keys import KEYS, get_parent_key, is_argument_key

# An allowlist, so that a new field is private by default. `error` is replaced: a traceback can hold anything.
PUBLIC_ATTEMPT_FIELDS = (
    "started_at",
    "ended_at",
    "batch",
    "device",
    "versions",
    "revision",
    "from_update",
    "eager_because",
)
REDACTED_ERROR = "failed; an export omits the message"
_MESSAGE_FIELDS = ("note", "eager_because")
_EXTERNAL_PATH = re.compile(r"(/|~|\.\.(/|$))")
_MESSAGE_DIRECTORIES = re.compile(r"(?<![\w.:/)\]])(~\w*|\.\.)?/([^/\s'\"]+( [^/\s'\",;:]+)*/)+")
_ARRAY_SUFFIX = re.compile(r"\.\w+#")

T = TypeVar("T")


def redact_records(records: list[Json]) -> list[Json]:
    """Return `records` without directories outside the workspace, host names, job ids and error messages."""
    hosts = {attempt.get("host") for record in records for attempt in record.get("attempts", ())} - {None, ""}
    records = [r | {"attempts": list(map(_redact_attempt, r["attempts"]))} if "attempts" in r else r for r in records]
    shorten_paths = _build_replacer(_choose_public_names({value for _, value in find_setting_strings(records)}))
    remove_hosts = _build_replacer(dict.fromkeys(hosts, "a host"))

    def redact_string(field: str, text: str) -> str:
        text = shorten_paths(text)  # labels and test names can quote a path too
        return remove_hosts(_MESSAGE_DIRECTORIES.sub("", text)) if field in _MESSAGE_FIELDS else text

    return _map_strings(records, redact_string)


def restore_local_paths(content: T, imported_specs: Iterable[Spec], local_specs: Iterable[Spec]) -> T:
    """Give each imported path the local path of the same name and content, so that their cells are comparable."""
    local_paths = defaultdict(set)
    for identity, path in (item for spec in local_specs for item in _identify_inputs(spec)):
        local_paths[identity].add(path)
    paths = {
        (identity[0], path): min(local_paths[identity])
        for spec in imported_specs
        for identity, path in _identify_inputs(spec)
        if local_paths[identity] and path not in local_paths[identity]
    }
    return _map_strings(content, lambda field, text: paths.get((field, text), text)) if paths else content


def _identify_inputs(spec: Spec) -> Iterator[tuple[tuple[str, str, str], str]]:
    """Yield ((key, content hash, file name), path) for each setting that names a frozen input."""
    hashes = spec["sources"] | {"data": spec["data_id"]}
    for key, value in spec["settings"].items():
        if isinstance(value, str) and (digest := hashes.get(get_parent_key(key))):
            yield (key, digest, _get_file_name(value)), value


def _redact_attempt(attempt: Json) -> Json:
    public = {field: attempt[field] for field in PUBLIC_ATTEMPT_FIELDS if field in attempt}
    return public | {"error": REDACTED_ERROR} if attempt.get("error") else public


def find_setting_strings(node: Any, field: str = "") -> Iterator[tuple[str, str]]:
    """Yield (key, value) for each string value of a grid key in stored JSON, and for each path in a spec's `reads`."""
    if isinstance(node, dict):
        yield from ((field, path) for path in node if field == "reads")
        for key, value in node.items():
            yield from find_setting_strings(value, key)
    elif isinstance(node, list):
        for item in node:
            yield from find_setting_strings(item, field)
    elif isinstance(node, str) and (field in KEYS or is_argument_key(field)) and not KEYS[field].is_regex:
        yield field, node


@cache
def _get_file_name(path: str) -> str:
    """Return the last component, and with it the file of an HDF5 path such as "matrix.h5#group/A"."""
    parts = PurePosixPath(path).parts
    return "/".join(parts[next((i for i, part in enumerate(parts) if _ARRAY_SUFFIX.search(part)), -1) :])


def _choose_public_names(values: set[str]) -> dict[str, str]:
    """Map each path outside the workspace to its file name. Equal names stay distinct as "2/name", "3/name", …"""
    names: dict[str, str] = {}
    for path in sorted(value for value in values if _EXTERNAL_PATH.match(value) and "/" in value.rstrip("/")):
        candidates = (f"{index}/{_get_file_name(path)}".removeprefix("1/") for index in count(1))
        names[path] = next(name for name in candidates if name not in values and name not in names.values())
    return names


def _build_replacer(replacements: dict[str, str]) -> Callable[[str], str]:
    """Return a function that replaces each key of `replacements` where it is not part of a longer name."""
    if not replacements:
        return lambda text: text
    alternatives = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w./-])({alternatives})(?![\w-])")
    return cache(lambda text: pattern.sub(lambda match: replacements[match[0]], text))


def _map_strings(node: Any, transform: Callable[[str, str], str], field: str = "") -> Any:
    """Apply `transform(field, text)` to each string and dictionary key. `field` is the key that holds a value."""
    if isinstance(node, dict):
        return {transform("", key): _map_strings(value, transform, key) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(_map_strings(item, transform, field) for item in node)
    return transform(field, node) if type(node) is str else node

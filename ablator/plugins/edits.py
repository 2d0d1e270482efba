"""Detect that a plugin, or a data file that it reads, was edited after a study was planned with it."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from ablator.plugins.packages import hash_file
from ablator.plugins.source_discovery import PluginSource, analyze_plugin
from ablator.schema.records import Spec
from ablator.schema.studies import PENDING_ID_PREFIX, StudyDefinition, iter_cells, list_task_ids
from ablator.storage.atomic_files import get_file_stamp, read_json, write_json
from ablator.storage.workspace import Workspace
from core.config.registry import is_plugin
from core.utils.errors import InputError

ORIGINS_FILE = ".origins.json"  # in a directory of frozen plugins


class _Origin(TypedDict):
    directory: str  # relative to the workspace if it is inside
    code_hash: str
    files: dict[str, tuple[str | None, str]]  # the stamp and the hash of each data file


def record_origins(
    workspace: Workspace, frozen_directory: Path, plugins: Sequence[tuple[PluginSource, dict[str, str]]]
) -> None:
    """Record where each plugin came from. `plugins` pairs each source with the hashes of its dependencies."""
    origins = {}
    for source, hashes in plugins:
        directory, is_inside = source.directory, source.directory.is_relative_to(workspace.root)
        stamps = {name: get_file_stamp(directory / name) for name in hashes}  # None for a package
        origins[source.plugin] = _Origin(
            directory=str(directory.relative_to(workspace.root) if is_inside else directory),
            code_hash=source.code_hash,
            files={name: (stamp, hashes[name]) for name, stamp in stamps.items() if stamp},
        )
    write_json(frozen_directory / ORIGINS_FILE, origins, durable=False)


def list_edit_warnings(
    workspace: Workspace, study: StudyDefinition, get_specs: Callable[[list[str]], list[Spec]]
) -> list[str]:
    """Return a line for each plugin of `study` whose files no longer compute what they did when it was planned."""
    candidates = {task_id for task_id in _iter_plugin_task_ids(study) if not task_id.startswith(PENDING_ID_PREFIX)}
    task_ids = sorted(candidates and candidates.intersection(list_task_ids(study)))  # later rounds have no specs yet
    names = {spec["classes"] for spec in get_specs(task_ids) if "classes" in spec} if task_ids else set()
    records = (read_json(workspace.get_source_path(name) / ORIGINS_FILE) or {} for name in sorted(names))
    origins = {plugin: origin for record in records for plugin, origin in record.items()}
    return [
        f"{plugin} was edited after study {study['name']} was planned ({', '.join(changed)}), "
        "so its results predate the edit. `ablator run GRID` computes the new ones"
        for plugin, origin in sorted(origins.items())
        if (changed := _list_changes(plugin, workspace.root / origin["directory"], origin))
    ]


def _iter_plugin_task_ids(study: StudyDefinition) -> Iterator[str]:
    """Yield enough task ids to cover every plugin of the study."""
    for cell in iter_cells(study["tables"] + study["figures"]):
        if any(isinstance(value, str) and is_plugin(value) for value in cell["settings"].values()):
            yield from [*cell.get("trials", ()), *cell["ids"][:1]]
        yield from (task_id for name, task_id in cell.get("baselines", {}).items() if is_plugin(name))
    for test in study.get("tests", ()):
        yield from test["ids"].values() if is_plugin(test["changes"].get("matrix", "")) else ()
    for metric in study.get("metrics", {}).values():
        yield from metric["ids"].values()


def _list_changes(plugin: str, directory: Path, origin: _Origin) -> list[str]:
    if not directory.is_dir():  # the workspace has been copied to another machine
        return []
    try:
        changed = [] if analyze_plugin(plugin, [directory]).code_hash == origin["code_hash"] else ["its code changed"]
    except InputError:
        changed = ["its code is missing or invalid"]
    for name, (stamp, content_hash) in origin["files"].items():
        current_stamp = get_file_stamp(directory / name)
        if current_stamp != stamp and not (current_stamp and hash_file(directory / name) == content_hash):
            changed.append(f"{name} changed")
    return changed

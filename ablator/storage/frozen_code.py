"""Frozen copies of ablator's source. Jobs run on them, so a study can finish after an edit or an upgrade."""

import json
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from ablator.schema.hashing import compute_digest
from ablator.schema.records import Spec
from ablator.schema.task_ids import Versions, get_current_versions, is_current, select_versions
from ablator.storage.atomic_files import read_json, write_files
from ablator.storage.workspace import Workspace

VERSIONS_FILE = "versions.json"  # written last, so its presence shows that the copy is complete


def read_current_code() -> tuple[str, dict[str, bytes]]:
    """Return the revision of the installed `ablator` and `core` packages, and their sources by relative path."""
    root = Path(__file__).parents[2]
    paths = (path for package in ("ablator", "core") for path in (root / package).rglob("*.py"))
    sources = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
    source_hash = compute_digest({path: code.hex() for path, code in sources.items()})
    return f"{version('unrolled-ablator')}+{source_hash}", sources


def freeze_code(workspace: Workspace) -> str:
    """Copy both packages into the workspace's cache, and return the copy's revision."""
    revision, sources = read_current_code()
    versions = json.dumps(get_current_versions()).encode()
    write_files(workspace.get_code_directory(revision), sources | {VERSIONS_FILE: versions})
    return revision


class FrozenCode:
    """An index of a workspace's frozen copies, read on first use."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def find_revision(self, spec: Spec) -> str | None:
        """Return the newest revision that has the component versions which `spec` was planned with."""
        for revision, versions in self._versions_by_revision.items():
            if select_versions(spec["settings"], versions) == spec["versions"]:
                return revision
        if is_current(spec):
            return None
        return max((name for name, recipe in self._unversioned_revisions if recipe == _get_recipe(spec)), default=None)

    @cached_property
    def _versions_by_revision(self) -> dict[str, Versions]:
        paths = self.workspace.get_code_directory("").glob(f"*/{VERSIONS_FILE}")
        newest_first = sorted(paths, key=lambda path: -path.stat().st_mtime)
        return {path.parent.name: versions for path in newest_first if (versions := read_json(path))}

    @cached_property
    def _unversioned_revisions(self) -> list[tuple[str, object]]:
        """Copies from before 0.4.0 lack VERSIONS_FILE, so their recipe version is inferred from their tasks."""
        pairs = []
        for directory in map(self.workspace.get_run, self.workspace.scan_task_ids()):
            if (spec := directory.read_spec()) and not is_current(spec):
                names = [attempt.get("revision") for attempt in directory.read_attempts()]
                if (assignment := directory.read_assignment()) and assignment["batch"]:
                    names.append(self.workspace.get_submission(assignment["batch"]).read_record().get("revision"))
                pairs += [(name, _get_recipe(spec)) for name in names if name]
        unversioned = (pair for pair in pairs if pair[0] not in self._versions_by_revision)
        return [(name, recipe) for name, recipe in unversioned if self.workspace.get_code_directory(name).is_dir()]


def _get_recipe(spec: Spec) -> object:
    """Return the recipe's name and version: before 0.4.0, no other component had changed its version."""
    return spec["settings"].get("recipe"), spec["versions"].get("recipe")

"""Assigns tasks to a submission, which is one `ablator run` or one SLURM job array."""

import re
import secrets
import subprocess
import time

from ablator.execution.protocol import Slot, build_worker_command
from ablator.schema.records import Assignment, Spec, SubmissionRecord
from ablator.schema.task_ids import check_versions, is_current
from ablator.storage.atomic_files import write_json
from ablator.storage.directories import SubmissionDirectory
from ablator.storage.frozen_code import FrozenCode
from ablator.storage.workspace import Workspace, require_cached_input
from core.config.keys import drop_legacy_values, select_problem_values
from core.utils.errors import InputError


def name_submission(workspace: Workspace) -> SubmissionDirectory:
    return workspace.get_submission(f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}")


def create_submission(submission: SubmissionDirectory, record: SubmissionRecord) -> None:
    submission.path.mkdir(parents=True)
    write_json(submission.record_file, record)


def assign_task(workspace: Workspace, spec: Spec, assignment: Assignment, code: FrozenCode) -> None:
    """Write `assignment`, with the frozen revision that an outdated `spec` needs. Call under the workspace's lock."""
    (directory := workspace.get_run(spec["id"])).create(spec)
    if not is_current(spec) and (revision := code.find_revision(spec)):
        assignment["revision"] = revision
    if directory.read_result():
        assignment["for_weights"] = True
    write_json(directory.assignment_file, assignment)


def prepare_specs(workspace: Workspace, specs: list[Spec]) -> list[Spec]:
    """Check that the code and inputs of `specs` exist. Sort them by problem, so that a worker sets each up once."""
    code = FrozenCode(workspace)
    checked_revisions = set()
    for spec in (spec for spec in specs if not is_current(spec)):
        if not (revision := code.find_revision(spec)):
            check_versions(spec)
        elif revision not in checked_revisions:
            _check_worker_starts(workspace, revision, spec["id"])
            checked_revisions.add(revision)
    for path in workspace.list_input_paths(specs):
        require_cached_input(path)
    return sorted(specs, key=_get_setup_key)


def _check_worker_starts(workspace: Workspace, revision: str, task_id: str) -> None:
    """Start a worker of frozen code without tasks. It may import a package that this release does not depend on."""
    command, directory = build_worker_command(workspace.db, Slot("cpu", 1, 0)), workspace.get_code_directory(revision)
    worker = subprocess.run(command, cwd=directory, input="", capture_output=True, errors="backslashreplace")
    if worker.returncode:
        error = worker.stderr.strip().rpartition("\n")[2] or f"exit status {worker.returncode}"
        if missing := re.search(r"No module named '(.+)'", error):
            # For a namespace package, only the import statement has the full name.
            names = re.findall(rf"(?:from|import) ({re.escape(missing[1])}\b\S*)", worker.stderr)
            error = f"install the package that provides {(names or [missing[1]])[-1]}"
        raise InputError(f"run {task_id} needs the frozen code {revision}, which cannot start: {error}")


def _get_setup_key(spec: Spec) -> list[str]:
    problem = drop_legacy_values(select_problem_values(spec["settings"]))
    return [spec["kind"], *map(str, [problem, spec["settings"].get("blocks"), spec["sources"].get("images")])]

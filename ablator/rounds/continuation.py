"""Store a study's next round, and send it to SLURM if the study was submitted. Call under the workspace's lock.

A job does this as it ends, and so does every command that syncs the database, whichever comes first.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablator.execution.slurm.option_precedence import override_options
from ablator.execution.task_states import TaskStateObserver
from ablator.rounds.resolution import ResultReader, resolve_rounds
from ablator.schema.formats import extract_timings
from ablator.schema.records import (
    FINISHED,
    IN_FLIGHT,
    Result,
    SlurmFlags,
    Spec,
    State,
    TaskState,
    get_prerequisite_run,
)
from ablator.schema.studies import StudyDefinition, list_task_ids
from ablator.storage.atomic_files import read_json, write_json
from ablator.storage.workspace import Workspace
from core.utils.errors import InputError

if TYPE_CHECKING:
    from ablator.execution.slurm.submit import Submission
    from ablator.schema.cost_estimates import TimingModel

JOB_ENTRY_POINT = "ablator.rounds.job:run_job_and_continue"

log = logging.getLogger("ablator")


def advance_study(workspace: Workspace, name: str, read_results: ResultReader) -> bool:
    """Rewrite the study's file if the finished results add tasks or make a choice. Return whether it changed."""
    if not (content := workspace.read_study(workspace.get_study_file(name))):
        return False
    study, specs = content
    if (resolved := resolve_rounds(study, read_results)) == study:
        return False
    if set(list_task_ids(resolved)) - {spec["id"] for spec in specs}:
        log.warning("study %s lacks the tasks of its next round; plan its grid again", name)
        return False
    workspace.write_study(resolved, specs)
    return True


def record_submission(workspace: Workspace, name: str, flags: SlurmFlags) -> None:
    """Record that the later rounds of the study are to be submitted with `flags`."""
    write_json(workspace.get_continuation_file(name), {"study": name, "flags": flags, **_identify_submitter(workspace)})


def _identify_submitter(workspace: Workspace) -> dict[str, object]:
    return {"root": str(workspace.root.resolve()), "user": os.getuid()}


def _read_own_records(workspace: Workspace) -> dict[Path, Any]:
    """Return what `record_submission` wrote. A copy of the workspace, or another user who reads it, must not submit."""
    records = {path: read_json(path) for path in workspace.list_continuation_files()}
    return {path: r for path, r in records.items() if r and r.items() >= _identify_submitter(workspace).items()}


def _read_result_files(workspace: Workspace, task_ids: Sequence[str]) -> list[Result]:
    return list(filter(None, (workspace.get_run(task_id).read_result() for task_id in task_ids)))


def advance_submitted_studies(workspace: Workspace) -> None:
    """Call `advance_study` with the result files, since a job has no access to the database."""
    for record in _read_own_records(workspace).values():
        advance_study(workspace, record["study"], partial(_read_result_files, workspace))


def submit_due_tasks(workspace: Workspace) -> bool:
    """Submit the unassigned tasks of every study that `record_submission` named. Return whether any were due."""
    records = _read_own_records(workspace).items()
    return sum(_submit_round(workspace, path, record["study"], record["flags"]) for path, record in records) > 0


def _submit_round(workspace: Workspace, record_file: Path, name: str, flags: SlurmFlags) -> bool:
    if not (content := workspace.read_study(workspace.get_study_file(name))):
        record_file.unlink()
        return False
    study, task_ids = content[0], list_task_ids(content[0])
    unfinished = {i: directory for i in task_ids if not (directory := workspace.get_run(i)).result_file.exists()}
    if not (due_ids := {task_id for task_id, directory in unfinished.items() if not directory.read_assignment()}):
        if not study.get("has_rounds_left"):
            record_file.unlink()
        return False

    from ablator.schema.cost_estimates import TimingModel  # slow to import

    observer = TaskStateObserver(workspace, list(unfinished.values()))
    states = {task_id: observer.observe(d, TaskState(State.PLANNED)) for task_id, d in unfinished.items()}
    cancelled = (unfinished[task_id] for task_id, task in states.items() if task.state == State.CANCELLED)
    if any("ended" in (directory.read_assignment() or ()) for directory in cancelled):  # by scancel
        record_file.unlink()
        return False
    results = _read_result_files(workspace, [task_id for task_id in task_ids if task_id not in unfinished])
    states |= {result["spec"]["id"]: TaskState(result["state"]) for result in results}
    fields = (r["scores"] | {"spec": r["spec"], "state": r["state"], "note": r["note"]} for r in results)
    timings = extract_timings(fields) + workspace.read_timings()
    try:
        specs = [spec for spec in content[1] if spec["id"] in due_ids]
        submission = submit_study_tasks(workspace, study, specs, states, flags, TimingModel(timings))
        if submission.jobs:
            log.info("Submitted the next round of study %s (SLURM id %s)", name, ", ".join(submission.slurm_ids))
    except (InputError, OSError) as error:
        log.warning("The next round of study %s was not submitted, and `ablator submit` sends it: %s", name, error)
    return True


def submit_study_tasks(
    workspace: Workspace, study: StudyDefinition, specs: list[Spec], states: Mapping[str, TaskState],
    flags: SlurmFlags, timings: "TimingModel", dry_run: bool = False,
) -> "Submission":  # fmt: skip
    """Submit those of `specs` whose prerequisite run is finished, in SLURM or among them.

    `states` covers the tasks of `study`, and `flags` override its `[slurm]` section.
    """
    from ablator.execution.slurm.submit import Submission, submit_specs  # these are slow to import
    from ablator.execution.submissions import prepare_specs
    from ablator.schema.slurm_options import SlurmOptions
    from ablator.schema.validation import validate_section

    options = validate_section(SlurmOptions, override_options(study["slurm"], flags), "submit")
    jobs = {task_id: task.job_id for task_id, task in states.items() if task.state in IN_FLIGHT and task.job_id}
    finished_ids = (task_id for task_id, task in states.items() if task.state in FINISHED)
    available = {None, *jobs, *finished_ids, *(spec["id"] for spec in specs)}
    if not (specs := [spec for spec in prepare_specs(workspace, specs) if get_prerequisite_run(spec) in available]):
        return Submission()
    awaited = [jobs[run_id] for run_id in map(get_prerequisite_run, specs) if run_id in jobs]
    in_flight = list(jobs.values())
    return submit_specs(workspace, specs, options, flags, timings, in_flight, awaited, dry_run, JOB_ENTRY_POINT)

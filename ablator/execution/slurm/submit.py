"""Packs tasks into jobs, and submits those as job arrays."""

import os
import shutil
from collections import Counter
from dataclasses import dataclass, replace

from ablator.execution.slurm.orphaned_jobs import cancel_orphaned_jobs
from ablator.execution.slurm.resources import DEFAULT_MINUTES, resolve_options
from ablator.execution.slurm.sbatch import JobArray, JobRejectedError
from ablator.execution.slurm.scheduler import Scheduler, SchedulerUnreachableError, list_array_ids
from ablator.execution.submissions import assign_task, create_submission, name_submission
from ablator.schema.cost_estimates import TimingModel, estimate_demand
from ablator.schema.records import Kind, SlurmFlags, Spec, SubmissionRecord, get_prerequisite_run
from ablator.schema.slurm_options import SlurmOptions
from ablator.storage.atomic_files import write_json
from ablator.storage.frozen_code import FrozenCode, freeze_code
from ablator.storage.workspace import Workspace
from core.utils.errors import InputError

TARGET_JOB_SECONDS = 600  # long enough to amortize start-up and queueing, short enough to spread over the cluster


@dataclass(frozen=True)
class Submission:
    """What was submitted or, in a dry run, would be."""

    runs: int = 0
    evaluations: int = 0
    jobs: int = 0
    slurm_ids: tuple[str, ...] = ()
    left_planned: int = 0  # number of tasks that a quota did not admit
    rejection: str | None = None
    script: str | None = None  # only in a dry run


def submit_specs(
    workspace: Workspace, specs: list[Spec], options: SlurmOptions, flags: SlurmFlags, timings: TimingModel,
    in_flight: list[str], awaited: list[str], dry_run: bool, entry_point: str,
) -> Submission:  # fmt: skip
    """Submit `specs`, and store `flags` for `retry`. Call under the workspace's lock.

    `in_flight` holds the ids of the study's earlier jobs. Evaluations of runs get arrays of their own, which start
    once the other arrays and the `awaited` jobs have ended.
    Each job calls `entry_point` with the arguments of `run_job`.
    """
    timed_runs = workspace.find_timed_runs()
    requested, options = options, resolve_options(options, estimate_demand(specs, timed_runs))
    # Store what came from environment variables, so that `retry` gets the same from another shell.
    flags = flags | {k: v for k in ("cluster", "partition") if (v := getattr(options, k)) != getattr(requested, k)}
    independent = pack_jobs([spec for spec in specs if not get_prerequisite_run(spec)], options, timings)
    jobs = independent + pack_jobs([spec for spec in specs if get_prerequisite_run(spec)], options, timings)
    # SLURM applies max_jobs per array, so with that limit each array waits for the earlier ones.
    after = list_array_ids(in_flight) if options.max_jobs else []
    max_size = Scheduler(options.cluster).query_max_array_size()
    if dry_run:
        job_count = min(len(independent or jobs), max_size)
        script = JobArray(workspace, name_submission(workspace), "CODE", options, job_count, after).render_script()
        return replace(_summarize_jobs(jobs), script=script)

    cancel_orphaned_jobs(workspace)
    record = SubmissionRecord(revision=freeze_code(workspace), root=str(workspace.root), flags=flags)
    array_ids: list[str] = []
    sent_count, rejection = 0, None
    while sent_count < len(jobs) and max_size:
        array_jobs = (independent if sent_count < len(independent) else jobs)[sent_count : sent_count + max_size]
        if sent_count == len(independent):
            after = list_array_ids([*after, *array_ids, *awaited])
        try:
            array_ids.append(_submit_array(workspace, array_jobs, options, record, after, timed_runs, entry_point))
            sent_count += len(array_jobs)
            after = array_ids[-1:] if options.max_jobs else after
        except JobRejectedError as error:
            # A quota rejects the whole array, so retry with half of it.
            rejection, max_size = str(error), len(array_jobs) // 2 if error.is_quota else 0
        except SchedulerUnreachableError as error:
            if not sent_count:
                raise
            rejection, max_size = str(error), 0
    if not sent_count:
        raise InputError(f"{rejection}\nNothing was submitted, and the runs stay planned")
    left_count = sum(map(len, jobs[sent_count:]))
    summary = replace(_summarize_jobs(jobs[:sent_count]), slurm_ids=tuple(array_ids))
    return replace(summary, left_planned=left_count, rejection=rejection) if left_count else summary


def pack_jobs(specs: list[Spec], options: SlurmOptions, timings: TimingModel) -> list[list[Spec]]:
    """Group consecutive `specs` into jobs of about TARGET_JOB_SECONDS per device, with at least one spec per GPU."""
    if size := options.runs_per_job:
        return [specs[start : start + size] for start in range(0, len(specs), size)]
    device_count = (options.cpus if options.device == "cpu" else options.gpus) or 1  # as set by `resolve_options`
    max_seconds = device_count * min(TARGET_JOB_SECONDS, (options.time or DEFAULT_MINUTES) * 60 / 2)
    jobs: list[list[Spec]] = []
    job_seconds = 0.0
    for spec in specs:
        seconds = timings.predict_seconds_on_kind(spec, options.device or "cuda")
        if not jobs or (job_seconds + seconds > max_seconds and len(jobs[-1]) >= (options.gpus or 1)):
            jobs.append([])
            job_seconds = 0
        jobs[-1].append(spec)
        job_seconds += seconds
    return jobs


def _summarize_jobs(jobs: list[list[Spec]]) -> Submission:
    kind_counts = Counter(spec["kind"] for job in jobs for spec in job)
    return Submission(kind_counts[Kind.TRAIN], kind_counts[Kind.EVALUATE], len(jobs))


def _submit_array(
    workspace: Workspace, jobs: list[list[Spec]], options: SlurmOptions, record: SubmissionRecord, after: list[str],
    timed_runs: set[str], entry_point: str,
) -> str:  # fmt: skip
    """Assign the tasks of `jobs` to a new submission, submit it as one array, and return the array's id."""
    submission, code = name_submission(workspace), FrozenCode(workspace)
    array = JobArray(workspace, submission, record["revision"], options, len(jobs), after)
    record = record | {"tasks": len(jobs), "job_name": array.name, "cluster": options.cluster, "user": os.getuid()}
    create_submission(submission, record)
    submission.unconfirmed_marker.touch()
    for job_index, job in enumerate(jobs):
        for spec in job:
            assign_task(workspace, spec, {"batch": submission.name, "task": job_index}, code)
    arguments = [([spec["id"] for spec in job], options.device, estimate_demand(job, timed_runs)) for job in jobs]
    try:
        array_id = array.submit(entry_point, arguments)
    except JobRejectedError:
        for spec in (spec for job in jobs for spec in job):
            workspace.get_run(spec["id"]).assignment_file.unlink()
        shutil.rmtree(submission.path)
        submission.unconfirmed_marker.unlink()
        raise
    write_json(submission.record_file, record | {"array_id": array_id})
    submission.unconfirmed_marker.unlink()
    return array_id

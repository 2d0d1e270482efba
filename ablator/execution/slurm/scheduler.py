"""Queries SLURM. A failed query raises SchedulerUnreachableError, so it is never mistaken for an ended job."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

from ablator.schema.records import SubmissionRecord
from core.utils.errors import InputError

TIMEOUT_SECONDS = 20
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 4, 60  # between squeue calls under `rate_limit`
# Any other state, including those that newer SLURM releases may add, counts as active.
TERMINAL_STATES = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
}  # fmt: skip
# A user's default filters, such as SQUEUE_PARTITION, would hide jobs.
_FILTER_VARIABLE_PREFIXES = ("SQUEUE_", "SCANCEL_", "SINFO_", "SACCT_", "SCONTROL_", "SLURM_CLUSTERS")

QueryCache = dict[object, tuple[str, float, float]]  # query: output, monotonic time, lifetime in seconds
_query_cache: ContextVar[QueryCache | None] = ContextVar("query_cache", default=None)


class SchedulerUnreachableError(InputError):
    pass


class Job(NamedTuple):
    state: str
    reason: str = ""
    script: str = ""


class NodeType(NamedTuple):
    time_limit: str
    cpu_count: int
    megabytes: int


def require_slurm() -> None:
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError("sbatch or srun is not on PATH, so SLURM is unavailable. To train here, use `ablator run`")


@contextmanager
def rate_limit(cache: QueryCache) -> Iterator[None]:
    """Serve `query_jobs` from `cache` inside the block, and refresh it with exponential backoff."""
    token = _query_cache.set(cache)
    try:
        yield
    finally:
        _query_cache.reset(token)


class Scheduler(NamedTuple):
    cluster: str | None = None  # None for the local cluster
    user: int | None = None  # the uid whose jobs are queried

    @classmethod
    def from_record(cls, record: SubmissionRecord) -> "Scheduler":
        return cls(record.get("cluster"), record.get("user"))

    def run_command(self, program: str, *arguments: str) -> str:
        command = [program, *([f"--clusters={self.cluster}"] if self.cluster else []), *arguments]
        env = {name: value for name, value in os.environ.items() if not name.startswith(_FILTER_VARIABLE_PREFIXES)}
        try:
            process = subprocess.run(
                command, capture_output=True, errors="backslashreplace", timeout=TIMEOUT_SECONDS, env=env
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SchedulerUnreachableError(f"SLURM did not answer: {error}") from None
        if process.returncode:
            raise SchedulerUnreachableError(f"SLURM did not answer: {' '.join(process.stderr.split())}")
        return process.stdout

    def query_jobs(self, names: Iterable[str]) -> dict[str, Job]:
        """Return the jobs with these `names` by id, one per array element, including recently ended ones."""
        # The controller filters by a single user, which lightens its load. squeue filters by name on the client.
        user_filter = [] if self.user is None else [f"--user={self.user}"]
        query = "--noheader", "--array", "--all", "-t", "all", *user_filter, "-n", ",".join(sorted(names))
        if (cache := _query_cache.get()) is None:
            cache = {}
        output, queried_at, lifetime = cache.get((self, query), ("", 0.0, 0.0))
        if not lifetime or time.monotonic() > queried_at + lifetime:
            output = self.run_command("squeue", *query, "-o", "%i|%T|%r|%o")
            cache[self, query] = output, time.monotonic(), min(1.5 * lifetime, MAX_POLL_SECONDS) or MIN_POLL_SECONDS
        rows = re.findall(r"^(\d\S*?)\|(\w+)\|(.*?)\|(.*)$", output, re.MULTILINE)
        if not rows and self.user not in (None, os.getuid()) and "jobs" in self._query_config("PrivateData"):
            raise SchedulerUnreachableError(f"SLURM's PrivateData setting hides the jobs of user {self.user}")
        return {job_id: Job(*fields) for job_id, *fields in rows}

    def find_array_ids(self, submission_name: str, job_name: str) -> list[str]:
        """Find a submission's jobs without their id. A user's `job_name` is not unique, but the script's path is."""
        jobs = self.query_jobs([job_name]).items()
        return list_array_ids(job_id for job_id, job in jobs if submission_name in job_name + job.script)

    def query_accounting(self, names: Iterable[str], array_ids: Iterable[str]) -> dict[str, Job]:
        """Return sacct's records, if the site has any. They lag, so use them only to explain why a job has ended."""
        with suppress(SchedulerUnreachableError):
            query = "--name", ",".join(names), "-j", ",".join(array_ids)
            output = self.run_command("sacct", "-nXP", *query, "-o", "JobID,State")
            return {job_id: Job(state) for job_id, state in re.findall(r"^(\S+)\|(\w+)", output, re.MULTILINE)}
        return {}

    def _query_config(self, *names: str) -> str:
        config = self.run_command("scontrol", "show", "config")
        return "\n".join(line for line in config.splitlines() if line.startswith(names))

    def query_max_array_size(self) -> int:
        config = self._query_config("MaxArraySize", "SchedulerParameters")
        return max(1, min(map(int, re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)), default=1001))

    def query_node_types(self, partition: str | None) -> list[NodeType]:
        """Return the node types of `partition`, or of the default partition, which sinfo marks with "*"."""
        partition_filter = ["-p", partition] if partition else []
        output = self.run_command("sinfo", "--noheader", "--exact", "-o", "%P|%l|%c|%m", *partition_filter)
        rows = re.findall(r"^(\S+)\|(\S+)\|(\d+)\+?\|(\d+)", output, re.MULTILINE)
        return [NodeType(limit, int(cpus), int(mem)) for name, limit, cpus, mem in rows if partition or "*" in name]

    def is_preempting(self, job_id: str) -> bool:
        """Return True during a partition's GraceTime, when a preempted job is signalled but still RUNNING."""
        job = self.run_command("scontrol", "show", "job", job_id)
        return "JobState=RUNNING" in job and re.search(r"\bPreemptTime=\d", job) is not None


def list_array_ids(job_ids: Iterable[str]) -> list[str]:
    return sorted({job_id.partition("_")[0] for job_id in job_ids})

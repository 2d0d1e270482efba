"""Builds and submits one job array, working around the quirks of SLURM and of sites' sbatch wrappers."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import submitit

from ablator.execution.slurm.resources import count_requested_gpus
from ablator.execution.slurm.scheduler import Scheduler, SchedulerUnreachableError
from ablator.schema.slurm_options import SlurmOptions
from ablator.storage.atomic_files import write_json
from ablator.storage.directories import SubmissionDirectory
from ablator.storage.workspace import Workspace
from core.utils.errors import InputError, format_unknown_choice

SBATCH_TIMEOUT_SECONDS = 120
LOOKUP_RETRY_SECONDS = 3  # a busy controller may still act on a request that it never answered
SITE_DEFAULTS = ("account", "qos", "constraint", "reservation", "wckey")  # taken from SBATCH_* variables if unset
OMITTABLE_OPTIONS = (
    "cpus-per-task", "gpus-per-node", "mem", "nodes", "ntasks-per-node", "open-mode", "output", "requeue", "signal",
    "time",
)  # fmt: skip
# A user's option, and the default option that is omitted because it would conflict.
CONFLICTING_OPTIONS = {
    "ntasks": "ntasks_per_node", "cpus_per_gpu": "cpus_per_task", "no_requeue": "requeue", "mem_per_cpu": "mem",
    "mem_per_gpu": "mem",
}  # fmt: skip
# After a network error, in contrast, the job may have been accepted.
_REJECTION_PATTERN = "Batch job submission failed: (?!Socket|Zero Bytes|Unable to contact|.*[Cc]onnection)|unrecognized"


class JobRejectedError(InputError):
    @property
    def is_quota(self) -> bool:
        return "MaxSubmit" in str(self) or "job submit limit" in str(self)


def _validate_sbatch_options(sbatch: dict[str, Any], omitted: list[str]) -> None:
    for name in {name.replace("_", "-") for name in omitted}.difference(OMITTABLE_OPTIONS):
        raise InputError(format_unknown_choice("option to omit", name, OMITTABLE_OPTIONS))
    for name, value in sbatch.items():
        if name in ("array", "wrap"):
            reason = "ablator creates its own arrays and scripts"
        elif name in ("wait", "test_only"):
            reason = "sbatch must queue the job and return"
        elif name in ("nodes", "ntasks", "ntasks_per_node") and value not in ("1", "1-1"):
            reason = "a job is one task on one node, so the value must be 1"
        elif name == "signal" and not re.fullmatch(r"(SIG)?USR2(@\d+)?", str(value)):
            reason = "a job checkpoints and requeues on USR2, as in --signal=USR2@300"
        elif name == "job_name" and re.search(r"[,\s]", str(value)):
            reason = "jobs are looked up by name, which must have no comma or space"
        else:
            continue
        option = f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}"
        raise InputError(f"unsupported sbatch option {option}: {reason}")


class JobArray:
    """`job_count` jobs that run the frozen code `revision` once the arrays in `after` have ended."""

    def __init__(
        self, workspace: Workspace, submission: SubmissionDirectory, revision: str, options: SlurmOptions,
        job_count: int, after: list[str],
    ) -> None:  # fmt: skip
        if {"\\", "\n"} & set(str(submission.path)):
            raise InputError(f"SLURM cannot write logs under {workspace.root}, which has a backslash or a newline")
        self.submission, self.options, sbatch = submission, options, options.parse_sbatch_options()
        _validate_sbatch_options(sbatch, options.omit)
        self.omitted = {*options.omit, *filter(None, map(CONFLICTING_OPTIONS.get, sbatch))} - sbatch.keys()
        self.name = str(sbatch.get("job_name", submission.job_name))
        additional: dict[str, Any] = {
            "requeue": True,
            "output": f"{str(submission.path).replace('%', '%%')}/{'%a' if job_count > 1 else 0}.log",
            **sbatch,
            "clusters": options.cluster,
            # sbatch keeps only the last value of a repeated option.
            "gres": _join_values(options.gres, sbatch.get("gres")),
            "dependency": _join_values(sbatch.get("dependency"), after and ":".join(["afterany", *after])),
        }
        code_path = os.path.relpath(workspace.get_code_directory(revision), submission.path)
        self.executor = submitit.SlurmExecutor(submission.path.parent.name)  # only renders the script
        self.executor.update_parameters(
            **options.model_dump(include={"partition", "account", "qos", "constraint", "time"}),
            job_name=self.name,
            gpus_per_node=None if count_requested_gpus(options) else options.gpus or None,
            cpus_per_task=options.cpus,
            ntasks_per_node=1,
            mem=None if options.memory == "0" else options.memory,
            wckey=None,
            array_parallelism=options.max_jobs or job_count,
            stderr_to_stdout=True,
            use_srun=False,
            additional_parameters={name: value for name, value in additional.items() if value},
            setup=[
                f"cd {shlex.quote(str(workspace.root))} || exit",
                *options.setup,
                f"cd {shlex.quote(str(submission.path))} || exit",
                f'export PYTHONPATH={shlex.quote(code_path)}"${{PYTHONPATH:+:$PYTHONPATH}}"',
                "export SLURM_EXPORT_ENV=ALL",  # srun would otherwise inherit a site's --export=NONE
                "unset SLURM_CPUS_PER_GPU SLURM_CLUSTERS",
            ],
        )
        if job_count > 1:
            self.executor.parameters["map_count"] = job_count

    def render_script(self) -> str:
        # SLURM sends the time-limit warning only to srun steps. MaxMemPerCPU may raise the job's CPU count; srun from
        # 23.11.0 to 24.11.0 then aborts on the conflicting variables, unless the count is on its command line.
        srun = 'srun --ntasks=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" --unbuffered'
        command = f"{srun} {shlex.quote(sys.executable)} -P -m ablator.execution.slurm"  # -P: no cwd on sys.path
        lines = self.executor._make_submission_file_text(command, "").splitlines(keepends=True)
        return "".join(line for line in lines if _parse_option_name(line) not in self.omitted)

    def submit(self, entry_point: str, arguments: Sequence[Sequence[object]]) -> str:
        """Submit the array and return its id. Job i calls `entry_point`, a "module:function", with `arguments[i]`."""
        write_json(self.submission.calls_file, [entry_point, arguments])
        self.submission.script_file.write_bytes(os.fsencode(self.render_script()))
        try:
            process = subprocess.run(
                ["sbatch", self.submission.script_file], cwd=self.submission.path, env=self._build_environment(),
                capture_output=True, errors="backslashreplace", timeout=SBATCH_TIMEOUT_SECONDS,
            )  # fmt: skip
        except subprocess.TimeoutExpired:
            return self._look_up_array_id(f"sbatch timed out after {SBATCH_TIMEOUT_SECONDS} s")
        status = process.returncode
        if not status and (match := re.search(r"^Submitted batch job (\d+)", process.stdout, re.MULTILINE)):
            return match[1]
        lines = (line.removeprefix("sbatch: ").removeprefix("error: ") for line in process.stderr.splitlines())
        output = "; ".join(filter(None, [*lines, process.stdout.strip()])) or f"sbatch exited with status {status}"
        if status and re.search(_REJECTION_PATTERN, output):
            raise self._build_rejection(output)
        return self._look_up_array_id(output)

    def _look_up_array_id(self, output: str) -> str:
        """Search the queue. A site's wrapper may print its own format, and a busy controller may not answer at all."""
        scheduler = Scheduler(self.options.cluster, os.getuid())
        for delay in (0, LOOKUP_RETRY_SECONDS):
            time.sleep(delay)
            try:
                if array_ids := scheduler.find_array_ids(self.submission.name, self.name):
                    return array_ids[0]
            except SchedulerUnreachableError as error:
                raise SchedulerUnreachableError(
                    f"it is unknown whether SLURM accepted the jobs ({output}), because {error}. "
                    "The runs stay planned; if the jobs do start, they train nothing"
                ) from None
        raise self._build_rejection(output)

    def _build_rejection(self, output: str) -> JobRejectedError:
        names = ", ".join(filter(None, map(_parse_option_name, self.render_script().splitlines()))).replace("_", "-")
        error = JobRejectedError(f"SLURM rejected the jobs: {output}")
        hint = f"\nThe options sent were {names}. --sbatch replaces or adds one, and --omit NAME leaves one out"
        return error if error.is_quota else JobRejectedError(f"{error}{hint}")

    def _build_environment(self) -> dict[str, str]:
        """Drop the variables of an enclosing job, and the SBATCH_* variables that would override the script."""
        sbatch = self.options.parse_sbatch_options()
        unset = [name for name in SITE_DEFAULTS if not (getattr(self.options, name, None) or name in sbatch)]
        kept_names = ["SLURM_CONF", "SLURM_CONF_SERVER", *(f"SBATCH_{name.upper()}" for name in unset)]
        kept = {name: os.environ[name] for name in kept_names if name in os.environ}
        with submitit.helpers.clean_env():
            return os.environ | kept


def _join_values(*values: Any) -> str:
    return ",".join(filter(None, values))


def _parse_option_name(line: str) -> str | None:
    return match[1].replace("-", "_") if (match := re.match(r"#SBATCH --([a-z-]+)", line)) else None

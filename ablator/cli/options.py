"""Arguments and options that several commands share."""

from collections.abc import Callable
from enum import StrEnum
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Argument, Option

DeviceType = StrEnum("DeviceType", ["cpu", "cuda"])
# A string, because Path would turn an empty --db, which selects the default, into ".".
DatabasePath = Annotated[
    str | None, Option(metavar="<path>", help="Database file, next to jobs/. Default: $ABLATOR_DB or results.db.")
]
StudyName = Annotated[str | None, Option("--study", help="Study name. Default: the study planned last.")]
Overrides = Annotated[list[str], Option("--set", metavar="KEY=VALUE", help="Override a grid key. Repeatable.")]
Tables = Annotated[list[int], Option("--table", help="Only this table. Repeatable.")]
Figures = Annotated[list[int], Option("--figure", help="Only this figure. Repeatable.")]
RunId = Annotated[str, Argument(help="Run id, or a unique prefix.")]
RunFilter = Annotated[str | None, Argument(help="Run id, or a unique prefix. Default: the whole study.")]
TableFilter = Annotated[int | None, Option(help="Only the runs of this table.")]
Device = Annotated[DeviceType | None, Option(help="Default: cuda if a GPU is available, or requested from SLURM.")]

SLURM_OPTIONS: dict[str, Any] = {  # the fields of `SlurmOptions`, in the order of the help text
    "cluster": Annotated[str | None, Option(help="SLURM cluster. Default: $SLURM_CLUSTERS, or the local cluster.")],
    "omit": Annotated[list[str], Option(help="Generated sbatch option to leave out, such as mem. Repeatable.")],
    "partition": Annotated[str | None, Option(help="SLURM partition.")],
    "account": Annotated[str | None, Option(help="SLURM account.")],
    "qos": Annotated[str | None, Option(help="SLURM quality of service.")],
    "constraint": Annotated[str | None, Option(help="Required node features, such as a100.")],
    "gpus": Annotated[int | None, Option(help="GPUs per job. Default: 1, or 0 with --device cpu.")],
    "gres": Annotated[str | None, Option(help="Generic resources instead of --gpus, such as gpu:a100:1.")],
    "cpus": Annotated[
        int | None, Option(help="CPUs per job. Default: 2 per GPU, 4 for small runs, or 1 without a GPU.")
    ],
    "memory": Annotated[
        str | None,
        Option("--memory", "--mem", help="Memory per job, such as 16G; 0 requests none. Default: estimated."),
    ],
    "time": Annotated[str | None, Option(help="Time limit, in minutes or HH:MM:SS. Longer runs resume automatically.")],
    "setup": Annotated[list[str], Option(help="Shell command to run at the start of each job. Repeatable.")],
    "sbatch": Annotated[list[str], Option(help="Extra sbatch option, as in --sbatch=--exclude=node7. Repeatable.")],
    "max_jobs": Annotated[int | None, Option(help="Maximum number of concurrent jobs.")],
    "runs_per_job": Annotated[int | None, Option(help="Default: as many as take about ten minutes.")],
    "device": Device,
}


def add_slurm_options(*, exclude: tuple[str, ...] = ()) -> Callable[[Any], Any]:
    """Declare a command's `**flags` as SLURM_OPTIONS, which the help lists before its keyword-only parameters."""

    def decorate(command: Any) -> Any:
        *own_parameters, _ = signature(command).parameters.values()
        names = (name for name in SLURM_OPTIONS if name not in exclude)
        added = [Parameter(n, Parameter.KEYWORD_ONLY, default=None, annotation=SLURM_OPTIONS[n]) for n in names]
        command.__signature__ = Signature(sorted(added + own_parameters, key=lambda parameter: parameter.kind))
        return command

    return decorate


def drop_unset_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, [])}

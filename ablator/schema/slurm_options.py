"""The `[slurm]` section of a grid, which the flags of `submit` override."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def parse_minutes(time: Any) -> Any:
    """Convert a SLURM time limit to minutes, rounded up because submitit needs an integer."""
    if not isinstance(time, str):
        return time
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time.strip())):
        raise ValueError(f"expected minutes, HH:MM:SS or D-HH:MM:SS, got {time!r}")
    fields = [int(field) for field in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    seconds = 86400 * int(match[1] or 0) + sum(field * unit for field, unit in zip(fields, units, strict=False))
    return -(-seconds // 60)


def _parse_memory(memory: Any) -> str:
    if str(memory).strip() == "0":
        return "0"
    if not (match := re.fullmatch(r"(\d+) ?([KMGT])i?B?", str(memory).strip(), re.IGNORECASE)):
        raise ValueError(f'expected an integer with a unit, such as "16G", or 0 to omit the request, got {memory!r}')
    return match[1] + match[2].upper()


def _wrap_in_list(lines: Any) -> Any:
    return [lines] if isinstance(lines, str) else lines


def _check_single_line(text: Any) -> Any:
    if re.search(r"[\r\n]", str(text)):
        raise ValueError(f"must be a single line, got {text!r}")
    return text


def _check_long_option(option: Any) -> Any:
    if not re.fullmatch(r"--[a-z][a-z-]*([= ].+)?", str(option)):
        raise ValueError(f'expected a long sbatch option, such as "--exclude=node7", got {option!r}')
    return option


def _normalize_option_name(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_").replace("memory", "mem")


Line = Annotated[str, BeforeValidator(_check_single_line)]
PositiveInt = Annotated[int, Field(ge=1)]
LongOption = Annotated[Line, BeforeValidator(_check_long_option)]


class SlurmOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    cluster: Line | None = None
    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    gpus: Annotated[int, Field(ge=0)] | None = None
    gres: Line | None = None
    cpus: PositiveInt | None = None
    memory: Annotated[str, BeforeValidator(_parse_memory)] | None = None
    time: Annotated[PositiveInt, BeforeValidator(parse_minutes)] | None = None
    setup: Annotated[list[str], BeforeValidator(_wrap_in_list)] = []
    sbatch: Annotated[list[LongOption], BeforeValidator(_wrap_in_list)] = []
    omit: Annotated[list[Annotated[str, AfterValidator(_normalize_option_name)]], BeforeValidator(_wrap_in_list)] = []
    max_jobs: PositiveInt | None = None
    runs_per_job: PositiveInt | None = None
    device: Literal["cpu", "cuda"] | None = None

    def parse_sbatch_options(self) -> dict[str, str | bool]:
        """Return `sbatch` as {name_with_underscores: value}. An option without a value maps to True."""
        matches = (re.fullmatch(r"--([a-z-]+)[= ]?(.*)", option) for option in self.sbatch)
        return {match[1].replace("-", "_"): match[2].strip().strip("\"'") or True for match in matches if match}

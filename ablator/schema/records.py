"""The typed records of a task. `formats` serializes them; TypedDict field names are stored, so they cannot change."""

import itertools
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, Literal, NamedTuple, NotRequired

from typing_extensions import TypedDict  # pydantic rejects typing.TypedDict before Python 3.12

Values = dict[str, Any]  # {grid key: value}, with the types that `core.config.keys` declares
Sweep = dict[str, list[Any]]  # {grid key: one or more values}
SlurmFlags = dict[str, Any]  # a subset of the fields of `SlurmOptions`
CurvePoint = dict[str, float]  # `step`, and each metric after that step
ExitReason = Literal["finished", "withdrawn", "stopped", "failed", "died"]


class State(StrEnum):
    PLANNED = "planned"
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    DIVERGED = "diverged"
    FAILED = "failed"
    CANCELLED = "cancelled"

    def __repr__(self) -> str:
        return repr(self.value)


FINISHED = (State.DONE, State.DIVERGED)
IN_FLIGHT = (State.QUEUED, State.RUNNING)
NETWORK = "network"  # the `Method` name of a trained run


class Kind(StrEnum):
    """A task is a run, which trains, or an evaluation, which does not."""

    TRAIN = "train"
    EVALUATE = "evaluate"


class Method(TypedDict):
    """The reconstruction method that an evaluation scores."""

    name: str  # NETWORK, or a baseline's name
    run: NotRequired[str]  # id of the run that trained the network
    only: NotRequired[int]  # index of the single image to reconstruct and save, for a figure
    metric: NotRequired[str]  # a "module:function" metric, whose value ends each row of the result's `images`
    flop: float  # estimated


class Spec(TypedDict):
    """The inputs that determine a task's result."""

    id: str
    kind: Kind
    settings: Values  # an evaluation has only the problem keys
    data_id: str
    sources: dict[str, str]  # content hashes of the user's matrix, mask, maps and classes, by grid key; and `images`
    versions: dict[str, int]  # by grid key, or by metric
    n_train: int
    n_val: int
    n_test: int
    test_id: NotRequired[str]  # `data_id` of the larger dataset whose validation and test patches it shares
    projector_passes: NotRequired[int]  # projector calls per step of a plugin algorithm, if its base class has several
    range: NotRequired[list[float]]  # the pixel values that are normalized to 0 and 1
    classes: NotRequired[str]  # name of the frozen directory of plugin modules
    reads: NotRequired[dict[str, str]]  # content hashes of the data files that plugins read, by path
    built_at: NotRequired[float]  # sampling rate passed to a plugin operator; `rate` is the measured one
    maps_shape: NotRequired[list[int]]  # shape of the coil maps, unless they are simulated
    test_slice_count: NotRequired[int]  # of measured scans, whose `n_test` counts volumes
    method: NotRequired[Method]
    cost: NotRequired[dict[str, Any]]  # the fields of the `NetworkCost` that `plan` counted on a network with plugins


class Scores(TypedDict, total=False):
    """A task's scalar results. Every other registered metric may also be a key."""

    psnr_db: float
    val_psnr_db: float
    linear_psnr_db: float
    linear_kind: Literal["mmse", "adjoint"]
    best_epoch: int
    train_seconds: float
    device: str
    trained_in: str
    device_kind: str
    weight: float | None  # a baseline's regularization weight


class Epoch(TypedDict, total=False):
    """One entry of the training history. Non-finite values are stored as None."""

    epoch: float  # fractional for a validation point within an epoch
    updates: int
    train_loss: float | None
    val_mse: float | None
    val_psnr_db: float | None
    seconds: float


class TestGroups(TypedDict):
    """Parallel lists with one entry per group of test subjects: its index, patch count and mean final PSNR."""

    numbers: list[int]
    sizes: list[int]
    psnr_db: list[float]
    plugin_metric: NotRequired[list[float]]  # the means of `Method.metric`


class Result(TypedDict):
    spec: Spec
    state: State
    note: str | None
    scores: Scores
    curve: list[CurvePoint]
    history: list[Epoch]
    test_groups: NotRequired[TestGroups]
    images: NotRequired[list[list[Any]]]  # an evaluation's [image name, *metric values] rows


class TaskState(NamedTuple):
    """The state of a task that has no result yet."""

    state: State
    note: str | None = None
    job_id: str | None = None


class TaskRow(Scores, total=False):
    """A task's row in the database."""

    run_id: str
    kind: Kind
    state: State
    note: str | None
    job_id: str | None
    seed: int
    data_id: str
    test_id: str
    low: float | None
    peak: float | None


class Attempt(TypedDict, total=False):
    """One execution of a task by a worker."""

    started_at: str
    ended_at: str
    batch: str  # submission name
    host: str
    device: str
    job_id: str | None
    versions: dict[str, str]
    revision: str
    from_update: int
    eager_because: str | None
    ended: ExitReason
    error: str
    handed_on: bool  # the error was not fatal: the task was moved to another GPU


class Progress(TypedDict):
    update: int
    total: int
    saved: int  # update count at the last checkpoint
    epoch: int
    epochs: int
    val_psnr_db: float | None
    seconds: float
    has_checkpoint: NotRequired[bool]
    pretraining_seconds: NotRequired[float]  # included in `seconds`


class Timing(TypedDict):
    spec: Spec
    device: str
    device_kind: str
    train_seconds: float


class JobOutcome(TypedDict):
    state: State
    cause: str
    attempts: int


class Assignment(TypedDict):
    """The submission that may execute a task. Commands write it, and workers of other submissions skip the task."""

    batch: str | None  # submission name
    task: NotRequired[int]  # index in the job array
    cancelled: NotRequired[bool]
    revision: NotRequired[str]  # frozen code to use, if the submission's has other component versions
    for_weights: NotRequired[bool]  # train only to restore the weights, and keep the existing result
    ended: NotRequired[JobOutcome]  # of a job that wrote no result; stored because SLURM purges its records


class SubmissionRecord(TypedDict, total=False):
    """One SLURM job array, or one `ablator run`."""

    revision: str
    device: str | None  # `device` and `wanted` (task ids) are for `ablator run`; the fields below, for a job array
    wanted: list[str]
    root: str
    flags: SlurmFlags
    tasks: int
    array_id: str
    job_name: str
    cluster: str | None
    user: int


class CheckResult(NamedTuple):
    """One line of `ablator check`. `remedy` is set if and only if the check failed."""

    subject: str
    detail: str
    remedy: str | None = None


def estimate_remaining_seconds(progress: Progress | None) -> float | None:
    if not progress or not progress["update"]:
        return None
    seconds_per_update = (progress["seconds"] - progress.get("pretraining_seconds", 0)) / progress["update"]
    return seconds_per_update * (progress["total"] - progress["update"])


def has_fatal_error(attempt: Attempt) -> bool:
    return bool(attempt.get("error")) and not attempt.get("handed_on")


def get_prerequisite_run(spec: Spec) -> str | None:
    """Return the id of the run that must finish before this task can start, if any."""
    return spec["method"].get("run") if "method" in spec else None


def expand_sweep(sweep: Sweep) -> list[Values]:
    """Return the Cartesian product of the keys' values."""
    return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]


def get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")

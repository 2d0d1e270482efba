"""Everything that the database holds about one task, as `ablator show` prints it and the HTML page displays it.

These records are not stored. Their field names are the public keys of `ablator show --json`.
"""

from typing import Any, TypedDict

from ablator.schema.records import Attempt, CurvePoint, Epoch, Kind, Method, Values


class SeedScore(TypedDict):
    seed: int
    run_id: str
    state: str  # of the task that computes `value`: the run, or its evaluation under the cell's test
    value: float | None


class CellScores(TypedDict):
    """One metric of a cell's runs on one test set: the mean that a report shows, and each seed's value."""

    metric: str
    test: str | None  # None for the runs' own test patches, and for a metric that uses no test set
    mean: float | None
    half_width: float | None  # of the 95% interval
    seeds: list[SeedScore]


class CellRecord(CellScores):
    study: str
    location: str  # such as "Table 7" or "Figure 2"
    label: str


class TestRecord(TypedDict):
    """A run's evaluation under one `[[test]]`."""

    name: str
    evaluation_id: str
    state: str
    sample_count: int
    has_whole_images: bool  # if False, the samples are the run's test patches
    scores: dict[str, float]
    curve: list[CurvePoint]
    images: list[dict[str, Any]]  # `image` (its name) and each metric; empty for a test on patches
    revisions: list[str]


class DataRecord(TypedDict):
    data_id: str  # content hash of the patches
    test_id: str
    n_train: int
    n_val: int
    n_test: int
    range: list[float] | None  # the pixel values that are normalized to 0 and 1
    sources: dict[str, str]  # content hashes of the user's files and classes, by grid key


class CodeRecord(TypedDict):
    revisions: list[str]  # "RELEASE+SOURCE_HASH" of each attempt that started the task, without duplicates
    components: dict[str, int]  # versions, by grid key or metric
    libraries: dict[str, str]  # versions in the last attempt that recorded them


class RunRecord(TypedDict):
    run_id: str
    kind: Kind
    state: str
    note: str | None
    method: Method | None  # what an evaluation scores
    settings: Values
    scores: dict[str, float]  # a run's are on its own test patches, at `best_epoch`
    best_epoch: int | None
    linear_kind: str | None
    curve: list[CurvePoint]
    history: list[Epoch]
    tests: list[TestRecord]
    data: DataRecord
    device: str | None
    trained_in: str | None
    code: CodeRecord
    attempts: list[Attempt]
    cells: list[CellRecord]

"""The definition of a planned study: its tables, figures, tests and claims, and the ids of their tasks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from ablator.schema.records import Kind, SlurmFlags, Sweep, Values
from core.config.registry import METRICS
from core.utils.errors import InputError

Axis = Literal["panel", "row", "column"]
Label = list[str]  # one entry per header row
TUNED = "tuned"  # stands for the value of a key that `[tune]` chooses
PENDING_ID_PREFIX = "tuning:"  # until its candidate is chosen, a cell has ids with this prefix, which name no task


class Candidate(TypedDict):
    """One combination of the values in `[tune]`, for one cell. Without `[tune]`, a cell has at most one candidate."""

    values: Values
    fields: dict[str, Any]  # the cell's fields if this is chosen: `ids` for every possible seed, and what else differs
    trial: NotRequired[str]  # id of the run whose validation PSNR ranks it
    short_trial: NotRequired[str]  # id of the shortened run that can prune it


class Cell(TypedDict):
    panel: Label
    row: Label
    column: Label
    settings: Values  # without the seed
    seeds: list[int]
    ids: list[str]  # one task id per seed
    n_test: int | None
    test: NotRequired[str]  # name of the test whose scores the cell shows
    tested_on: NotRequired[str]  # hash of the problem under that test
    baselines: NotRequired[dict[str, str]]  # {baseline name: evaluation id}
    picture: NotRequired[str]  # id of the evaluation that saves the first seed's reconstruction
    tuned: NotRequired[list[str]]  # the keys whose values in `settings` depend on the choice of `[tune]`
    candidates: NotRequired[list[Candidate]]  # `ablator.rounds` derives the other fields from these and the results
    trials: NotRequired[list[str]]  # ids of the candidates' trials that are due or finished
    adds_seeds: NotRequired[bool]  # whether `seeds` grows within the study's `seed_range`
    image: NotRequired[int]  # `image` and `metric` restrict an in-memory copy of a cell, and are never stored
    metric: NotRequired[str]


class ReferenceValue(TypedDict):
    where: dict[str, str]  # formatted values of the problem keys, and "test", that select its cells
    image: str | None  # None for the mean over the test set
    metric: str
    score: float


class Reference(TypedDict):
    """A published method whose scores a table cites. They are never compared with measured ones."""

    table: int
    label: str
    citation: str
    values: list[ReferenceValue]


class Layout(TypedDict):
    """A table or a figure, with every cell resolved. A figure's rows are its lines."""

    kind: str
    number: int
    title: str
    metric: str
    declared: bool
    cells: list[Cell]
    more_metrics: NotRequired[list[str]]  # a table's metrics after the first
    images_along: NotRequired[Axis]  # the axis along which a table lists individual images
    references: NotRequired[list[Reference]]
    cost: NotRequired[str]  # the cost metric that a figure plots `metric` against
    image_name: NotRequired[str]  # the image that an "images" figure shows
    zoom: NotRequired[list[int]]  # left, top and size of that figure's inset, in pixels


class TestDefinition(TypedDict):
    """One combination of the values of a `[[test]]` section."""

    name: str
    group: str  # the section's name
    changes: Values
    data: str | None
    images: list[str]  # names of its whole images; empty for a test on patches
    stamp: str  # hash of what it computes
    ids: dict[str, str]  # {run id: evaluation id}


class PluginMetric(TypedDict):
    """A "module:function" metric. Each of its values comes from an evaluation of its own."""

    lower_is_better: bool | None  # None if the function declares no direction, and `plan` could infer none
    source: str  # hash of its code and files
    ids: dict[str, str]  # {id of a run, or of a test's or a baseline's evaluation: id of the metric's evaluation}


class Claim(TypedDict):
    name: str
    text: str
    tables: list[int]
    where: Sweep
    this: list[Sweep]
    that: Sweep
    expect: Literal["better", "worse", "equal"]
    margin: float
    tests: NotRequired[list[str]]
    metric: NotRequired[str]  # "psnr_db" if absent


class SeedRange(TypedDict):
    """The least and the most seeds of a cell. Seeds count from 0."""

    min: int
    max: int


class StudyDefinition(TypedDict):
    name: str
    title: str
    planned_at: str
    overrides: Sweep
    slurm: SlurmFlags
    tables: list[Layout]
    figures: list[Layout]
    claims: list[Claim]
    dropped: list[str]  # tasks that were queued or running when a new plan removed them from the study
    tests: NotRequired[list[TestDefinition]]
    metrics: NotRequired[dict[str, PluginMetric]]  # by "module:function"
    labels: NotRequired[dict[str, dict[str, str]]]  # display names, by key and formatted value
    seed_range: NotRequired[SeedRange]  # if given, seeds are added in rounds to the cells of open claims
    has_rounds_left: NotRequired[bool]  # whether results may still add tasks


def get_design_settings(cell: Cell) -> Values:
    """Return the cell's settings with TUNED for each tuned value, so that cells pair whatever was chosen for each."""
    settings = cell["settings"] | dict.fromkeys(cell["tuned"], TUNED) if "tuned" in cell else cell["settings"]
    return settings | {"updates": None} if settings.get("flop_budget") else settings  # the budget determines them


def is_lower_better(study: StudyDefinition, metric: str) -> bool | None:
    """Return the direction of `metric`, which is None for a plugin whose direction is unknown."""
    plugins = study.get("metrics", {})
    return plugins[metric]["lower_is_better"] if metric in plugins else METRICS[metric].lower_is_better


def is_being_tuned(cell: Cell) -> bool:
    """Return True if the cell's candidate is not chosen yet. Its `settings` are then those of the first candidate."""
    return any(run_id.startswith(PENDING_ID_PREFIX) for run_id in cell["ids"][:1])


def get_task_kind(layout: Layout) -> Kind:
    return Kind.TRAIN if METRICS[layout["metric"]].needs_training else Kind.EVALUATE


def shows_inference_time(layout: Layout) -> bool:
    return "inference_ms" in (layout["metric"], layout.get("cost"), *layout.get("more_metrics", ()))


def list_timed_run_ids(study: StudyDefinition) -> list[str]:
    """Return the runs of the tables and figures that show `inference_ms`, and of all tables if a claim compares it."""
    timed = list(filter(shows_inference_time, study["tables"] + study["figures"]))
    is_claimed = any(claim.get("metric") == "inference_ms" for claim in study["claims"])
    return list_layout_ids(timed + study["tables"] if is_claimed else timed)


def iter_cells(layouts: Sequence[Layout], kind: Kind | None = None) -> Iterator[Cell]:
    return (cell for layout in layouts if kind is None or get_task_kind(layout) == kind for cell in layout["cells"])


def list_layout_ids(layouts: Sequence[Layout], kind: Kind | None = None, with_trials: bool = True) -> list[str]:
    """Return the distinct task ids in the cells of `layouts`, optionally only those of one `kind`."""
    task_ids: list[str] = []
    for cell in iter_cells(layouts, kind):
        task_ids += cell.get("trials", ()) if with_trials else ()
        task_ids += () if is_being_tuned(cell) else cell["ids"]
    return list(dict.fromkeys(task_ids))


def list_run_ids(study: StudyDefinition, with_trials: bool = True) -> list[str]:
    return list_layout_ids(study["tables"] + study["figures"], Kind.TRAIN, with_trials)


def list_task_ids(study: StudyDefinition, kind: Kind | None = None) -> list[str]:
    if kind == Kind.TRAIN:
        return list_run_ids(study)
    layouts, shown_ids = study["tables"] + study["figures"], list_run_ids(study, with_trials=False)
    auxiliary_ids = [task_id for cell in iter_cells(layouts) for task_id in list_auxiliary_ids(cell)]
    evaluation_ids = list_evaluation_ids(study, [*shown_ids, *auxiliary_ids])
    return list(dict.fromkeys([*list_layout_ids(layouts, kind), *evaluation_ids, *auxiliary_ids]))


def list_evaluation_ids(study: StudyDefinition, task_ids: list[str]) -> list[str]:
    """Return the evaluations that score `task_ids` under each `[[test]]`, and by each plugin metric."""
    test_ids = [test["ids"][i] for test in study.get("tests", ()) for i in task_ids if i in test["ids"]]
    metric_ids = (metric["ids"].get(i) for metric in study.get("metrics", {}).values() for i in task_ids + test_ids)
    return [*test_ids, *filter(None, metric_ids)]


def expand_candidates(cell: Cell) -> list[Cell]:
    """Return `cell` as it would be with each of its candidates chosen, with every possible run and trial."""
    variants: list[Any] = []
    for candidate in cell.get("candidates", ()):
        trials = filter(None, (candidate.get("short_trial"), candidate.get("trial")))
        settings = cell["settings"] | candidate["fields"]["settings"]
        variants.append(cell | candidate["fields"] | {"settings": settings, "trials": list(trials)})
    return variants or [cell]


def list_possible_task_ids(study: StudyDefinition) -> list[str]:
    """Return the ids of the tasks that any outcome of the study's rounds could need."""
    return list_task_ids(map_cells(study, expand_candidates))


def map_cells(study: StudyDefinition, transform: Callable[[Cell], list[Cell]]) -> StudyDefinition:
    """Return a copy of `study` in which each cell is replaced by the cells that `transform` returns for it."""

    def map_layout(layout: Layout) -> Layout:
        return {**layout, "cells": [mapped for cell in layout["cells"] for mapped in transform(cell)]}

    tables, figures = list(map(map_layout, study["tables"])), list(map(map_layout, study["figures"]))
    return {**study, "tables": tables, "figures": figures}


def list_auxiliary_ids(cell: Cell) -> list[str]:
    """Return the ids of the evaluations for the cell's baselines and saved reconstruction."""
    task_ids = [*cell["baselines"].values(), cell.get("picture")] if "baselines" in cell else []
    return [task_id for task_id in task_ids if task_id and not task_id.startswith(PENDING_ID_PREFIX)]


def list_scored_ids(cell: Cell, tests: Mapping[str, TestDefinition]) -> list[str]:
    """Return, for each seed, the id of the task whose scores the cell shows."""
    if "test" not in cell or is_being_tuned(cell):
        return cell["ids"]
    return [tests[cell["test"]]["ids"][run_id] for run_id in cell["ids"]]


def index_tests(study: StudyDefinition) -> dict[str, TestDefinition]:
    return {test["name"]: test for test in study.get("tests", ())}


def find_conflicting_tests(a: StudyDefinition, b: StudyDefinition) -> list[str]:
    """Return the test names that both studies use, but for different computations."""
    tests_a, tests_b = index_tests(a), index_tests(b)
    return [name for name in tests_a if name in tests_b and tests_a[name]["stamp"] != tests_b[name]["stamp"]]


def have_conflicting_seed_ranges(a: StudyDefinition, b: StudyDefinition) -> bool:
    return "seed_range" in a and "seed_range" in b and a["seed_range"] != b["seed_range"]


def select_layouts(layouts: list[Layout], numbers: Sequence[int], kind: str) -> list[Layout]:
    by_number = {layout["number"]: layout for layout in layouts}
    for number in set(numbers) - by_number.keys():
        raise InputError(f"the study has no {kind} {number}; it has: {', '.join(map(str, by_number)) or 'none'}")
    return [by_number[number] for number in numbers]


def filter_study(study: StudyDefinition, tables: Sequence[int], figures: Sequence[int] = ()) -> StudyDefinition:
    """Keep only the tables and figures with the given numbers, or everything if no number is given."""
    if not (tables or figures):
        return study
    selected = select_layouts(study["tables"], tables, "table"), select_layouts(study["figures"], figures, "figure")
    return {**study, "tables": selected[0], "figures": selected[1]}


def merge_studies(other: StudyDefinition, study: StudyDefinition) -> StudyDefinition:
    """Return `study` plus the tables, figures and tests that only `other` has."""
    tables, figures = _deduplicate(other["tables"] + study["tables"]), _deduplicate(other["figures"] + study["figures"])
    tests = index_tests(other)
    for name, test in index_tests(study).items():
        tests[name] = {**test, "ids": tests.get(name, test)["ids"] | test["ids"]}
    merged: StudyDefinition = {**study, "tables": tables, "figures": figures}
    if metrics := dict(other.get("metrics", {})) | study.get("metrics", {}):
        for name, metric in other.get("metrics", {}).items():
            if metric["source"] != metrics[name]["source"]:
                raise InputError(f"{name} has changed, and study {study['name']} has other tables; plan the whole grid")
            metrics[name] = {**metric, "ids": metric["ids"] | metrics[name]["ids"]}
        merged["metrics"] = metrics
    if "seed_range" in other:
        merged.setdefault("seed_range", other["seed_range"])
    if other.get("has_rounds_left"):
        merged["has_rounds_left"] = True
    return {**merged, "tests": list(tests.values())} if tests else merged


def _deduplicate(layouts: list[Layout]) -> list[Layout]:
    """Keep the last layout of each number, and sort by number."""
    by_number = {layout["number"]: layout for layout in layouts}
    return [by_number[number] for number in sorted(by_number)]

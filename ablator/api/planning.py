"""Planning: validate a grid, expand it, freeze its inputs and record the study."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from ablator.api.database import get_possible_specs, open_read_only, open_synced
from ablator.planning.declarations import Grid
from ablator.planning.grid_file import parse_grid, read_grid
from ablator.planning.inputs import InputResolver
from ablator.planning.plan_summary import PlanSummary, summarize_plan, update_contact_sheet
from ablator.planning.sections import FileSection
from ablator.planning.study_builder import build_study
from ablator.planning.values import parse_sweep, to_toml_types
from ablator.plugins.subprocess_rpc import SubprocessClient
from ablator.rounds.bounds import bound_run_ids
from ablator.rounds.resolution import resolve_rounds
from ablator.schema import cost_estimates, studies
from ablator.schema.records import FINISHED, IN_FLIGHT, Kind, Spec, State, Sweep, Timing, Values
from ablator.schema.studies import StudyDefinition, list_run_ids, list_task_ids
from ablator.schema.task_ids import describe_version_conflicts
from ablator.storage.database.connection import is_ablator_database
from ablator.storage.database.store import Store
from ablator.storage.frozen_code import freeze_code
from ablator.storage.lease import Lease
from ablator.storage.workspace import Workspace
from core.utils.errors import InputError

GridSource = str | PathLike[str] | Mapping[str, Any]
SpecsById = dict[str, Spec]


@dataclass(frozen=True)
class PlanChanges:
    """Differences from the previous plan of the same study."""

    added: int
    dropped: int
    other_version: str  # names the inputs whose version differs for the dropped runs
    dropped_overrides: Sweep
    new_overrides: Sweep
    kept_as: str | None  # the name under which the previous plan is archived, if the new one loses finished cells


@dataclass(frozen=True)
class Plan:
    """A planned study. The cost estimates cover only its unfinished runs.

    With `[tune]` or a range of seeds, `counts` covers the rounds so far, `flop` and `seconds` are the least that the
    study can cost, and `max_flop` and `max_seconds` the most.
    """

    definition: StudyDefinition = field(repr=False)
    counts: dict[State, int]
    changes: PlanChanges | None
    flop: float
    peak_bytes: int
    disk_bytes: int
    seconds: dict[str, float]  # by device, for each device that has been timed
    evaluations: dict[State, int]
    summary: PlanSummary
    run_count_range: tuple[int, int]  # finished runs included
    max_flop: float
    max_seconds: dict[str, float]


def plan_study(
    workspace: Workspace,
    source: GridSource,
    values: Values,
    tables: Sequence[int] = (),
    figures: Sequence[int] = (),
    dry_run: bool = False,
) -> Plan:
    """Plan `source` with `values` as overrides. Selected `tables` and `figures` extend the study; none replaces it."""
    overrides = parse_sweep(to_toml_types(values), Path.cwd(), "--set")
    grid = _load_grid(source).apply_overrides(overrides)
    workspace.check_owns_jobs()
    has_database = is_ablator_database(workspace.db)
    with SubprocessClient() as client:
        inputs = InputResolver(grid, workspace, client, dry_run)
        study, specs = build_study(grid, inputs, overrides, tables, figures)
        summary, timings = summarize_plan(inputs), workspace.read_timings()
        if dry_run and not has_database:
            return _build_plan(resolve_rounds(study, lambda _: (), restart=True), specs, summary, None, {}, timings)
        if specs_to_draw := [spec for spec in specs.values() if "method" not in spec and not dry_run]:
            summary = summary._replace(contact_sheet=workspace.get_contact_sheet_file(study["name"]))
        with open_read_only(workspace) if dry_run else open_synced(workspace, create=True) as store:
            states, changes = store.get_states(), None
            previous = store.find_study(study["name"])
            previous_specs = get_possible_specs(workspace, store, previous) if previous else {}
            if previous and (tables or figures):
                study, specs = _extend_study(previous, previous_specs, study, specs)
            study = resolve_rounds(study, store.get_results, restart=True)
            if previous:
                task_ids, previous_ids = set(list_task_ids(study)), list_task_ids(previous) + previous["dropped"]
                dropped_ids = (id_ for id_ in dict.fromkeys(previous_ids) if id_ not in task_ids)
                study["dropped"] = [id_ for id_ in dropped_ids if states.get(id_) in IN_FLIGHT]
                changes = _compare_plans(store, previous, study, specs)
            is_finished = all(states.get(run_id) in FINISHED for run_id in list_run_ids(study))
            timings = [] if is_finished else store.get_timings() + timings
            plan = _build_plan(study, specs, summary, changes, states, timings)
            if not dry_run:
                freeze_code(workspace)
                if previous and changes and changes.kept_as and not store.find_study(changes.kept_as):
                    archived: StudyDefinition = {**previous, "name": changes.kept_as, "dropped": []}
                    workspace.write_study(archived, list(previous_specs.values()))
                if specs.keys() - previous_specs.keys():  # only `submit` sends new runs to SLURM
                    workspace.get_continuation_file(study["name"]).unlink(missing_ok=True)
                workspace.write_study(study, list(specs.values()))
        if summary.contact_sheet:
            update_contact_sheet(workspace.db, summary.contact_sheet, specs_to_draw, client)
    return plan


def reserve_grid(workspace: Workspace, source: GridSource) -> Lease:
    """Return a lease under which `remove` refuses the study that `source` plans."""
    return workspace.reserve_study(_load_grid(source).name)


def _load_grid(source: GridSource) -> Grid:
    """Read a grid file, or parse a dict with the same structure, whose grid keys may also be at the top level."""
    content = to_toml_types(source)
    if not isinstance(source, Mapping):
        return read_grid(content)
    if "grid" not in content:
        content["grid"] = {key: content.pop(key) for key in list(content) if key not in FileSection.model_fields}
    return parse_grid(content, "grid", "the grid", Path())


def _extend_study(
    previous: StudyDefinition, previous_specs: SpecsById, study: StudyDefinition, specs: SpecsById
) -> tuple[StudyDefinition, SpecsById]:
    """Merge a partial plan with the previous one. Return the merged study and the specs of all its tasks."""
    name = study["name"]
    if conflicts := studies.find_conflicting_tests(previous, study):
        raise InputError(f"test {conflicts[0]} has changed, and study {name} has other tables; plan the whole grid")
    if studies.have_conflicting_seed_ranges(previous, study):
        raise InputError(f"seed's min or max has changed, and study {name} has other tables; plan the whole grid")
    merged = studies.merge_studies(previous, study)
    kept_ids = (task_id for task_id in studies.list_possible_task_ids(merged) if task_id not in specs)
    kept_specs = list(filter(None, map(previous_specs.get, kept_ids)))
    if changed_inputs := describe_version_conflicts([*specs.values(), *kept_specs]):
        raise InputError(
            f"the other tables of study {name} use another version of {changed_inputs}; "
            "plan the whole grid, or give it a new `name`"
        )
    return merged, specs | {spec["id"]: spec for spec in kept_specs}


def _build_plan(
    study: StudyDefinition,
    specs: SpecsById,
    summary: PlanSummary,
    changes: PlanChanges | None,
    states: dict[str, State],
    timings: list[Timing],
) -> Plan:
    run_ids, model = list_run_ids(study), cost_estimates.TimingModel(timings)
    counts = Counter(states.get(run_id, State.PLANNED) for run_id in run_ids)

    def list_pending(ids: list[str]) -> list[Spec]:
        return [specs[run_id] for run_id in ids if states.get(run_id) not in FINISHED]

    def sum_flop(ids: list[str]) -> float:
        return sum(map(cost_estimates.estimate_flop, list_pending(ids)))

    def sum_seconds(ids: list[str]) -> dict[str, float]:
        evaluation_ids = [*studies.list_evaluation_ids(study, ids), *list_task_ids(study, Kind.EVALUATE)]
        tasks = list_pending([task_id for task_id in dict.fromkeys([*ids, *evaluation_ids]) if task_id in specs])
        return {device: model.predict_total_seconds(tasks, device) for device in model.devices}

    least_ids, most_ids = bound_run_ids(study, lambda run_id: sum_flop([run_id]))
    pending = list_pending(most_ids)
    peak_bytes = [cost_estimates.estimate_peak_bytes(spec) + cost_estimates.WORKER_BYTES for spec in pending]
    return Plan(
        definition=study,
        counts={state: counts[state] for state in State},
        changes=changes,
        flop=sum_flop(least_ids),
        peak_bytes=max(peak_bytes, default=0),
        disk_bytes=sum(map(cost_estimates.estimate_disk_bytes, pending)),
        seconds=sum_seconds(least_ids),
        evaluations=Counter(states.get(task_id, State.PLANNED) for task_id in list_task_ids(study, Kind.EVALUATE)),
        summary=summary,
        run_count_range=(len(least_ids), len(most_ids)),
        max_flop=sum_flop(most_ids),
        max_seconds=sum_seconds(most_ids),
    )


def _compare_plans(store: Store, previous: StudyDefinition, study: StudyDefinition, specs: SpecsById) -> PlanChanges:
    old_ids, new_ids = set(list_run_ids(previous)), set(list_run_ids(study))
    old_overrides, new_overrides = previous["overrides"], study["overrides"]
    dropped_specs = store.get_specs(list(old_ids - new_ids))
    return PlanChanges(
        added=len(new_ids - old_ids),
        dropped=len(old_ids - new_ids),
        other_version=describe_version_conflicts([*dropped_specs, *specs.values()]) if dropped_specs else "",
        dropped_overrides={key: values for key, values in old_overrides.items() if values != new_overrides.get(key)},
        new_overrides={key: values for key, values in new_overrides.items() if values != old_overrides.get(key)},
        kept_as=_choose_archive_name(store, previous, study),
    )


def _choose_archive_name(store: Store, previous: StudyDefinition, study: StudyDefinition) -> str | None:
    """Return NAME.1, NAME.2, ... for archiving `previous`, or None if `study` keeps all its finished cells."""
    states, previous_entries = store.get_states(), _collect_layout_entries(previous)
    if not any(states.get(task_id) in FINISHED for *_, task_id in previous_entries - _collect_layout_entries(study)):
        return None
    for number in itertools.count(1):
        archived = store.find_study(name := f"{study['name']}.{number}")
        if archived is None or _collect_layout_entries(archived) == previous_entries:
            break
    return name


def _collect_layout_entries(study: StudyDefinition) -> set[tuple[str, int, str]]:
    """Return (layout kind, layout number, task id) for every task that a table or figure shows."""
    tests, metrics = studies.index_tests(study), study.get("metrics", {})
    return {
        (layout["kind"], layout["number"], task_id)
        for layout in study["tables"] + study["figures"]
        for cell in layout["cells"]
        for scored_id in (*studies.list_scored_ids(cell, tests), *studies.list_auxiliary_ids(cell))
        for task_id in (
            scored_id,
            *(metrics[name]["ids"].get(scored_id) for name in _list_metrics(layout) if name in metrics),
        )
        if task_id
    }


def _list_metrics(layout: studies.Layout) -> list[str]:
    return [layout["metric"], *layout.get("more_metrics", ())]

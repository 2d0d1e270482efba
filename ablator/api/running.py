"""Running, submitting and retrying tasks, locally or through SLURM."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ablator.api.database import open_for_reading, open_synced, sync_database
from ablator.api.notebook import LiveDisplay
from ablator.api.selection import TaskSelection
from ablator.execution.local import LocalActivity, ProgressCallback, run_locally
from ablator.execution.slurm import scheduler
from ablator.execution.slurm.option_precedence import override_options
from ablator.execution.submissions import prepare_specs
from ablator.rounds.continuation import record_submission, submit_study_tasks
from ablator.rounds.resolution import resolve_rounds
from ablator.schema.cost_estimates import TimingModel
from ablator.schema.records import CheckResult, Kind, SlurmFlags, Spec, State, TaskState, get_prerequisite_run
from ablator.schema.slurm_options import SlurmOptions
from ablator.schema.studies import StudyDefinition, filter_study, list_possible_task_ids, list_task_ids
from ablator.schema.task_ids import is_current
from ablator.schema.validation import validate_section
from ablator.storage.atomic_files import is_intact, write_json
from ablator.storage.database.store import Store
from ablator.storage.frozen_code import freeze_code
from ablator.storage.workspace import Workspace
from core.utils.errors import InputError

if TYPE_CHECKING:
    from ablator.execution.slurm.submit import Submission


class Retried(NamedTuple):
    """If `submission` and `activity` are both None, the tasks had never started and are only planned again."""

    ids: list[str]
    submission: "Submission | None" = None
    activity: LocalActivity | None = None


def run_study(
    workspace: Workspace, study: StudyDefinition, tables: Sequence[int], figures: Sequence[int], device: str | None,
    watch: ProgressCallback | None,
) -> StudyDefinition:  # fmt: skip
    """Run the planned tasks of `tables` and `figures` through all rounds, and return that part of the study.

    After a signal, save checkpoints and raise KeyboardInterrupt.
    """
    validate_section(SlurmOptions, {"device": device}, "run")
    offered_ids: set[str] = set()
    with workspace.reserve_study(study["name"]):
        while True:
            with open_synced(workspace) as store:
                study = resolve_rounds(study, store.get_results) if study.get("has_rounds_left") else study
                task_ids = _filter_planned(store, list_task_ids(selected := filter_study(study, tables, figures)))
                specs = prepare_specs(workspace, store.get_specs(task_ids))
            if offered_ids.issuperset(task_ids):
                return selected
            offered_ids.update(task_ids)
            _run_in_dependency_order(workspace, specs, device, watch)
            if not study.get("has_rounds_left"):
                return selected


def _filter_planned(store: Store, task_ids: list[str]) -> list[str]:
    states = store.get_states()
    return [task_id for task_id in task_ids if states.get(task_id) == State.PLANNED]


def _run_in_dependency_order(
    workspace: Workspace, specs: list[Spec], device: str | None, watch: ProgressCallback | None
) -> LocalActivity | None:
    """Run the independent tasks, then the evaluations whose run has finished. The others stay planned."""

    def run_stage(stage_specs: list[Spec]) -> LocalActivity | None:
        if not stage_specs:
            return None
        with LiveDisplay() as display:
            activity = run_locally(workspace, stage_specs, device, watch or display.show_activity)
        try:
            sync_database(workspace)
        except OSError as error:
            message = f"the results are safe in jobs/, but not yet in the database ({error}); run `ablator sync`"
            raise OSError(message) from None
        if activity.was_interrupted:
            raise KeyboardInterrupt
        return activity

    first_activity = run_stage([spec for spec in specs if not get_prerequisite_run(spec)])
    ready = [spec for spec in specs if (run := get_prerequisite_run(spec)) and workspace.get_run(run).is_finished()]
    return run_stage(ready) or first_activity


def submit_tasks(
    workspace: Workspace, name: str | None, flags: SlurmFlags, only: list[str] | None = None, dry_run: bool = False
) -> "Submission":
    """Submit the study's planned tasks, or the unassigned ones among `only`. `flags` override its `[slurm]` section."""
    scheduler.require_slurm()
    with open_synced(workspace) as store:
        study = store.get_study(name)
        if only is None:
            task_ids = _filter_planned(store, list_task_ids(study))
        else:
            task_ids = [task_id for task_id in only if workspace.get_run(task_id).read_assignment() is None]
        specs = store.get_specs(task_ids)
        rows = store.get_task_rows({*list_task_ids(study), *filter(None, map(get_prerequisite_run, specs))})
        states = {task_id: TaskState(row["state"], row["note"], row["job_id"]) for task_id, row in rows.items()}
        timings = TimingModel(store.get_timings() + workspace.read_timings())
        submission = submit_study_tasks(workspace, study, specs, states, flags, timings, dry_run)
        if study.get("has_rounds_left") and not dry_run:
            _restore_result_files(workspace, store, list_possible_task_ids(study))  # jobs read only these
            record_submission(workspace, study["name"], flags)
        return submission


def _restore_result_files(workspace: Workspace, store: Store, task_ids: list[str]) -> None:
    """Write the results that only the database has, because their directories were deleted."""
    for result in store.get_results([i for i in task_ids if workspace.get_run(i).read_result() is None]):
        (directory := workspace.get_run(result["spec"]["id"])).create(result["spec"])
        directory.write_result(result)


def retry_tasks(
    workspace: Workspace, selection: TaskSelection, flags: SlurmFlags, watch: ProgressCallback | None
) -> Retried:
    """Restart failed and cancelled tasks where they last ran. `flags` override those of their last submission."""
    validate_section(SlurmOptions, flags, "retry")
    with open_synced(workspace) as store:
        states, task_ids = store.get_states(), selection.get_task_ids(store)
        needs_weights = selection.run is not None and _prepare_weights_retraining(workspace, store, task_ids[0])
        if not needs_weights:
            task_ids = [task_id for task_id in task_ids if states.get(task_id) in (State.FAILED, State.CANCELLED)]
        waiting_specs = _list_waiting_evaluations(store, selection, set(task_ids))
        specs = prepare_specs(workspace, store.get_specs(task_ids) + waiting_specs)
        assignments = {id_: found for id_ in task_ids if (found := workspace.get_run(id_).read_assignment())}
        if task_ids and any(found["batch"] for found in assignments.values()):
            # Otherwise the next sync would submit the unassigned tasks with the old flags. `submit_tasks` renews it.
            workspace.get_continuation_file(store.get_study(selection.study)["name"]).unlink(missing_ok=True)
        for directory in map(workspace.get_run, task_ids):
            directory.assignment_file.unlink(missing_ok=True)
            if needs_weights:
                directory.weights_file.unlink(missing_ok=True)
    names = sorted({assignment["batch"] for assignment in assignments.values() if assignment["batch"]})
    submissions = [workspace.get_submission(name).read_record() for name in names]
    previous_flags = [submission["flags"] for submission in submissions if "flags" in submission]
    try:
        # If any task came from SLURM, all go there, because this machine may be a login node.
        if task_ids and (previous_flags or flags.keys() - {"device"}):
            flags = override_options(previous_flags[-1] if previous_flags else {}, flags)
            submission = submit_tasks(workspace, selection.study, flags, only=[spec["id"] for spec in specs])
            return Retried(task_ids, submission)
        if not (submissions or needs_weights):
            return Retried(task_ids)
        device = flags.get("device") or (submissions[-1].get("device") if submissions else None)
        return Retried(task_ids, activity=_run_in_dependency_order(workspace, specs, device, watch))
    except (InputError, OSError):
        # Restore the assignments, which record each task's cause of failure and its last submission.
        with open_synced(workspace):
            for task_id, assignment in assignments.items():
                if (directory := workspace.get_run(task_id)).read_assignment() is None:
                    write_json(directory.assignment_file, assignment)
        raise


def _list_waiting_evaluations(store: Store, selection: TaskSelection, run_ids: set[str]) -> list[Spec]:
    """Return the evaluations that are still planned because one of `run_ids` has not finished."""
    task_ids = selection.get_task_ids(store) if selection.run is None else list(store.get_studies_by_task())
    return [spec for spec in store.get_specs(_filter_planned(store, task_ids)) if get_prerequisite_run(spec) in run_ids]


def _prepare_weights_retraining(workspace: Workspace, store: Store, run_id: str) -> bool:
    """Return True if the run is done but lacks weights, as imported runs do. Then also ensure its result file."""
    (spec,), directory = store.get_specs([run_id]), workspace.get_run(run_id)
    if spec["kind"] != Kind.TRAIN or store.get_states()[run_id] != State.DONE or is_intact(directory.weights_file):
        return False
    if not is_current(spec):
        raise InputError(f"run {run_id} is from an earlier release and cannot be retrained; plan its grid again")
    _restore_result_files(workspace, store, [run_id])
    return True


def run_diagnostics(workspace: Workspace, flags: SlurmFlags) -> Iterator[CheckResult]:
    """Check this machine or, if `flags` has any key but `device`, a SLURM node, using the last study's `[slurm]`."""
    from ablator.diagnostics import launcher

    device = validate_section(SlurmOptions, flags, "check").device
    if not flags.keys() - {"device"}:
        return launcher.check_local_machine(workspace, device, freeze_code(workspace))
    scheduler.require_slurm()
    if any(workspace.studies.glob("*.json")):
        with open_for_reading(workspace) as store:
            section = {key: value for key, value in store.get_study()["slurm"].items() if key != "time"}
        flags = override_options(section, flags)
    return launcher.check_slurm_node(workspace, validate_section(SlurmOptions, flags, "check"))

"""Merging an export file into a workspace."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from ablator.api.database import get_possible_specs, open_synced
from ablator.api.export_file import adopt_local_paths, read_export
from ablator.schema import studies
from ablator.schema.hashing import compute_digest
from ablator.schema.records import FINISHED, Kind, Spec, get_timestamp
from ablator.schema.studies import Cell, StudyDefinition, merge_studies
from ablator.schema.task_ids import describe_version_conflicts
from ablator.storage.database.store import Store
from ablator.storage.workspace import Workspace

COMPARED_SCORES = ("psnr_db", "mse", "ssim", "val_psnr_db", "best_epoch")


class Conflict(NamedTuple):
    run_id: str
    psnr_db_here: float | None  # None if the run diverged
    psnr_db_in_file: float | None


@dataclass
class ImportSummary:
    added: int = 0
    known: int = 0
    conflicts: list[Conflict] = field(default_factory=list)
    new_studies: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)  # new study names, by the names that were already taken


def merge_export(workspace: Workspace, path: Path) -> ImportSummary:
    """Import the results and studies in `path`. A local result is never overwritten; a conflict is reported."""
    contents, summary = read_export(path), ImportSummary()
    with open_synced(workspace, create=True) as store:
        contents = adopt_local_paths(contents, store)
        local_rows = store.get_task_rows(contents.specs)
        for result, attempts in contents.results:
            spec, scores = result["spec"], result["scores"]
            local, is_run = local_rows.get(spec["id"]), spec["kind"] == Kind.TRAIN  # the summary counts only runs
            if not local or local["state"] not in FINISHED:
                (directory := workspace.get_run(spec["id"])).create(spec)
                directory.assignment_file.unlink(missing_ok=True)  # stops any job that is training this run
                for attempt in attempts:
                    directory.write_attempt(attempt)
                directory.write_result(result)
                summary.added += is_run
            elif all(local.get(key) == scores.get(key) for key in COMPARED_SCORES):
                summary.known += is_run
            elif is_run:
                summary.conflicts.append(Conflict(spec["id"], local.get("psnr_db"), scores.get("psnr_db")))
        for study in contents.studies:
            _import_study(workspace, store, study, contents.specs, summary)
    return summary


def _import_study(
    workspace: Workspace, store: Store, study: StudyDefinition, specs: dict[str, Spec], summary: ImportSummary
) -> None:
    """Merge `study` into the local study of the same name if they are compatible, else import it under a new name."""
    local = store.find_study(study["name"])
    if local and not _can_merge(store, local, study, specs):
        stamps = [test["stamp"] for test in study.get("tests", ())]
        name = f"{study['name']}-{compute_digest([*_list_layout_tasks(study), *stamps])[:6]}"
        summary.renamed[study["name"]] = name
        study, local = {**study, "name": name}, store.find_study(name)
    if (merged := merge_studies(study, local) if local else study) == local:
        return
    if local is None:
        # Backdate it, so that it displaces no default study and a later plan sorts after it despite clock skew.
        names = store.list_study_names()
        latest = datetime.fromisoformat(store.get_study(names[-1])["planned_at"] if names else get_timestamp())
        merged["planned_at"] = min(merged["planned_at"], (latest - timedelta(seconds=1)).isoformat())
        summary.new_studies.append(merged["name"])
    available = (get_possible_specs(workspace, store, local) if local else {}) | specs
    workspace.write_study(merged, list(filter(None, map(available.get, studies.list_possible_task_ids(merged)))))


def _can_merge(store: Store, local: StudyDefinition, imported: StudyDefinition, specs: dict[str, Spec]) -> bool:
    """Return True if the tables that both studies have contain the same runs, and all runs are comparable."""
    if _list_layout_tasks(merge_studies(imported, local)) != _list_layout_tasks(merge_studies(local, imported)):
        return False
    run_specs = store.get_specs(studies.list_run_ids(local)) + [specs[id_] for id_ in studies.list_run_ids(imported)]
    has_conflict = studies.find_conflicting_tests(local, imported) or studies.have_conflicting_seed_ranges(
        local, imported
    )
    return not (describe_version_conflicts(run_specs) or has_conflict)


def _list_layout_tasks(study: StudyDefinition) -> list[object]:
    def list_cell_tasks(cell: Cell) -> list[str]:
        return [i for v in studies.expand_candidates(cell) for i in v["ids"] + studies.list_auxiliary_ids(v)]

    layouts = study["tables"] + study["figures"]
    return [(layout["kind"], layout["number"], list(map(list_cell_tasks, layout["cells"]))) for layout in layouts]

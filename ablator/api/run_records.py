"""Loading the details of one run, for `ablator show`."""

from ablator.analysis.run_records import load_run_records
from ablator.analysis.study_results import StudyResults
from ablator.api.database import open_for_reading
from ablator.schema.run_records import RunRecord
from ablator.storage.workspace import Workspace


def load_run_record(workspace: Workspace, run: str, max_epoch_count: int | None = None) -> RunRecord:
    """Return the record of `run`, an id or a unique prefix, with its tests and cells in every study that has it."""
    with open_for_reading(workspace) as store:
        task_id = store.find_task(run)
        names = store.get_studies_by_task().get(task_id, [])
        studies = [StudyResults.load(store, store.get_study(name)) for name in names]
        return load_run_records(store, [task_id], studies, max_epoch_count)[task_id]

"""List the studies, with run counts by state.

Example: ablator studies"""

from ablator.api.cleanup import list_studies
from ablator.cli.options import DatabasePath
from ablator.schema.labels import format_count, format_state_counts
from ablator.storage.workspace import Workspace


def run_command(db: DatabasePath = None) -> None:
    studies = list_studies(Workspace.locate(db))
    name_width = max((len(study.name) for study in studies), default=0)
    for study in studies:
        marker, planned_at = "*" if study is studies[-1] else " ", study.planned_at[:16].replace("T", " ")
        runs, counts = format_count(sum(study.counts.values()), "run"), format_state_counts(study.counts)
        print(f"{marker} {study.name:{name_width}}  {planned_at} UTC  {runs}: {counts or 'nothing to train'}")
    print("* Planned last, and so the default." if studies else "There is no study here")

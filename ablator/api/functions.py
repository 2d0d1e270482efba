"""The public functions of `ablator`. Imports are deferred, so that none pays for the libraries of the others."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablator.api.database import open_for_reading
from ablator.api.reporting import AnyPath
from ablator.plugins.importing import use_bundled_core
from ablator.schema.records import CheckResult, Kind, State
from ablator.storage.workspace import Workspace

if TYPE_CHECKING:
    from pandas import DataFrame

    from ablator.api.cleanup import FreedBytes
    from ablator.api.importing import ImportSummary
    from ablator.api.reconstruct import Reconstruction
    from ablator.schema.run_records import RunRecord
    from core.models.unrolled import Unrolled


@use_bundled_core()
def results(study: str | None = None, *, db: AnyPath | None = None, all_studies: bool = False) -> "DataFrame":
    """Return one row per run of `study` (default: the study planned last), or of all studies."""
    from ablator.api.dataframes import read_view

    return read_view("results", Workspace.locate(db), study, all_studies)


@use_bundled_core()
def curves(study: str | None = None, *, db: AnyPath | None = None, all_studies: bool = False) -> "DataFrame":
    """Return one row per unrolled step of each finished run, with the run's settings."""
    from ablator.api.dataframes import read_view

    return read_view("curves", Workspace.locate(db), study, all_studies)


@use_bundled_core()
def show(run: str, *, db: AnyPath | None = None) -> "RunRecord":
    """Return the details of `run`, an id or a unique prefix: the dictionary that `ablator show --json` prints."""
    from ablator.api.run_records import load_run_record

    return load_run_record(Workspace.locate(db), run)


@use_bundled_core()
def load(run: str, *, db: AnyPath | None = None) -> "Unrolled":
    """Load the trained network of `run`, an id or a unique prefix. Its `operator` computes measurements."""
    from ablator.api.trained_models import load_run

    return load_run(Workspace.locate(db), run)[1]


@use_bundled_core()
def reconstruct(
    run: str,
    file: AnyPath,
    out: AnyPath | None = None,
    *,
    mask: AnyPath | None = None,
    coils: AnyPath | None = None,
    db: AnyPath | None = None,
) -> "Reconstruction | list[Reconstruction]":
    """Apply `run` to raw measurements (.npy), or to images that it measures first. Return a list for many images."""
    from ablator.api.reconstruct import reconstruct_file

    optional_paths = (Path(path) if path else None for path in (out, mask, coils))
    return reconstruct_file(Workspace.locate(db), run, Path(file), *optional_paths)


@use_bundled_core()
def export_model(run: str, file: AnyPath, *, db: AnyPath | None = None) -> tuple[Path, Path]:
    """Save the network as `file` (NAME.pt2) and its operator as NAME.operator.pt2, for `torch.export.load`."""
    from ablator.api.trained_models import export_run

    return export_run(Workspace.locate(db), run, Path(file))


@use_bundled_core()
def sync(*, db: AnyPath | None = None) -> dict[str, State]:
    """Update or rebuild the database from jobs/, and return each run's state."""
    with open_for_reading(Workspace.locate(db)) as store:
        return store.get_states(Kind.TRAIN)


@use_bundled_core()
def studies(*, db: AnyPath | None = None) -> "DataFrame":
    """Return one row per study, in planning order, with its run counts by state."""
    from pandas import DataFrame

    from ablator.api.cleanup import list_studies

    rows = [(*listing[:3], *listing.counts.values()) for listing in list_studies(Workspace.locate(db))]
    return DataFrame(rows, columns=["study", "title", "planned_at", *(state.value for state in State)])


@use_bundled_core()
def clean(*, dry_run: bool = False, db: AnyPath | None = None) -> "FreedBytes":
    """Delete unused frozen inputs, frozen code and checkpoints."""
    from ablator.api.cleanup import clean_workspace

    return clean_workspace(Workspace.locate(db), dry_run)


@use_bundled_core()
def export(path: AnyPath, study: str | None = None, *, db: AnyPath | None = None) -> int:
    """Write `study` (default: all) and its results as JSON Lines. Return the number of results."""
    from ablator.api.export_file import write_export

    return write_export(Workspace.locate(db), Path(path), study)


@use_bundled_core()
def import_results(path: AnyPath, *, db: AnyPath | None = None) -> "ImportSummary":
    """Merge an export file into the database. Conflicting results are reported, never overwritten."""
    from ablator.api.importing import merge_export

    return merge_export(Workspace.locate(db), Path(path))


@use_bundled_core()
def check(
    *, db: AnyPath | None = None, watch: Callable[[CheckResult], None] = lambda _: None, **options: Any
) -> list[CheckResult]:
    """Test this machine or, if `options` has `[slurm]` keys, a node. `watch` is called with each result."""
    from ablator.api.running import run_diagnostics

    check_results = []
    for result in run_diagnostics(Workspace.locate(db), options):
        watch(result)
        check_results.append(result)
    return check_results

"""`Study`: the Python equivalent of the commands that act on one study."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ablator.analysis.run_records import load_page_records
from ablator.analysis.study_results import StudyResults
from ablator.api import notebook, selection
from ablator.api.database import open_for_reading
from ablator.api.reporting import AnyPath, ReportSource, select_figures
from ablator.api.selection import Cancelled, TaskLog, TaskSelection
from ablator.api.status import Status, TrainingStatus, get_status, poll_status
from ablator.plugins.edits import list_edit_warnings
from ablator.plugins.importing import use_bundled_core, wrap_methods_with_bundled_core
from ablator.report.report import Report
from ablator.schema.records import IN_FLIGHT, Values
from ablator.schema.studies import Layout
from ablator.storage.workspace import Workspace

if TYPE_CHECKING:  # methods defer these imports, so that none pays for the libraries of the others
    from pandas import DataFrame

    from ablator.api.cleanup import Removal
    from ablator.api.planning import GridSource, Plan
    from ablator.api.running import Retried
    from ablator.execution.local import ProgressCallback
    from ablator.execution.slurm.submit import Submission


@wrap_methods_with_bundled_core
class Study(ReportSource):
    """The study called `name`, or the one planned last. Every method first syncs the database with jobs/."""

    planned: "Plan"  # counts and cost estimates; set only by `Study.plan`

    def __init__(self, name: str | None = None, *, db: AnyPath | None = None) -> None:
        self._workspace = Workspace.locate(db)
        with use_bundled_core(), open_for_reading(self._workspace) as store:
            self.name: str | None = store.get_study(name)["name"]

    @classmethod
    def unchecked(cls, name: str | None = None, *, db: AnyPath | None = None) -> Self:
        """Create a handle without opening the database. With no `name`, each call uses the study planned last."""
        study = cls.__new__(cls)
        study._workspace, study.name = Workspace.locate(db), name
        return study

    @classmethod
    @use_bundled_core()
    def plan(
        cls,
        grid: "GridSource",
        set: Values | None = None,
        *,
        tables: Sequence[int] = (),
        figures: Sequence[int] = (),
        db: AnyPath | None = None,
    ) -> Self:
        """Record `grid`: a file, a shipped grid's name, or a dict of a file's contents. `set` overrides its keys."""
        from ablator.api.planning import plan_study

        planned = plan_study(Workspace.locate(db), grid, set or {}, tables, figures)
        study = cls.unchecked(planned.definition["name"], db=db)
        study.planned = planned
        return study

    @staticmethod
    @use_bundled_core()
    def preview(
        grid: "GridSource",
        set: Values | None = None,
        *,
        tables: Sequence[int] = (),
        figures: Sequence[int] = (),
        db: AnyPath | None = None,
    ) -> "Plan":
        """Return the counts and cost estimates of `plan` without recording anything. The data need not exist."""
        from ablator.api.planning import plan_study

        return plan_study(Workspace.locate(db), grid, set or {}, tables, figures, dry_run=True)

    def __repr__(self) -> str:
        return f"Study({self.name!r}, db={str(self._workspace.db)!r})"

    def _repr_html_(self) -> str:
        return self.progress()._repr_html_()

    def _load_results(self, figures: Sequence[int] | None = ()) -> tuple[StudyResults, list[Layout]]:
        with open_for_reading(self._workspace) as store:
            results = StudyResults.load(store, study := store.get_study(self.name))
            results.warnings = list_edit_warnings(self._workspace, study, store.get_specs)
            for warning in results.warnings:
                logging.getLogger("ablator").warning("%s", warning)
            if layouts := select_figures(results, figures):
                from ablator.report.figures import load_figure_data

                load_figure_data(results, store, layouts, self._workspace)
            if figures is None:  # the full report, whose page has the details of every run
                results.run_records = load_page_records(store, results)
        return results, layouts

    def run(
        self,
        *,
        tables: Sequence[int] = (),
        figures: Sequence[int] = (),
        device: str | None = None,
        watch: "ProgressCallback | None" = None,
    ) -> TrainingStatus:
        """Train the planned runs, or only those of `tables` and `figures`, on this machine.

        A failed run raises no exception; check the returned status. `watch` replaces the notebook's progress bars.
        """
        from ablator.api import running

        with open_for_reading(self._workspace) as store:
            study = store.get_study(self.name)
        study = running.run_study(self._workspace, study, tables, figures, device, watch)
        with open_for_reading(self._workspace) as store:
            results = StudyResults.load(store, study)
            report = Report(results, results.study["tables"], includes_tuning=True)
            return TrainingStatus(**vars(get_status(self._workspace, store, study)), report=report)

    def submit(self, *, dry_run: bool = False, **options: Any) -> "Submission":
        """Submit the planned runs to SLURM. `options` override the keys of the grid's `[slurm]` section."""
        from ablator.api import running

        return running.submit_tasks(self._workspace, self.name, options, dry_run=dry_run)

    def wait(self, timeout: float | None = None) -> Status:
        """Block until nothing is queued or running. After `timeout` seconds, raise TimeoutError; the jobs continue."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with notebook.LiveDisplay() as display:
            for status in poll_status(self.progress, deadline):
                if status.has_task_in(*IN_FLIGHT):
                    display.show_html(status._repr_html_())
        if status.has_task_in(*IN_FLIGHT):
            raise TimeoutError(f"study {status.study} still has queued or running tasks after timeout={timeout:g} s")
        return status

    def cancel(self, run: str | None = None, *, table: int | None = None, dropped: bool = False) -> Cancelled:
        """Cancel a run, a table, the runs dropped from the study, or the whole study. Checkpoints are kept."""
        return selection.cancel_selected(self._workspace, TaskSelection(self.name, run, table, dropped))

    def retry(
        self,
        run: str | None = None,
        *,
        table: int | None = None,
        watch: "ProgressCallback | None" = None,
        **options: Any,
    ) -> "Retried":
        """Restart failed and cancelled runs where they last ran, or retrain `run` if its weights are missing."""
        from ablator.api import running

        return running.retry_tasks(self._workspace, TaskSelection(self.name, run, table), options, watch)

    def progress(self) -> Status:
        """Return the run counts by state, the estimated time remaining, and each run's status."""
        with open_for_reading(self._workspace) as store:
            return get_status(self._workspace, store, store.get_study(self.name))

    def status(self) -> "DataFrame":
        """Return one row per run: its state, note and job id, and its progress while it trains."""
        from pandas import DataFrame

        rows = [run.to_row() for run in self.progress().runs]
        return DataFrame(rows, columns=None if rows else ["run_id", "state", "note", "job_id"])

    def logs(self, run: str | None = None, *, table: int | None = None, lines: int | None = None) -> list[TaskLog]:
        """Return the last `lines` lines of each log. Default: all lines for one `run`, otherwise 10."""
        return selection.read_logs(self._workspace, TaskSelection(self.name, run, table), lines)

    def results(self) -> "DataFrame":
        """Return one row per run, with its settings and scores."""
        return self._read_view("results")

    def curves(self) -> "DataFrame":
        """Return one row per unrolled step of each finished run."""
        return self._read_view("curves")

    def evaluations(self) -> "DataFrame":
        """Return one row per run, test and image, with the run's training settings."""
        return self._read_view("evaluations")

    def history(self) -> "DataFrame":
        """Return one row per completed epoch of each run, including running ones. `updates` is cumulative."""
        return self._read_view("history")

    def _read_view(self, view: str) -> "DataFrame":
        from ablator.api.dataframes import read_view

        return read_view(view, self._workspace, self.name)

    def export(self, path: AnyPath) -> int:
        """Write the study and its results as JSON Lines. Return the number of results."""
        from ablator.api.export_file import write_export

        return write_export(self._workspace, Path(path), self.name or self.progress().study)

    def remove(self, *, dry_run: bool = False) -> "Removal":
        """Delete the study and the runs that no other study uses. Raise InputError if any of those is in flight."""
        from ablator.api.cleanup import remove_study

        return remove_study(self._workspace, self.name, dry_run)

"""Tables, claims and figures of a study or of the published results."""

import mimetypes
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ablator.analysis.study_results import StudyResults
from ablator.api.output_paths import check_overwritable
from ablator.plugins.importing import wrap_methods_with_bundled_core
from ablator.report.report import FORMAT_SUFFIXES, Report, render_report_files
from ablator.schema.studies import Layout, select_layouts
from ablator.storage.atomic_files import open_user_output
from ablator.storage.workspace import Workspace
from core.utils.errors import InputError
from core.utils.text import escape_undecodable

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

AnyPath = str | PathLike[str]
DEFAULT_REPORT_DIRECTORY = "report"


class SavedFigure(NamedTuple):
    heading: str
    caption: str
    paths: list[Path]


class SavedPage(NamedTuple):
    path: Path
    tables: int
    figures: int


@wrap_methods_with_bundled_core
class ReportSource:
    """Reporting methods of `Study` and `Published`. `compare=True` adds the paper's values to the measured ones."""

    _workspace: Workspace

    def _load_results(self, figures: Sequence[int] | None = ()) -> tuple[StudyResults, list[Layout]]:
        """Return the results, with the curves that `figures` (None for all) need, and those figures' layouts."""
        raise NotImplementedError

    def table(self, number: int = 1) -> "DataFrame":
        """Return a table in its printed layout. Each cell is the mean over seeds, or NaN if it has no result."""
        from ablator.api.dataframes import build_table_dataframe

        results = self._load_results()[0]
        return build_table_dataframe(results, *select_layouts(results.study["tables"], [number], "table"))

    def cells(self, *tables: int, compare: bool = False) -> "DataFrame":
        """Return one row per cell of `tables` (default: all), with its confidence interval and counts."""
        return _to_dataframe(self.report(tables, compare=compare))

    def claims(self, compare: bool = False) -> "DataFrame":
        """Return one row per comparison of each claim, with its verdict."""
        return _to_dataframe(Report(self._load_results()[0], [], claims=True, compare=compare))

    def effects(self) -> "DataFrame":
        """Return one row per value of each swept key."""
        return _to_dataframe(self.report(effects=True))

    def figure(self, number: int = 1, compare: bool = False) -> "Figure":
        from ablator.report.figures import NotebookFigure, create_figure

        results, (layout,) = self._load_results([number])
        figure = create_figure(results, layout, compare)
        figure.__class__ = NotebookFigure
        return figure

    def report(
        self, tables: Sequence[int] = (), *, claims: bool = False, effects: bool = False, compare: bool = False
    ) -> Report:
        """Build a report with captions, intervals and notes. Default: all tables, the effects and the best design."""
        results = self._load_results()[0]
        study, is_default = results.study, not (tables or claims or effects)
        layouts = study["tables"] if is_default else select_layouts(study["tables"], tables, "table")
        if claims and not study["claims"]:
            raise InputError(f"study {study['name']} declares no [[claim]]; --effects compares every swept key")
        return Report(results, layouts, claims, effects, compare, is_default)

    def save(self, report: Report, out: AnyPath, format: str | None = None, bare: bool = False) -> Path:
        """Write `report` to the file `out`. `format` defaults to the one that its suffix implies."""
        formats, out = {f".{suffix}": name for name, suffix in FORMAT_SUFFIXES.items()}, Path(out)
        if out.suffix.lower() not in formats and not (mimetypes.guess_type(out)[0] or "text/").startswith("text/"):
            raise InputError(f"--out {out}: tables are written as {', '.join(formats)}; --all writes a page")
        return self._write_file(out, report.render(format or formats.get(out.suffix.lower(), "text"), bare=bare))

    def _write_file(self, path: Path, content: str | bytes) -> Path:
        check_overwritable(self._workspace, path)
        with open_user_output(path) as file:
            file.write(escape_undecodable(content).encode() if isinstance(content, str) else content)
        return path

    def save_figures(
        self, figures: Sequence[int], out: AnyPath = DEFAULT_REPORT_DIRECTORY, compare: bool = False
    ) -> list[SavedFigure]:
        """Write `figures` as PDF, SVG and PNG into the directory `out`, or one figure to the file `out`."""
        from ablator.report.figures import FIGURE_FORMATS, render_figure

        (results, layouts), out = self._load_results(figures), Path(out)
        is_file = (suffix := out.suffix[1:].lower()) in FIGURE_FORMATS
        if is_file and len(layouts) > 1:
            raise InputError(f"--out {out} is one file, but {len(layouts)} figures were requested; use a directory")
        saved = []
        for layout in layouts:
            rendered = render_figure(results, layout, compare, [suffix] if is_file else list(FIGURE_FORMATS))
            paths = [out if is_file else out / rendered.get_file_name(file_format) for file_format in rendered.files]
            for path, content in zip(paths, rendered.files.values(), strict=True):
                self._write_file(path, content)
            saved.append(SavedFigure(rendered.heading, " ".join([rendered.caption, *rendered.notes]), paths))
        return saved

    def save_all(self, out: AnyPath = DEFAULT_REPORT_DIRECTORY, compare: bool = False) -> SavedPage:
        """Write every table and figure in every format, and index.html, into the directory `out`."""
        results, figures = self._load_results(None)
        for name, content in render_report_files(self._workspace, results, figures, compare).items():
            self._write_file(Path(out, name), content)
        return SavedPage(Path(out, "index.html"), len(results.study["tables"]), len(figures))


class Published(ReportSource):
    """The paper's published values. `db` is never read; it is only protected from being overwritten."""

    def __init__(self, db: AnyPath | None = None) -> None:
        self._workspace = Workspace.locate(db)

    def _load_results(self, figures: Sequence[int] | None = ()) -> tuple[StudyResults, list[Layout]]:
        from ablator.analysis.published import load_published_results

        return load_published_results(), select_figures(load_published_results(), figures)


def select_figures(results: StudyResults, numbers: Sequence[int] | None) -> list[Layout]:
    if numbers is not None and not numbers:
        return []
    from ablator.report.figures import list_figures  # matplotlib is slow to import

    figures = list_figures(results)
    return figures if numbers is None else select_layouts(figures, numbers, "figure")


def _to_dataframe(report: Report) -> "DataFrame":
    from pandas import DataFrame

    return DataFrame(report.get_rows())

"""A selection of a study's tables, claims and effects in any format, and the files of the full report."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from ablator.analysis.best_design import select_best_design
from ablator.analysis.cells import iter_cell_rows
from ablator.analysis.claims import evaluate_claims
from ablator.analysis.effects import compute_effects
from ablator.analysis.study_results import Row, StudyResults
from ablator.plugins.importing import use_bundled_core
from ablator.report.answer import format_best_design
from ablator.report.findings import format_claims, format_effects
from ablator.report.formats import render_csv, render_tables
from ablator.report.formatted_table import FormattedTable
from ablator.report.tables import format_table
from ablator.report.tuning import format_tuning
from ablator.schema.studies import Layout
from ablator.storage.workspace import Workspace
from core.utils.errors import InputError, format_unknown_choice

FORMAT_SUFFIXES = {"text": "txt", "markdown": "md", "csv": "csv", "latex": "tex"}


@dataclass(frozen=True, repr=False)
class Report:
    """A report that prints as text, and displays as HTML in a notebook."""

    study_results: StudyResults
    tables: list[Layout]
    claims: bool = False
    effects: bool = False
    compare: bool = False
    includes_summary: bool = False  # append the tuning, effects and best design, in every format but CSV
    includes_tuning: bool = False

    @use_bundled_core()
    def format_tables(self) -> list[FormattedTable]:
        tables = [format_table(self.study_results, table, self.compare) for table in self.tables]
        if self.includes_tuning or self.includes_summary:
            tables += format_tuning(self.study_results, self.tables + self.study_results.study["figures"])
        tables += [format_claims(self.study_results, self.compare)] if self.claims else []
        tables += format_effects(self.study_results, not self.effects) if self.effects or self.includes_summary else []
        return [*tables, *filter(None, [format_best_design(self.study_results)])] if self.includes_summary else tables

    def get_rows(self) -> Iterable[Row]:
        if len(kinds := [kind for kind in ("tables", "claims", "effects") if getattr(self, kind)]) > 1:
            raise InputError(f"format csv holds one of tables, claims or effects, but got {' and '.join(kinds)}")
        if self.claims:
            return evaluate_claims(self.study_results, self.compare)
        if self.effects:
            return compute_effects(self.study_results)
        if not self.compare:
            return iter_cell_rows(self.study_results, self.tables, None)
        from ablator.analysis.published import get_published_values  # slow to import

        return iter_cell_rows(self.study_results, self.tables, get_published_values(self.tables))

    @use_bundled_core()
    def render(self, format: str = "text", width: int | None = None, bare: bool = False) -> str:
        """Render as "text", "markdown", "csv" or "latex". Text tables wider than `width` characters are split.

        `bare` omits captions and notes, and gives a CSV the table's layout in place of a row per cell.
        """
        if format not in FORMAT_SUFFIXES:
            raise InputError(format_unknown_choice("format", format, FORMAT_SUFFIXES))
        if format == "csv" and not bare:
            return render_csv(self.get_rows())
        text = render_tables(self.format_tables(), format, self.study_results.study["name"], width, bare)
        return text or "No key is swept, and no run has finished"

    def __repr__(self) -> str:
        return self.render().rstrip("\n")

    @use_bundled_core()
    def _repr_html_(self) -> str:
        from ablator.report.page import render_notebook_html

        return render_notebook_html(self.format_tables())


def render_report_files(
    workspace: Workspace, results: StudyResults, figures: list[Layout], compare: bool
) -> dict[str, str | bytes]:
    """Return the content of every file of `ablator report --all`, by file name."""
    from ablator.report.figures import render_figure  # these are slow to import, and a plain table needs none
    from ablator.report.latex_document import render_latex_files
    from ablator.report.page import ANSWER_STEM, render_page

    study, layouts = results.study, results.study["tables"]
    files: dict[str, str | bytes] = {"tables.csv": Report(results, layouts, compare=compare).render("csv")}
    tables_by_stem: dict[str, list[FormattedTable]] = {}

    def add_files(stem: str, tables: list[FormattedTable], get_rows: Callable[[], Iterable[Row]] | None) -> None:
        if not tables:
            return
        tables_by_stem[stem], render = tables, partial(render_tables, tables, study_name=study["name"])
        files.update({f"{stem}.{FORMAT_SUFFIXES[name]}": render(name) for name in ("text", "markdown", "latex")})
        files.update({f"{stem}-bare.{FORMAT_SUFFIXES[name]}": render(name, bare=True) for name in ("csv", "latex")})
        if get_rows:
            files[f"{stem}.csv"] = render_csv(get_rows())

    def add_report(stem: str, report: Report) -> None:
        add_files(stem, report.format_tables(), report.get_rows)

    add_files(ANSWER_STEM, [*filter(None, [format_best_design(results)])], partial(_list_answer_rows, results))
    for layout in layouts:
        add_report(f"table-{layout['number']:02}", Report(results, [layout], compare=compare))
    add_files("tuning", format_tuning(results, layouts + study["figures"]), None)
    add_report("claims", Report(results, [], claims=bool(study["claims"]), compare=compare))
    add_report("effects", Report(results, [], effects=True))
    rendered = [render_figure(results, layout, compare) for layout in figures]
    files |= {figure.get_file_name(suffix): content for figure in rendered for suffix, content in figure.files.items()}
    files |= render_latex_files(results, [table for tables in tables_by_stem.values() for table in tables], rendered)
    files["index.html"] = render_page(workspace, results, tables_by_stem, rendered, files)
    return files


def _list_answer_rows(results: StudyResults) -> list[Row]:
    return best.comparison_rows if (best := select_best_design(results)) else []

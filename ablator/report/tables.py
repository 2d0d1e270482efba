"""Format a study's tables in the paper's layout."""

from collections import defaultdict

from ablator.analysis.cells import PublishedValues
from ablator.analysis.study_results import StudyResults, group_cells
from ablator.report.captions import build_caption, build_measurement_notes, build_missing_notes, build_settings_notes
from ablator.report.formatted_table import FormattedTable
from ablator.report.panels import PanelBuilder
from ablator.report.scores import ADJOINT_MARK, EARLY_STOP_MARK
from ablator.report.scores import format_baseline as format_baseline
from ablator.report.setting_cells import EDGE_MARK, list_shown_settings
from ablator.schema.labels import flatten_label
from ablator.schema.studies import Layout, is_being_tuned

FOOTNOTES = {
    EARLY_STOP_MARK: "The loss became non-finite, and the best epoch before that was kept.",
    ADJOINT_MARK: "A^T y, because the linear minimum-MSE estimate is too large to form.",
    EDGE_MARK: "The least or the greatest candidate, so a value beyond them may be better.",
}


def format_table(results: StudyResults, table: Layout, compare: bool = False) -> FormattedTable:
    published: PublishedValues = {}
    notes = build_missing_notes(results, table)
    if compare:
        from ablator.analysis.published import describe_table_departures, get_published_values  # slow to import

        published = get_published_values([table])
        notes.append(describe_table_departures([table]))
    settings = list_shown_settings(table, results.study.get("labels"))
    panel_cells = group_cells(table["cells"], "panel").values()
    builders = [PanelBuilder(results, table, cells, settings, published) for cells in panel_cells]
    panels = [builder.build_panel() for builder in builders]
    notes += list_footnotes([c.text for panel in panels for row in panel.rows for c in row[panel.label_column_count :]])
    if cited := [f"{reference['label']} ({reference['citation']})" for reference in table.get("references", ())]:
        notes.append(f"Published, and neither measured nor ranked here: {'; '.join(cited)}.")
    notes += _describe_equivalent_cells(results, table) + build_measurement_notes(results, table)
    notes += build_settings_notes(results, table)
    name = f"Table {table['number']}" + (" (published)" if results.is_published else "")
    best_axis = " or ".join(sorted({"column" if builder.ranks_rows else "row" for builder in builders}, reverse=True))
    caption = build_caption(results, table)
    return FormattedTable(name, table["title"], caption, panels, notes, table["number"], best_axis=best_axis)


def list_footnotes(texts: list[str]) -> list[str]:
    return [f"{mark} {note}" for mark, note in FOOTNOTES.items() if any(text.endswith(mark) for text in texts)]


def _describe_equivalent_cells(results: StudyResults, table: Layout) -> list[str]:
    """Return a note for each set of cells in a row that have different runs of the same computation."""
    subjects: dict[str, None] = {}
    for panel in group_cells(table["cells"], "panel").values():
        for row in group_cells(panel, "row").values():
            groups: dict[object, dict[tuple[str, ...], str]] = defaultdict(dict)  # column labels by run ids
            for cell in (cell for cell in row if not is_being_tuned(cell)):
                key = results.get_computation_key(cell), cell.get("test"), *cell["seeds"]
                groups[key][tuple(cell["ids"])] = flatten_label(cell["column"])
            subjects |= dict.fromkeys(" and ".join(labels.values()) for labels in groups.values() if len(labels) > 1)
    consequence = "but the paper gives each its own value" if results.is_published else "and are one run's evidence"
    return [f"{subject} compute the same thing here, {consequence}." for subject in subjects]

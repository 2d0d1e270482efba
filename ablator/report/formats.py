"""Render tables in any format. Plain text, Markdown and CSV are implemented here."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Iterable

from rich.cells import cell_len

from ablator.analysis.study_results import Row
from ablator.report.formatted_table import FormattedCell, FormattedTable, Panel, replace_control_characters
from ablator.schema.labels import flatten_label, format_csv_value

COLUMN_SEPARATOR = "  "
MAX_PARAGRAPH_WIDTH = 100


def render_tables(
    tables: list[FormattedTable], format: str, study_name: str, width: int | None = None, bare: bool = False
) -> str:
    """Render `tables` as "text", "markdown", "latex", or "csv" with their printed layout.

    `bare` omits headings, captions and notes. Text tables wider than `width` characters are split.
    """
    if format == "latex":
        from ablator.report.latex import render_bare_latex, render_latex  # slow to import

        return "\n".join(render_bare_latex(table) if bare else render_latex(table, study_name) for table in tables)
    if format == "csv":
        return "\n".join(map(_render_shown_csv, tables))
    return "\n".join(render_markdown(t, bare) if format == "markdown" else render_text(t, width, bare) for t in tables)


def render_text(table: FormattedTable, width: int | None = None, bare: bool = False) -> str:
    fill = textwrap.TextWrapper(min(MAX_PARAGRAPH_WIDTH, width or MAX_PARAGRAPH_WIDTH), break_on_hyphens=False).fill
    blocks = []
    for panel in table.panels:
        title = [replace_control_characters(panel.heading).rstrip()] if panel.title else []
        blocks += ["\n".join(title + _render_lines(part)) for part in (split_panel(panel, width) if width else [panel])]
    if not bare:
        has_best = any(cell.is_best for panel in table.panels for row in panel.rows for cell in row)
        notes = [f"* Best of its {table.best_axis}, among results on the same problem."] * has_best + table.notes
        heading, caption, *notes = map(fill, map(replace_control_characters, [table.heading, table.caption, *notes]))
        blocks = [f"{heading}\n{caption}", *blocks, "\n".join(notes)]
    return "\n\n".join(blocks).rstrip() + "\n"


def split_panel(panel: Panel, width: int) -> list[Panel]:
    """Split `panel` by columns into panels of at most `width` characters, unless even its first column is too wide."""

    def fits(part: Panel) -> bool:
        return max(map(cell_len, _render_lines(part))) <= width

    first_column = panel.select_columns(panel.label_column_count, panel.label_column_count + 1)
    return list(panel.split_columns(fits)) if fits(first_column) else [panel]


def _render_lines(panel: Panel) -> list[str]:
    def format_cell(column: int, cell: FormattedCell) -> str:
        marker = "" if column < panel.label_column_count else "*" if cell.is_best else " "  # keeps the digits aligned
        return replace_control_characters(cell.text) + marker

    def pad_cell(column: int, text: str) -> str:
        padding = " " * (widths[column] - cell_len(text))
        return text + padding if column < panel.label_column_count else padding + text

    rows = [list(map(FormattedCell, panel.header[-1])), *panel.rows]
    texts = [[format_cell(column, cell) for column, cell in enumerate(row)] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*texts, strict=True)]
    span_rows = [
        [(replace_control_characters(text), start, end) for text, start, end in panel.iter_header_spans(level)]
        for level in range(len(panel.header) - 1)
    ]
    for text, start, end in (span for spans in span_rows for span in spans):
        widths[end - 1] += max(0, cell_len(text) - _sum_widths(widths[start:end]))
    padded = [[text.center(_sum_widths(widths[start:end])) for text, start, end in spans] for spans in span_rows]
    padded += [[pad_cell(column, text) for column, text in enumerate(row)] for row in texts]
    for index in filter(None, [-panel.footer_row_count, len(panel.header)]):
        padded.insert(index, ["-" * _sum_widths(widths)])
    return [COLUMN_SEPARATOR.join(row).rstrip() for row in padded]


def _sum_widths(widths: list[int]) -> int:
    return sum(widths) + len(COLUMN_SEPARATOR) * (len(widths) - 1)


def _escape_markdown(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$#!])", r"\\\1", replace_control_characters(text))
    return html.escape(escaped, quote=False)


def _join_header_rows(panel: Panel) -> list[str]:
    return [flatten_label([*filter(None, texts)]) for texts in zip(*panel.header, strict=True)]


def render_markdown(table: FormattedTable, bare: bool = False) -> str:
    """Render `table` with its header rows joined, because Markdown allows only one."""
    blocks = [] if bare else [f"### {_escape_markdown(table.heading)}", _escape_markdown(table.caption)]
    for panel in table.panels:
        header = list(map(_escape_markdown, _join_header_rows(panel)))
        rule = ["---" if column < panel.label_column_count else "---:" for column in range(len(header))]
        rows = [[("**{}**" if c.is_best else "{}").format(_escape_markdown(c.text)) for c in row] for row in panel.rows]
        if panel.title:
            blocks.append(f"**{_escape_markdown(panel.heading).strip()}**")
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)))
    return "\n\n".join(blocks + [_escape_markdown(note) for note in table.notes if not bare]) + "\n"


def _escape_csv(value: object) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    is_number = re.fullmatch(r"[+-]\d+(\.\d+)?", str(value))
    return f"'{value}" if is_formula and not is_number else format_csv_value(value)


def _render_shown_csv(table: FormattedTable) -> str:
    """Render `table` as one grid, with the columns of all its panels. Their titles fill a leading column."""
    records: list[dict[tuple[str, int], str]] = []  # keyed by header and occurrence, since headers may be empty
    for panel in table.panels:
        header = _join_header_rows(panel)
        columns = [(text, header[:index].count(text)) for index, text in enumerate(header)]
        title = {("panel", -1): panel.title} if panel.title else {}
        records += (title | dict(zip(columns, (cell.text for cell in row), strict=True)) for row in panel.rows)
    columns = list(dict.fromkeys(column for record in records for column in record))
    rows = [[text for text, _ in columns], *([record.get(column, "") for column in columns] for record in records)]
    csv.writer(output := io.StringIO(), lineterminator="\n").writerows(map(_escape_csv, row) for row in rows)
    return output.getvalue()


def render_csv(rows: Iterable[Row]) -> str:
    writer = csv.writer(output := io.StringIO(), lineterminator="\n")
    for index, row in enumerate(rows):
        if index == 0:
            writer.writerow(row)
        writer.writerow(map(_escape_csv, row.values()))
    return output.getvalue()

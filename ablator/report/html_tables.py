"""Prepare a `FormattedTable` for the HTML templates: row groups, links, verdict styles and code version flags."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ablator.report.formatted_table import FormattedCell, FormattedTable, Panel, replace_greek_names
from ablator.report.page_data import PageData
from ablator.report.run_details import format_revisions
from ablator.schema.labels import format_count
from ablator.schema.records import Kind
from ablator.schema.run_records import RunRecord

MAX_UNBROKEN_LENGTH = 14  # characters; a longer text in a summary may wrap
MAX_LISTED_REVISION_COUNT = 4
VERDICT_CLASSES = {
    "supported": "positive", "better": "positive", "contradicted": "negative", "worse": "negative", "tie": "neutral",
    "interaction": "notable",
}  # fmt: skip
DEFINITIONS = {  # of a table's terms and symbols, by the regular expression that finds the term
    r"(?<!start=)\blinear\b(?! start)": (
        "linear: the best linear estimate from the same measurements, which a network has to beat"
    ),
    r"ω=|^omega$": "ω: the loss weighs each earlier step ω times the next",
    r"\bL=|^L$": "L: the hidden layers of each step's projector",
    r"\brate\b": "rate: measurements per pixel",
    r"σ=(?!0\b[^.])|^sigma$": "σ: the noise on each measurement",
    r"\bskip=": "skip: the loss counts only every so many steps",
    r"^TV$": "TV: the image of least total variation that fits the measurements",
    r"^CG$": "CG: regularised least squares by conjugate gradients, which with coils is CG-SENSE",
    r"^Aᵀy$": "Aᵀy: the measurements projected back, which in MRI is zero filling",
}


class HtmlCell(NamedTuple):
    text: str
    classes: str
    href: str | None


class HtmlPanel(NamedTuple):
    source: Panel
    row_groups: list[list[list[HtmlCell]]]  # a printed page does not break inside a group
    footer: list[list[HtmlCell]]


class HtmlTable:
    """Without `page_data`, as in a notebook, the table has no links."""

    def __init__(self, table: FormattedTable, page_data: PageData | None = None) -> None:
        self.source, self._page_data = table, page_data
        self.is_summary = table.number is None  # its numbers are computed from the cells of numbered tables
        cells = [cell for panel in table.panels for row in panel.rows for cell in row]
        self.has_best = any(cell.is_best for cell in cells)
        runs = {run["run_id"]: run for cell in cells for run in self._list_trained_runs(cell)}
        self._revision_counts = Counter(tuple(run["code"]["revisions"]) for run in runs.values()).most_common()
        self.caption_parts = list(self._split_caption())
        self.panels = list(map(self._convert_panel, table.panels))

    def _split_caption(self) -> Iterator[HtmlCell]:
        """Yield the caption in parts, of which its numbers have links."""
        remainder = self.source.caption
        for number in self.source.caption_numbers:
            # The lookbehind prevents a match inside another number, such as "0.10 dB" in "30.10 dB".
            if match := re.search(rf"(?<![\w.,=+-]){re.escape(number.text)}", remainder):
                title = replace_greek_names(f"{self.source.heading}: {number.text}")
                yield HtmlCell(replace_greek_names(remainder[: match.start()]), "", None)
                yield HtmlCell(replace_greek_names(number.text), "", self._link(number, title))
                remainder = remainder[match.end() :]
        yield HtmlCell(replace_greek_names(remainder), "", None)

    def _list_trained_runs(self, cell: FormattedCell) -> list[RunRecord]:
        runs = self._page_data.list_runs(cell) if self._page_data else []
        return [run for run in runs if run["kind"] == Kind.TRAIN and run["scores"]]

    def _convert_panel(self, panel: Panel) -> HtmlPanel:
        body_row_count = len(panel.rows) - panel.footer_row_count
        rows = [self._convert_row(panel, row) for row in panel.rows]
        groups: list[list[list[HtmlCell]]] = []
        for row in rows[:body_row_count]:
            # A row continues its group if its first label is empty or, with several label columns, repeated.
            if not groups or row[0].text not in ("", panel.label_column_count > 1 and groups[-1][0][0].text):
                groups.append([])
            groups[-1].append(row)
        return HtmlPanel(panel, groups, rows[body_row_count:])

    def _convert_row(self, panel: Panel, row: list[FormattedCell]) -> list[HtmlCell]:
        headers = panel.header[-1]
        verdict_columns = [i for i, header in enumerate(headers) if self.is_summary and header.startswith("verdict")]
        labels = (cell.text for i, cell in enumerate(row[: panel.label_column_count]) if i not in verdict_columns)
        title = replace_greek_names(" – ".join(filter(None, [panel.title or self.source.heading, *labels])))
        converted: list[HtmlCell] = []
        for column, cell in enumerate(row):
            is_label, is_verdict = column < panel.label_column_count, column in verdict_columns and cell.text
            classes = {
                "label": is_label,
                "best": cell.is_best,
                "wraps": self.is_summary and len(cell.text) > MAX_UNBROKEN_LENGTH,
                "mixed": not self.is_summary and self._has_other_revision(cell),
                f"verdict {VERDICT_CLASSES.get(cell.text, 'undecided')}": is_verdict,
            }
            class_names = " ".join(name for name, applies in classes.items() if applies)
            # An interval has the link of the difference in the previous column.
            is_interval = self.is_summary and headers[column] == "interval" and converted and cell.text
            href = converted[-1].href if is_interval else self._link(cell, f"{title}: {cell.text}")
            converted.append(HtmlCell(replace_greek_names(cell.text), class_names, href))
        return converted

    def _link(self, cell: FormattedCell, title: str) -> str | None:
        if not (self._page_data and cell.run_ids and cell.text):
            return None
        return self._page_data.link_summary(cell, title) if self.is_summary else self._page_data.link_cell(cell)

    def _has_other_revision(self, cell: FormattedCell) -> bool:
        """Return True if a run of `cell` resumed on another code version, or has not the table's most common one."""
        revisions = (tuple(run["code"]["revisions"]) for run in self._list_trained_runs(cell))
        return any(len(names) > 1 or names != self._revision_counts[0][0] for names in revisions)

    def describe_mixed_revisions(self) -> str | None:
        """Return a warning if the table's runs were not all trained by the same code."""
        counts = self._revision_counts
        if len(counts) < 2 and all(len(names) < 2 for names, _ in counts):
            return None
        listed = [f"{format_revisions(names)} ({format_count(count, 'run')})" for names, count in counts]
        if (omitted_count := len(listed) - MAX_LISTED_REVISION_COUNT) > 0:
            listed[MAX_LISTED_REVISION_COUNT:] = [f"and {omitted_count} more"]
        marks = "" if self.is_summary else " ◆ marks the cells with a run that does not use the first version alone."
        return f"Mixed code versions: {', '.join(listed)}.{marks}"

    def list_definitions(self) -> list[str]:
        texts = [self.source.caption, *self.source.notes]
        for panel in self.source.panels:
            texts += [panel.title, *(text for row in panel.header for text in row)]
            texts += [cell.text for row in panel.rows for cell in row[: panel.label_column_count]]
        text = replace_greek_names("\n".join(texts))
        return [definition for pattern, definition in DEFINITIONS.items() if re.search(pattern, text, re.MULTILINE)]

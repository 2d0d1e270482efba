"""Lay out one panel of a table: its scores, with the baselines, cited values and settings beside or below them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ablator.analysis.cells import PublishedValues, get_row_levels
from ablator.analysis.study_results import StudyResults, get_declared_problem, group_cells, have_same_problem
from ablator.report.captions import count_planned_seeds
from ablator.report.formatted_table import FormattedCell, Panel
from ablator.report.scores import Comparisons, format_scores
from ablator.report.setting_cells import ShownSetting
from ablator.schema.labels import build_label, flatten_label, format_key_value, get_metric
from ablator.schema.studies import Cell, Label, Layout
from core.config.keys import KEYS, get_key_group

EMPTY_CELL = FormattedCell("")
MIN_COMPACT_LEVEL_COUNT = 3  # from this many label columns on, each is headed by its key, and a flag is "yes" or "no"


@dataclass
class _Line:
    label: Label  # one entry per label column
    source: str  # an extra label column, which tells apart the lines of one row
    cells: list[FormattedCell]
    trailing: Comparisons = field(default_factory=dict)  # the cells of the trailing columns, by header


class PanelBuilder:
    """Baselines and cited values go in one of three positions, so that none is repeated without need.

    If the rows are designs on the same problems (`ranks_rows`), they are footer rows. Otherwise they are trailing
    columns if each row has one problem, and else extra lines below each row.
    """

    def __init__(
        self,
        results: StudyResults,
        table: Layout,
        cells: list[Cell],
        settings: list[ShownSetting],
        published: PublishedValues,
    ) -> None:
        self._results, self._table, self._cells, self._published = results, table, cells, published
        self._rows, self._columns = list(group_cells(cells, "row").values()), group_cells(cells, "column")
        self._axes = [(setting, setting.find_axis(cells)) for setting in settings]
        self._level_headers, self._labels = _format_row_labels(results, [row[0] for row in self._rows])
        rows_by_problems = defaultdict(list)
        for index, row in enumerate(self._rows):
            problems = tuple((*cell["column"], get_declared_problem(cell), cell.get("metric")) for cell in row)
            rows_by_problems[problems].append(index)
        has_one_cell_per_problem = all(len(set(map(get_declared_problem, row))) == len(row) for row in self._rows)
        self.ranks_rows = has_one_cell_per_problem and len(rows_by_problems) < len(self._rows)
        self._groups = list(rows_by_problems.values()) if self.ranks_rows else [[i] for i in range(len(self._rows))]

    def build_panel(self) -> Panel:
        body, footer = self._build_score_lines()
        for index, row in enumerate(self._rows):
            body[index][0].trailing.update({s.label: s.format_cell(row[0]) for s, axis in self._axes if axis == "row"})
            # A row's images and metrics share its runs, so its settings follow the last of them.
            if index + 1 == len(self._rows) or _get_run_ids(row) != _get_run_ids(self._rows[index + 1]):
                body[index] += [
                    _Line([], setting.label, self._align(row, map(setting.format_cell, row)))
                    for setting, axis in self._axes
                    if axis is None
                ]
        for setting in (setting for setting, axis in self._axes if axis == "column"):
            footer.append(_Line([setting.label], "", [setting.format_cell(c[0]) for c in self._columns.values()]))
        has_source = any(len(lines) > 1 for lines in body)
        return self._assemble([line for lines in body for line in lines], footer, has_source)

    def _build_score_lines(self) -> tuple[list[list[_Line]], list[_Line]]:
        """Return the lines of each row, and the footer's lines."""
        has_trailing = not self.ranks_rows and all(map(have_same_problem, self._rows))
        seed_counts, body, footer = count_planned_seeds(self._table), {}, []
        for indices in self._groups:
            first_row, cells = self._rows[indices[0]], [cell for index in indices for cell in self._rows[index]]
            problems = first_row[:1] if has_trailing else first_row
            scores, comparisons = format_scores(self._results, self._table, seed_counts, cells, problems)
            extra_lines = [
                _Line([], label, self._align(first_row, (column.get(label, EMPTY_CELL) for column in comparisons)))
                for label in dict.fromkeys(label for column in comparisons for label in column if not has_trailing)
            ]
            source = "measured" if self._published else "network" if extra_lines and not self.ranks_rows else ""
            for position, index in enumerate(indices):
                row_scores = self._align(self._rows[index], scores[position * len(first_row) :])
                body[index] = [_Line(self._labels[index], source, row_scores, comparisons[0] if has_trailing else {})]
                body[index] += self._iter_published_lines(self._rows[index])
            if self.ranks_rows:
                footer += [_Line(self._label_footer(indices, line.source), "", line.cells) for line in extra_lines]
            else:
                body[indices[0]] += extra_lines
        return [body[index] for index in sorted(body)], footer

    def _label_footer(self, indices: list[int], name: str) -> Label:
        """Keep the entries that the rows at `indices` share, such as the metric. `name` replaces the others."""
        levels = [set(entries) for entries in zip(*(self._labels[index] for index in indices), strict=True)]
        position = next((i for i, entries in enumerate(levels) if len(entries) > 1), 0)
        return [
            name if i == position else min(entries) if len(entries) == 1 else "" for i, entries in enumerate(levels)
        ]

    def _align(self, row: list[Cell], formatted: Iterable[FormattedCell]) -> list[FormattedCell]:
        """Fill the columns that `row` lacks, as when two tests have different images."""
        by_label = {tuple(cell["column"]): text for cell, text in zip(row, formatted, strict=False)}
        return [by_label.get(label, EMPTY_CELL) for label in self._columns]

    def _iter_published_lines(self, row: list[Cell]) -> Iterator[_Line]:
        if not self._published:
            return
        references = [self._published.get(id(cell)) for cell in row]
        means = [self._results.get_cell_value(cell, self._table["metric"]).mean for cell in row]
        differences = [None if m is None or r is None else m - r for m, r in zip(means, references, strict=True)]
        for source, numbers, spec in (("published", references, "z.2f"), ("difference", differences, "+z.2f")):
            yield _Line([], source, [EMPTY_CELL if n is None else FormattedCell(format(n, spec)) for n in numbers])

    def _assemble(self, body: list[_Line], footer: list[_Line], has_source: bool) -> Panel:
        lines, level_count = body + footer, len(self._level_headers)
        setting_labels = [setting.label for setting, _ in self._axes]
        trailing = sorted(dict.fromkeys(k for line in lines for k in line.trailing), key=setting_labels.__contains__)
        metric = get_metric(self._table["metric"], self._results.study.get("labels"))
        unlabeled_column = [] if "more_metrics" in self._table else [metric.short_label]
        columns = [[header] for header in self._level_headers] + [[""]] * has_source
        columns += [list(label) or unlabeled_column for label in self._columns] + [[label] for label in trailing]
        depth = max(map(len, columns))
        header = [list(level) for level in zip(*([""] * (depth - len(c)) + c for c in columns), strict=True)]
        rows = [
            [
                *map(FormattedCell, line.label + [""] * (level_count - len(line.label)) + [line.source] * has_source),
                *line.cells,
                *(line.trailing.get(label, EMPTY_CELL) for label in trailing),
            ]
            for line in lines
        ]
        title = flatten_label(self._cells[0]["panel"])
        return Panel(title, header, rows, level_count + has_source, footer_row_count=len(footer))


def _get_run_ids(row: list[Cell]) -> set[str]:
    return {run_id for cell in row for run_id in cell["ids"]}


def _format_row_labels(results: StudyResults, rows: list[Cell]) -> tuple[list[str], list[Label]]:
    """Return the headers of the label columns, and the entries of each row, given one cell per row."""
    levels: list[tuple[str, list[Any]]] = get_row_levels(rows)
    headers, columns = [], []
    for key, values in levels:
        texts = [format_key_value(key, value) for value in values]
        if not key and len(levels) >= MIN_COMPACT_LEVEL_COUNT:
            key, texts = _compact_level(results, rows, texts)
        headers.append(key and (KEYS[key].symbol or key))
        columns.append(texts)
    return headers, [list(label) for label in zip(*columns, strict=True)]


def _compact_level(results: StudyResults, rows: list[Cell], entries: list[str]) -> tuple[str, list[str]]:
    """Return the key whose values `entries` show, or "", and shorter entries for a column that it heads."""
    names = results.study.get("labels") or {}
    for key in rows[0]["settings"]:
        groups = ({name: cell["settings"].get(name) for name in get_key_group(key)} for cell in rows)
        if all(build_label(values, names) == [entry] for values, entry in zip(groups, entries, strict=True)):
            values = [cell["settings"][key] for cell in rows]
            if key in names or type(values[0]) not in (bool, int) or key == "size":
                return key, entries
            return key, [("yes" if v else "no") if isinstance(v, bool) else str(v) for v in values]
    return "", entries

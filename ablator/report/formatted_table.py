"""A format-independent table of plain text. Each output format applies its own escaping."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ablator.schema.labels import flatten_label

GREEK_LETTERS = {"omega": "ω", "sigma": "σ"}


class FormattedCell(NamedTuple):
    text: str
    is_best: bool = False
    run_ids: str = ""  # separated by spaces
    metric: str = ""  # `metric`, `test` and `image` identify the score of those runs that `text` is computed from
    test: str | None = None
    image: int | None = None


@dataclass
class Panel:
    title: str
    header: list[list[str]]  # one list per header row
    rows: list[list[FormattedCell]]
    label_column_count: int = 1  # the leading, left-aligned columns; the others hold numbers
    source_tables: list[int] = field(default_factory=list)  # numbers of the tables that it summarizes
    footer_row_count: int = 0  # the trailing rows that hold baselines, cited values or settings

    @property
    def heading(self) -> str:
        numbers = ", ".join(map(str, self.source_tables))
        return f"{self.title} (Table{'s' if len(self.source_tables) > 1 else ''} {numbers})" if numbers else self.title

    def select_columns(self, start: int, end: int) -> "Panel":
        """Return a panel with the label columns and the columns `start:end`."""
        header = [row[: self.label_column_count] + row[start:end] for row in self.header]
        return replace(self, header=header, rows=[row[: self.label_column_count] + row[start:end] for row in self.rows])

    def split_columns(self, fits: Callable[["Panel"], bool]) -> Iterator["Panel"]:
        """Split greedily into panels that satisfy `fits`, each with the label columns and at least one other."""
        start, column_count = self.label_column_count, len(self.header[0])
        for end in range(start + 1, column_count):
            if not fits(self.select_columns(start, end + 1)):
                yield self.select_columns(start, end)
                start = end
        yield self.select_columns(start, column_count)

    def iter_header_spans(self, level: int) -> Iterator[tuple[str, int, int]]:
        """Yield (text, start, end) for each run of columns whose header rows 0 to `level` are equal."""
        paths = list(zip(*self.header[: level + 1], strict=True))
        for _, group in itertools.groupby(range(len(paths)), key=lambda i: (paths[i], min(i, self.label_column_count))):
            columns = list(group)
            yield paths[columns[0]][-1], columns[0], columns[-1] + 1


@dataclass
class FormattedTable:
    name: str
    title: str
    caption: str
    panels: list[Panel]
    notes: list[str] = field(default_factory=list)
    number: int | None = None
    is_best_design: bool = False  # if True, the HTML page emphasizes the caption
    best_axis: str = "row"  # along which `is_best` compares cells
    caption_numbers: list[FormattedCell] = field(default_factory=list)  # substrings of `caption`, in their order there

    @property
    def heading(self) -> str:
        return ". ".join(filter(None, [self.name, self.title]))


def replace_control_characters(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]+", " ", text)


def replace_greek_names(text: str) -> str:
    return re.sub(r"\b(omega|sigma)=", lambda match: f"{GREEK_LETTERS[match[1]]}=", text)


def format_label(label: Iterable[str]) -> str:
    """Return a panel's, a line's or a column's label as a figure shows it."""
    return replace_greek_names(flatten_label(list(label)))

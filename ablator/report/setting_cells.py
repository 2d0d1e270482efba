"""The rows and columns in which a table shows its tuned values, and the amounts of training that its labels hide."""

from collections import defaultdict
from typing import NamedTuple

from ablator.analysis.hidden_settings import (
    TRAINING_AMOUNT_KEYS,
    collect_candidate_values,
    find_hidden_keys,
    list_tuned_keys,
)
from ablator.analysis.table_cells import list_base_cells
from ablator.analysis.tuning import find_edge_keys
from ablator.report.formatted_table import FormattedCell
from ablator.report.scores import TUNING_TEXT
from ablator.schema.labels import DisplayNames, find_display_name, format_key_value
from ablator.schema.studies import Axis, Cell, Layout, is_being_tuned
from core.config.keys import BUDGET_KEYS, KEYS

EDGE_MARK = "§"


class ShownSetting(NamedTuple):
    key: str
    is_tuned: bool
    names: DisplayNames | None

    @property
    def label(self) -> str:
        return (KEYS[self.key].symbol or self.key) + (" (tuned)" if self.is_tuned else "")

    def format_cell(self, cell: Cell) -> FormattedCell:
        if self.key in cell.get("tuned", ()) and is_being_tuned(cell):
            return FormattedCell(TUNING_TEXT)
        if (value := cell["settings"].get(self.key)) is None:
            is_unused = self.key in BUDGET_KEYS or not KEYS[self.key].has_effect(cell["settings"])
            return FormattedCell("–" if is_unused else "default")
        text = find_display_name(self.key, value, self.names) or KEYS[self.key].label(value)
        return FormattedCell(
            (text or format_key_value(self.key, value)) + EDGE_MARK * (self.key in find_edge_keys(cell))
        )

    def find_axis(self, cells: list[Cell]) -> Axis | None:
        """Return "column" or "row" if that label alone determines what is shown for `cells`, and otherwise None."""
        for axis in ("column", "row"):
            texts = defaultdict(set)
            for cell in cells:
                texts[tuple(cell[axis])].add(self.format_cell(cell))
            if all(len(group) == 1 for group in texts.values()):
                return axis
        return None


def list_shown_settings(table: Layout, names: DisplayNames | None) -> list[ShownSetting]:
    cells = list_base_cells(table)
    amounts = [key for key in find_hidden_keys(cells, names) if key in TRAINING_AMOUNT_KEYS]
    candidates = collect_candidate_values(cells)
    return [ShownSetting(key, key in candidates, names) for key in amounts + list_tuned_keys(cells)]

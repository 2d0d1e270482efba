"""The current schema's tables. The migrations create them, and the views that users query."""

from typing import Any

from sqlalchemy import JSON, Boolean, Column, Float, Integer, MetaData, Table, Text

from core.config.keys import KEYS
from core.config.registry import METRICS, list_step_metrics

ColumnTypes = dict[str, Any]


class IntegerOrText(Integer):
    """An INTEGER column that may also hold text, which SQLite stores unchanged."""

    @property
    def python_type(self) -> Any:
        return int | str


class IntegerOrReal(Integer):
    """An INTEGER column that may also hold a fraction, which SQLite stores as REAL."""

    @property
    def python_type(self) -> Any:
        return int | float


SETTING_TYPES: ColumnTypes = {
    name: {str: Text, int: Integer, float: Float, bool: Boolean}[key.type] for name, key in KEYS.items()
} | {"coils": IntegerOrText}
SCORE_TYPES: ColumnTypes = dict.fromkeys(METRICS, Float) | {
    "linear_psnr_db": Float, "linear_kind": Text, "best_epoch": Integer, "device": Text, "trained_in": Text,
    "device_kind": Text, "weight": Float,
}  # fmt: skip

metadata = MetaData()


def _define_table(name: str, primary_key: ColumnTypes, **other_columns: object) -> Table:
    columns: ColumnTypes = primary_key | other_columns
    return Table(name, metadata, *(Column(c, kind, primary_key=c in primary_key) for c, kind in columns.items()))


runs = _define_table(  # all tasks: runs and evaluations
    "runs",
    {"run_id": Text},
    kind=Text, state=Text, **SETTING_TYPES, data_id=Text, recipe_version=Integer, n_test=Integer, **SCORE_TYPES,
    note=Text, job_id=Text, spec=JSON, test_id=Text, arguments=Text,
)  # fmt: skip
steps = _define_table("steps", {"run_id": Text, "step": Integer}, **dict.fromkeys(list_step_metrics(), Float))
# `content` is JSON stored as Text, so that it is parsed only for the tasks that a report compares.
test_groups = _define_table("test_groups", {"run_id": Text}, content=Text)
image_scores = _define_table("image_scores", {"run_id": Text}, content=Text)
history = _define_table(
    "history",
    {"run_id": Text, "epoch": IntegerOrReal},
    updates=Integer, train_loss=Float, val_mse=Float, val_psnr_db=Float, seconds=Float,
)  # fmt: skip
attempts = _define_table(
    "attempts",
    {"run_id": Text, "started_at": Text},
    ended_at=Text, batch=Text, host=Text, device=Text, job_id=Text, versions=JSON, revision=Text,
    from_update=Integer, error=Text, eager_because=Text,
)  # fmt: skip
studies = _define_table("studies", {"name": Text}, planned_at=Text, definition=JSON)
members = _define_table("members", {"study": Text, "run_id": Text}, is_trial=Boolean)
tested = _define_table("tested", {"study": Text, "test": Text, "run_id": Text}, evaluation_id=Text)
study_files = _define_table("study_files", {"name": Text}, stamp=Text)

"""Add the keys that control how a user's data, masks and matrices are read."""

from alembic import op

from ablator.storage.database.migrations.views import append_view_column

revision = "0005"
down_revision = "0004"

COLUMNS = {
    "mask": "TEXT", "centred": "BOOLEAN", "pixel_order": "TEXT", "subject": "TEXT", "slice_axis": "INTEGER",
    "low": "FLOAT", "peak": "FLOAT",
}  # fmt: skip


def upgrade() -> None:
    for column, sql_type in COLUMNS.items():
        op.execute(f"ALTER TABLE runs ADD COLUMN {column} {sql_type}")
        append_view_column("results", column)
    op.execute("UPDATE runs SET pixel_order = 'row' WHERE matrix LIKE '%.npy' OR matrix LIKE '%.npz'")

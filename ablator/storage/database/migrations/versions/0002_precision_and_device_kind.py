"""Add each result's precision and device kind, and the reason why an attempt used no CUDA graph."""

from alembic import op

from ablator.storage.database.migrations.views import append_view_column

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for table, column in (("runs", "trained_in"), ("runs", "device_kind"), ("attempts", "eager_because")):
        op.execute(f"ALTER TABLE {table} ADD COLUMN {column} TEXT")
    append_view_column("results", "trained_in")

"""Add the key `sampling`."""

from alembic import op

from ablator.storage.database.migrations.views import append_view_column

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.execute("ALTER TABLE runs ADD COLUMN sampling TEXT DEFAULT 'uniform'")
    append_view_column("results", "sampling")

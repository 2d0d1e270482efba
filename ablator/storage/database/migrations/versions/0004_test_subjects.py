"""Add what comparisons need: each run's test set id, and its PSNR per group of test subjects."""

from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.execute("ALTER TABLE runs ADD COLUMN test_id TEXT")
    op.execute("UPDATE runs SET test_id = data_id")
    op.execute("CREATE TABLE test_groups (run_id TEXT NOT NULL PRIMARY KEY, content TEXT)")

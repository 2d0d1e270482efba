"""A helper for migrations, because SQLite has no ALTER VIEW."""

from alembic import op


def append_view_column(view: str, column: str) -> None:
    """Recreate `view` with `column` appended to its select list."""
    cursor = op.get_bind().exec_driver_sql("SELECT sql FROM sqlite_master WHERE name = ?", (view,))
    select_clause, _, rest = cursor.scalar_one().partition("FROM")
    op.execute(f"DROP VIEW {view}")
    op.execute(f"{select_clause.rstrip()}, {column} FROM{rest}")

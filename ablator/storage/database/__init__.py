"""The SQLite database, results.db. Only commands open it; jobs never do."""

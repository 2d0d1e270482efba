"""`Study` and the other Python entry points. Each syncs the database with jobs/ and returns data, never text."""

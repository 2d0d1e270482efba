"""Studies that train in rounds: `[tune]` and `seed = { min, max }`. Nothing here needs the database."""

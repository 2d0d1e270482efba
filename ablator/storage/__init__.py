"""On-disk state: the workspace layout, task directories, atomic files, leases, frozen code and the database."""

"""Submits tasks to SLURM, runs them inside jobs, and queries the state of those jobs."""

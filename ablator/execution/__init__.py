"""Executes tasks in worker processes, on this machine or through SLURM. This package never opens the database."""

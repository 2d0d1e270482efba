"""`ablator check`: test whether a machine or a SLURM node can run a study."""

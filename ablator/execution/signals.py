"""The signals on which a pool and its workers save checkpoints and exit."""

from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR2

STOP_SIGNALS = (SIGINT, SIGTERM, SIGUSR2, SIGHUP)
job_signals: list[int] = []  # received by this SLURM job, including those that arrived before its pool started

"""Training: `train` runs to the end, and a `Trainer` runs one update at a time."""

from core.training.trainer import Trainer, train

__all__ = ["Trainer", "train"]

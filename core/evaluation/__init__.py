"""Metrics, classical baselines and cost estimates. `score` evaluates a network on held-out patches."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from core.evaluation.scoring import score

__all__ = ["score"]


def __getattr__(name: str) -> Any:
    """Import `score` on first use, so that planning can import `training_cost` without importing torch."""
    if name != "score":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from core.evaluation.scoring import score

    return score

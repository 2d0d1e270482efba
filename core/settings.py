"""Public API: `Settings`, the validated choices of one run."""

from core.config.settings import Settings

__all__ = ["Settings"]

"""Public API: `Algorithm`, the base class for plugins, and the built-in algorithms."""

from core.models.algorithms import ADMM, AMP, PGD, Algorithm, DeMUN, Nesterov

__all__ = ["ADMM", "AMP", "PGD", "Algorithm", "DeMUN", "Nesterov"]

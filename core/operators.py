"""Public API: `Operator`, the base class for plugins, and the built-in operators."""

from core.measurement.operators import *  # noqa: F403

"""Public API: `Problem`, the patches and measurements that a run trains on, and `ScanProblem` for raw k-space."""

from core.measurement.problem import Problem
from core.measurement.scan_problem import ScanProblem

__all__ = ["Problem", "ScanProblem"]

"""Builds the network and its components from settings."""

import copy

import torch
from torch import nn

from core.config.registry import ALGORITHMS, PROJECTORS
from core.config.settings import Settings
from core.measurement.linear_estimate import LinearEstimate
from core.measurement.operators import Operator
from core.models.adapters import instantiate_projector
from core.models.scan_network import ScanNetwork
from core.models.unrolled import Unrolled


def build_algorithm(settings: Settings) -> nn.Module:
    return ALGORITHMS.load(settings.algorithm)(settings.steps, **settings.get_arguments("algorithm"))


def build_projector(settings: Settings) -> nn.Module:
    target, arguments = PROJECTORS.load(settings.projector), settings.get_arguments("projector")
    target = copy.deepcopy(target) if isinstance(target, nn.Module) else target  # never modify the user's instance
    sizes = settings.layers, settings.channels, settings.shape.channels
    projector = instantiate_projector(target, *sizes, settings.residual, arguments)
    return projector.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def build_network(settings: Settings, operator: Operator, linear: LinearEstimate | None = None) -> Unrolled:
    """Build a network whose projectors are copies of one. `linear` is required if `settings.needs_linear`."""
    settings = settings.resolved()
    algorithm, projector = build_algorithm(settings), build_projector(settings)
    # Only parameters are shared. Each step's inputs differ, so it keeps its own BatchNorm statistics.
    memo = {id(parameter): parameter for parameter in projector.parameters() if settings.shared}
    projectors = [copy.deepcopy(projector, dict(memo)) for _ in range(settings.steps)]
    return (ScanNetwork if settings.has_scans else Unrolled)(settings, operator, algorithm, projectors, linear)

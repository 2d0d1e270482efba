"""Count the `NetworkCost` of a network with plugins, by running it on one sample."""

import copy
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.config.settings import ResolvedSettings
from core.evaluation.inference_cost import create_flop_counter
from core.evaluation.training_cost import NetworkCost
from core.measurement.operators import Operator
from core.models.algorithms import DataFidelity, DeMUN, Projection
from core.models.factory import build_network
from core.models.parameter_kinds import explain_no_pretraining, find_layer_parameters, find_loaded_parameters
from core.models.unrolled import Unrolled
from core.utils.rng import use_seed

_OPERATOR_METHODS = ("forward", "adjoint", "apply_normal", "pinv")


class _CostMeter:
    """Attributes the FLOPs and the saved tensors of a forward pass to the operator, the projectors or the rest."""

    def __init__(self, network: Unrolled, get_total_flops: Callable[[], int]) -> None:
        self.get_total_flops, self.initial_flops = get_total_flops, 0
        self.flops: Counter[str] = Counter()
        self.call_flops: list[int] = []  # of each projection
        self.section: str | None = None
        self.weight_addresses = {weight.untyped_storage().data_ptr() for weight in network.parameters()}
        self.saved: dict[int, Tensor] = {}  # by address. The references keep the addresses distinct

    def wrap_inputs(self, _: object, inputs: tuple[Tensor, DataFidelity, list[Projection]]) -> tuple[Any, ...]:
        """Instrument the arguments of the algorithm, as a forward pre-hook."""
        x, data, projections = inputs
        operator, self.initial_flops = copy.copy(data.operator), self.get_total_flops()
        for name in _OPERATOR_METHODS:
            setattr(operator, name, self._wrap("operator", getattr(data.operator, name)))
        data = replace(data, operator=operator, backproject=self._wrap("operator", data.backproject))
        return x, data, [self._wrap("projector", project) for project in projections]

    def _wrap(self, section: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call_in_section(*arguments: Any, **keywords: Any) -> Tensor:
            if self.section:  # a projector that applies an operator which it received as context pays for it
                return function(*arguments, **keywords)
            self.section, initial_flops = section, self.get_total_flops()
            output = function(*arguments, **keywords)
            self.section, flops = None, self.get_total_flops() - initial_flops
            self.flops[section] += flops
            self.call_flops += [flops] * (section == "projector")
            return output

        return call_in_section

    def record_saved_tensor(self, tensor: Tensor) -> Tensor:
        is_counted = self.section != "operator" and tensor.layout == torch.strided
        if is_counted and (address := tensor.untyped_storage().data_ptr()) not in self.weight_addresses:
            self.saved[address] = tensor.detach()
        return tensor.detach()


def build_countable_network(settings: ResolvedSettings, operator: Operator, device: torch.device) -> Unrolled:
    """Build the network of `settings` without the linear estimate, which needs data and does not affect the count."""
    changes = {"start": "zero", "backprojection": settings.backprojection and "adjoint"}
    with use_seed(0, device):
        return build_network(settings.model_copy(update=changes), operator).to(device)


def count_network_cost(network: Unrolled, device: torch.device) -> NetworkCost:
    """Count a training pass of `network`, which it modifies. The operator's own work is excluded."""
    settings, patch_count = network.settings, math.prod(network.block_grid)
    network.set_learning(True)
    network.train().projectors.eval()  # BatchNorm cannot train on one sample
    for module in network.algorithm.children():
        module.eval()
    with use_seed(0, device):
        y = measure_random_patches(network.operator, patch_count, device)
        with create_flop_counter() as counter, torch.enable_grad():
            meter = _CostMeter(network, counter.get_total_flops)
            with (
                network.algorithm.register_forward_pre_hook(meter.wrap_inputs),
                torch.autograd.graph.saved_tensors_hooks(meter.record_saved_tensor, lambda tensor: tensor),
            ):
                network.compute_iterates(y, network.block_grid)
        flops = counter.get_total_flops() - meter.initial_flops - meter.flops["operator"]
        is_repeated = network.eval().has_repeated_projections(y)
    if isinstance(network.algorithm, DeMUN) and not find_layer_parameters(network):
        flops = meter.flops["projector"]  # its weighted sum of residuals is a matrix product, but no layer
    is_pretrained = not explain_no_pretraining(network, find_loaded_parameters(network))
    saved_sizes = [tensor.untyped_storage().nbytes() // 4 for tensor in meter.saved.values()]
    weights = (value for name, value in network.state_dict().items() if not name.startswith("operator."))
    return NetworkCost(
        forward_flops=round(flops / patch_count),
        pretraining_flops=round(is_pretrained * (1 + is_repeated) * sum(meter.call_flops[:1]) / patch_count),
        passes=max(1, math.ceil(len(meter.call_flops) / settings.steps)),
        weight_count=sum(weight.numel() for weight in weights if isinstance(weight, Tensor)),
        activation_count=sum(saved_sizes) // patch_count,
        layers=max(0, sum(weight.ndim > 1 for weight in network.projectors[0].parameters()) - 2),
        channels=max(1, max(saved_sizes, default=0) // (patch_count * settings.shape.pixel_count)),
    )


@torch.no_grad()
def measure_random_patches(operator: Operator, patch_count: int, device: torch.device) -> Tensor:
    x = torch.rand(patch_count, operator.image_shape.n, device=device)
    if (side_info := operator.get_side_info(np.zeros(patch_count, dtype=int))) is None:
        return operator(x)
    return torch.cat([operator.bind_side_info(side_info)(x), side_info], dim=1)

"""The `fast` recipe's classification of the parameters of layers, and its initialization of a projector.

Both run the module and ignore its class and attribute names, so equivalent modules are treated identically.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from core.models.context import Context
from core.models.parameter_kinds import find_layer_parameters
from core.models.unrolled import Unrolled
from core.utils.rng import use_seed

RANDOM_WEIGHT_SCALE = 0.35  # a near-identity convolution is the identity plus this times its random weights


class LayerRoles(NamedTuple):
    by_name: dict[str, str]  # of each trainable parameter: "first", "hidden", "last", "vector" or "other"
    depth: int  # the number of hidden convolutions that one input passes through


class _WeightTracer(TorchFunctionMode):
    """Records the names of the weights in the order in which operations use them, as one list for each chain."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters, self.names = parameters, {id(parameter): name for name, parameter in parameters.items()}
        self.chains: list[list[str]] = [[]]
        self.biases: set[str] = set()  # vectors that are passed to an operation together with a weight

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if isinstance(output, Tensor):
            names = [self.names[id(leaf)] for leaf in tree_leaves((args, kwargs)) if id(leaf) in self.names]
            if weights := [name for name in names if self.parameters[name].ndim > 1]:
                self.chains[-1] += weights
                self.biases.update(set(names).difference(weights))
        return output

    def assign_roles(self, parameters: Mapping[str, Tensor]) -> LayerRoles:
        chains = [used for chain in self.chains if (used := [name for name in chain if name in parameters])]

        def get_role(name: str, weight: Tensor) -> str:
            if weight.ndim < 2:
                return "vector"
            if any(chain[0] == name for chain in chains):
                return "first"
            if weight.ndim != 4 or weight.shape[1] == 1:
                return "other"
            return "last" if any(chain[-1] == name for chain in chains) or len(weight) == 1 else "hidden"

        roles = {name: get_role(name, weight) for name, weight in parameters.items() if weight.requires_grad}
        hidden = {name for name, role in roles.items() if role == "hidden"}
        traced_depth = max((len(hidden.intersection(chain)) for chain in chains), default=0)
        return LayerRoles(roles, traced_depth + len(hidden.difference(*chains)))


def classify_projector(projector: nn.Module, image: Tensor, contexts: Sequence[Context] = ({},)) -> LayerRoles:
    """Classify a projector's parameters. It is called with each of `contexts`, as steps may use different layers."""
    parameters = dict(projector.named_parameters())
    with torch.no_grad(), _WeightTracer(parameters) as tracer:
        for context in contexts:
            tracer.chains.append([])
            projector(image.clone(), **context)
    return tracer.assign_roles(parameters)


def classify_algorithm_layers(network: Unrolled, y: Tensor) -> LayerRoles:
    """Classify the parameters of the algorithm's layers. Those that run between two projections form one chain."""
    if not (layers := find_layer_parameters(network)):
        return LayerRoles({}, 0)
    parameters = dict(network.algorithm.named_parameters())
    traced = {name: p for name, p in parameters.items() if name in layers or p.ndim == 1}
    with use_seed(0, y.device), _WeightTracer(traced) as tracer:
        network.run_algorithm(y, lambda *_: tracer.chains.append([]))
    return tracer.assign_roles(layers | {name: parameters[name] for name in tracer.biases})


def initialize_projector(projector: nn.Module, roles: dict[str, str], image: Tensor, **context: Any) -> None:
    """Adjust the weights so that gradients reach the first layer, at any depth and with any final activation."""
    weights = dict(projector.named_parameters())
    first_weights = [weights[name] for name, role in roles.items() if role == "first"]

    def has_gradient() -> bool:
        if not (output := projector(image.clone(), **context)).requires_grad:
            return False
        gradient = torch.autograd.grad(output, first_weights, image, allow_unused=True)[0]
        return gradient is not None and bool(gradient.any())

    def negate_last_layers() -> None:
        last_layers = {name.rpartition(".")[0] for name, role in roles.items() if role == "last"}
        for name in roles:
            if name.rpartition(".")[0] in last_layers:
                weights[name].data.neg_()

    if not first_weights:
        return
    if not has_gradient():  # a final ReLU may be inactive for every pixel, which negating its input reverses
        negate_last_layers()
        if not has_gradient():
            negate_last_layers()
    if not has_gradient():  # the projector is zero-initialized on purpose
        return
    for weight in (weights[name].data for name, role in roles.items() if role == "hidden"):
        out_channels, in_channels, height, width = weight.shape
        if out_channels == in_channels:
            random_weight = weight.clone()
            weight.zero_()
            is_bypassed = has_gradient()  # by a skip connection
            weight.copy_(random_weight)
            if not is_bypassed:  # a chain of random layers would attenuate the signal
                weight.mul_(RANDOM_WEIGHT_SCALE)[:, :, height // 2, width // 2].diagonal().add_(1)

"""Identify the parameters of a plugin that training treats specially: loaded weights, and an algorithm's layers."""

import torch
from torch import Tensor, nn

from core.config.registry import is_plugin
from core.models.factory import build_projector
from core.models.unrolled import Unrolled
from core.utils.rng import use_seed


def find_loaded_parameters(network: Unrolled) -> set[str]:
    """Return the names of a projector's parameters that its constructor loads or computes, and does not draw.

    Those are equal under two seeds. A constant one, such as a zero bias, counts only if its module has a loaded
    parameter, or if the projector has no random one.
    """
    if not is_plugin(network.settings.projector):
        return set()
    builds = []
    for seed in (0, 1):
        with use_seed(seed, torch.device("cpu")):
            builds.append(dict(build_projector(network.settings).named_parameters()))
    first, second = builds
    fixed = {name for name, weight in first.items() if not nn.parameter.is_lazy(weight) and weight.equal(second[name])}
    loaded = {name for name in fixed if first[name].requires_grad and not _is_constant(first[name])}
    if loaded and len(fixed) == len(first):
        return fixed
    modules = {name.rpartition(".")[0] for name in loaded}
    return {name for name in fixed if name.rpartition(".")[0] in modules}


def explain_no_pretraining(network: Unrolled, loaded_names: set[str]) -> str | None:
    """Return why the projector cannot be pre-trained, or None. `loaded_names` is from `find_loaded_parameters`."""
    if network.projector_signature.requires_context:
        return "the projector requires keyword arguments from the algorithm"
    if all(name in loaded_names or not p.requires_grad for name, p in network.projectors[0].named_parameters()):
        return "the projector's weights are loaded or frozen"
    return None


def _is_constant(tensor: Tensor) -> bool:
    return bool((tensor == tensor.flatten()[:1]).all())


def find_layer_parameters(network: Unrolled) -> dict[str, nn.Parameter]:
    """Return the algorithm's parameters that belong to layers, as opposed to coefficients such as step sizes.

    They are those of a submodule with a `weight`, and any tensor that is shaped like a kernel or a dense matrix.
    """
    algorithm, max_coefficient_count = network.algorithm, network.settings.steps + 1

    def is_layer_parameter(name: str, parameter: Tensor) -> bool:
        owner = algorithm.get_submodule(name.rpartition(".")[0])
        is_kernel = parameter.ndim > 2 and parameter.shape[-1] > 1 and sum(size > 1 for size in parameter.shape) > 1
        is_matrix = sum(size > max_coefficient_count for size in parameter.shape) > 1
        is_pointwise_kernel = parameter.ndim == 4 and parameter.shape[1] > 1
        return is_kernel or is_matrix or is_pointwise_kernel or (owner is not algorithm and hasattr(owner, "weight"))

    return {name: p for name, p in algorithm.named_parameters() if is_layer_parameter(name, p)}

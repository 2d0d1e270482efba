"""`init`: start a whole network from a weights file."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from core.models.unrolled import Unrolled
from core.utils.errors import InputError, summarize_error

_FITTED_PREFIXES = ("start.", "wiener.weight")  # the linear estimate, which each run fits to its own problem
_OPTIONAL_PREFIXES = ("operator.", "wiener.")  # these depend on the operator, which may differ


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a .safetensors file, or a state dict that `torch.save` wrote. No code in the file runs."""
    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        weights: Any = (
            safetensors.torch.load(path.read_bytes()) if is_safetensors else torch.load(path, "cpu", weights_only=True)
        )
    except Exception as error:
        raise InputError(f"it is not a .safetensors file or a saved state_dict ({summarize_error(error)})") from None
    if not (isinstance(weights, dict) and all(isinstance(value, Tensor) for value in weights.values())):
        raise InputError("it is not a state_dict, which maps names to tensors")
    return dict(sorted(weights.items()))  # safetensors' order varies, and with it the first mismatch


def load_initial_weights(network: Unrolled, path: Path) -> list[str]:
    """Load the algorithm's and the projectors' weights, which must all match. Return notes for the run's log.

    A parameter of the operator or of the `wiener` backprojection is loaded if `network` trains one of that shape.
    """
    weights = {name: value for name, value in read_weights(path).items() if not name.startswith(_FITTED_PREFIXES)}
    trained_shapes = {name: p.shape for name, p in network.named_parameters() if p.requires_grad}
    unused = [
        name
        for name, value in weights.items()
        if name.startswith(_OPTIONAL_PREFIXES) and trained_shapes.get(name) != value.shape
    ]
    weights = {name: value for name, value in weights.items() if name not in unused}
    state = network.state_dict()
    for name in (
        name for name in state if not (name in weights or name.startswith(_OPTIONAL_PREFIXES + _FITTED_PREFIXES))
    ):
        raise InputError(f"it has no {name}, which this network needs")
    for name, value in weights.items():
        if name not in state:
            raise InputError(f"it has {name}, which this network lacks")
        if value.shape != state[name].shape:
            raise InputError(
                f"its {name} has shape {tuple(value.shape)}, and this network's {tuple(state[name].shape)}"
            )
        if not value.isfinite().all():
            raise InputError(f"its {name} is not finite")
    first_names: dict[int, str] = {}
    for name, parameter in network.named_parameters(remove_duplicate=False):
        first_name = first_names.setdefault(id(parameter), name)
        if first_name != name and name in weights and not weights[name].equal(weights.get(first_name, weights[name])):
            raise InputError(f"its {first_name} and {name} differ, and this network shares them")
    network.load_state_dict(weights, strict=False)
    return [f"init: {', '.join(unused)} not loaded, as this network trains no such parameter"] if unused else []

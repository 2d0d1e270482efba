"""The plugins that earlier releases trained differently. Only their runs have new ids, so no table mixes the two."""

from core.config.registry import RECIPES
from core.models.adapters import DenoiserAdapter
from core.models.parameter_kinds import find_layer_parameters, find_loaded_parameters
from core.models.unrolled import Unrolled


def list_revisions(network: Unrolled) -> list[str]:
    """Return the names of the changes that affect the training of `network`. They count in the run id."""
    settings = network.settings
    is_pretrained = RECIPES[settings.recipe].denoising_updates and settings.denoising != 0 and not settings.init
    adapters = (module for module in network.projectors[0].modules() if isinstance(module, DenoiserAdapter))
    conditions = {
        "step": network.passes_step,
        "noise-level": any(adapter.sigma_parameter != "sigma" for adapter in adapters),
        "algorithm-layers": settings.recipe == "fast" and find_layer_parameters(network),
        "loaded-weights": is_pretrained and find_loaded_parameters(network),
    }
    return [name for name, applies in conditions.items() if applies]

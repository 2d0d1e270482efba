"""The values that fastMRI's protocol and its masks imply, and the combinations of keys that are refused with them."""

from typing import Any

from core.config.keys import DATA_MAPS, DRAWN_MASKS, FASTMRI, KEYS
from core.config.registry import ALGORITHMS, PROJECTORS
from core.utils.errors import InputError

DEFAULT_ACCELERATION = 4.0
CENTER_SAMPLE_FRACTION = 0.32  # of the sampled columns: center_fraction is 0.08 at 4× and 0.04 at 8×
USE_SIMULATION = 'protocol = "simulated" computes measurements from the images instead'
VARNET_DEFAULTS = {"projector": "varnet", "steps": 12}  # with algorithm = "varnet"
VARNET_PROJECTOR_DEFAULTS = {"layers": 4, "channels": 18}  # with projector = "varnet"

_IMPLIED_VALUES = {"phase": "measured", "coils": DATA_MAPS, "crop": "whole", "denoising": 0}
_FIXED_KEYS = (
    *_IMPLIED_VALUES, "split", "colour", "sigma", "photons", "low", "peak", "patches", "blocks", "start",
    "learn_matrix", "augment", "sampling", "rate_mix",
)  # fmt: skip


def apply_varnet_defaults(chosen: dict[str, Any]) -> dict[str, Any]:
    """Complete `chosen` with the size of the published E2E-VarNet, if it selects that algorithm or its projector."""
    chosen = (VARNET_DEFAULTS if chosen.get("algorithm") == "varnet" else {}) | chosen
    return (VARNET_PROJECTOR_DEFAULTS if chosen.get("projector") == "varnet" else {}) | chosen


def resolve_scan_values(values: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of the effective `values` that `protocol` and a drawn mask determine.

    `given` has the values before any default was derived.
    """
    if values["protocol"] == FASTMRI:
        implied = _resolve_protocol(values, given)
    else:
        implied = {"protocol": "simulated"}
        for key, registry in (("algorithm", ALGORITHMS), ("projector", PROJECTORS)):
            if registry.get_metadata(values[key]).needs_scans:
                raise InputError(f'{key} = "{values[key]}" needs raw k-space as `data`, under protocol = "{FASTMRI}"')
    has_drawn_keys = values["acceleration"] or values["center_fraction"]
    mask = values["mask"] or ("random" if has_drawn_keys or values["protocol"] == FASTMRI else None)
    if mask in DRAWN_MASKS:
        return implied | _resolve_drawn_mask(values, mask)
    if has_drawn_keys:
        raise InputError(f"acceleration and center_fraction describe a drawn mask, but mask = {mask} is a file")
    return implied


def _resolve_protocol(values: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    if values["matrix"] != "fourier":
        raise InputError(f'protocol = "{FASTMRI}" needs matrix = "fourier", not "{values["matrix"]}"')
    conflicts = [key for key in _FIXED_KEYS if given[key] not in (None, KEYS[key].default, _IMPLIED_VALUES.get(key))]
    for key in conflicts + ["backprojection"] * (values["backprojection"] == "wiener"):
        value = f'"{given[key]}"' if isinstance(given[key], str) else str(given[key]).lower()
        raise InputError(
            f'{key} = {value} cannot be combined with protocol = "{FASTMRI}", which masks the measured k-space of '
            f"whole volumes. Omit it; or {USE_SIMULATION}"
        )
    if values["projector"] == "varnet" and (values["pass_features"] or not 1 <= values["layers"] <= 6):
        raise InputError('projector = "varnet" takes 1 to 6 poolings as `layers`, and no pass_features')
    return _IMPLIED_VALUES


def _resolve_drawn_mask(values: dict[str, Any], mask: str) -> dict[str, Any]:
    is_whole = values["protocol"] == FASTMRI or values["crop"] == "whole"
    if values["matrix"] != "fourier" or not is_whole or values["colour"]:
        raise InputError(
            f'mask = "{mask}", acceleration and center_fraction need matrix = "fourier" and crop = "whole", in gray'
        )
    acceleration = values["acceleration"] or round(1 / values["rate"], 9)
    center_fraction = values["center_fraction"] or compute_default_center_fraction(acceleration)
    if center_fraction >= 1 / acceleration:
        raise InputError(f"center_fraction = {center_fraction:g} must be below 1/acceleration = {1 / acceleration:g}")
    if mask == "equispaced" and acceleration % 1:
        raise InputError(f'mask = "equispaced" needs an integer acceleration, not {acceleration:g}')
    rate = values["rate"] if round(1 / values["rate"], 9) == acceleration else 1 / acceleration
    return {"mask": mask, "acceleration": acceleration, "center_fraction": center_fraction, "rate": rate}


def compute_default_center_fraction(acceleration: float) -> float:
    return round(CENTER_SAMPLE_FRACTION / acceleration, 6)

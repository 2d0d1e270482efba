"""The values that the keys of the measurement stage imply, and the combinations of them that are refused."""

from typing import Any

from core.config.ct_geometry import resolve_views
from core.config.keys import KEYS, extract_arguments, parse_rate_mix
from core.config.registry import OPERATORS, is_plugin
from core.utils.errors import InputError

WHOLE_IMAGE_OPERATORS = ("blur", "downsample")  # defined for an image of any size, with a rate that they imply
NOISE_KEYS = ("sigma", "noise", "photons")
MAX_EXACT_ENTRIES = 2**25
KERNEL_KEY = "matrix.kernel"  # for `blur`, it may name a file


def format_rate_mix(rates: Any) -> str:
    """Return the value of `rate_mix` for a list of rates, or for such a value in any order."""
    try:
        rates = parse_rate_mix(rates) if isinstance(rates, str) else rates
    except ValueError:
        rates = None
    is_valid = isinstance(rates, list) and all(type(rate) in (int, float) and 0 < rate <= 1 for rate in rates)
    if not is_valid or len(set(rates)) < 2:
        raise ValueError("a mix needs two or more different rates in (0, 1], as in rate = { mix = [0.1, 0.3] }")
    return "+".join(map(repr, sorted(set(map(float, rates)))))


def resolve_measurement_values(values: dict[str, Any], has_explicit_rate: bool) -> dict[str, Any]:
    """Return the effective `noise`, `rate` and `views`, given all other effective `values`."""
    matrix, rate = values["matrix"], values["rate"]
    noise = values["noise"] or ("poisson" if values["photons"] else "gaussian")
    if noise == "poisson":
        _check_poisson(values)
    is_complex = values["phase"] != "none" and not is_plugin(matrix)
    if values["learn_matrix"] and (matrix in ("fourier", "radon", *WHOLE_IMAGE_OPERATORS) or is_complex):
        raise InputError(
            "learn_matrix trains a dense real matrix, from gaussian, pca, dct, inpainting, a file or a plugin, for "
            f'real images; got matrix = "{matrix}", phase = "{values["phase"]}"'
        )
    if values["backprojection"] == "exact" and KEYS["backprojection"].has_effect(values):
        check_exact_backprojection(values)
    if values["rate_mix"]:
        _check_rate_mix(values)
        if matrix == "radon" and values["views"] and not has_explicit_rate:
            raise InputError(f"views = {values['views']} fixes one rate, so it cannot be combined with a mix of rates")
        rate = max(parse_rate_mix(values["rate_mix"]))
    if matrix == "radon":
        return {"noise": noise} | resolve_views(values | {"rate": rate}, has_explicit_rate)
    for key in ("start", "backprojection"):
        if values[key] == "fbp":
            raise InputError(f'{key} = "fbp" needs matrix = "radon", not "{matrix}"')
    if matrix in WHOLE_IMAGE_OPERATORS:
        if values["blocks"] > 1:
            raise InputError(f'matrix = "{matrix}" acts on whole images, not on blocks; omit blocks and raise size')
        rate = 1.0 if matrix == "blur" else 1 / _get_downsampling_factor(values) ** 2
    return {"noise": noise, "rate": rate}


def check_exact_backprojection(values: dict[str, Any]) -> None:
    """Raise InputError unless the problem `values` has one operator that samples whole rows of complex images."""
    is_supported = values["matrix"] == "fourier" and values["phase"] != "none" and isinstance(values["coils"], int)
    if not is_supported or values["mask"]:
        raise InputError(
            'backprojection = "exact" needs matrix = "fourier" with complex images, a number of simulated `coils` and '
            'no `mask`; use "pinv"'
        )
    if (entry_count := values["size"] ** 2 * (values["width"] or values["size"])) > MAX_EXACT_ENTRIES:
        raise InputError(f'backprojection = "exact" needs size² × width ≤ {MAX_EXACT_ENTRIES:,}, not {entry_count:,}')


def _check_poisson(values: dict[str, Any]) -> None:
    if not values["photons"]:
        raise InputError('noise = "poisson" needs `photons`, the expected count at full scale')
    if values["phase"] != "none":
        raise InputError(f'noise = "poisson" needs real intensities, not complex images (phase = "{values["phase"]}")')


def _check_rate_mix(values: dict[str, Any]) -> None:
    matrix, prefix = values["matrix"], f"rate = {{ mix = {parse_rate_mix(values['rate_mix'])} }}"
    if matrix not in OPERATORS or matrix in WHOLE_IMAGE_OPERATORS:
        raise InputError(f'{prefix} needs a built-in matrix that takes a rate, not "{matrix}"')
    for key in ("mask", "learn_matrix", "coils"):
        if values[key] and not (key == "coils" and (isinstance(values[key], int) or matrix != "fourier")):
            raise InputError(f"{prefix} builds one operator per rate, so it cannot be combined with {key}")


def _get_downsampling_factor(values: dict[str, Any]) -> int:
    factor = (OPERATORS["downsample"].argument_defaults | extract_arguments("matrix", values))["factor"]
    size, width = values["size"], values["width"] or values["size"]
    if type(factor) is not int or factor < 2 or size % factor or width % factor:
        raise InputError(f"matrix.factor = {factor} must be an integer of at least 2 that divides {size}×{width}")
    return factor

"""The parallel-beam geometry of `radon`: its views, detectors and arguments. Planning uses this without torch."""

import math
from collections.abc import Mapping
from typing import Any

from core.config.keys import extract_arguments
from core.config.registry import OPERATORS
from core.utils.errors import InputError
from core.utils.shape import GRAY, Shape, Size, to_shape

RATE_DENOMINATORS = (4, 10, 20, 40, 100, 1000, 10_000)  # from round rates to ones that distinguish any view counts
MAX_ATTENUATION = 50  # exp(−√2 · 50) is still a normal float32


def count_detectors(size: Size) -> int:
    return math.ceil(math.hypot(*to_shape(size)[1:])) + 1


def count_views(size: Size, sampling_rate: float) -> int:
    """Return ⌈sampling_rate · longer side⌉. The product is rounded first, or 0.07 · 100 would give 8."""
    return max(1, math.ceil(round(sampling_rate * max(to_shape(size)[1:]), 9)))


def compute_canonical_rate(size: Size, view_count: int) -> float:
    """Return the roundest sampling rate that gives `view_count` views."""
    side = max(to_shape(size)[1:])
    rates = (view_count * denominator // side / denominator for denominator in RATE_DENOMINATORS)
    return next(rate for rate in rates if rate and count_views(size, rate) == view_count)


def _get_plane(values: Mapping[str, Any]) -> Shape:
    return Shape(GRAY, values["size"], values.get("width") or values["size"])


def get_radon_arguments(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `offset` and `attenuation`, from `values` such as {"matrix.offset": 0.5} or from their defaults."""
    return OPERATORS["radon"].argument_defaults | extract_arguments("matrix", values)


def resolve_views(values: Mapping[str, Any], has_explicit_rate: bool) -> dict[str, Any]:
    """Return the effective `views` and `rate` of a `radon` problem, each of which implies the other."""
    arguments, plane, views = get_radon_arguments(values), _get_plane(values), values["views"]
    if not 0 <= arguments["offset"] < 1:
        raise InputError(f"matrix.offset = {arguments['offset']} must lie in [0, 1), as a fraction of the angular step")
    if not 0 < arguments["attenuation"] <= MAX_ATTENUATION:
        raise InputError(f"matrix.attenuation = {arguments['attenuation']} must lie in (0, {MAX_ATTENUATION}]")
    implied_views = count_views(plane, values["rate"])
    if views and not has_explicit_rate:
        return {"views": views, "rate": compute_canonical_rate(plane, views)}
    if views and views != implied_views:
        raise InputError(
            f"views = {views}, but rate = {values['rate']} gives {implied_views} views of {plane} pixels; omit either"
        )
    return {"views": implied_views, "rate": values["rate"]}


def canonicalize_views(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` as a run id hashes them: under `radon`, one `rate` stands for each view count."""
    if values.get("matrix") != "radon":
        return dict(values)
    plane = _get_plane(values)
    return {**values, "views": None, "rate": compute_canonical_rate(plane, count_views(plane, values["rate"]))}


def estimate_transmission_sigma(size: Size, sampling_rate: float, photons: float, attenuation: float) -> float:
    """Return the standard deviation of a normalized measurement through a mid-gray image, with ‖A‖² ≈ views · side."""
    side, counts = max(to_shape(size)[1:]), max(1, photons * math.exp(-attenuation / 2))
    return math.sqrt(side / (counts * count_views(size, sampling_rate))) / attenuation

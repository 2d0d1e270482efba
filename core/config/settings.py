"""The validated settings of one run: a pydantic model generated from `keys`."""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator

from core.config.ct_geometry import estimate_transmission_sigma, get_radon_arguments
from core.config.keys import BUDGET_KEYS, FASTMRI, KEYS, Key, Keys, extract_arguments, is_argument_key
from core.config.measurement_rules import format_rate_mix, resolve_measurement_values
from core.config.registry import RECIPES, USE_MASK, is_plugin
from core.config.scan_rules import apply_varnet_defaults, resolve_scan_values
from core.utils.errors import InputError, format_unknown_choice
from core.utils.shape import COLOR, COMPLEX, GRAY, Shape


def _validate_choice(key: Key, name: str) -> str:
    name, choices = name.strip(), key.registry or key.choices
    if (key.accepts_plugins and is_plugin(name)) or key.is_path(name):
        return name
    if key.name == "matrix" and re.search(r"\.(png|jpe?g|tiff?|bmp|gif)$", name, re.IGNORECASE):
        raise ValueError(f"an image file cannot be a matrix. {USE_MASK}")
    if name.lower() not in choices:
        raise ValueError(format_unknown_choice(key.name, name, choices))
    return name.lower()


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _validate_fraction(value: float) -> float:
    if not 0 < value <= 1:
        raise ValueError("must lie in (0, 1]")
    return value


def _reject_empty(text: str) -> str:
    """Check the length here, because pydantic's `min_length` rejects a path that is not valid UTF-8."""
    if not text:
        raise ValueError("must not be empty")
    return text


def _validate_regex(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


_CHECKS_BY_TYPE = {
    int: [Field(lt=2**31), BeforeValidator(_reject_boolean)],
    # Adding 0.0 turns -0.0, which would hash differently, into 0.0.
    float: [Field(allow_inf_nan=False), BeforeValidator(_reject_boolean), AfterValidator(lambda value: value + 0.0)],
}


def build_validated_type(key: Key) -> Any:
    """Return the key's type, annotated with its pydantic constraints and validators."""
    limits: Any = key.limits
    checks = [
        AfterValidator(_reject_empty) if "min_length" in limits else Field(**limits),
        *_CHECKS_BY_TYPE.get(key.type, ()),
    ]
    if key.is_fraction:
        checks.append(AfterValidator(_validate_fraction))
    if key.name == "rate_mix":
        checks.append(AfterValidator(format_rate_mix))
    if key.is_regex:
        checks.append(AfterValidator(_validate_regex))
    if key.registry is not None or key.choices:
        checks.append(AfterValidator(partial(_validate_choice, key)))
    annotated: Any = Annotated[key.type, *checks]
    if str in get_args(key.annotation)[1:]:  # a number or a file name
        annotated |= Annotated[str, Field(strict=True), AfterValidator(_reject_empty)]
    return annotated if key.annotation is key.type else annotated | None


if TYPE_CHECKING:

    class _Fields(Keys, BaseModel): ...

else:
    _Fields = create_model("_Fields", **{name: (build_validated_type(key), key.default) for name, key in KEYS.items()})


class Settings(_Fields):
    """The values as given. Derived defaults are left to `resolved`, so they cannot go stale in a modified copy."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    arguments: dict[str, Any] = Field({})  # constructor arguments, by keys such as "projector.depth"
    maps_shape: tuple[int, ...] = (1, 1)  # of coil maps that are not simulated: (images, coils, height, width)

    if TYPE_CHECKING:

        def __init__(self, **values: Any) -> None: ...

    @model_validator(mode="before")
    @classmethod
    def _collect_arguments(cls, values: dict[str, Any]) -> dict[str, Any]:
        arguments = {k: v for k, v in values.items() if is_argument_key(k)}
        fields = apply_varnet_defaults({k: v for k, v in values.items() if k not in arguments})
        if isinstance(rate := fields.get("rate"), dict) and rate.keys() == {"mix"}:
            fields["rate_mix"] = format_rate_mix(fields.pop("rate")["mix"])
        return fields | {"arguments": values.get("arguments", {}) | arguments}

    def get_arguments(self, key: str) -> dict[str, Any]:
        return extract_arguments(key, self.arguments)

    @property
    def shape(self) -> Shape:
        channels = COLOR if self.colour else GRAY if self.phase in (None, "none") and not self.has_scans else COMPLEX
        return Shape(channels, self.size, self.width or self.size)

    @property
    def has_scans(self) -> bool:
        """Whether the measurements are read from raw k-space, and not simulated."""
        return self.protocol == FASTMRI

    @property
    def nominal_sigma(self) -> float:
        """The standard deviation of the noise on a unit-norm measurement of a mid-gray image."""
        if self.noise == "relative":
            return 0.5 * self.sigma
        if self.photons and self.matrix == "radon":
            rate, attenuation = self.resolved().rate, get_radon_arguments(self.arguments)["attenuation"]
            return math.hypot(self.sigma, estimate_transmission_sigma(self.shape, rate, self.photons, attenuation))
        return math.sqrt(self.sigma**2 + 0.5 / self.photons) if self.photons else self.sigma

    @property
    def needs_linear(self) -> bool:
        return self.start == "linear" or self.backprojection == "wiener"

    @model_validator(mode="after")
    def _validate_budget(self) -> "Settings":
        if len(given := [name for name in KEYS if name in BUDGET_KEYS and getattr(self, name)]) > 1:
            values = ", ".join(f"{name} = {getattr(self, name)}" for name in given)
            raise ValueError(f"give {given[0]} or {given[1]}, not both: {values}")
        return self

    def resolve_values(self) -> dict[str, Any]:
        """Return the effective values: the recipe's defaults are filled in, and a key that has no effect is None."""
        recipe, given = RECIPES[self.recipe], vars(self)
        values = {name: key.default if given[name] is None else given[name] for name, key in KEYS.items()}
        batch_size = -(-(self.batch_size or recipe.batch_size) // self.blocks**2) * self.blocks**2
        values |= {"batch_size": batch_size, "lr": self.lr or recipe.lr, **self.arguments}
        values |= {"coils": self.coils or 1, "phase": self.phase or "none"}
        values["init"] = None if self.init == "none" else self.init
        values["width"] = None if self.width == self.size else self.width
        values |= resolve_scan_values(values, given)
        if self.colour and (values["phase"] != "none" or (self.matrix == "fourier" and values["coils"] != 1)):
            raise InputError(f"colour = true allows no phase or coils: phase = {self.phase}, coils = {self.coils}")
        if self.blocks > 1 and self.crop != "tiles":
            raise InputError(f'blocks = {self.blocks} needs crop = "tiles", not "{self.crop}"')
        if self.mask and self.matrix not in ("fourier", "inpainting"):
            raise InputError(f'mask needs matrix = "fourier" or "inpainting", not "{self.matrix}"')
        values["pixel_order"] = self.pixel_order or ("column" if _MATLAB_FILE.search(self.matrix) else "row")
        if not (self.updates or self.epochs or self.flop_budget):
            values |= {"updates": recipe.updates, "epochs": recipe.epochs}
        values |= resolve_measurement_values(values, has_explicit_rate="rate" in self.model_fields_set)
        return values | {key.name: None for key in _CONDITIONAL_KEYS if not key.has_effect(values)}

    def resolved(self) -> "ResolvedSettings":
        return ResolvedSettings.from_values(self.resolve_values(), self.maps_shape)


_MATLAB_FILE = re.compile(r"\.mat(#.+)?$", re.IGNORECASE)
_CONDITIONAL_KEYS = [key for key in KEYS.values() if key.option_of or key.ignored_by]


class ResolvedSettings(Settings):
    model_config = ConfigDict(defer_build=True)

    if TYPE_CHECKING:
        batch_size: int
        lr: float

    @classmethod
    def from_values(cls, values: dict[str, Any], maps_shape: Sequence[int] = (1, 1)) -> "ResolvedSettings":
        """Construct from the result of `resolve_values`, without validation."""
        arguments = {name: values[name] for name in values if "." in name}
        return cls.model_construct(**values, arguments=arguments, maps_shape=tuple(maps_shape))

    def count_updates(self, n_train: int) -> int:
        return self.updates or (self.epochs or 0) * math.ceil(n_train / self.batch_size)

    def count_pretraining_updates(self, n_train: int) -> int:
        """Return `denoising` if it is set, otherwise the recipe's count, capped at four times the training updates."""
        if self.init:
            return 0
        if self.denoising is not None:
            return self.denoising
        return min(RECIPES[self.recipe].denoising_updates, 4 * self.count_updates(n_train))

    @property
    def pretraining_batch_size(self) -> int:
        return min(4, self.batch_size)

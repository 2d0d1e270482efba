"""The declarations of all grid keys, from which validation, run ids, columns, captions and record upgrades derive.

Only `settings` imports pydantic, which is slow to import, so commands that only read results start quickly.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache
from typing import Any, get_args

from core.config.registry import ALGORITHMS, DISTANCES, OPERATORS, PROJECTORS, RECIPES, Registry, is_matrix_file

SAMPLE_PHOTOS = "sample photos"  # the stored value of `data = None`
RANDOM_ELLIPSES = "random ellipses"  # the value of `data` that generates CT phantoms
DATA_MAPS = "data"  # the value of `coils` that estimates the coil maps from the dataset's k-space
FASTMRI = "fastmri"  # the value of `protocol` that masks the measured k-space of `data`
DRAWN_MASKS = ("random", "equispaced", "equispaced_fraction")  # the values of `mask` that are not files
NO_LEGACY_VALUE: Any = object()


class Role(Enum):
    PROBLEM = auto()  # defines the measurements
    DATA = auto()  # defines the extracted patches
    NETWORK = auto()
    TRAINING = auto()


@dataclass(frozen=True)
class Key:
    default: Any
    role: Role
    # The effective value before the key existed. Run ids, captions and files omit the key while it has this value.
    legacy_value: Any = NO_LEGACY_VALUE

    choices: Collection[str] = ()
    registry: Registry[Any] | None = None  # versioned choices
    accepts_plugins: bool = False
    is_path: Callable[[Any], bool] = lambda value: False
    limits: Mapping[str, float] = field(default_factory=dict)  # keyword arguments of pydantic.Field
    is_fraction: bool = False  # whether the value must be in (0, 1]
    is_regex: bool = False
    versions: Mapping[str, int] = field(default_factory=dict)  # for choices whose results have changed

    option_of: tuple[str, str] | None = None  # (key, value): this key has an effect only if that key has that value
    ignored_by: tuple[str, Callable[[Any], bool]] | None = None  # (key, predicate): no effect if it is true
    derived_from: tuple[str, ...] = ()  # keys that can determine the resolved value

    symbol: str | None = None  # replaces the name in a "name=value" label
    label: Callable[[Any], str | None] = lambda value: None  # replaces the whole label
    hides_default: bool = False  # whether captions omit the default value

    name: str = ""
    annotation: Any = None

    @property
    def type(self) -> Any:
        """The first member of the annotation, such as `int` for `int | None`."""
        return (get_args(self.annotation) or [self.annotation])[0]

    def has_effect(self, values: Mapping[str, Any]) -> bool:
        """Return False if another key in `values` disables this key."""
        if self.option_of and self.option_of[0] in values:
            return bool(values[self.option_of[0]] == self.option_of[1])
        return not (self.ignored_by and self.ignored_by[0] in values and self.ignored_by[1](values[self.ignored_by[0]]))


def declare_key(default: Any, role: Role, **options: Any) -> Any:
    return Key(default, role, **options)


def declare_component(default: str, role: Role, registry: Registry[Any], **options: Any) -> Any:
    """Declare a key whose value is a name in `registry` or a plugin."""
    options["label"] = lambda name: registry.get_metadata(name).label
    return Key(default, role, registry=registry, accepts_plugins=True, **options)


def declare_flag(true_label: str, false_label: str) -> Any:
    """Declare a boolean network option that is off in the paper."""
    return Key(False, Role.NETWORK, legacy_value=False, label={True: true_label, False: false_label}.get)


def is_weights_path(value: Any) -> bool:
    """Return whether a value of `init` is a file path rather than a run id, which is hexadecimal."""
    return isinstance(value, str) and not re.fullmatch("none|[0-9a-fA-F]{4,16}", value)


def is_mask_file(value: Any) -> bool:
    return bool(value) and value not in DRAWN_MASKS


def parse_rate_mix(text: str | None) -> list[float]:
    """Return the rates of a value of `rate_mix`, such as "0.1+0.3"."""
    return list(map(float, text.split("+"))) if text else []


PROBLEM, DATA, NETWORK, TRAINING = Role
_LOSS_LABELS = {"intermediate": "intermediate loss", "skip": "skip loss", "last": "last-layer loss"}


class Keys:
    """The keys, in caption and column order. None selects the default or the recipe's value."""

    algorithm: str = declare_component("demun", NETWORK, ALGORITHMS)
    residual: bool = declare_key(True, NETWORK, label={True: "residual", False: "no residual"}.get)
    steps: int = declare_key(
        15, NETWORK, limits={"ge": 1, "le": 1000}, label=lambda n: "1 step" if n == 1 else f"{n} steps"
    )
    backprojection: str | None = declare_key(
        "adjoint",
        NETWORK,
        choices=("adjoint", "pinv", "exact", "wiener", "fbp"),
        versions={"exact": 2},
        ignored_by=("algorithm", lambda name: not ALGORITHMS.get_metadata(name).uses_backprojection),
        hides_default=True,
    )
    start: str = declare_key(
        "zero", NETWORK, choices=("zero", "linear", "fbp"), versions={"linear": 2}, hides_default=True
    )

    projector: str = declare_component("dncnn", NETWORK, PROJECTORS, hides_default=True)
    layers: int = declare_key(5, NETWORK, limits={"ge": 0, "le": 1000}, symbol="L")
    channels: int = declare_key(64, NETWORK, limits={"ge": 1, "le": 4096})

    shared: bool = declare_flag("shared weights", "separate weights")
    pass_features: bool = declare_flag("features passed", "no features passed")
    normalise: bool = declare_flag("normalised", "not normalised")
    learn_matrix: bool = declare_flag("learned matrix", "fixed matrix")
    blocks: int = declare_key(1, NETWORK, legacy_value=1, limits={"ge": 1, "le": 16})
    distance: str = declare_component("mse", TRAINING, DISTANCES, legacy_value="mse")
    loss: str = declare_key("intermediate", TRAINING, choices=_LOSS_LABELS, label=_LOSS_LABELS.get)
    omega: float | None = declare_key(1.0, TRAINING, is_fraction=True, option_of=("loss", "intermediate"))
    skip: int | None = declare_key(5, TRAINING, limits={"ge": 1}, option_of=("loss", "skip"))

    matrix: str = declare_component("gaussian", PROBLEM, OPERATORS, is_path=is_matrix_file)
    mask: str | None = declare_key(None, PROBLEM, legacy_value=None, limits={"min_length": 1}, is_path=is_mask_file)
    centred: bool | None = declare_key(
        None, PROBLEM, legacy_value=None, ignored_by=("mask", lambda mask: not is_mask_file(mask))
    )
    pixel_order: str | None = declare_key(
        None,
        PROBLEM,
        legacy_value="row",
        choices=("row", "column"),
        ignored_by=("matrix", lambda name: not is_matrix_file(name)),
    )
    coils: int | str | None = declare_key(
        None,
        PROBLEM,
        legacy_value=1,
        limits={"ge": 1, "le": 128},
        is_path=lambda value: isinstance(value, str) and value != DATA_MAPS,
        ignored_by=("matrix", lambda name: name != "fourier"),
        label=lambda value: f"{value} coils" if isinstance(value, int) and value > 1 else None,
    )
    rate: float = declare_key(0.1, PROBLEM, is_fraction=True, derived_from=("views", "rate_mix", "acceleration"))
    views: int | None = declare_key(
        None,
        PROBLEM,
        legacy_value=None,
        limits={"ge": 1, "le": 10_000},
        ignored_by=("matrix", lambda name: name != "radon"),
        derived_from=("rate", "rate_mix", "size", "width"),
        label=lambda count: "1 view" if count == 1 else f"{count} views",
    )
    acceleration: float | None = declare_key(None, PROBLEM, legacy_value=None, limits={"ge": 1}, derived_from=("rate",))
    center_fraction: float | None = declare_key(
        None, PROBLEM, legacy_value=None, is_fraction=True, derived_from=("rate", "acceleration")
    )
    sigma: float = declare_key(0.0, PROBLEM, limits={"ge": 0})
    noise: str | None = declare_key(
        None, PROBLEM, legacy_value="gaussian", choices=("gaussian", "poisson", "relative"), derived_from=("photons",)
    )
    photons: float | None = declare_key(
        None, PROBLEM, legacy_value=None, limits={"gt": 0, "le": 1e9}, option_of=("noise", "poisson")
    )
    size: int = declare_key(50, DATA, limits={"ge": 4, "le": 1024}, label=lambda size: f"{size}x{size}")

    width: int | None = declare_key(None, DATA, legacy_value=None, limits={"ge": 4, "le": 1024}, derived_from=("size",))
    colour: bool = declare_key(False, DATA, legacy_value=False, label={True: "colour", False: "grey"}.get)
    phase: str | None = declare_key(None, DATA, legacy_value="none", choices=("none", "measured", "simulated"))
    protocol: str | None = declare_key(
        None, DATA, legacy_value="simulated", choices=(FASTMRI, "simulated"), label={FASTMRI: "fastMRI protocol"}.get
    )
    data: str | None = declare_key(
        None,
        DATA,
        limits={"min_length": 1},
        is_path=lambda value: bool(value) and value != RANDOM_ELLIPSES,
        label={name: name for name in (SAMPLE_PHOTOS, RANDOM_ELLIPSES)}.get,
    )
    patches: int = declare_key(25_000, DATA, limits={"ge": 1}, ignored_by=("protocol", lambda name: name == FASTMRI))
    split: str = declare_key("photo", DATA, choices=("photo", "patch"))
    crop: str = declare_key("tiles", DATA, choices=("tiles", "whole", "centre"))
    subject: str | None = declare_key(None, DATA, legacy_value=None, limits={"min_length": 1}, is_regex=True)
    slice_axis: int | None = declare_key(None, DATA, legacy_value=None, limits={"ge": -1, "le": 4})
    axes: str | None = declare_key(None, DATA, legacy_value=None, limits={"min_length": 1})
    fftshift: str | None = declare_key(None, DATA, legacy_value=None, choices=("none", "y", "x", "both"))
    low: float | None = declare_key(None, DATA, legacy_value=None)
    peak: float | None = declare_key(None, DATA, legacy_value=None)

    recipe: str = declare_key("fast", TRAINING, registry=RECIPES)
    init: str | None = declare_key(None, TRAINING, legacy_value=None, limits={"min_length": 1}, is_path=is_weights_path)
    updates: int | None = declare_key(
        None, TRAINING, limits={"ge": 1}, derived_from=("recipe", "epochs", "flop_budget")
    )
    epochs: int | None = declare_key(
        None, TRAINING, limits={"ge": 1}, derived_from=("recipe", "updates", "flop_budget")
    )
    flop_budget: float | None = declare_key(
        None, TRAINING, legacy_value=None, limits={"gt": 0}, derived_from=("updates", "epochs")
    )
    denoising: int | None = declare_key(
        None,
        TRAINING,
        legacy_value=None,
        limits={"ge": 0},
        ignored_by=("recipe", lambda name: not RECIPES[name].denoising_updates),
    )
    sampling: str = declare_key("uniform", TRAINING, legacy_value="uniform", choices=("uniform", "detail"))
    augment: str = declare_key("none", TRAINING, legacy_value="none", choices=("none", "dihedral", "crop"))
    rate_mix: str | None = declare_key(
        None, TRAINING, legacy_value=None, label=lambda mix: mix and f"mix of rates {mix}"
    )
    batch_size: int | None = declare_key(None, TRAINING, limits={"ge": 1}, derived_from=("recipe", "blocks"))
    lr: float | None = declare_key(None, TRAINING, limits={"gt": 0}, derived_from=("recipe",))
    precision: str = declare_key("mixed", TRAINING, choices=("mixed", "fp32"))
    seed: int = declare_key(0, TRAINING, limits={"ge": 0})


class _KeyTable(dict[str, Key]):
    """The declared keys. Indexing also accepts an argument key, such as "projector.depth"."""

    def __missing__(self, name: str) -> Key:
        if not is_argument_key(name):
            raise KeyError(name)
        return Key(None, self[get_parent_key(name)].role, legacy_value=None, name=name)


KEYS = _KeyTable(
    (name, replace(vars(Keys)[name], name=name, annotation=annotation))
    for name, annotation in Keys.__annotations__.items()
)
DATA_KEYS = tuple(name for name, key in KEYS.items() if key.role is DATA)
# These define the inverse problem. Scores are comparable only within one problem.
PROBLEM_KEYS = tuple(name for name, key in KEYS.items() if key.role in (PROBLEM, DATA))
LEGACY_VALUES = {name: key.legacy_value for name, key in KEYS.items() if key.legacy_value is not NO_LEGACY_VALUE}
BUDGET_KEYS = {"updates", "epochs", "flop_budget"}  # mutually exclusive


def is_argument_key(name: str) -> bool:
    parent, _, argument = name.partition(".")
    return argument.isidentifier() and parent in KEYS and KEYS[parent].accepts_plugins


def get_parent_key(name: str) -> str:
    return name.partition(".")[0]


def extract_arguments(parent: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the constructor arguments of the component `parent`: {"projector.depth": 2} gives {"depth": 2}."""
    prefix = f"{parent}."
    return {k.removeprefix(prefix): v for k, v in values.items() if v is not None and k.startswith(prefix)}


def select_problem_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that define the inverse problem, including the operator's arguments."""
    return {name: value for name, value in values.items() if _is_problem_key(name)}


@cache
def _is_problem_key(name: str) -> bool:
    return get_parent_key(name) in PROBLEM_KEYS


def sort_keys(names: Iterable[str]) -> list[str]:
    """Sort in declaration order, with argument keys after their parent key."""
    indices = {name: index for index, name in enumerate(KEYS)}
    return sorted(set(names), key=lambda name: (indices[get_parent_key(name)], name))


def get_key_group(name: str) -> tuple[str, ...]:
    """Return the key that `name` is an option of (or `name`) and all its options, such as (loss, omega, skip)."""
    head = (KEYS[name].option_of or [name])[0]
    return head, *(other for other, key in KEYS.items() if key.option_of and key.option_of[0] == head)


def get_dependent_keys(name: str, candidates: Iterable[str] = ()) -> set[str]:
    """Return the keys whose values can change with that of `name`, including its argument keys in `candidates`."""
    derived = (key.name for key in KEYS.values() if name in key.derived_from or (key.ignored_by or [None])[0] == name)
    return {*get_key_group(name), *derived, *(other for other in candidates if get_parent_key(other) == name)}


def drop_legacy_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keys with a legacy value that have that value or None, and the argument keys that are None."""
    return {
        k: v
        for k, v in values.items()
        if (v not in (LEGACY_VALUES[k], None) if k in LEGACY_VALUES else v is not None or "." not in k)
    }


def canonicalize_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Map equivalent resolved settings to one form. For example, skip = 1 is the intermediate loss with omega = 1."""
    if "loss" not in values:
        return dict(values)
    if values["steps"] == 1:
        values = {**values, "shared": False, "pass_features": False}
    if values["steps"] == 1 or (values["skip"] or 0) >= values["steps"]:
        return {**values, "loss": "last", "omega": None, "skip": None}
    return {**values, "loss": "intermediate", "omega": 1.0, "skip": None} if values["skip"] == 1 else dict(values)

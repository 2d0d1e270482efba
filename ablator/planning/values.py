"""Parse and validate the values of grid keys, from a file or from `--set`."""

import math
import os
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from ablator.schema.records import Sweep, Values, expand_sweep
from ablator.schema.studies import SeedRange
from ablator.schema.validation import format_validation_error
from core.config.keys import BUDGET_KEYS, KEYS, is_argument_key
from core.config.measurement_rules import format_rate_mix
from core.config.settings import build_validated_type
from core.utils.errors import InputError, format_unknown_choice

MAX_RUNS = 100_000
MAX_SEED_COUNT = 200  # in `seed = { min, max }`


@cache
def _get_type_adapter(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(build_validated_type(KEYS[key]))


class ComponentChoice(NamedTuple):
    """A component with values for some of its constructor arguments."""

    name: str
    arguments: tuple[tuple[str, Any], ...]  # by keys such as "projector.depth"


class AdaptiveSeeds(list[int]):
    """Every seed that `seed = { min, max }` may use."""

    def __init__(self, limits: Values, context: str) -> None:
        if limits.keys() != {"min", "max"} or not all(type(count) is int for count in limits.values()):
            raise InputError(f"{context}: seed = {limits!r}: expected two counts, as in seed = {{ min = 3, max = 20 }}")
        if not 2 <= limits["min"] <= limits["max"] <= MAX_SEED_COUNT:
            given = f"min = {limits['min']}, max = {limits['max']}"
            raise InputError(f"{context}: seed = {{ {given} }}: expected 2 <= min <= max <= {MAX_SEED_COUNT:,}")
        super().__init__(range(limits["max"]))
        self.limits = SeedRange(min=limits["min"], max=limits["max"])


def check_run_count(run_count: int) -> None:
    if run_count > MAX_RUNS:
        raise InputError(f"the grid has at least {run_count:,} runs, and the limit is {MAX_RUNS:,}")


def parse_sweep(raw_sweep: dict[str, Any], base: Path, context: str) -> Sweep:
    """Validate and deduplicate each key's values. Paths start from `base`, and `context` prefixes error messages."""
    sweep: Sweep = {}
    for key, values in raw_sweep.items():
        check_key(key, context)
        if values == []:
            raise InputError(f"{context}: {key} is an empty list; give it at least one value")
        if KEYS[key].accepts_plugins and isinstance(values, dict) and "name" not in values:  # as in projector.depth = 3
            sweep |= parse_sweep({f"{key}.{name}": value for name, value in values.items()}, base, context)
            continue
        if key == "seed" and isinstance(values, dict):
            sweep[key] = AdaptiveSeeds(values, context)
            continue
        items = values if isinstance(values, list) else [values]
        choices = (choice for item in items for choice in _parse_choices(key, item, base, context))
        sweep[key] = list(dict.fromkeys(choices))
    if len(budgets := [key for key in KEYS if key in BUDGET_KEYS and key in sweep]) > 1:
        raise InputError(f"{context}: give {budgets[0]} or {budgets[1]}, not both")
    return sweep


def check_key(key: str, context: str) -> None:
    if key not in KEYS and not is_argument_key(key):
        raise InputError(f"{context}: {format_unknown_choice('key', key, KEYS)}")


def _parse_choices(key: str, value: Any, base: Path, context: str) -> list[Any]:
    if is_argument_key(key):
        if not isinstance(value, int | float | str) or (isinstance(value, float) and not math.isfinite(value)):
            raise InputError(f"{context}: {key} = {value!r}: expected a number, a string, true or false")
        return [value]
    if key == "rate" and isinstance(value, dict):  # a string in a sweep of `rate` is a value of `rate_mix`
        try:
            return [format_rate_mix(value["mix"] if value.keys() == {"mix"} else None)]
        except ValueError as error:
            raise InputError(f"{context}: rate = {value!r}: {error}") from None
    if not (KEYS[key].accepts_plugins and isinstance(value, dict)):
        return [_validate_value(key, value, base, context)]
    if not isinstance(value.get("name"), str):
        raise InputError(f'{context}: {key} = {value!r} needs one `name`, such as "module:Name"')
    name = _validate_value(key, value["name"], base, context)
    sweep = parse_sweep({f"{key}.{item}": value[item] for item in value if item != "name"}, base, context)
    if math.prod(map(len, sweep.values())) > MAX_RUNS:
        raise InputError(f"{context}: the arguments of {name} ask for over {MAX_RUNS:,} runs, which is the limit")
    return [ComponentChoice(name, tuple(sorted(values.items()))) if values else name for values in expand_sweep(sweep)]


def flatten_components(sweep: Sweep) -> Sweep:
    """Give each `ComponentChoice` argument a key of its own, with None for the components that lack it."""
    flat: Sweep = {}
    for key, values in sweep.items():
        argument_sets = [dict(value.arguments) if isinstance(value, ComponentChoice) else {} for value in values]
        flat[key] = list(dict.fromkeys(value.name if isinstance(value, ComponentChoice) else value for value in values))
        for name in {name for arguments in argument_sets for name in arguments} - sweep.keys():
            flat[name] = list(dict.fromkeys(arguments.get(name) for arguments in argument_sets))
    return {key: flat[key] for key in [*sweep, *sorted(flat.keys() - sweep.keys())]}


def _validate_value(key: str, raw_value: Any, base: Path, context: str) -> Any:
    try:
        value = _get_type_adapter(key).validate_python(raw_value)
    except ValidationError as error:
        message = format_validation_error(error)
        prefix = "" if message.startswith("unknown") else f"{key} = {raw_value!r}: "
        raise InputError(f"{context}: {prefix}{message}") from None
    if value is not None and KEYS[key].is_path(value):
        return str((base / Path(value).expanduser()).resolve())
    return value


def merge_sweeps(*sweeps: Sweep) -> Sweep:
    """Merge key by key, with later sweeps taking precedence. `updates` and `epochs` replace each other."""
    merged: Sweep = {}
    for sweep in sweeps:
        if sweep.keys() & BUDGET_KEYS:
            merged = {key: values for key, values in merged.items() if key not in BUDGET_KEYS}
        merged |= sweep
    return merged


def parse_assignments(assignments: list[str]) -> Values:
    """Parse `--set key=value` options. A value is TOML or an unquoted string."""
    values = {}
    for assignment in assignments:
        key, separator, text = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise InputError(f"--set {assignment}: expected key=value")
        values[key] = _parse_value(key, text)
    return values


def to_toml_types(value: Any) -> Any:
    """Convert paths, tuples, ranges and arrays to the types that a parsed grid file has."""
    if isinstance(value, Mapping):
        return {key: to_toml_types(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return [to_toml_types(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _parse_value(key: str, text: str) -> Any:
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if key == "subject":  # a regular expression, whose brackets are not a list
            return text
        # The shell turns ["demun","pgd"] into [demun,pgd].
        is_list = text.startswith("[") and text.endswith("]")
        return [_parse_value(key, item.strip()) for item in text[1:-1].split(",")] if is_list else text
    is_string = all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))
    return text if key in ("data", "subject") and not is_string else value

"""Constructor arguments as grid keys, such as "projector.depth", validated against the components' signatures."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from ablator.planning.values import ComponentChoice, flatten_components
from ablator.plugins.freezing import PluginFreezer, Signature
from ablator.schema.labels import format_value
from ablator.schema.records import Sweep, Values
from core.config.keys import KEYS, sort_keys
from core.config.registry import is_plugin
from core.utils.errors import InputError, format_unknown_choice


class ArgumentResolver:
    def __init__(self, sweeps: Iterable[Sweep], plugins: PluginFreezer) -> None:
        self._plugins, self._sweeps = plugins, list(map(flatten_components, sweeps))
        self.keys = sort_keys(key for sweep in self._sweeps for key in sweep if "." in key)
        self._check_accepted = cache(self._check_any_component_accepts)

    def _get_signature(self, parent_key: str, name: str) -> Signature:
        if is_plugin(name):
            return self._plugins.get_signature(parent_key, name)
        registry = KEYS[parent_key].registry
        defaults = registry[name].argument_defaults if registry and name in registry else {}
        return Signature(defaults=defaults, required=[], accepts_kwargs=False)

    def flatten_arguments(self, chosen: Values) -> Values:
        """Replace each `ComponentChoice` by its name, and set each argument key that the component accepts."""
        values = {key: v.name if isinstance(v, ComponentChoice) else v for key, v in chosen.items() if "." not in key}
        for key in self.keys:
            parent_key, _, argument = key.partition(".")
            name, choice = values.get(parent_key, KEYS[parent_key].default), chosen.get(parent_key)
            signature = self._get_signature(parent_key, name)
            inline_arguments = dict(choice.arguments) if isinstance(choice, ComponentChoice) else {}
            if signature["accepts_kwargs"] or argument in signature["defaults"]:
                default = signature["defaults"].get(argument)
                value = chosen.get(key, inline_arguments.get(key, default))
                if value is None and argument in signature["required"]:
                    raise InputError(f"{name} needs a value for {key}")
                values[key] = _coerce_value(default, value, key)
            elif key in inline_arguments:
                raise InputError(_format_unknown_argument(name, argument, list(signature["defaults"])))
            elif key in chosen:
                self._check_accepted(parent_key, argument)
        return values

    def _check_any_component_accepts(self, parent_key: str, argument: str) -> None:
        names = {KEYS[parent_key].default, *(name for sweep in self._sweeps for name in sweep.get(parent_key, ()))}
        signatures = [self._get_signature(parent_key, name) for name in names]
        accepted = [name for signature in signatures for name in signature["defaults"]]
        if argument not in accepted and not any(signature["accepts_kwargs"] for signature in signatures):
            raise InputError(_format_unknown_argument(f"the study's {parent_key}", argument, accepted))

    def drop_defaults(self, settings: Values) -> Values:
        """Drop arguments that have their default, so that giving a default explicitly keeps the run id."""

        def is_default(key: str) -> bool:
            parent_key, _, argument = key.partition(".")
            defaults = self._get_signature(parent_key, settings[parent_key])["defaults"]
            return settings[key] in (None, defaults.get(argument))

        return {key: value for key, value in settings.items() if "." not in key or not is_default(key)}


def _format_unknown_argument(name: str, argument: str, accepted: list[str]) -> str:
    if not accepted:
        return f'{name} takes no argument "{argument}"'
    return f"{name}: {format_unknown_choice('argument', argument, accepted)}"


def _coerce_value(default: Any, value: Any, key: str) -> Any:
    """Convert `value` to the type of `default`. An int default also accepts a float."""
    types = [{int: float}.get(type(item), type(item)) for item in (default, value)]
    if None not in (default, value) and types[0] is not types[1]:
        raise InputError(f"{key} = {value!r}: expected a value like its default, {format_value(default)}")
    if type(default) is int and value == int(value):
        return int(value)
    return float(value) if type(default) is float else value

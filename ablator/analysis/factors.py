"""The factors of a set of cells: the keys that vary among them, with each key and its options as one factor."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

from ablator.schema.labels import DisplayNames, describe_settings, find_varying_keys
from ablator.schema.records import Values
from core.config.keys import BUDGET_KEYS, KEYS, get_dependent_keys, get_key_group, is_argument_key

Factor = tuple[str, ...]  # keys, such as (loss, omega, skip)


def describe_level(settings: Values, factor: Factor, names: DisplayNames | None = None) -> str:
    """Return the label of the factor's value, or "" if the factor does not apply to `settings`."""
    if label := describe_settings({key: settings[key] for key in factor if key in settings}, names):
        return label
    key = factor[0]
    is_applicable = KEYS[key].has_effect(settings) and key not in BUDGET_KEYS and not is_argument_key(key)
    return f"default {key}" if is_applicable else ""


def list_factors(all_settings: Sequence[Values]) -> list[Factor]:
    """Return the varying factors, except those that only follow another, as `lr` follows `recipe`."""
    factors = list(dict.fromkeys(map(get_key_group, find_varying_keys(list(all_settings)))))

    def is_determined_by(factor: Factor, other: Factor) -> bool:
        if factor[0] not in get_dependent_keys(other[0], factor):
            return False
        levels = defaultdict(set)
        for settings in all_settings:
            levels[describe_level(settings, other)].add(describe_level(settings, factor))
        return all(len(values) == 1 for values in levels.values())

    for factor in factors[::-1]:  # in reverse, so that the first of two mutually dependent keys remains
        if any(is_determined_by(factor, other) for other in factors if other != factor):
            factors.remove(factor)
    return factors


def is_balanced(levels: Sequence[Sequence[str]]) -> bool:
    """Return True if each factor's levels are equally frequent, or if all factors are orthogonal.

    `levels` has shape (factors, cells).
    """
    counts = [Counter(column) for column in levels]
    if all(len(set(count.values())) == 1 for count in counts):
        return True
    return all(
        count * len(levels[i]) == counts[i][a] * counts[j][b]
        for i, j in itertools.combinations(range(len(levels)), 2)
        for (a, b), count in Counter(zip(levels[i], levels[j], strict=True)).items()
    )

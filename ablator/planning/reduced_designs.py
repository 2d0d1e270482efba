"""Subsets of a sweep's cross product that still give every key's main effect."""

import math

from ablator.planning.values import check_run_count
from ablator.schema.records import Sweep, Values, expand_sweep


def expand_one_at_a_time(sweep: Sweep) -> list[Values]:
    """Return the first value of every key, then each other value with the remaining keys at their first."""
    base = {key: values[0] for key, values in sweep.items()}
    return [base, *(base | {key: value} for key, values in sweep.items() for value in values[1:])]


def expand_fractional(sweep: Sweep) -> list[Values]:
    """Return the smallest regular fraction of the two-level keys with resolution IV, crossed with the other keys.

    Run r gives key k the level parity(r & masks[k]). Any three masks with an odd bit count are linearly independent,
    so no main effect is aliased with another or with a two-key interaction.
    """
    two_level_keys = [key for key, values in sweep.items() if len(values) == 2]
    other_keys = {key: values for key, values in sweep.items() if len(values) != 2}
    bit_count = (2 * len(two_level_keys) - 1).bit_length() if two_level_keys else 0
    check_run_count(2**bit_count * math.prod(map(len, other_keys.values())))
    masks = [1 << bit for bit in reversed(range(bit_count))]
    if len(two_level_keys) == bit_count + 1:  # a half fraction has the highest resolution if its mask has every bit
        masks.append(2**bit_count - 1)
    masks += [mask for mask in range(2**bit_count) if mask.bit_count() % 2 and mask.bit_count() > 1]
    runs = (
        {key: sweep[key][(run & mask).bit_count() % 2] for key, mask in zip(two_level_keys, masks, strict=False)}
        for run in range(2**bit_count)
    )
    return [{key: (run | other)[key] for key in sweep} for run in runs for other in expand_sweep(other_keys)]


REDUCED_DESIGNS = {"one-at-a-time": expand_one_at_a_time, "fractional": expand_fractional}

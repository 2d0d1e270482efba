"""`rate = { mix = [...] }`: its value in a sweep, and the test that scores such a run at each of its rates."""

from collections.abc import Sequence
from dataclasses import replace

from ablator.planning.declarations import Declaration, Grid
from ablator.schema.studies import Layout
from core.config.keys import parse_rate_mix
from core.utils.errors import InputError

TEST_NAME = "mix"


def add_rate_mix_test(
    grid: Grid, declarations: Sequence[Declaration], layouts: Sequence[Layout]
) -> tuple[Grid, list[Declaration]]:
    """Add a test of every mixed rate, and show it in each table of mixed runs that names no test of its own."""
    mixes = [{cell["settings"].get("rate_mix") for cell in layout["cells"]} - {None} for layout in layouts]
    if not (rates := sorted({rate for values in mixes for mix in values for rate in parse_rate_mix(mix)})):
        return grid, list(declarations)
    if TEST_NAME in grid.tests:
        raise InputError(f'the test name "{TEST_NAME}" is taken by rate = {{ mix = ... }}; rename that [[test]]')
    return replace(grid, tests=grid.tests | {TEST_NAME: {"rate": rates}}), [
        replace(item, tests=[TEST_NAME], special_axes={"test": "row"})
        if values and item.kind == "table" and not item.tests
        else item
        for item, values in zip(declarations, mixes, strict=True)
    ]

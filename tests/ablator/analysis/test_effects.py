"""Main effects and interactions of fractional, full and one-at-a-time designs."""

import itertools
import math

import numpy as np
import pytest

from ablator.analysis.effects import compute_effects
from ablator.report.findings import format_effects

LEVELS = {
    "residual": (False, True), "steps": (2, 4), "layers": (1, 2), "channels": (4, 8),
    "shared": (False, True), "normalise": (False, True), "lr": (0.001, 0.002), "start": ("zero", "linear"),
}  # fmt: skip
EFFECTS = dict(zip(LEVELS, [0.8, 0.7, -0.6, 0.5, 0.4, 0.3, -0.2, 0.1], strict=True))
RESOLUTION_4 = [(0,), (1,), (2,), (3,), (1, 2, 3), (0, 2, 3), (0, 1, 2), (0, 1, 3)]  # the generators of a 2^(8-4)


def build_fraction(generators):
    base_count = max(map(max, generators)) + 1
    return [
        {key: LEVELS[key][sum(bits[i] for i in word) % 2] for key, word in zip(LEVELS, generators, strict=False)}
        for bits in itertools.product((0, 1), repeat=base_count)
    ]


def compute_additive_psnr(settings):
    return 25 + sum(effect * (settings[key] == LEVELS[key][1]) for key, effect in EFFECTS.items())


def get_differences(rows):
    return {row["key"]: row["difference_db"] for row in rows}


def test_fraction_gives_the_least_squares_effects(create_builder, rng):
    builder = create_builder(lambda s: compute_additive_psnr(s) + 0.02 * rng.normal())
    results = builder.add_layout(build_fraction(RESOLUTION_4)).build()
    rows, cells = compute_effects(results), results.study["tables"][0]["cells"]
    matrix = [[1, *(cell["settings"][key] == high for key, (_, high) in LEVELS.items())] for cell in cells]
    coefficients = np.linalg.lstsq(np.array(matrix, float), [results.get_cell_value(cell).mean for cell in cells])[0]
    assert get_differences(rows) == pytest.approx(dict(zip(LEVELS, coefficients[1:], strict=True)))
    assert all(row["ci_low"] < EFFECTS[row["key"]] < row["ci_high"] for row in rows)
    assert {(row["method"], row["cells"], row["aliased_with"]) for row in rows} == {("regression", 16, "")}


def test_interaction_is_listed_once_with_its_aliases(create_builder, rng):
    def compute_psnr(settings):
        return compute_additive_psnr(settings) + (settings["residual"] and settings["steps"] == 4) + rng.normal() / 1000

    (row,) = compute_effects(create_builder(compute_psnr).add_layout(build_fraction(RESOLUTION_4)).build())[8:]
    assert (row["key"], row["verdict"], round(row["difference_db"], 2)) == ("residual × steps", "interaction", 1)
    assert set(row["aliased_with"].split(", ")) == {"shared × normalise", "layers × lr", "start × channels"}


def test_main_effect_names_the_interaction_it_is_aliased_with(create_builder):
    results = create_builder(compute_additive_psnr, 1).add_layout(build_fraction([(0,), (1,), (0, 1)])).build()
    assert "layers is aliased with residual × steps." in format_effects(results)[0].notes


def test_regression_leaves_out_a_diverged_cell(create_builder):
    rows = build_fraction(RESOLUTION_4)
    builder = create_builder(lambda s: "diverged" if rows[-1].items() <= s.items() else compute_additive_psnr(s), 1)
    effects = compute_effects(builder.add_layout(rows).build())
    assert get_differences(effects) == pytest.approx(EFFECTS)
    assert {row["diverged_this"] + row["diverged_that"] for row in effects} == {1}


def test_full_factorial_gives_pairs_and_interactions(create_builder):
    builder = create_builder(lambda s: 25 + math.log2(s["steps"]) * s["layers"], 1)
    results = builder.add_layout([{"steps": t, "layers": n} for t in (2, 4, 8) for n in (1, 2)]).build()
    actual = [(row["method"], round(row["difference_db"], 6)) for row in compute_effects(results)]
    assert actual == [("pairs", 1.5), ("pairs", 3), ("pairs", 2), ("interaction", 2), ("interaction", 1)]


def test_one_at_a_time_gives_every_effect(create_builder):
    base = {key: low for key, (low, _) in LEVELS.items()}
    rows = [base, *(base | {key: high} for key, (_, high) in LEVELS.items()), base | {"denoising": 0}]
    rows.append(base | {"recipe": "paper", "lr": 1e-4, "updates": None, "epochs": 300, "batch_size": 32})
    builder = create_builder(lambda s: compute_additive_psnr(s) - (s["denoising"] == 0) - 2 * (s["recipe"] == "paper"))
    effects = [row for row in compute_effects(builder.add_layout(rows).build()) if row["method"]]
    assert get_differences(effects) == pytest.approx(EFFECTS | {"denoising": -1, "recipe": -2})


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ([{}], "No key is swept"),
        ([{"steps": 2, "layers": 1}, {"steps": 4, "layers": 2}], "layers, steps change only together"),
        (build_fraction([(0,), (1,), (1,)]), "layers, steps change only together"),
    ],
)
def test_missing_effect_has_a_reason(create_builder, rows, reason):
    table = format_effects(create_builder(compute_additive_psnr).add_layout(rows).build())[0]
    assert reason in " ".join([table.caption, *table.notes])


@pytest.mark.slow
def test_planned_fraction_gives_eight_effects_from_sixteen_runs(study):
    study("plan", study.write_grid("[[table]]\nnumber = 1\nsweep = 'fractional'", **LEVELS))
    study.store_results(compute_additive_psnr)
    rows = study.read_csv("report", "--effects")
    assert {row["key"]: float(row["difference_db"]) for row in rows} == pytest.approx(EFFECTS)
    assert study.get_state_counts() == {"done": 16}

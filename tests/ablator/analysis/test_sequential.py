"""Verdicts under `seed = { min, max }`: the looks, their error rate, and which cells get more seeds."""

import itertools

import numpy as np
import pytest
from scipy import stats

from ablator.analysis.best_design import select_best_design
from ablator.analysis.claims import evaluate_claims
from ablator.analysis.effects import compute_effects
from ablator.analysis.looks import Look, list_looks
from ablator.analysis.sequential import list_open_cells

SEED_RANGE = {"min": 3, "max": 9}
SCHEDULE = (3, 4, 6, 9)
NOISE = [0.3, -0.3, 0.0, 0.2, -0.2, 0.1, -0.1, 0.25, -0.25]


def build_study(create_builder, gains, seed_counts, **claim):
    """`gains[seed]` is the lead of L=2 over L=1."""

    def get_psnr(settings):
        gain = gains[settings["seed"]] if settings["layers"] == 2 else 0
        return 25 + gain if isinstance(gain, float | int) else gain

    rows = [{"layers": layers, "seeds": count} for layers, count in enumerate(seed_counts, start=1)]
    builder = create_builder(get_psnr, seed_range=SEED_RANGE).add_layout(rows)
    return builder.add_claim({"layers": 2}, {"layers": 1}, **claim).build()


def list_next_counts(results):
    return {cell["settings"]["layers"]: count for cell, count in list_open_cells(results)}


def test_looks_increase_from_min_to_max():
    assert list_looks(SEED_RANGE) == [*SCHEDULE]
    for low, high in itertools.combinations_with_replacement(range(2, 60), 2):
        looks = list_looks({"min": low, "max": high})
        assert (looks[0], looks[-1], looks) == (low, high, sorted(set(looks)))


@pytest.mark.parametrize("level", [0.95, 0.9])
@pytest.mark.parametrize("schedule", [(2, 3, 4, 6), SCHEDULE, (5,)])
def test_boundaries_spend_the_error_rate_over_all_looks(rng, schedule, level):
    scores = rng.normal(size=(100_000, schedule[-1]))
    has_crossed = [
        scores[:, :n].mean(1) / stats.sem(scores[:, :n], axis=1)
        > stats.t.ppf((1 + Look(n, schedule).get_nominal_level(level)) / 2, n - 1)
        for n in schedule
    ]
    assert np.any(has_crossed, axis=0).mean() == pytest.approx((1 - level) / 2, abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize(("expect", "true_gain"), [("better", 0), ("equal", 0.2)])
def test_rounds_control_the_false_verdict_rate(create_builder, rng, expect, true_gain):
    false_count, study_count = 0, 250
    for gains in true_gain + 0.1 * rng.normal(size=(study_count, 9)):
        results = build_study(create_builder, gains, [3, 3], expect=expect)
        while next_counts := list_next_counts(results):
            results = build_study(create_builder, gains, next_counts.values(), expect=expect)
        (row,) = evaluate_claims(results)
        false_count += row["verdict"] in (["supported"] if expect == "equal" else ["supported", "contradicted"])
    assert 0 < false_count <= stats.binom.ppf(0.95, study_count, 0.05)


@pytest.mark.parametrize(
    ("gain", "seed_count", "verdict", "stopped", "next_counts"),
    [
        (5, 3, "supported", None, {}),
        (-5, 3, "contradicted", None, {}),
        (0.2, 3, "inconclusive", None, {1: 4, 2: 4}),
        (0.2, 6, "inconclusive", None, {1: 9, 2: 9}),
        (0, 6, "inconclusive", "futility", {}),
        (0.1, 9, "inconclusive", "max", {}),
    ],
)
def test_only_cells_of_open_claims_get_seeds(create_builder, gain, seed_count, verdict, stopped, next_counts):
    results = build_study(create_builder, np.add(NOISE, gain), [seed_count, seed_count, 3])
    (row,) = evaluate_claims(results)
    assert (row["verdict"], row["stopped"], row["seed_range"]) == (verdict, stopped, None)
    assert list_next_counts(results) == next_counts


def test_claims_effects_and_answer_use_the_last_finished_look(create_builder):
    gains = [0.5, 0.1, 0.3, 0.2, 9, None, 9, 9, 9]
    results = build_study(create_builder, gains, [6, 9])
    expected = stats.ttest_1samp(gains[:4], 0).confidence_interval(Look(4, SCHEDULE).get_nominal_level(0.95))
    for (row,) in (evaluate_claims(results), compute_effects(results), select_best_design(results).comparison_rows):
        assert (row["look"], row["seeds"]) == (4, 4)
        assert (row["ci_low"], row["ci_high"]) == pytest.approx(tuple(expected))


def test_only_the_side_that_lacks_seeds_gets_them(create_builder):
    assert list_next_counts(build_study(create_builder, np.add(NOISE, 0.2), [3, 6])) == {1: 4}


def test_unfinished_first_look_has_no_verdict(create_builder):
    results = build_study(create_builder, [5, 5.001, None], [3, 3])
    (row,) = evaluate_claims(results)
    assert (row["verdict"], row["pairs_missing"], list_open_cells(results)) == ("inconclusive", 1, [])


def test_fixed_design_is_advised_a_range_that_does_not_depend_on_its_scores(create_builder):
    for gain in (0.1, 0.6):
        builder = create_builder(lambda s, gain=gain: 25 + (s["layers"] == 2) * (gain + NOISE[s["seed"]]))
        results = builder.add_layout([{"layers": 1}, {"layers": 2}]).add_claim({"layers": 2}, {"layers": 1}).build()
        (row,) = evaluate_claims(results)
        assert (row["verdict"], row["seed_range"]) == ("inconclusive", "{ min = 3, max = 20 }")
        assert (row["verdict_probability"] > 0.8) == (gain == 0.6)


@pytest.mark.parametrize(("gain", "is_marginal"), [(0.8, True), (-1.5, True), (1.7, False), (-1.7, False)])
def test_fixed_verdict_gets_advice_unless_the_first_look_gives_it_too(create_builder, gain, is_marginal):
    def evaluate(**options):
        builder = create_builder(lambda s: 25 + (s["layers"] == 2) * (gain + NOISE[s["seed"]]), **options)
        builder.add_layout([{"layers": 1}, {"layers": 2}]).add_claim({"layers": 2}, {"layers": 1})
        return evaluate_claims(builder.build())[0]

    fixed, sequential = evaluate(), evaluate(seed_range={"min": 3, "max": 20})
    assert fixed["verdict"] == ("supported" if gain > 0 else "contradicted")
    assert bool(fixed["seed_range"]) == is_marginal
    assert sequential["verdict"] == ("inconclusive" if is_marginal else fixed["verdict"])

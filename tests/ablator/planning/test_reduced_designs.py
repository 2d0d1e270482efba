import itertools
from collections import Counter

import numpy as np
import pytest

from ablator.planning.reduced_designs import expand_fractional

EIGHT_KEYS = {
    "algorithm": ["demun", "pgd"], "residual": [True, False], "steps": [2, 3], "layers": [1, 2], "channels": [4, 8],
    "shared": [False, True], "normalise": [False, True], "lr": [0.001, 0.002],
}  # fmt: skip


@pytest.mark.parametrize(
    ("key_count", "run_count"), [(1, 2), (2, 4), (3, 8), (4, 8), (5, 16), (8, 16), (9, 32), (20, 64)]
)
def test_main_effects_are_orthogonal_to_each_other_and_to_two_key_interactions(key_count, run_count):
    runs = np.array([list(run.values()) for run in expand_fractional({f"k{i}": [1, -1] for i in range(key_count)})])
    assert len(np.unique(runs, axis=0)) == len(runs) == run_count
    for order in (1, 2, 3):
        assert not any(runs[:, keys].prod(1).sum() for keys in itertools.combinations(range(key_count), order))


def test_a_key_with_more_values_is_crossed_with_the_fraction():
    runs = expand_fractional({"a": [0, 1, 2], **{key: [0, 1] for key in "bcde"}})
    assert set(Counter((run["a"], run["b"], run["e"]) for run in runs).values()) == {2}


@pytest.mark.parametrize(("sweep", "run_count"), [("fractional", 16), ("one-at-a-time", 9)])
def test_a_reduced_table_gives_all_eight_effects(study, sweep, run_count):
    study("plan", study.write_grid(f'[[table]]\nnumber = 1\nsweep = "{sweep}"', seed=[0, 1], **EIGHT_KEYS))
    assert study.get_state_counts() == {"planned": 2 * run_count}
    gains = {key: 0.1 * (index + 1) for index, key in enumerate(EIGHT_KEYS)}
    study.store_results(lambda s: 20 + sum(gains[key] for key in gains if s[key] == EIGHT_KEYS[key][1]))
    rows = study.read_csv("report", "--effects")
    assert {row["key"]: abs(float(row["difference_db"])) for row in rows} == pytest.approx(gains)


def test_columns_stay_fully_crossed(study):
    table = '[[table]]\nnumber = 1\nsweep = "one-at-a-time"\ncolumns = "algorithm"'
    assert "16 runs, 16 cells" in study("plan", study.write_grid(table, **EIGHT_KEYS), "--dry-run")

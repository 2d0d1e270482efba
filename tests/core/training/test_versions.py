"""Stored loss curves. A component whose results change needs a new version, or old and new runs would share ids.

After incrementing a version or adding a component, `python tests/core/training/test_versions.py` stores the new curves.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from core.config.registry import ALGORITHMS, DISTANCES, OPERATORS, PROJECTORS, RECIPES
from core.config.settings import Settings
from core.data.patches import Patches
from core.evaluation.scoring import score
from core.measurement.problem import Problem
from core.training import Trainer

CURVES_FILE = Path(__file__).parents[2] / "fixtures/loss-curves.json"
SETTINGS = {
    "size": 8, "steps": 3, "layers": 2, "channels": 4, "rate": 0.5, "sigma": 0.01, "batch_size": 16, "updates": 8,
}  # fmt: skip
REGISTRIES = {"recipe": RECIPES, "algorithm": ALGORITHMS, "matrix": OPERATORS, "projector": PROJECTORS}
CASES = [
    *({"recipe": recipe, "algorithm": name} for recipe in RECIPES for name in ALGORITHMS.list_general_names()),
    *({"matrix": name, "backprojection": method} for name in OPERATORS for method in ("adjoint", "pinv")),
    *({"projector": name, "residual": False} for name in PROJECTORS.list_general_names()),
    {"start": "linear"},
    {"backprojection": "wiener"},
    *({key: True} for key in ("shared", "pass_features", "normalise")),
    *({"distance": name} for name in DISTANCES if name != "mse"),
    {"matrix": "fourier", "coils": 4},
    {"sampling": "detail"},
]
TOLERANCE = 5e-4  # ten times the variation between CPU instruction sets


def format_case_name(keys):
    settings = Settings(**keys)
    components = [registry[getattr(settings, key)] for key, registry in REGISTRIES.items()]
    other_keys = [f"{key}={value}" for key, value in keys.items() if key not in REGISTRIES]
    return ", ".join([*(f"{component.name} {component.version}" for component in components), *other_keys])


def compute_curve(keys):
    """Return the loss of each update, which is a whole epoch here, followed by the test MSE of each step."""
    pixels = np.random.default_rng(0).normal(size=(32, 8, 8)).cumsum(1).cumsum(2)
    patches = Patches(pixels.astype(np.float32), -20, 20, *np.split(np.arange(32), [16, 24]))
    settings = Settings(**SETTINGS | keys, precision="fp32")
    trainer = Trainer(settings, problem := Problem(settings, patches))
    losses = [epoch["train_loss"] for epoch in trainer.run_updates() if epoch]
    test_mse = score(trainer.load_best_network(), problem.test, options=trainer.test_options).mse.mean(1).tolist()
    return [float(f"{value:.6g}") for value in losses + test_mse]


@pytest.mark.slow
@pytest.mark.parametrize("keys", CASES, ids=format_case_name)
def test_curve_matches_the_stored_curve_of_its_versions(keys):
    expected = json.loads(CURVES_FILE.read_text())[format_case_name(keys)]
    assert compute_curve(keys) == pytest.approx(expected, rel=TOLERANCE)


if __name__ == "__main__":
    stored, cases = json.loads(CURVES_FILE.read_text()), {format_case_name(keys): keys for keys in CASES}
    lines = [f"{json.dumps(name)}: {stored.get(name) or compute_curve(keys)}" for name, keys in cases.items()]
    CURVES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")

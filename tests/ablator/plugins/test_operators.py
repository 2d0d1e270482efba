"""`plan` validates a plugin operator and freezes it under a hash of its response. Trained plugins load as scored."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_documented_source

import ablator
from core.data.patches import Patches

pytestmark = pytest.mark.slow

OPERATORS_SOURCE = """
import random
from pathlib import Path
import numpy as np, torch
from core.operators import Operator

class Masked(Operator):
    def __init__(self, size, rate):
        super().__init__(size, rate)
        self.mask = torch.tensor(self.draw(size * size)).float()
    def forward(self, x):
        return x * self.mask

class Seedable(Masked):
    def draw(self, n):
        return (np.random.random(n) < 0.7) & [random.random() < 0.7 for _ in range(n)]

class Unseeded(Masked):
    def draw(self, n):
        return np.random.default_rng().permutation(n) < 24

class Relative(Masked):
    def draw(self, n):
        return np.load(f"masks/{n}.npy")

class Beside(Masked):
    def draw(self, n):
        return np.load(Path(__file__).parent / "masks" / "64.npy")

class Packaged(Masked):
    def draw(self, n):
        import installed
        return np.arange(n) % installed.EVERY == 0

class Hidden(Operator):
    def __init__(self, size, rate):
        super().__init__(size, rate)
        gain = float(np.random.default_rng().random())
        self.forward = lambda x: gain * x

class Typo(Masked):
    def draw(self, n):
        return np.onse(n)

class Scaled(Operator):
    def forward(self, x):
        return 2 * x
    def adjoint(self, v):
        return v / 32
"""
TIED_SOURCE = """
from torch import nn
def Tied(layers, channels):
    shared = nn.Conv2d(1, 1, 3, padding=1)
    return nn.Sequential(shared, nn.ReLU(), shared)
"""


@pytest.fixture(autouse=True)
def _plugin_files(study):
    Path("ops.py").write_text(OPERATORS_SOURCE)
    Path("masks").mkdir()
    np.save("masks/64.npy", np.arange(64) % 4 > 0)


def assert_loaded_psnr_matches(study, row):
    network = ablator.load(row["run_id"][:6])
    patches = Patches.load(study.workspace.get_patches_file(row["data_id"]))
    x = torch.from_numpy(patches.get_normalized_rows(patches.test))
    errors = (network(network.operator(x)).flatten(1) - x).square().mean(1)
    assert float(-10 * errors.log10().mean()) == pytest.approx(row["psnr_db"], abs=1e-3)


@pytest.mark.usefixtures("shared_subprocess")
def test_plan_rejects_an_invalid_operator_and_records_nothing(study):
    for name, message in (("Scaled", "98.4%"), ("Hidden", "differs each time"), ("Typo", "(ops.py, line")):
        assert message in study("plan", study.write_grid(matrix=f"ops:{name}"), exit_code=2)
    assert not study.workspace.db.exists()


@pytest.mark.usefixtures("shared_subprocess")
def test_random_and_file_based_operators_are_frozen(study):
    matrices = ["ops:Seedable", "ops:Unseeded", "ops:Relative", "ops:Beside"]
    study("run", study.write_grid(matrix=matrices, rate=None, updates=2))
    assert "ops:Unseeded on 8×8 pixels: 64 × 64 (rate 0.375)" in study.stderr
    rows = study.query_rows()
    assert [row["rate"] for row in rows if row["matrix"] in matrices[2:]] == [0.75, 0.75]

    # Unreachable code does not count, even when the operators must be traced again.
    unreachable = "# A comment\nclass Other(Masked):\n    x = json.dumps(1)\n"
    Path("ops.py").write_text(f'"""Docs."""\nimport json\n{OPERATORS_SOURCE}\n{unreachable}')
    for cache_file in study.workspace.get_cache_path("classes", "").glob("*.json"):
        if "stamps" in cache_file.read_text():
            cache_file.unlink()
    assert "no run added" in study("plan", "grid.toml")

    np.save("masks/64.npy", np.arange(64) % 4 != 1)
    output = study("plan", "grid.toml")
    assert "2 runs added, 2 dropped" in output
    assert "masks/64.npy" in output
    study("clean")
    for row in rows:
        assert_loaded_psnr_matches(study, row)
        assert row["rate"] == float((ablator.load(row["run_id"]).operator(torch.ones(1, 64)) != 0).float().mean())


@pytest.mark.usefixtures("shared_subprocess")
def test_plan_rewrites_a_deleted_frozen_operator(study):
    study("plan", study.write_grid(matrix="ops:Relative", rate=None))
    (frozen_file,) = study.workspace.get_source_path("").glob("*.npz")
    frozen_file.unlink()
    assert "no run added" in study("plan", "grid.toml")
    assert frozen_file.exists()


def test_a_package_counts_only_through_the_response(study, tmp_path, monkeypatch):
    def plan_with_package(source):
        (directory / "installed.py").write_text(source)
        return study("plan", study.write_grid(matrix="ops:Packaged", rate=None))

    (directory := tmp_path / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(directory))
    plan_with_package("EVERY = 2")
    assert "no run added" in plan_with_package("EVERY = 2  # a comment")
    assert "another version of the ops:Packaged matrix" in plan_with_package("EVERY = 3")


@pytest.mark.usefixtures("shared_subprocess")
def test_documented_plugins_and_minimal_networks_train_and_load_without_their_sources(study):
    sources = {name: read_documented_source(name) for name in ("heavy_ball.py", "parts.py")} | {"tied.py": TIED_SOURCE}
    assert len(sources["heavy_ball.py"].splitlines()) <= 20
    for name, source in sources.items():
        Path(name).write_text(source)
    table = """
    [[table]]
    number = 1
    columns = [
        { algorithm = "heavy_ball:HeavyBall", projector = "parts:Small", matrix = "parts:Blur", rate = 1 },
        { projector = ["tied:Tied", "dncnn"], layers = 0, steps = 1, residual = false },
    ]
    """
    study("run", study.write_grid(table, updates=4))
    for name in sources:
        Path(name).unlink()
    rows = study.query_rows()
    assert len(rows) == 3
    for row in rows:
        assert_loaded_psnr_matches(study, row)
    assert ablator.load(next(row["run_id"] for row in rows if row["steps"] == 1))(torch.ones(3, 32)).shape == (3, 8, 8)

"""The `export-model` command."""

import subprocess
import sys

import pytest
import torch
from helpers import read_documented_source

import ablator

TORCH_ONLY_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["ablator", "core", "heavy_ball", "nets", "numpy_operator", "scipy"]))
import torch
for run_id in sys.argv[1:]:
    network, operator = (torch.export.load(f"{run_id}{suffix}.pt2").module() for suffix in ("", ".operator"))
    x = torch.load(f"{run_id}.pt")
    torch.save([network(operator(x[:batch_size])) for batch_size in (1, 2, 37)], f"{run_id}.pt")
"""
NUMPY_OPERATOR_SOURCE = """
import numpy as np, torch
from core.operators import Operator

class Sums(Operator):
    def forward(self, x):
        return torch.from_numpy(np.cumsum(x.numpy(), 1)[:, ::2].copy())

    def adjoint(self, v):
        return v.flip(1).cumsum(1).flip(1).repeat_interleave(2, 1).roll(-1, 1) * (torch.arange(64) < 63)
"""
# Tracing time grows with the graph, so only the designs that carry state between steps have two steps.
# The last design, a one-step DeMUN, also has an empty parameter.
DESIGNS = """
[[table]]
number = 1
columns = [
    { projector = { name = "unet", depth = 1 }, matrix = "dct", backprojection = "wiener", pass_features = true, normalise = true, shared = true },
    { algorithm = "admm", matrix = "radon", start = "linear", projector = "gated", layers = 2, steps = 1 },
    { algorithm = "heavy_ball:HeavyBall", projector = "nets:UNet", matrix = "numpy_operator:Sums" },
    { matrix = "fourier", coils = 2, phase = "simulated", width = 6, backprojection = "pinv", steps = 1 },
]
"""  # noqa: E501


@pytest.mark.slow
def test_exported_programs_run_at_any_batch_size_with_only_torch(study, monkeypatch):
    monkeypatch.setattr("core.measurement.operators.solvers.CHEBYSHEV_ITERATIONS", 2)  # a shorter graph to trace
    for name in ("heavy_ball.py", "nets.py"):
        (study.directory / name).write_text(read_documented_source(name))
    (study.directory / "numpy_operator.py").write_text(NUMPY_OPERATOR_SOURCE)
    study("run", study.write_grid(DESIGNS, updates=2))
    expected = {}
    for run_id in study.get_run_ids():
        network = ablator.load(run_id)
        torch.save(x := torch.rand(37, network.operator.image_shape.n), f"{run_id}.pt")
        expected[run_id] = network(network.operator(x))
        assert f"{run_id}.operator.pt2" in study("export-model", run_id, f"{run_id}.pt2")
        assert str(study.directory).encode() not in (study.directory / f"{run_id}.pt2").read_bytes()
    assert len(expected) == 4
    subprocess.run([sys.executable, "-I", "-c", TORCH_ONLY_SCRIPT, *expected], check=True)
    for run_id, expected_images in expected.items():
        for images in torch.load(f"{run_id}.pt"):
            torch.testing.assert_close(images, expected_images[: len(images)], atol=1e-3, rtol=1e-3)
    assert ".pt2" in study("export-model", run_id, "results.db", exit_code=2)

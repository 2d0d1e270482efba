"""Size limits of a problem, and streaming its patches from disk."""

import numpy as np
import pytest
import torch

from core.config.settings import Settings
from core.data import disk_arrays
from core.data.patches import Patches
from core.evaluation.scoring import score
from core.measurement import sizes


@pytest.mark.parametrize(("keys", "max_size"), [({}, 128), ({"phase": "simulated"}, 90), ({"colour": True}, 73)])
def test_linear_estimate_is_limited_by_the_number_of_unknowns(keys, max_size):
    assert sizes.can_fit_linear(Settings(size=max_size, **keys).resolved())
    assert not sizes.can_fit_linear(Settings(size=max_size + 1, **keys).resolved())


def train_and_score(trainer):
    val_mse = [epoch["val_mse"] for epoch in trainer.run_updates() if epoch]
    return val_mse, score(trainer.load_best_network(), trainer.problem.test).mse


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["demun", "amp", "admm"])
def test_streamed_patches_train_like_resident_patches(make_trainer, monkeypatch, tmp_path, algorithm):
    keys = {"matrix": "fourier", "coils": 2, "phase": "simulated", "sigma": 0.01, "algorithm": algorithm}
    keys |= {"patches": 40, "updates": 6, "denoising": 4}
    expected = train_and_score(make_trainer(**keys))
    monkeypatch.setattr(sizes, "MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(disk_arrays, "MAX_IN_MEMORY_BYTES", 1000)
    trainer = make_trainer(**keys)
    assert not isinstance(trainer.problem.train.y, torch.Tensor)
    torch.testing.assert_close(train_and_score(trainer), expected, rtol=1e-3, atol=0)
    with (path := tmp_path / "patches.npz").open("wb") as file:
        trainer.problem.patches.save(file)
    assert isinstance(Patches.load(path).pixels, np.memmap)
    assert Patches.load(path).compute_digest() == trainer.problem.patches.compute_digest()

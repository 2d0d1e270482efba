import io
import itertools

import numpy as np
import pytest
import torch
from dispatch import OperationCounter
from helpers import TINY_SETTINGS, write_images
from torch import nn

from ablator.schema.records import estimate_remaining_seconds
from core.config.registry import ALGORITHMS
from core.config.settings import Settings
from core.evaluation.scoring import compute_final_mse, score
from core.measurement.problem import Problem
from core.models.projectors import DnCNN
from core.training import Trainer, train
from core.utils import hardware
from core.utils.cache import Cache


def train_to_end(trainer):
    """Run the remaining updates, and return the best epoch's weights as one vector."""
    list(trainer.run_updates())
    return torch.cat([value.flatten() for value in trainer.load_best_network().state_dict().values()])


def reload_checkpoint(trainer):
    torch.save(trainer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class DropoutDnCNN(DnCNN):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.2, self.training))


STOCHASTIC_SETTINGS = {"algorithm": "amp", "projector": f"{__name__}:DropoutDnCNN", "updates": 3, "denoising": 2}


def test_alternating_trainers_match_each_trainer_alone(make_trainer):
    expected = [train_to_end(make_trainer(**STOCHASTIC_SETTINGS, seed=seed)) for seed in range(2)]
    assert not torch.equal(*expected)
    torch.manual_seed(123)
    trainers = [make_trainer(**STOCHASTIC_SETTINGS, seed=seed) for seed in range(2)]
    for _ in zip(*(trainer.run_updates() for trainer in trainers), strict=True):
        torch.rand(7)  # the caller's draws must not affect the runs
    torch.testing.assert_close(list(map(train_to_end, trainers)), expected, rtol=0, atol=0)


def test_trainer_preserves_the_callers_rng_state(make_trainer):
    cache, expected = Cache(), torch.manual_seed(123).get_state()
    for _ in range(2):  # the second run imports the first's denoiser, with its RNG state
        trainer = make_trainer(**STOCHASTIC_SETTINGS, cache=cache)
        assert torch.equal(torch.get_rng_state(), expected)
        for _ in trainer.run_updates():
            assert torch.equal(torch.get_rng_state(), expected)
            trainer.load_state_dict(reload_checkpoint(trainer))
            assert torch.equal(torch.get_rng_state(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fast", "paper"])
@pytest.mark.parametrize("algorithm", ALGORITHMS.list_general_names())
def test_resumed_run_is_bit_identical(make_trainer, recipe, algorithm):
    keys = {"recipe": recipe, "algorithm": algorithm, "updates": 12, "batch_size": 32, "sigma": 0.05}
    keys |= {"denoising": 6} if recipe == "fast" else {}
    expected = train_to_end(uninterrupted := make_trainer(**keys))
    settings, problem = uninterrupted.settings, uninterrupted.problem
    trainer = Trainer(settings, problem)
    # Stop during and at the end of pretraining, then during and at the end of an epoch.
    for update_count in (*([2, 4] if recipe == "fast" else []), 1, trainer.updates_per_epoch - 1, 2):
        list(itertools.islice(trainer.run_updates(), update_count))
        checkpoint, trainer = reload_checkpoint(trainer), Trainer(settings, problem)
        trainer.load_state_dict(checkpoint)
    assert 0 < trainer.update_count < trainer.total_updates
    assert torch.equal(train_to_end(trainer), expected)
    assert [e["train_loss"] for e in trainer.history] == [e["train_loss"] for e in uninterrupted.history]


@pytest.mark.parametrize("keys", [{"recipe": "fast", "denoising": 2}, {"recipe": "paper"}], ids=str)
@pytest.mark.parametrize("algorithm", ["demun", "amp"])
def test_recomputation_is_bit_identical(make_trainer, algorithm, keys):
    keys = keys | {"algorithm": algorithm, "updates": 4}
    trainer = make_trainer(**keys, memory_bytes=1)
    assert trainer.options.recompute
    assert torch.equal(train_to_end(trainer), train_to_end(make_trainer(**keys)))


def test_paper_recipe_matches_a_plain_adam_loop(run_trainer):
    trainer = run_trainer(recipe="paper", algorithm="pgd", updates=None, epochs=2, batch_size=32, omega=0.5, channels=2)
    (x, y), a = trainer.problem.train, trainer.problem.operator.matrix

    def build_dncnn():
        torch.manual_seed(0)
        layers = nn.Conv2d(1, 2, 3, padding=1), nn.ReLU(), nn.Conv2d(2, 2, 3, padding=1, bias=False)
        return nn.Sequential(
            *layers, nn.BatchNorm2d(2, 1e-4, 0.95), nn.ReLU(), nn.Conv2d(2, 1, 3, padding=1, bias=False)
        )

    projectors, mu = nn.ModuleList([build_dncnn(), build_dncnn()]), nn.Parameter(torch.ones(2))
    optimizer, epoch_losses = torch.optim.Adam([mu, *projectors.parameters()], 1e-4), []
    for epoch in range(2):
        losses = []
        for batch in torch.from_numpy(np.random.default_rng([0, epoch]).permutation(len(x))).split(32):
            estimate, loss = torch.zeros_like(x[batch]), 0
            for i in range(2):
                estimate = estimate + mu[i] * (y[batch] - estimate @ a.T) @ a
                estimate = estimate + projectors[i](estimate.view(-1, 1, 8, 8)).flatten(1)
                loss = loss + 0.5 ** (1 - i) * nn.functional.mse_loss(estimate, x[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        epoch_losses.append(np.mean(losses))
    assert [epoch["train_loss"] for epoch in trainer.history] == pytest.approx(epoch_losses, rel=1e-5)
    assert torch.allclose(trainer.network.algorithm.mu, mu, atol=1e-6)
    assert Settings(recipe="paper").resolved().count_updates(18_000) == 168_900


def test_best_epoch_is_kept_when_the_loss_diverges(make_trainer):
    trainer = make_trainer(updates=200, batch_size=64, denoising=2)
    for epoch in trainer.run_updates():
        if epoch and epoch["epoch"] == 3:
            trainer.network.algorithm.alpha.data.fill_(float("nan"))
    assert (trainer.has_diverged, len(trainer.history)) == (True, 4)
    mse = compute_final_mse(trainer.load_best_network(), trainer.problem.val, trainer.options)
    assert float(mse.mean()) == min(epoch["val_mse"] for epoch in trainer.history[:3])


@pytest.mark.slow
def test_training_gains_8_db_in_fp32_and_the_same_in_bf16(make_trainer, monkeypatch):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda device: True)
    psnr_db = {}
    for precision in ("mixed", "fp32"):
        trainer = make_trainer(precision=precision, updates=100, denoising=100, channels=8)
        network, test = trainer.network, trainer.problem.test
        assert (trainer.options.bf16, trainer.test_options.bf16) == (precision == "mixed", False)
        initial_psnr_db = score(network, test).psnr_db[-1].mean()
        assert network.compute_iterates(test.y, options=trainer.options).dtype == torch.float32
        train_to_end(trainer)
        psnr_db[precision] = float(score(network, test).psnr_db[-1].mean())
        assert psnr_db[precision] > initial_psnr_db + 8
    assert 0 < abs(psnr_db["mixed"] - psnr_db["fp32"]) < 0.3


@pytest.mark.slow
def test_fp32_results_ignore_the_callers_matmul_precision(make_trainer):
    def compute_results():
        trainer = make_trainer(size=16, channels=16, updates=4)
        network = train(trainer.settings, problem := trainer.problem)
        return problem.test.y, problem.apply_baseline(problem.test.y), score(network, problem.test).ssim

    expected, matrix = compute_results(), torch.randn(256, 256)
    exact = matrix @ matrix
    torch.set_float32_matmul_precision("medium")
    try:
        if torch.equal(matrix @ matrix, exact):
            pytest.skip("this CPU has no reduced-precision fp32 products")
        torch.testing.assert_close(compute_results(), expected, rtol=0, atol=0)
        assert not torch.equal(matrix @ matrix, exact)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.slow
def test_update_at_the_default_depth_takes_under_1000_operations(make_trainer, monkeypatch):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda device: True)
    updates = make_trainer(steps=15, layers=5, precision="mixed", updates=3, denoising=0).run_updates()
    next(updates)
    with OperationCounter() as counter:
        next(updates)
    assert counter.counts["convolution"] == counter.counts["convolution_backward"] == 105
    assert counter.counts.total() < 1000
    assert not counter.mismatched_strides


@pytest.mark.slow
@pytest.mark.parametrize("matrix", ["fourier", "dct"])
def test_large_images_never_allocate_a_dense_matrix(tmp_path, matrix):
    keys = {"size": 256, "matrix": matrix, "updates": 2, "denoising": 2, "backprojection": "pinv"}
    settings = Settings(**TINY_SETTINGS | keys, data=str(write_images(tmp_path, 4, (256, 256))))
    with OperationCounter() as counter:
        problem = Problem(settings)
        assert score(train(settings, problem), problem.test).psnr_db.isfinite().all()
        assert problem.baseline_psnr_db > 15
    assert not problem.has_linear_estimate
    assert counter.max_element_count <= 64 * 256**2


def test_time_left_excludes_pretraining_after_a_resume(make_trainer):
    list((first := make_trainer(updates=10, denoising=3)).run_pretraining())
    first.seconds = 1000.0
    next(first.run_updates())
    (trainer := Trainer(first.settings, first.problem)).load_state_dict(reload_checkpoint(first))
    next(trainer.run_updates())
    assert (trainer.update_count, trainer.pretraining_seconds) == (2, 1000)
    progress = {"update": 2, "total": 10, "seconds": 1006, "pretraining_seconds": trainer.pretraining_seconds}
    assert estimate_remaining_seconds(progress) == 24

"""Locating the first non-finite update, and keeping the weights that preceded it."""

import copy
import itertools

import pytest
import torch

from core.models.projectors import DnCNN
from core.training import divergence_report
from core.training.divergence_report import DivergenceMonitor


class FailsLate(DnCNN):
    """At step index 1, its output is NaN from its sixth training pass on."""

    def __init__(self, layers, channels):
        super().__init__(layers, channels)
        self.register_buffer("pass_count", torch.zeros(()))

    def forward(self, x, step):
        self.pass_count += self.training and torch.is_grad_enabled()
        return self.corrupt(super().forward(x)) if step == 1 and self.pass_count >= 6 else super().forward(x)

    def corrupt(self, output):
        return output * torch.nan


class HasInfiniteGradient(FailsLate):
    def corrupt(self, output):
        return output + (output - output.detach()).abs().sqrt()


KEYS = {"steps": 3, "updates": 12, "batch_size": 40, "denoising": 0}


@pytest.mark.parametrize(
    ("name", "recipe", "interrupted_update", "cause"),
    [
        ("FailsLate", "fast", 0, "the estimate of step 2 of 3 is not finite"),
        ("FailsLate", "paper", 7, "the estimate of step 2 of 3 is not finite"),
        ("HasInfiniteGradient", "fast", 0, "every step's estimate is finite, but the gradients are not"),
    ],
)
def test_first_bad_update_is_named_and_the_weights_before_it_are_kept(
    make_trainer, monkeypatch, name, recipe, interrupted_update, cause
):
    monkeypatch.setattr(divergence_report, "MIN_SNAPSHOT_INTERVAL", 1)
    keys = KEYS | {"projector": f"{__name__}:{name}", "recipe": recipe}
    list(itertools.islice((reference := make_trainer(**keys)).run_updates(), 5))
    assert reference.updates_per_epoch == 4
    monitor = DivergenceMonitor(make_trainer(**keys))
    if interrupted_update:
        list(itertools.islice(monitor.run_updates(), interrupted_update))
        monitor = DivergenceMonitor(make_trainer(**keys), copy.deepcopy(monitor.state_dict()))
    list(monitor.run_updates())
    description, weights = monitor.divergence
    assert description.startswith(f"first bad update 6: {cause}. Gradient norms: algorithm nan, projectors.0 nan")
    assert "nan" not in description.split("one update earlier: ")[1]
    torch.testing.assert_close(weights, reference.network.state_dict(), rtol=0, atol=0)
    assert (monitor.trainer.update_count, monitor.trainer.has_diverged) == (8, True)
    assert monitor.trainer.best_epoch["epoch"] == 1


def test_divergence_in_pretraining_is_named(make_trainer):
    list((monitor := DivergenceMonitor(make_trainer(lr=1e30, denoising=4, updates=1))).run_updates())
    assert monitor.divergence.description.startswith("pre-training")
    assert all(weight.isfinite().all() for weight in monitor.divergence.last_finite_weights.values())


def test_finite_run_is_unchanged(make_trainer, run_trainer):
    list((monitor := DivergenceMonitor(make_trainer(**KEYS))).run_updates())
    assert monitor.divergence is None
    torch.testing.assert_close(monitor.trainer.best_weights, run_trainer(**KEYS).best_weights, rtol=0, atol=0)

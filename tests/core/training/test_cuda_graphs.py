"""Graph capture and replay on a CPU, with `make_fx` in place of CUDA graphs."""

import itertools
import random

import pytest
import torch
from dispatch import FxCapturer

from ablator.diagnostics.device_checks import OPTIONAL_COMPONENT_SETTINGS
from core.models.projectors import DnCNN
from core.training import cuda_graphs

pytestmark = pytest.mark.slow


@pytest.fixture
def compare_with_eager(run_trainer, monkeypatch):
    """A function that trains eagerly and with graphs, asserts bit-identical results, and returns the second trainer.

    Tracing takes seconds, so the defaults need only one graph: no pretraining, and no short batch.
    """

    def compare(capturer=FxCapturer, **keys):
        keys = {"updates": 4, "batch_size": 20, "denoising": 0} | keys
        eager = run_trainer(**keys)
        monkeypatch.setitem(cuda_graphs.CAPTURERS, "cpu", capturer)
        replayed = run_trainer(**keys)
        torch.testing.assert_close(replayed.network.state_dict(), eager.network.state_dict(), rtol=0, atol=0)
        assert [e["train_loss"] for e in replayed.history] == [e["train_loss"] for e in eager.history]
        return replayed

    return compare


@pytest.mark.parametrize(
    ("keys", "graph_count"),
    [
        ({"algorithm": "amp", "updates": 12, "denoising": 3}, 2),  # an epoch's last batch is short
        ({"recipe": "paper", "denoising": None, "updates": 12}, 2),
        *(({"algorithm": name}, 1) for name in ("pgd", "nesterov", "admm")),
        ({"matrix": "fourier", "backprojection": "pinv"}, 1),
        ({"matrix": "radon", "backprojection": "fbp", "augment": "dihedral", "photons": 100, "steps": 1}, 1),
        ({"matrix": "dct", "precision": "mixed", "denoising": 3}, 1),
        (OPTIONAL_COMPONENT_SETTINGS | {"denoising": 3}, 1),
        ({"matrix": "fourier", "coils": 2, "phase": "simulated", "backprojection": "pinv"}, 1),
        ({"learn_matrix": True, "backprojection": "wiener", "augment": "crop", "photons": 100, "steps": 1}, 1),
        ({"rate": {"mix": [0.25, 0.5]}, "start": "linear", "sigma": 0.1, "steps": 1}, 2),
    ],
    ids=str,
)
def test_replays_are_bit_identical_to_eager_updates(compare_with_eager, keys, graph_count):
    trainer = compare_with_eager(**keys)
    assert (trainer.graph_runner.eager_reason, len(trainer.graph_runner.graphs)) == (None, graph_count)
    if keys.get("denoising"):
        assert trainer.pretrainer.graph_runner.graphs


class SynchronizesWithHost(DnCNN):
    def forward(self, x):
        return super().forward(x) / max(1.0, x.abs().max().item())


class CountsCalls(DnCNN):
    call_count = 0

    def forward(self, x):
        self.call_count += 1
        return super().forward(x)


class UsesPythonRng(DnCNN):
    def forward(self, x):
        random.random()
        return super().forward(x)


class RebindsBuffer(DnCNN):
    def __init__(self, layers, channels):
        super().__init__(layers, channels)
        self.register_buffer("one", torch.ones(()))

    def forward(self, x):
        self.one = self.one * 1
        return super().forward(x)


class RebindsAttribute(DnCNN):
    def __init__(self, layers, channels):
        super().__init__(layers, channels)
        self.one = torch.ones(())

    def forward(self, x):
        for _ in range(2):  # the second tensor can reuse the original's id
            self.one = self.one * 1
        return super().forward(x)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("SynchronizesWithHost", "cannot be captured"),
        ("CountsCalls", "projectors.0.call_count"),
        ("UsesPythonRng", "random's state"),
        ("RebindsBuffer", "projectors.0.one"),
        ("RebindsAttribute", "projectors.0.one"),
    ],
)
def test_projector_that_cannot_be_replayed_trains_eagerly(compare_with_eager, name, reason):
    assert reason in compare_with_eager(projector=f"{__name__}:{name}", denoising=2).graph_runner.eager_reason


def test_replay_that_differs_from_the_eager_update_is_rejected(compare_with_eager):
    class ReplaysTwice(FxCapturer):
        def capture(self, workload):
            replay = super().capture(workload)
            return lambda: (replay(), replay())

    assert "differs from an eager update" in compare_with_eager(ReplaysTwice).graph_runner.eager_reason


def test_checkpoint_loads_into_the_captured_tensors(make_trainer, run_trainer, monkeypatch):
    keys = {"updates": 8, "denoising": 0}
    expected, source = run_trainer(**keys), make_trainer(**keys)
    list(itertools.islice(source.run_updates(), 4))
    monkeypatch.setitem(cuda_graphs.CAPTURERS, "cpu", FxCapturer)
    next((resumed := make_trainer(**keys)).run_updates())
    assert resumed.graph_runner.graphs
    resumed.load_state_dict(source.state_dict())
    list(resumed.run_updates())
    torch.testing.assert_close(resumed.network.state_dict(), expected.network.state_dict(), rtol=0, atol=0)

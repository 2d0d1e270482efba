"""The step index and an algorithm's keyword arguments reach plugin projectors, under every way of executing them."""

import pytest
import torch
from dispatch import FxCapturer
from torch import nn

from core.models.algorithms import PGD
from core.models.context import ContextError
from core.training import backend_selection, cuda_graphs, probe
from core.utils.cache import Cache


class StepAware(nn.Module):
    def __init__(self, layers, channels):
        super().__init__()
        self.first, self.last = nn.Conv2d(1, channels, 3, padding=1), nn.Conv2d(channels, 1, 3, padding=1)
        self.gains = nn.Parameter(torch.ones(3))

    def forward(self, x, step):
        return self.last(self.gains[step] * self.first(x).relu())


class Conditioned(StepAware):
    def forward(self, x, step, previous, scale=1.0):
        return super().forward(x, step) + scale * (x - previous)


class PassesPrevious(PGD):
    def forward(self, x, data, projections):
        for mu, project in zip(self.mu, projections, strict=True):
            x = project(x + mu * data.gradient(x), previous=x, scale=0.1)
            yield x


class Denoiser(nn.Module):
    """Stands in for deepinv's base class, which is recognized by its name."""


class Thresholding(Denoiser):
    def forward(self, x, ths=None, **kwargs):
        return x - ths.view(-1, 1, 1, 1)


class TakesNoiseLevel(nn.Module):
    def __init__(self, layers, channels):
        super().__init__()

    def forward(self, x, noise_level):
        return x - noise_level.view(-1, 1, 1, 1)


class PassesThreshold(PGD):
    def forward(self, x, data, projections):
        for project in projections:
            yield (x := project(x, ths=torch.full((len(x),), 0.25)))


CONTEXT_KEYS = {"algorithm": f"{__name__}:PassesPrevious", "projector": f"{__name__}:Conditioned"}
TRAINING_KEYS = CONTEXT_KEYS | {"updates": 2, "batch_size": 20, "pass_features": True}


@pytest.mark.parametrize("keys", [{}, {"shared": True, "normalise": True}, {"pass_features": True}], ids=str)
def test_each_projector_receives_its_step(make_network, keys):
    network, steps = make_network(projector=f"{__name__}:StepAware", **keys), []
    for projector in network.projectors:
        projector.register_forward_pre_hook(lambda _, __, kwargs: steps.append(kwargs["step"]), with_kwargs=True)
    network(torch.ones(2, 32))
    assert steps == [0, 1, 2]


@pytest.mark.parametrize("keys", [{"blocks": 2, "size": 4}, {"colour": True}], ids=str)
def test_context_shaped_like_the_iterate_arrives_as_images(make_trainer, keys):
    trainer = make_trainer(**CONTEXT_KEYS, **keys)
    network, calls = trainer.network, []
    module = getattr(network.projectors[1], "grey", network.projectors[1])
    module.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    iterates = network.compute_iterates(trainer.problem.val.y[:4], network.block_grid)
    expected = network.to_images(iterates[0], network.block_grid)
    torch.testing.assert_close(calls[0]["previous"], expected.reshape(-1, 1, *expected.shape[2:]))
    assert calls[0]["scale"] == 0.1


def test_step_aware_projector_is_pretrained_unless_it_requires_context(make_trainer):
    assert len(list(make_trainer(projector=f"{__name__}:StepAware", denoising=2).run_pretraining())) == 2
    trainer = make_trainer(**CONTEXT_KEYS, denoising=2)
    assert not list(trainer.run_pretraining())
    assert "requires keyword arguments" in trainer.notes[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"algorithm": CONTEXT_KEYS["algorithm"]}, 'passes "previous".* DnCNN.forward has no such parameter'),
        (
            {"projector": CONTEXT_KEYS["projector"]},
            'Conditioned.forward requires "previous", which DeMUN does not pass',
        ),
    ],
)
def test_mismatched_keywords_are_rejected(make_network, keys, message):
    with pytest.raises(ContextError, match=message):
        make_network(**keys)(torch.ones(2, 32))


@pytest.mark.parametrize(
    ("keys", "level"),
    [
        ({"projector": f"{__name__}:Thresholding"}, 0.05),
        ({"projector": f"{__name__}:TakesNoiseLevel"}, 0.05),
        ({"projector": f"{__name__}:Thresholding", "algorithm": f"{__name__}:PassesThreshold"}, 0.25),
    ],
)
def test_denoiser_gets_its_noise_level_under_any_name(make_network, keys, level):
    output = make_network(**{"algorithm": "pgd", "steps": 1} | keys)(torch.zeros(2, 32))
    torch.testing.assert_close(output, torch.full((2, 8, 8), -level))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["recompute", "graph", "compiled"])
def test_training_with_context_matches_eager_training(run_trainer, set_compiler, monkeypatch, mode):
    keys = TRAINING_KEYS | {"pass_features": mode != "compiled"}  # hooks cannot be compiled
    eager, requests = run_trainer(**keys), []
    if mode == "graph":
        monkeypatch.setitem(cuda_graphs.CAPTURERS, "cpu", FxCapturer)
    if mode == "compiled":
        result = {"error": None, "seconds": 1, "torch_seconds": 1, "setup_seconds": 1}
        set_compiler("eager")
        monkeypatch.setattr(backend_selection, "run_probe", lambda request: requests.append(request) or result)
        monkeypatch.setenv("ABLATOR_BACKEND", "compiled")
    trainer = run_trainer(**keys, memory_bytes=1 if mode == "recompute" else None, cache=Cache())
    is_used = {
        "recompute": trainer.options.recompute,
        "graph": trainer.graph_runner.graphs,
        "compiled": trainer.options.backends.training == "compiled",
    }
    assert is_used[mode]
    torch.testing.assert_close(trainer.network.state_dict(), eager.network.state_dict())
    for request in requests:
        assert probe.probe_backend(request._replace(backend="torch"))["error"] is None

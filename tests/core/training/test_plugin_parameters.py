"""The learning rates of a plugin algorithm's layers, and the loaded weights of a plugin projector."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

from core.models.algorithms import PGD
from core.models.projectors import DnCNN
from core.training.optimizers import Muon


class WithCnn(PGD):
    def __init__(self, steps):
        super().__init__(steps)
        self.cnns = nn.ModuleList(DnCNN(3, 40) for _ in range(steps))
        self.kernel, self.offset = nn.Parameter(torch.randn(1, 1, 3, 3)), nn.Parameter(torch.zeros(1))
        self.mixing = nn.Parameter(torch.eye(steps))

    def forward(self, x, data, projections):
        for mu, cnn, project in zip(self.mu, self.cnns, projections, strict=True):
            image = cnn((x + mu * data.gradient(x)).view(-1, 1, 8, 8))
            x = project(image.flatten(1))
            x = x + functional.conv2d(x.view(-1, 1, 8, 8), self.kernel, self.offset, padding=1).flatten(1)
            yield x


def draw_fixed_weights(module):
    """Stand in for `load_state_dict`: the values do not depend on the run's seed."""
    generator = torch.Generator().manual_seed(7)
    for parameter in module.parameters():
        parameter.data.normal_(std=0.1, generator=generator)


class Loaded(DnCNN):
    def __init__(self, layers, channels):
        super().__init__(layers, channels)
        draw_fixed_weights(self)


class PartlyLoaded(DnCNN):
    def __init__(self, layers, channels):
        super().__init__(layers, channels)
        draw_fixed_weights(self[2])


def test_cnn_in_an_algorithm_has_the_optimizer_and_learning_rates_of_a_projector(make_trainer):
    def describe_parameters(**keys):
        trainer = make_trainer(denoising=0, **keys)
        entries = [
            (id(parameter), (isinstance(optimizer, Muon), float(group.lr)))
            for optimizer in trainer.recipe.optimizers
            for group in optimizer.groups
            for parameter in group.parameters
        ]
        by_id = dict(entries)
        assert len(entries) == len(by_id)
        return {name: by_id[id(parameter)] for name, parameter in trainer.network.named_parameters()}

    expected = describe_parameters(algorithm="pgd", layers=3, channels=40)
    actual = describe_parameters(algorithm=f"{__name__}:WithCnn")
    for name in (name for name in expected if name.startswith("projectors.")):
        assert actual[name.replace("projectors", "algorithm.cnns")] == expected[name], name
    assert actual["algorithm.mu"] == actual["algorithm.mixing"] == expected["algorithm.mu"]
    assert actual["algorithm.kernel"] == expected["projectors.0.0.weight"]
    assert actual["algorithm.offset"] == expected["projectors.0.0.bias"]


@pytest.mark.parametrize(("name", "loaded_prefix"), [("Loaded", ""), ("PartlyLoaded", "2.")])
@pytest.mark.parametrize("residual", [False, True])
def test_loaded_weights_reach_the_first_update_unchanged_and_then_train(make_trainer, name, loaded_prefix, residual):
    trainer = make_trainer(projector=f"{__name__}:{name}", residual=residual, denoising=3)
    network = trainer.network
    initial = dict(network.projectors[1].named_parameters())  # pre-training modifies only the first projector
    assert len(list(trainer.run_pretraining())) == (3 if loaded_prefix else 0)
    unchanged = [key for key, weight in network.projectors[0].named_parameters() if weight.equal(initial[key])]
    assert unchanged == [key for key in initial if key.startswith(loaded_prefix)]
    assert "loaded" in trainer.notes[0]
    loaded = initial["2.conv.weight"].clone()
    list(itertools.islice(trainer.run_updates(), 1))
    assert not any(projector[2].conv.weight.equal(loaded) for projector in network.projectors)

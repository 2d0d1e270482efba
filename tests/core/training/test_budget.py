"""Counted network costs, and the updates that `flop_budget` buys."""

import pytest
import torch
from helpers import TINY_SETTINGS
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from core.config.registry import ALGORITHMS, PROJECTORS
from core.config.settings import Settings
from core.evaluation.inference_cost import create_flop_counter
from core.evaluation.network_cost import build_countable_network, count_network_cost
from core.evaluation.training_cost import count_budget_updates, estimate_network_cost
from core.measurement.factory import build_operator
from core.models.algorithms import PGD
from core.utils.errors import InputError

pytestmark = pytest.mark.slow  # FlopCounterMode imports torch._dynamo


class Small(nn.Sequential):
    """216 weights."""

    def __init__(self, layers, channels):
        super().__init__(
            nn.Conv2d(1, 12, 3, padding=1, bias=False), nn.ReLU(), nn.Conv2d(12, 1, 3, padding=1, bias=False)
        )


class ProjectsTwiceAndFilters(PGD):
    def __init__(self, steps):
        super().__init__(steps)
        self.filter = nn.Conv2d(1, 1, 5, padding=2, bias=False)

    def forward(self, x, data, projections):
        for project in projections:
            x = project(project(x + data.operator.pinv(data.misfit(x), 0.1)))
            yield self.filter(x.view(-1, 1, 8, 8)).flatten(1)


def resolve_settings(**keys):
    return Settings(**TINY_SETTINGS | keys).resolved()


def count_cost(settings):
    device = torch.device("cpu")
    return count_network_cost(build_countable_network(settings, build_operator(settings), device), device)


@pytest.mark.parametrize(
    "keys",
    [
        *(
            {"algorithm": name, "matrix": "fourier", "coils": 2, "phase": "simulated"}
            for name in ALGORITHMS.list_general_names()
        ),
        *(
            {"projector": name, "layers": 3, "colour": True, "pass_features": True}
            for name in PROJECTORS.list_general_names()
        ),
        {"projector": "unet", "size": 11, "width": 9, "projector.growth": 2.0},
        {"projector": "unet", "size": 5, "blocks": 2, "backprojection": "wiener", "shared": True},
    ],
    ids=str,
)
def test_closed_form_equals_the_count_on_the_real_module(keys):
    settings = resolve_settings(**keys)
    counted, estimated = count_cost(settings), estimate_network_cost(settings)
    assert counted[:3] == estimated[:3]
    assert 0.5 < counted.activation_count / estimated.activation_count < 2.5


def test_small_plugin_is_counted_whatever_layers_and_channels_say():
    cost = count_cost(resolve_settings(projector=f"{__name__}:Small", algorithm="pgd", layers=5, channels=64))
    assert (cost.forward_flops, cost.pretraining_flops) == (2 * 2 * 216 * 64, 2 * 216 * 64)
    assert (cost.weight_count, cost.layers, cost.channels) == (2 * 216 + 2, 0, 12)
    assert 2 * 12 * 64 < cost.activation_count < 2 * 16 * 64


def test_algorithms_layers_and_repeated_projections_count_and_its_operator_does_not():
    cost = count_cost(resolve_settings(projector=f"{__name__}:Small", algorithm=f"{__name__}:ProjectsTwiceAndFilters"))
    assert (cost.forward_flops, cost.passes) == (2 * 2 * (2 * 216 + 25) * 64, 2)


@given(st.floats(1e7, 1e13), st.sampled_from([None, 0, 7]))
def test_budget_buys_the_most_updates_that_fit_with_their_pretraining(budget, denoising):
    settings = resolve_settings(updates=None, flop_budget=budget, denoising=denoising)
    updates = count_budget_updates(settings, estimate_network_cost(settings))

    def count_flops(count):
        pretraining_count = min(1000, 4 * count) if denoising is None else denoising
        return 3 * 2 * (9 * 4 + 9 * 4 * 4 + 9 * 4) * 64 * (2 * 8 * count + 4 * pretraining_count)

    assert count_flops(updates) <= budget < count_flops(updates + 1)


@pytest.mark.parametrize(("budget", "message"), [(1e3, "buys no update"), (1e30, "buys over 2,147,483,647")])
def test_budget_outside_the_possible_range_is_rejected(budget, message):
    settings = resolve_settings(updates=None, flop_budget=budget)
    with pytest.raises(InputError, match=message):
        count_budget_updates(settings, estimate_network_cost(settings))


@pytest.mark.parametrize(
    ("keys", "min_fraction"),
    [({"projector": f"{__name__}:Small"}, 0.9), ({"algorithm": "amp"}, 0.7)],  # AMP's last probe has no backward pass
    ids=str,
)
def test_training_spends_the_budget(make_trainer, monkeypatch, keys, min_fraction):
    trainer = make_trainer(updates=None, flop_budget=7e6, batch_size=4, denoising=2, matrix="inpainting", **keys)
    assert trainer.total_updates < trainer.updates_per_epoch
    monkeypatch.setattr(trainer, "_validate_epoch", lambda *_: None)
    with create_flop_counter() as counter:
        list(trainer.run_updates())
    counts = counter.get_flop_counts()["Global"]
    spent = counts[torch.ops.aten.convolution] + counts[torch.ops.aten.convolution_backward]
    assert min_fraction * 7e6 < spent <= 7e6

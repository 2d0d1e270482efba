"""The network's options: shared weights, feature passing, normalization and the Wiener backprojection."""

import pytest
import torch

from core.evaluation import training_cost
from core.evaluation.scoring import measure_costs, score

ALL_OPTIONS = {
    "start": "linear", "backprojection": "wiener", "shared": True, "pass_features": True, "normalise": True,
    "blocks": 2, "distance": "log-mse",
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "projector"),
    [("demun", "resnet"), ("pgd", "unet"), ("nesterov", "dncnn"), ("amp", "gated"), ("admm", "resnet")],
)
def test_all_options_train_together_and_every_parameter_changes(make_trainer, algorithm, projector):
    trainer = make_trainer(**ALL_OPTIONS, algorithm=algorithm, projector=projector, steps=3, sigma=0.02, denoising=20)
    initial = {name: parameter.clone() for name, parameter in trainer.network.named_parameters()}
    list(trainer.run_updates())
    network = trainer.load_best_network()
    assert not [name for name, parameter in network.named_parameters() if torch.equal(parameter, initial[name])]
    assert score(network, trainer.problem.test).psnr_db[-1].mean() > 20


@pytest.mark.slow
def test_recomputation_preserves_the_result_under_feature_passing(run_trainer):
    keys = ALL_OPTIONS | {"algorithm": "amp", "projector": "resnet", "updates": 4, "denoising": 2}
    expected, actual = run_trainer(**keys), run_trainer(memory_bytes=1, **keys)
    assert actual.options.recompute
    assert actual.history[-1]["val_mse"] == pytest.approx(expected.history[-1]["val_mse"], rel=1e-4)


def test_projectors_are_initialized_as_separate_copies(make_network):
    first, second = (next(projector.parameters()) for projector in make_network().projectors[:2])
    assert torch.equal(first, second)
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_shared_projectors_share_parameters_but_not_batch_norm_statistics(run_trainer, recipe):
    trainer = run_trainer(shared=True, recipe=recipe, updates=3)
    first, second = trainer.load_best_network().projectors
    assert all(a is b for a, b in zip(first.parameters(), second.parameters(), strict=True))
    assert torch.equal(first[2].norm.running_mean, second[2].norm.running_mean) == (recipe == "fast")
    assert measure_costs(trainer.network, trainer.problem.test)["parameters"] == (36 + 4) + (144 + 8) + 36 + (2 + 4 + 1)


def test_feature_passing_matches_its_equations(make_network):
    network = make_network(algorithm="pgd", projector="resnet", pass_features=True)
    network.gains.normal_()
    y, a = torch.randn(2, 32), network.operator.matrix
    x, h = torch.zeros(2, 64), None
    for step, (first, body, last) in enumerate(network.projectors):
        x = x + (y - x @ a.T) @ a
        h = body(first(x.view(2, 1, 8, 8)) + (0 if h is None else network.gains[step - 1].view(-1, 1, 1) * h))
        x = x + last(h).flatten(1)
    torch.testing.assert_close(network(y).flatten(1), x)


@pytest.mark.parametrize("residual", [False, True])
def test_normalized_projection_is_equivariant_to_brightness(make_network, residual):
    network = make_network(normalise=True, residual=residual)
    x = torch.rand(4, 64)
    dark, bright = (network._project(network.projectors[0], (2, 2), rows) for rows in (x, x + 3))
    torch.testing.assert_close(bright, dark + 3, atol=1e-4, rtol=0)


def test_wiener_output_is_consistent_with_the_measurements(make_trainer):
    trainer = make_trainer(backprojection="wiener")
    network, y = trainer.network, trainer.problem.test.y
    assert (network.operator(network.compute_iterates(y)[-1]) - y).abs().max() < 2e-3 * y.abs().max()


@pytest.mark.parametrize(
    "keys", [{}, {"projector": "resnet"}, {"projector": "gated"}, {"projector": "unet", "projector.growth": 2.0}]
)
def test_cost_estimates_match_the_measured_costs(make_trainer, keys):
    trainer = make_trainer(**keys, size=16, layers=3, channels=8, matrix="inpainting", algorithm="pgd")
    costs = measure_costs(trainer.network, trainer.problem.test)
    assert costs["flop"] == training_cost.estimate_forward_flops(trainer.settings, 1)
    assert costs["parameters"] == pytest.approx(
        training_cost.estimate_network_cost(trainer.settings).weight_count, rel=0.04
    )

"""The recipes' optimizer groups and schedule, and the `fast` recipe's initialization and pretraining."""

import copy
import itertools

import pytest
import torch
from torch import nn

from core.config.registry import ALGORITHMS, RECIPES
from core.models.algorithms import Algorithm
from core.models.projectors import DnCNN
from core.training.initialization import classify_projector, initialize_projector
from core.training.optimizers import Muon, ParameterGroup
from core.utils.cache import Cache


def make_conv(in_channels, out_channels, **options):
    return nn.Conv2d(in_channels, out_channels, 3, padding=1, **options)


class DnCNNSubclass(DnCNN):
    pass


class ReimplementedDnCNN(nn.Sequential):
    def __init__(self, layers, channels):
        def make_hidden_layer():
            return make_conv(channels, channels, bias=False), nn.BatchNorm2d(channels), nn.ReLU()

        first, body = make_conv(1, channels), [module for _ in range(layers) for module in make_hidden_layer()]
        super().__init__(first, nn.ReLU(), *body, make_conv(channels, 1, bias=False))


class FinalRelu(nn.Sequential):
    def __init__(self, layers, channels):
        super().__init__(make_conv(1, channels), nn.ReLU(), make_conv(channels, 1), nn.ReLU())


class DeadFinalRelu(FinalRelu):
    def __init__(self, layers, channels):
        super().__init__(layers, channels)
        nn.init.constant_(self[2].bias, -0.5)


class SingletonDnCNN(DnCNN):
    def __deepcopy__(self, memo):
        return self


class BoxFilter(nn.Conv2d):
    """Denoises without training, like a projector that loads pretrained weights."""

    def __init__(self, layers, channels):
        super().__init__(1, 1, 3, padding=1, padding_mode="replicate", bias=False)
        nn.init.constant_(self.weight, 1 / 9)


class TwoChannelSkipNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.tail, self.bypassed = make_conv(8, 2), make_conv(8, 8)
        self.chained, self.head = make_conv(8, 8), make_conv(2, 8)

    def forward(self, x):
        features = self.chained(self.head(torch.cat([x, x.square()], 1)).relu()).relu()
        return self.tail(features + self.bypassed(features)).sum(1, keepdim=True)


class ReimplementedAMP(Algorithm):
    def forward(self, x, data, projections):
        z = data.y
        for project in projections:
            x = project(updated := x + data.backproject(z))
            yield x
            probe = torch.randn_like(x)
            divergence = (probe * (project(updated + 0.03 * probe) - x)).sum(1, keepdim=True) / 0.03
            z = data.misfit(x) + z * divergence / z.shape[1]


@pytest.fixture
def measure_psnr_db(run_trainer):
    return lambda **keys: run_trainer(**keys).best_epoch["val_psnr_db"]


def get_groups(recipe):
    return [group for optimizer in recipe.optimizers for group in optimizer.groups]


def get_lrs(trainer):
    return [float(group.lr) for group in get_groups(trainer.recipe)]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "keys",
    [
        {"projector": "unet", "backprojection": "wiener", "pass_features": True},
        {"projector": "gated", "layers": 2, "shared": True},
        {"projector": f"{__name__}:SingletonDnCNN"},
    ],
    ids=["unet", "shared", "singleton"],
)
def test_every_parameter_is_in_exactly_one_optimizer_group(make_trainer, recipe, keys):
    trainer = make_trainer(recipe=recipe, **keys)
    network = trainer.network
    network.operator.extra = nn.Parameter(torch.ones(()))  # no recipe names this one, so it needs the default group
    network.algorithm.tied = next(network.projectors.parameters())
    groups = get_groups(RECIPES.load(recipe)(network, trainer.problem.train, trainer.options))
    assert sorted(id(p) for group in groups for p in group.parameters) == sorted(map(id, network.parameters()))


@pytest.mark.slow
def test_singleton_projector_trains(measure_psnr_db):
    assert measure_psnr_db(projector=f"{__name__}:SingletonDnCNN", steps=3) > 12


def test_learning_rates_warm_up_hold_and_decay(make_trainer):
    trainer = make_trainer(updates=100)
    peak_lrs, factors = get_lrs(trainer), []
    for update_index in (0, 9, 50, 75, 99):
        trainer.recipe.prepare_update(update_index, 100)
        factors.append(get_lrs(trainer)[0] / peak_lrs[0])
        assert get_lrs(trainer) == pytest.approx([factors[-1] * lr for lr in peak_lrs])
    assert factors == pytest.approx([0.1, 1, 1, 0.25, 0.0004])


def test_learning_rates_scale_with_depth_width_and_steps(make_trainer):
    """The groups are: vectors, last convolution, first convolution, algorithm, hidden convolutions."""
    wide, deep = (make_trainer(layers=n, channels=c, steps=t, denoising=0) for n, c, t in [(5, 64, 5), (10, 16, 20)])
    assert get_lrs(wide) == pytest.approx([8e-4, 1e-3, 2e-3, 0.05, 0.01])
    assert get_lrs(deep) == pytest.approx([2e-4, 1e-3, 1e-3, 0.025, 0.0025])


@pytest.mark.slow
@pytest.mark.parametrize("residual", [False, True])
def test_subclass_and_reimplementation_score_as_the_built_in_dncnn(measure_psnr_db, residual):
    def measure_seeds(projector, seed_count):
        keys = {"projector": projector, "residual": residual, "updates": 40, "channels": 8}
        return [measure_psnr_db(seed=seed, **keys) for seed in range(seed_count)]

    expected = measure_seeds("dncnn", 3)
    assert measure_seeds(f"{__name__}:DnCNNSubclass", 1) == pytest.approx(expected[:1], abs=0.1)
    assert sum(measure_seeds(f"{__name__}:ReimplementedDnCNN", 3)) / 3 == pytest.approx(sum(expected) / 3, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FinalRelu", "DeadFinalRelu"])
@pytest.mark.parametrize("seed", range(4))
def test_residual_projector_with_a_final_relu_trains(make_trainer, name, seed):
    trainer = make_trainer(projector=f"{__name__}:{name}", seed=seed, updates=60)
    list(trainer.run_pretraining())
    pretrained = trainer.network.projectors[0][0].weight.clone()
    list(itertools.islice(trainer.run_updates(), 10))
    assert not any(torch.equal(projector[0].weight, pretrained) for projector in trainer.network.projectors)


def test_roles_follow_the_data_flow_and_only_chained_layers_become_near_identity():
    torch.manual_seed(0)
    initial = copy.deepcopy(projector := TwoChannelSkipNet())
    roles = classify_projector(projector, image := torch.rand(1, 1, 8, 8)).by_name
    weight_roles = [roles[f"{name}.weight"] for name in ("head", "chained", "bypassed", "tail")]
    assert weight_roles == ["first", "hidden", "hidden", "last"]
    initialize_projector(projector, roles, image)
    changed = [name for name, weight in initial.named_parameters() if not weight.equal(projector.get_parameter(name))]
    assert changed == ["chained.weight"]


@pytest.mark.slow
def test_deep_projector_propagates_its_input():
    torch.manual_seed(0)
    projector, image = DnCNN(30, 16).eval(), torch.rand(1, 1, 8, 8)
    initialize_projector(projector, classify_projector(projector, image).by_name, image)
    assert (projector(image) - projector(image / 2)).std() > 0.003


@pytest.mark.slow
def test_every_step_gets_the_pretrained_denoiser_and_batch_norm_stays_frozen(make_trainer):
    trainer = make_trainer(updates=100, steps=3, channels=8)
    assert len(list(trainer.run_pretraining())) == 400
    trainer.pretrainer.copy_to_every_step()
    projectors, x = trainer.network.projectors, trainer.network.to_images(trainer.problem.val.x)
    noisy = x + 0.1 * torch.randn_like(x)
    errors = {float((noisy + projector.eval()(noisy) - x).square().mean().detach()) for projector in projectors}
    assert len(errors) == 1
    assert errors.pop() < 0.5 * 0.1**2
    list(itertools.islice(trainer.run_updates(), trainer.updates_per_epoch + 1))
    assert not any(projector[2].norm.running_mean.any() for projector in projectors)


@pytest.mark.parametrize(("residual", "expected_count"), [(False, 0), (True, 3)])
def test_pretraining_is_skipped_if_the_projection_already_denoises(make_trainer, residual, expected_count):
    trainer = make_trainer(projector=f"{__name__}:BoxFilter", residual=residual, denoising=3)
    assert len(list(trainer.run_pretraining())) == expected_count


@pytest.mark.parametrize("algorithm", [*ALGORITHMS.list_general_names(), f"{__name__}:ReimplementedAMP"])
def test_divergence_guard_is_chosen_by_the_algorithms_behavior(make_trainer, algorithm):
    assert make_trainer(algorithm=algorithm).recipe.needs_divergence_guard == algorithm.lower().endswith("amp")


@pytest.mark.slow
@pytest.mark.parametrize(("residual", "projector"), [(False, "dncnn"), (True, f"{__name__}:ReimplementedDnCNN")])
def test_deep_amp_trains_at_a_low_sampling_rate(measure_psnr_db, residual, projector):
    keys = {"steps": 15, "rate": 0.1, "size": 16, "channels": 8, "updates": 100}
    assert measure_psnr_db(algorithm="amp", residual=residual, projector=projector, **keys) > 15


@pytest.mark.slow
def test_fast_recipe_beats_the_paper_recipe_with_a_tenth_of_the_updates(measure_psnr_db):
    keys = {"residual": False, "channels": 8}
    assert measure_psnr_db(recipe="fast", updates=60, **keys) > measure_psnr_db(recipe="paper", updates=600, **keys) + 1


@pytest.mark.slow
def test_batched_muon_matches_torch():
    torch.manual_seed(0)
    actual = [nn.Parameter(torch.randn(8, 8, 3, 3)) for _ in range(3)]
    expected = [nn.Parameter(weight.detach().flatten(1).clone()) for weight in actual]
    optimizers = (
        Muon(ParameterGroup(actual, torch.tensor(0.03)), 0.9),
        torch.optim.Muon(expected, lr=0.03, momentum=0.9, weight_decay=0),
    )
    for _ in range(4):
        for weight, reference in zip(actual, expected, strict=True):
            weight.grad = torch.randn_like(weight)
            reference.grad = weight.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.allclose(torch.stack(actual).flatten(2), torch.stack(expected), atol=2e-3)  # torch's uses bf16


@pytest.mark.parametrize(
    ("first", "change", "is_cache_hit"),
    [
        ({}, {"algorithm": "pgd", "steps": 3, "loss": "last", "rate": 0.2, "sigma": 0.05, "updates": 3}, True),
        ({}, {"shared": True, "start": "linear", "distance": "l1"}, True),
        ({"algorithm": "amp"}, {"omega": 0.5}, True),
        ({"algorithm": "amp"}, {"rate": 0.2}, False),
        *(({}, {name: value}, False) for name, value in [("algorithm", "amp"), ("seed", 1), ("residual", False)]),
        *(({}, {name: value}, False) for name, value in [("lr", 1e-3), ("normalise", True), ("denoising", 4)]),
    ],
)
def test_cached_denoiser_gives_a_bit_identical_run(make_trainer, first, change, is_cache_hit):
    def run_with_cache(keys, cache):
        trainer = make_trainer(**{"updates": 2, "denoising": 3} | keys, cache=cache)
        pretraining_count = len(list(trainer.run_pretraining()))
        list(trainer.run_updates())
        return pretraining_count, trainer.network.state_dict()

    run_with_cache(first, cache := Cache())
    pretraining_count, weights = run_with_cache(first | change, cache)
    torch.testing.assert_close(weights, run_with_cache(first | change, Cache())[1], rtol=0, atol=0)
    assert (pretraining_count == 0) == is_cache_hit

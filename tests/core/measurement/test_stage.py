"""Augmentation, Poisson noise, a physics' own noise, and mixed rates."""

import numpy as np
import pytest
import torch
from helpers import TINY_SETTINGS

from core.config.settings import Settings
from core.measurement.augmentation import augment_images
from core.measurement.factory import build_operator
from core.measurement.noise import build_noise
from core.measurement.problem import Pairs, Problem
from core.measurement.stage import MeasurementStage
from core.utils.errors import InputError


class NoisyPhysics:
    def A(self, x):
        return 4 * x

    A_adjoint = A

    def noise_model(self, y):
        return y + 0.2 * torch.randn_like(y)


def build_stage(**keys):
    settings = Settings(size=8, rate=0.5, **keys)
    return MeasurementStage(operator := build_operator(settings), build_noise(settings, operator, torch.device("cpu")))


@pytest.mark.parametrize(("width", "turns"), [(4, (0, 1, 2, 3)), (6, (0, 2))])
def test_dihedral_draws_every_symmetry_and_nothing_else(width, turns):
    torch.manual_seed(0)
    image = torch.arange(12.0 * width).view(3, 4, width)
    expected = {tuple(variant.rot90(k, (1, 2)).flatten().tolist()) for variant in (image, image.flip(2)) for k in turns}
    assert set(map(tuple, augment_images(image.expand(200, -1, -1, -1)).flatten(1).tolist())) == expected


def test_crops_are_windows_of_the_mirrored_image():
    torch.manual_seed(0)
    image = torch.rand(1, 1, 5, 5)
    windows = torch.nn.functional.pad(image, (1, 1, 1, 1), "reflect").unfold(2, 5, 1).unfold(3, 5, 1).reshape(9, 5, 5)
    variants = torch.cat([variant.rot90(k, (1, 2)) for variant in (windows, windows.flip(2)) for k in range(4)])
    actual = augment_images(image.expand(1500, -1, -1, -1), (1, 1))
    assert set(map(tuple, actual.flatten(1).tolist())) == set(map(tuple, variants.flatten(1).tolist()))


def test_augmentation_keeps_a_square_of_blocks_together(make_trainer):
    trainer = make_trainer(augment="dihedral", blocks=2, denoising=0)
    network, (x, y) = trainer.network, (rows[:16] for rows in trainer.problem.train)
    with trainer.source.measure_batch(network, Pairs(x, y)) as batch:
        before, after = (network.to_images(rows, (2, 2))[:, 0] for rows in (x, batch.x))
    assert not torch.equal(before, after)
    for image, actual in zip(before, after, strict=True):
        assert any(torch.equal(variant.rot90(k), actual) for variant in (image, image.T) for k in range(4))
    torch.testing.assert_close(batch.y, network.operator(batch.x))


@pytest.mark.parametrize("is_seeded", [True, False])
@pytest.mark.parametrize(
    ("keys", "variance"),
    [
        ({"matrix": "blur", "photons": 50}, 0.4 / 50),
        ({"matrix": "downsample", "photons": 50}, 4 * 0.4 / 50),
        ({"matrix": "inpainting", "photons": 50, "sigma": 0.1}, 0.4 / 50 + 0.1**2),
        ({"matrix": "dct", "photons": 50}, 0.4 / 50),
        ({"matrix": f"{__name__}:NoisyPhysics"}, (0.2 / 4) ** 2),
    ],
    ids=["blur", "downsample", "inpainting", "dct", "physics"],
)
def test_noise_has_its_mean_and_variance(keys, variance, is_seeded):
    torch.manual_seed(0)
    stage, x = build_stage(**keys), torch.full((300, 64), 0.4)
    noise = stage.measure(x, np.arange(300) if is_seeded else None) - stage.operator(x)
    assert float(noise.var()) == pytest.approx(variance, rel=0.08)
    assert abs(float(noise.mean())) < 0.06 * variance**0.5
    first, second = (stage.measure(x[:3], np.array(seeds) if is_seeded else None) for seeds in ([5, 6, 7], [7, 6, 5]))
    assert torch.allclose(first, second.flip(0), atol=1e-6) == is_seeded


def test_intensities_are_whole_counts():
    counts = 50 * build_stage(matrix="blur", photons=50).measure(torch.rand(4, 64), np.arange(4))
    torch.testing.assert_close(counts, counts.round(), atol=1e-3, rtol=0)


def test_linear_baseline_accounts_for_poisson_noise(image_directory):
    keys = TINY_SETTINGS | {"data": str(image_directory), "matrix": "dct"}
    poisson = Problem(Settings(**keys, photons=50))
    assert poisson.noise_std == pytest.approx((float(poisson.train.x.mean()) / 50) ** 0.5, rel=0.05)
    gaussian = Problem(Settings(**keys, sigma=poisson.noise_std), poisson.patches)
    assert poisson.baseline_psnr_db == pytest.approx(gaussian.baseline_psnr_db, abs=0.7)


def test_mix_trains_on_each_rate_in_turn_with_that_rates_operator(make_trainer):
    trainer = make_trainer(rate={"mix": [0.5, 0.125]}, start="linear", backprojection="wiener", updates=4, denoising=0)
    network, seen = trainer.network, []
    network.algorithm.register_forward_pre_hook(lambda _, inputs: seen.append((inputs[1], network.wiener.weight)))
    list(trainer.run_updates())
    assert [(data.y.shape[1], len(weight)) for data, weight in seen] == [(8, 8), (32, 32)] * 2 + [(32, 32)]
    assert torch.equal(seen[0][0].operator.matrix, build_operator(Settings(size=8, rate=0.125)).matrix)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"noise": "poisson"}, "needs `photons`"),
        ({"photons": 10, "phase": "simulated"}, "real intensities"),
        ({"learn_matrix": True, "matrix": "fourier"}, "dense real matrix"),
        ({"learn_matrix": True, "rate": {"mix": [0.1, 0.2]}}, "combined with learn_matrix"),
        ({"matrix": "a.npy", "rate": {"mix": [0.1, 0.2]}}, "built-in matrix"),
        ({"rate": {"mix": [0.1, 0.1]}}, "two or more different rates"),
        ({"matrix": "blur", "blocks": 2}, "not on blocks"),
        ({"matrix": "downsample", "matrix.factor": 3}, "divides 50×50"),
    ],
)
def test_unsupported_combination_names_its_cause(keys, message):
    with pytest.raises((InputError, ValueError), match=message):
        Settings(**keys).resolved()

"""A patch and its noise depend only on the patch's index, so that runs are paired."""

import numpy as np
import pytest
import torch
from helpers import TINY_SETTINGS

from core.config.settings import Settings
from core.data.patch_extraction import extract_patches
from core.measurement.problem import Problem
from core.utils.blocks import merge_blocks
from core.utils.errors import InputError


def test_noise_is_seeded_by_the_patch_index(image_directory):
    problem = Problem(Settings(**TINY_SETTINGS, data=str(image_directory), sigma=0.1))
    noise = problem.test.y[2] - problem.operator(problem.test.x)[2]
    np.testing.assert_allclose(noise, 0.1 * np.random.default_rng(problem.patches.test[2]).normal(0, 1, 32), atol=1e-6)


def test_patches_and_noise_are_the_same_for_every_block_count(image_directory):
    keys = {"data": str(image_directory), "size": 8, "rate": 0.5, "sigma": 0.1}
    crops = extract_patches(Settings(**keys, blocks=4))[0]
    problems = {blocks: Problem(Settings(**keys, blocks=blocks), crops) for blocks in (1, 2, 4)}
    for blocks, problem in problems.items():
        order = problem.patches.test.argsort()
        for actual, expected in zip(problem.test, problems[1].test, strict=True):
            torch.testing.assert_close(actual[order], expected)
        first = merge_blocks(problem.test.x, (blocks, blocks), problem.shape)[0, 0]
        np.testing.assert_allclose(255 * first, crops.pixels[crops.test[0], : 8 * blocks, : 8 * blocks], atol=1e-3)


def test_blocks_require_tiled_crops():
    with pytest.raises(InputError, match=r"blocks.*tiles"):
        Settings(blocks=2, crop="whole").resolved()

import numpy as np
import pytest
import torch

from core.config.settings import Settings
from core.training.sampling import Sampler


@pytest.mark.parametrize("blocks", [1, 2])
def test_detail_sampling_is_proportional_and_keeps_groups_contiguous(blocks):
    settings, group_size = Settings(size=8, blocks=blocks, sampling="detail").resolved(), blocks**2
    contrasts = torch.tensor([0, 1, 3.0]).repeat_interleave(100 * group_size)
    stripes = (torch.arange(64) % 2).float()
    sampler = Sampler(settings, contrasts[:, None] * stripes + 5)
    weights = np.array([0, 1 / (1 + 10 / 3), 9 / (9 + 10 / 3)])
    groups = sampler.sample_epoch(0).reshape(300, -1)
    assert (groups == groups[:, :1] // group_size * group_size + np.arange(group_size)).all()
    assert np.bincount(groups[:, 0] // (100 * group_size)) == pytest.approx(300 * weights / weights.sum(), abs=1)
    assert np.bincount(groups[:, 0]).max() == 3
    assert not np.array_equal(sampler.sample_epoch(1), sampler.sample_epoch(0))
    frequencies = np.bincount(sampler.sample_patches(5000) // (100 * group_size)) / 5000
    assert frequencies == pytest.approx(weights / weights.sum(), abs=0.02)
    assert sorted(Sampler(settings, torch.ones(40, 64)).sample_epoch(0)) == list(range(40))

"""Runs that start together train their denoiser once."""

import pytest
import torch
from helpers import TINY_SETTINGS

from ablator.worker.setup_cache import SetupCache
from core.config.settings import Settings
from core.training import Trainer
from core.training.timing import build_random_problem


@pytest.fixture
def trainers(study):
    settings = Settings(**TINY_SETTINGS, denoising=3)
    study.workspace.setup_cache.mkdir(parents=True)
    problem, cache = build_random_problem(settings, torch.device("cpu")), SetupCache(study.workspace)
    return [Trainer(settings, problem, cache=cache) for _ in range(2)]


def test_second_run_waits_for_the_denoiser_of_the_first(trainers, monkeypatch):
    monkeypatch.setattr(trainers[1].pretrainer, "run_update", lambda: pytest.fail("the second run pre-trained"))
    first, second = (trainer.run_pretraining() for trainer in trainers)
    next(first)
    next(second)
    list(first)
    list(second)
    torch.testing.assert_close(*(trainer.network.state_dict() for trainer in trainers), rtol=0, atol=0)


def test_second_run_takes_over_if_the_first_is_interrupted(trainers):
    first, second = (trainer.run_pretraining() for trainer in trainers)
    next(first)
    next(second)
    first.close()
    list(second)
    assert [trainer.pretrainer.update_count for trainer in trainers] == [1, 3]

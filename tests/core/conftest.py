from functools import partial

import pytest
import torch
from helpers import TINY_SETTINGS

from core.config.settings import Settings
from core.measurement.operators import Gaussian
from core.measurement.problem import Problem
from core.models import backends
from core.models.factory import build_network
from core.training import Trainer


@pytest.fixture
def make_trainer(image_directory):
    def build_trainer(memory_bytes=None, cache=None, **keys):
        settings = Settings(**{**TINY_SETTINGS, "data": str(image_directory), "precision": "fp32", **keys})
        return Trainer(settings, Problem(settings), memory_bytes, cache)

    return build_trainer


@pytest.fixture
def run_trainer(make_trainer):
    """A function that builds a trainer, runs all its updates and returns it."""

    def run(**keys):
        list((trainer := make_trainer(**keys)).run_updates())
        return trainer

    return run


@pytest.fixture
def make_network():
    """A function that builds an untrained network in evaluation mode, without gradients."""

    def build(**keys):
        settings = Settings(**{"size": 8, "rate": 0.5, "steps": 3, "layers": 2, "channels": 4, **keys})
        torch.manual_seed(0)
        return build_network(settings, Gaussian(settings.size, settings.rate)).eval().requires_grad_(False)

    return build


@pytest.fixture
def set_compiler(monkeypatch):
    """Return a function that replaces Inductor. `_compile_pass` caches its compiler for the process."""
    yield lambda backend: monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    backends._compile_pass.cache_clear()

"""A stored network is rebuilt with the versions of the components that it was trained with."""

import pytest
import torch

import ablator
from ablator.worker import frozen_inputs
from core.measurement.operators import Radon

pytestmark = pytest.mark.slow


def load_both_versions(study, key, **keys):
    """Train a run. Return its network as if it were stored with version 1 of `key`, and as it is."""
    study("run", study.write_grid(**keys, updates=1))
    (run_id,), workspace = study.get_run_ids(), study.workspace
    spec = workspace.get_run(run_id).read_spec()
    assert spec["versions"].pop(key) == 2
    settings = frozen_inputs.get_frozen_settings(workspace, spec)
    operator = frozen_inputs.load_operator(workspace, spec, settings)
    return frozen_inputs.load_network(workspace, spec, settings, operator), ablator.load(run_id)


def test_radon_keeps_its_projector(study):
    old, new = (network.operator(torch.ones(1, 64)) for network in load_both_versions(study, "matrix", matrix="radon"))
    assert torch.equal(old, Radon(8, 0.5, version=1)(torch.ones(1, 64)))
    assert torch.equal(new, Radon(8, 0.5)(torch.ones(1, 64)))
    assert not torch.allclose(old, new, rtol=0.02)


def test_exact_backprojection_keeps_its_ridge(study):
    keys = {"matrix": "fourier", "coils": 2, "phase": "simulated", "backprojection": "exact"}
    assert [network.ridge for network in load_both_versions(study, "backprojection", **keys)] == [1e-4, 1e-6]

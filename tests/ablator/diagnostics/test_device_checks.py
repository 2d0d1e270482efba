"""Each check of `ablator check` detects an injected fault. tests/ablator/execution/slurm runs the whole command."""

import contextlib
import functools

import pytest
import torch
from dispatch import FxCapturer

from ablator.diagnostics import device_checks
from ablator.diagnostics.device_checks import DISABLE_GRAPHS_REMEDY, DeviceCheckError
from core.models import convolutions
from core.training import cuda_graphs, optimizers
from core.utils import interleaving

pytestmark = pytest.mark.slow

# Two epochs with a partial last batch, as in the real checks.
TINY_RUN = {"size": 8, "steps": 2, "layers": 1, "patches": 70, "updates": 6, "denoising": 3}


@pytest.fixture
def run_check(monkeypatch, image_directory):
    settings = device_checks.SHORT_RUN_SETTINGS | TINY_RUN | {"data": str(image_directory)}
    monkeypatch.setattr(device_checks, "SHORT_RUN_SETTINGS", settings)
    monkeypatch.setattr(device_checks, "_get_patches", functools.cache(device_checks._get_patches.__wrapped__))
    return lambda name: dict(device_checks.iter_device_checks(torch.device("cpu")))[name]()


def test_checks_pass_without_a_fault(run_check, monkeypatch):
    run_check("fp32")
    run_check("demun")
    monkeypatch.setattr(interleaving, "MAX_TURN_SECONDS", 0)
    run_check("interleaved runs")


def test_graph_replays_are_compared_with_eager_updates(run_check, monkeypatch):
    monkeypatch.setitem(cuda_graphs.CAPTURERS, "cpu", FxCapturer)
    assert "eager ±0.000" in run_check("pgd")
    run_check("eager fallback")
    monkeypatch.setattr(FxCapturer, "capture", lambda self, workload: lambda: None)
    with pytest.raises(DeviceCheckError, match=r"no CUDA graph: .*replay") as error:
        run_check("pgd")
    assert DISABLE_GRAPHS_REMEDY in error.value.remedy


def test_resume_without_optimizer_state_fails(run_check, monkeypatch):
    monkeypatch.setattr(optimizers.Stateful, "load_state_dict", lambda self, state: None)
    with pytest.raises(DeviceCheckError, match=r"^resumed"):
        run_check("demun")


def test_incorrect_convolution_kernel_fails(run_check, monkeypatch):
    convolve = convolutions.convolve_to_image
    monkeypatch.setattr(convolutions, "convolve_to_image", lambda features, weight: convolve(features, weight.flip(2)))
    with pytest.raises(DeviceCheckError, match=r"^(plain CPU|CPU scoring)"):
        run_check("demun")


def test_interleaved_runs_with_shared_rng_state_fail(run_check, monkeypatch):
    monkeypatch.setattr(interleaving, "MAX_TURN_SECONDS", 0)
    monkeypatch.setattr("core.utils.rng.RngState.activate", lambda self: contextlib.nullcontext())
    with pytest.raises(DeviceCheckError) as error:
        run_check("interleaved runs")
    assert "ABLATOR_RUNS_PER_GPU=1" in error.value.remedy


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_missing_gpu_fails_and_stores_no_timings(study):
    assert "FAILED  GPU" in study("check", "--device", "cuda", exit_code=1)
    assert not study.workspace.read_timings()

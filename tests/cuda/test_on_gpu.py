"""Kernels, CUDA graphs, compilation and streams on a real GPU."""

import pytest
import torch

from ablator.diagnostics.device_checks import iter_device_checks
from core.config.settings import Settings
from core.evaluation.scoring import measure_costs, score
from core.measurement.problem import Problem
from core.models.backends import Backend
from core.models.fused_dncnn import build_fused_passes
from core.training import Trainer
from core.training.cuda_graphs import CudaGraphCapturer
from core.utils.cache import Cache
from core.utils.rng import RngState

pytestmark = pytest.mark.cuda

CUDA = torch.device("cuda")
SMALL_SETTINGS = {"size": 16, "steps": 3, "layers": 2, "channels": 16, "rate": 0.4, "batch_size": 20, "updates": 100}


def run_trainer(image_directory, **keys):
    settings = Settings(**SMALL_SETTINGS | keys, data=str(image_directory))
    list((trainer := Trainer(settings, Problem(settings, device=CUDA), cache=Cache())).run_updates())
    return trainer


@pytest.mark.parametrize("shape", [(16, 50, 50, 64, 5), (5, 33, 47, 32, 2), (1, 7, 80, 16, 1)], ids=str)
@pytest.mark.parametrize("config_index", range(4))
def test_kernels_are_as_accurate_as_cudnn(shape, config_index):
    from kernel_cases import CONFIGS, Case  # imports Triton

    case, config = Case(*shape, device=CUDA), CONFIGS[config_index]
    errors = case.measure_errors(config, torch.bfloat16, torch.bfloat16)
    assert errors["training"] < 1.5 * case.measure_error(build_fused_passes(case.projectors, bf16=True))
    assert errors["inference"] < 0.02
    assert errors["split"] < 1e-4
    assert case.measure_errors(config._replace(overlaps_gradients=True), torch.bfloat16, torch.bfloat16) == errors


@pytest.mark.parametrize("name", [name for name, _ in iter_device_checks(CUDA)])
def test_device_check_passes(name):
    assert dict(iter_device_checks(CUDA))[name]()  # a failure raises DeviceCheckError


def test_kernel_scores_match_the_fp32_modules_and_flops_are_counted(image_directory, monkeypatch):
    monkeypatch.setenv("ABLATOR_BACKEND", "triton")
    trainer = run_trainer(image_directory)
    network, test = trainer.load_best_network(), trainer.problem.test
    assert trainer.options.backends[:2] == ("triton", "triton")
    assert trainer.graph_runner.graphs
    actual = score(network, test, options=trainer.test_options)
    torch.testing.assert_close(actual.psnr_db, score(network, test).psnr_db, rtol=0, atol=1e-3)
    assert measure_costs(network, test)["flop"] > 2 * 3 * 16**2 * 2 * 9 * 16**2


@pytest.mark.parametrize("keys", [{"projector": "gated", "pass_features": True}, {"recipe": "paper"}], ids=str)
def test_compiled_projector_trains_in_a_graph(image_directory, monkeypatch, keys):
    monkeypatch.setenv("ABLATOR_BACKEND", "torch")
    expected = run_trainer(image_directory, **keys).best_epoch["val_psnr_db"]
    monkeypatch.setenv("ABLATOR_BACKEND", "compiled")
    trainer = run_trainer(image_directory, **keys)
    assert (trainer.options.backends.training, trainer.backend_failures) == (Backend.COMPILED, {})
    assert trainer.graph_runner.eager_reason is None
    assert trainer.best_epoch["val_psnr_db"] == pytest.approx(expected, abs=0.5)


def test_graph_advances_only_the_rng_state_of_its_capture():
    rng, output, caller_state = RngState(0, CUDA), torch.empty(8, device=CUDA), torch.cuda.get_rng_state()
    with RngState(0, CUDA).activate():
        expected = [torch.empty_like(output).uniform_() for _ in range(3)]
    with rng.activate():
        replay = CudaGraphCapturer().capture(output.uniform_)
    for values in expected:
        with rng.activate():
            replay()
        assert torch.equal(output, values)
    assert torch.equal(torch.cuda.get_rng_state(), caller_state)


def test_runs_that_share_a_gpu_match_their_results_alone(study, monkeypatch):
    monkeypatch.setenv("ABLATOR_BACKEND", "triton")  # cuDNN's gradients are not deterministic
    grid = study.write_grid(**SMALL_SETTINGS, algorithm=["demun", "amp"], seed=[0, 1, 2, 3])
    results = {}
    for run_count in ("8", "1"):
        monkeypatch.setenv("ABLATOR_RUNS_PER_GPU", run_count)
        study("run", grid, "--device", "cuda")
        results[run_count] = study.get_deterministic_results()
        assert all(("1/8 share" in row["device"]) == (run_count == "8") for row in study.query_rows())
        assert study.query_rows("select * from attempts where eager_because is not null or error is not null") == []
        study("remove", "grid", "--yes")
        for path in study.workspace.setup_cache.glob("*/denoiser-*"):
            path.unlink()
    assert results["8"] == results["1"]

"""Probing backends, and choosing among them."""

from functools import partial

import pytest
import torch
from helpers import TINY_SETTINGS

from core.config.settings import Settings
from core.models.algorithms import PGD
from core.models.backends import FUSED_OPTIONS, Backend, build_passes
from core.training import backend_selection, probe
from core.training.backend_selection import ProbeRequest, run_probe
from core.utils.cache import Cache
from core.utils.errors import InputError


def make_request(backend, **keys):
    settings = Settings(**TINY_SETTINGS | keys).resolved()
    return ProbeRequest(backend, settings, torch.device("cpu"), bf16=False, freezes_batch_norm=True)


@pytest.fixture
def mock_probe(monkeypatch):
    """A function that offers both backends on a CPU with the given probe results, and returns the probed backends."""

    def install(**results):
        def run_mock_probe(request):
            probed.append(request.backend)
            defaults = {"error": None, "torch_seconds": 1.0, "setup_seconds": 30.0, "kernel_config": [2, 1, False]}
            return defaults | results[request.backend]

        probed = []
        monkeypatch.setattr(backend_selection, "run_probe", run_mock_probe)
        monkeypatch.setattr(backend_selection, "_supports_triton", lambda *_: True)
        monkeypatch.setattr(backend_selection, "COMPILED_DEVICE_TYPES", ("cpu",))
        return probed

    return install


@pytest.mark.parametrize(
    ("triton", "compiled", "keys", "expected"),
    [
        ({"seconds": 0.5}, {"seconds": 0.1}, {}, ("triton", "triton")),
        ({"seconds": 0.5}, {"seconds": 0.1}, {"recipe": "paper"}, ("compiled", "triton")),
        ({"seconds": 1.5}, {"seconds": 0.5}, {}, ("compiled", "torch")),
        ({"error": "wrong"}, {"seconds": 0.5}, {}, ("compiled", "torch")),
        ({"error": "wrong"}, {"seconds": 1 - 1e-6}, {}, ("torch", "torch")),  # saves 2 s, and compiles for 30
        ({"error": "wrong"}, {"error": "wrong"}, {}, ("torch", "torch")),
    ],
)
def test_long_run_uses_the_fastest_correct_backend(make_trainer, mock_probe, triton, compiled, keys, expected):
    mock_probe(triton=triton, compiled=compiled)
    trainer = make_trainer(updates=10**6, denoising=0, cache=Cache(), **keys)
    assert trainer.options.backends[:2] == expected
    assert trainer.options.backends.kernel_config == ((2, 1, False) if "triton" in expected else (0, 0, False))
    assert trainer.backend_failures.get("triton") == triton.get("error")


def test_each_shape_is_probed_once_and_short_runs_are_not_compiled(make_trainer, mock_probe):
    probed, cache = mock_probe(triton={"seconds": 2.0}), Cache()
    for keys in ({}, {"seed": 1, "steps": 3, "algorithm": "amp", "rate": 0.3}, {"channels": 5}):
        assert make_trainer(cache=cache, **keys).options == FUSED_OPTIONS
    assert probed == ["triton", "triton"]


def test_unknown_backend_is_rejected(make_trainer, monkeypatch):
    monkeypatch.setenv("ABLATOR_BACKEND", "cudnn")
    with pytest.raises(InputError, match=r"ABLATOR_BACKEND.*cudnn"):
        make_trainer()


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_probe_rejects_a_wrong_gradient(monkeypatch, factor):
    def apply_with_scaled_gradient(projector, image):
        (output := projector(image)).register_hook(lambda gradient: gradient * factor)
        return output

    def build_faulty_passes(projectors, options, pass_features):
        if options.backends.training != Backend.COMPILED:
            return build_passes(projectors, options, pass_features)
        return [partial(apply_with_scaled_gradient, projector) for projector in projectors]

    monkeypatch.setattr(probe, "build_passes", build_faulty_passes)
    with pytest.raises(probe.BackendError):
        probe.probe_backend(make_request(Backend.COMPILED))


@pytest.mark.slow
def test_probe_times_a_correct_backend():
    result = probe.probe_backend(make_request(Backend.TORCH))
    assert result["error"] is None
    assert min(result[name] for name in ("seconds", "torch_seconds", "setup_seconds")) > 0


@pytest.mark.slow
def test_crash_ends_only_the_probe_process(tmp_path, monkeypatch):
    (tmp_path / "crashing.py").write_text("import os\ndef build(layers, channels): os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    assert run_probe(make_request(Backend.COMPILED, projector="crashing:build"))["error"].endswith("status -6")


@pytest.mark.slow
def test_all_steps_share_the_compiled_projector_and_match_the_modules(run_trainer, set_compiler, monkeypatch):
    keys = {"projector": "gated", "layers": 2, "steps": 4, "normalise": True, "pass_features": True}
    keys |= {"updates": 12, "denoising": 3, "batch_size": 20}
    eager, graphs = run_trainer(**keys), []

    def record_graph(graph, _inputs):  # replaces Inductor, which the CUDA tests run
        graphs.append(graph)
        return graph

    result = {"error": None, "seconds": 1, "torch_seconds": 1, "setup_seconds": 1}
    set_compiler(record_graph)
    monkeypatch.setattr(backend_selection, "run_probe", lambda _: result)
    monkeypatch.setenv("ABLATOR_BACKEND", "compiled")
    compiled = run_trainer(**keys, cache=Cache())
    assert len(graphs) == 2  # with and without received features, and none for the short batch or for pretraining
    torch.testing.assert_close(compiled.network.state_dict(), eager.network.state_dict())


class DifferentiatesProjection(PGD):
    def forward(self, x, data, projections):
        for project in projections:
            with torch.enable_grad():
                updated = (x + data.gradient(x)).requires_grad_()
                x = updated - torch.autograd.grad(project(updated).square().sum(), updated, create_graph=True)[0] / 10
            yield x


@pytest.mark.slow
def test_algorithm_that_needs_second_derivatives_avoids_the_kernels(make_trainer, mock_probe, monkeypatch):
    from core.models.kernels import dncnn

    for name in ("expand", "convolve"):
        monkeypatch.setattr(dncnn._FeatureMaps, name, lambda *_: None)
    monkeypatch.setattr(dncnn._FeatureMaps, "project", lambda maps, *_: torch.zeros(maps.batch_size, 1, 8, 8))
    monkeypatch.setattr("core.utils.hardware.has_native_bf16", lambda device: True)
    mock_probe(triton={"seconds": 0.5})
    trainer = make_trainer(algorithm=f"{__name__}:DifferentiatesProjection", precision="mixed", cache=Cache())
    assert trainer.options.backends == FUSED_OPTIONS.backends
    assert "second derivative" in trainer.backend_failures["triton"]

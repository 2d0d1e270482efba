"""The correctness checks of `ablator check`. Each returns a description of its result or raises `DeviceCheckError`."""

import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from ablator.schema.records import Values
from core.config.registry import ALGORITHMS, OPERATORS
from core.config.settings import Settings
from core.data.patch_extraction import extract_patches
from core.data.patches import Patches
from core.evaluation.scoring import score
from core.measurement.problem import Problem
from core.models.backends import DEFAULT_OPTIONS
from core.models.projectors import DnCNN
from core.training import Trainer, cuda_graphs
from core.utils import hardware
from core.utils.interleaving import interleave

# Two epochs, each with a partial last batch.
SHORT_RUN_SETTINGS: Values = {
    "size": 16, "steps": 3, "layers": 2, "channels": 16, "rate": 0.4, "sigma": 0.01,
    "patches": 400, "batch_size": 20, "updates": 30,
}  # fmt: skip
OPTIONAL_COMPONENT_SETTINGS: Values = {
    "projector": "unet", "backprojection": "wiener", "shared": True, "pass_features": True, "normalise": True,
    "blocks": 2, "distance": "log-mse",
}  # fmt: skip
MEASUREMENT_STAGE_SETTINGS: Values = {
    "learn_matrix": True, "backprojection": "wiener", "augment": "crop", "photons": 1e4,
}  # fmt: skip
# Rounding changes the PSNR of a short run by up to 0.1 dB, and different random probes change AMP's by up to 0.9 dB.
TRAINING_TOLERANCE_DB, RANDOM_TOLERANCE_DB, SCORING_TOLERANCE_DB = 0.5, 1.5, 0.01
MAX_FP32_ERROR = 2e-5  # relative; TF32 gives 3e-4

UNRELIABLE_DEVICE_REMEDY = "Do not trust this device: try another build of torch or another GPU, and report this output"
DISABLE_GRAPHS_REMEDY = "Set ABLATOR_CAPTURE=0, which trains without CUDA graphs, and report this output"


class DeviceCheckError(Exception):
    def __init__(self, detail: str, remedy: str) -> None:
        super().__init__(detail)
        self.remedy = remedy


class HostSyncProjector(DnCNN):
    """A plugin that calls `Tensor.item`, and therefore cannot be captured in a CUDA graph."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.clamp(max=100 + x.max().item()))


def iter_device_checks(device: torch.device) -> Iterator[tuple[str, Callable[[], str]]]:
    yield "fp32", partial(_check_fp32_accuracy, device)
    cases: dict[str, Values] = {name: {"algorithm": name} for name in ALGORITHMS.list_general_names()}
    cases |= {f"{name} with pinv": {"matrix": name, "backprojection": "pinv"} for name in OPERATORS}
    cases |= {"linear start": {"start": "linear"}, "paper recipe": {"recipe": "paper"}}
    cases["optional components"] = OPTIONAL_COMPONENT_SETTINGS
    cases["learned matrix"] = MEASUREMENT_STAGE_SETTINGS
    cases["low-dose CT"] = {"matrix": "radon", "backprojection": "fbp", "photons": 1e4, "augment": "dihedral"}
    cases["four coils"] = {"matrix": "fourier", "coils": 4, "phase": "simulated"}
    for name, keys in cases.items():
        yield name, partial(_check_training, Settings(**SHORT_RUN_SETTINGS | keys), device)
    yield "interleaved runs", partial(_check_interleaved_runs, device)
    if device.type in cuda_graphs.CAPTURERS:  # last, because a failed capture can corrupt the CUDA context
        yield "eager fallback", partial(_check_eager_fallback, device)


def _check_fp32_accuracy(device: torch.device) -> str:
    x, weight = torch.randn(2, 64, 64, 16, 16, generator=torch.Generator().manual_seed(0))
    errors = []
    for apply, a, b in (nn.functional.linear, x.flatten(1), weight.flatten(1)), (torch.conv2d, x, weight[..., :3, :3]):
        expected = apply(a.double(), b.double())
        with hardware.disable_tf32():
            errors.append(float((apply(a.to(device), b.to(device)).cpu() - expected).norm() / expected.norm()))
    detail = f"matmul and convolution are within {max(errors):.0e} of float64"
    if not max(errors) < MAX_FP32_ERROR:
        raise DeviceCheckError(detail, "fp32 runs in TF32 or bf16; unset environment variables with TF32 or FPMATH")
    return detail


@cache
def _get_patches(blocks: int, phase: str | None) -> Patches:
    return extract_patches(Settings(**SHORT_RUN_SETTINGS, blocks=blocks, phase=phase))[0]


def _build_problem(settings: Settings, device: torch.device | str) -> Problem:
    return Problem(settings, _get_patches(settings.blocks, settings.phase), device)


def _train_to_end(trainer: Trainer) -> float:
    """Run the remaining updates, and return the last validation PSNR in dB."""
    return [record for record in trainer.run_updates() if record][-1]["val_psnr_db"]


def _check_training(settings: Settings, device: torch.device) -> str:
    """Compare a run's PSNR with the same run without CUDA graphs, resumed, and in plain fp32 modules on the CPU."""
    problem, cpu_problem = _build_problem(settings, device), _build_problem(settings, "cpu")
    psnr_db = _train_to_end(trainer := Trainer(settings, problem))
    depends_on_device_rng = settings.algorithm == "amp" or settings.augment != "none"
    tolerance_db = RANDOM_TOLERANCE_DB if depends_on_device_rng else TRAINING_TOLERANCE_DB
    details = []

    def compare(name: str, error_db: float, max_db: float, remedy: str = UNRELIABLE_DEVICE_REMEDY) -> None:
        details.append(f"{name} ±{abs(error_db):.3f}")
        if not abs(error_db) <= max_db:
            raise DeviceCheckError(f"{name}: PSNR differs by {abs(error_db):.3g} dB; tolerance {max_db:g} dB", remedy)

    for backend, error in trainer.backend_failures.items():
        raise DeviceCheckError(f"no {backend} backend: {error}", "Results are correct, but slower. Report this output")
    if trainer.graph_runner.has_capture_failed:
        remedy = f"Results are correct, but slow. {DISABLE_GRAPHS_REMEDY}"
        raise DeviceCheckError(f"no CUDA graph: {trainer.graph_runner.eager_reason}", remedy)
    if trainer.graph_runner.capturer:
        (eager_trainer := Trainer(settings, problem)).graph_runner.capturer = None
        compare("eager", _train_to_end(eager_trainer) - psnr_db, tolerance_db, DISABLE_GRAPHS_REMEDY)
    compare("resumed", _train_with_resume(settings, problem) - psnr_db, 0 if device.type == "cpu" else tolerance_db)
    cpu_trainer = Trainer(settings, cpu_problem, options=DEFAULT_OPTIONS)
    remedy = f'Try precision = "fp32". {UNRELIABLE_DEVICE_REMEDY}'
    compare("plain CPU", _train_to_end(cpu_trainer) - psnr_db, tolerance_db, remedy)
    if settings.algorithm != "amp":  # its random probes differ between devices
        network, cpu_network = trainer.load_best_network(), cpu_trainer.load_best_network()
        cpu_network.load_state_dict(network.state_dict())
        actual = score(network, problem.test, options=trainer.test_options).psnr_db.mean(1)
        expected = score(cpu_network, cpu_problem.test).psnr_db.mean(1)
        compare("CPU scoring", float((actual - expected).abs().max()), SCORING_TOLERANCE_DB)
    return f"{psnr_db:.2f} dB; {', '.join(details)}"


def _train_with_resume(settings: Settings, problem: Problem) -> float:
    """Checkpoint after a third of the updates, finish in a new `Trainer`, and return its validation PSNR."""
    trainer = Trainer(settings, problem)
    next(None for _ in trainer.run_updates() if trainer.update_count >= trainer.total_updates // 3)
    torch.save(trainer.state_dict(), buffer := io.BytesIO())
    resumed = Trainer(settings, problem)
    resumed.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True))
    return _train_to_end(resumed)


def _check_interleaved_runs(device: torch.device) -> str:
    """Train AMP, which draws random numbers, with two seeds: sequentially, then interleaved."""
    runs = [Settings(**SHORT_RUN_SETTINGS, algorithm="amp", seed=seed) for seed in range(2)]
    problem = _build_problem(runs[0], device)

    def train_interleaved(settings: Settings) -> float:
        with interleave(device):
            return _train_to_end(Trainer(settings, problem))

    expected = [_train_to_end(Trainer(settings, problem)) for settings in runs]
    with ThreadPoolExecutor(2) as threads:
        error_db = np.abs(np.subtract([*threads.map(train_interleaved, runs)], expected)).max()
    detail = f"within {error_db:.3f} dB of the same runs in sequence"
    if not error_db <= (0 if device.type == "cpu" else TRAINING_TOLERANCE_DB):
        raise DeviceCheckError(detail, "Set ABLATOR_RUNS_PER_GPU=1, and report this output")
    return detail


def _check_eager_fallback(device: torch.device) -> str:
    settings = Settings(**SHORT_RUN_SETTINGS, projector=f"{__name__}:{HostSyncProjector.__name__}")
    psnr_db = _train_to_end(trainer := Trainer(settings, _build_problem(settings, device)))
    if not trainer.graph_runner.eager_reason:
        raise DeviceCheckError("a projector that calls Tensor.item was captured in a graph", DISABLE_GRAPHS_REMEDY)
    return f"{psnr_db:.2f} dB, trained eagerly"

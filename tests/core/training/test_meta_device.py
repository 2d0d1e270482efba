"""A whole run on the `meta` device, which has shapes but no values, to detect tensors left on the CPU."""

import itertools

import pytest
import torch
from dispatch import MetaDeviceMode
from helpers import TINY_SETTINGS
from torch.utils._pytree import tree_map_only

from ablator.diagnostics.device_checks import OPTIONAL_COMPONENT_SETTINGS
from ablator.storage.directories import RunDirectory
from ablator.worker.results import write_result
from core.config.registry import ALGORITHMS
from core.config.settings import Settings
from core.measurement import operators
from core.measurement.problem import Problem
from core.models.projectors import DnCNN
from core.training import Trainer
from core.utils import hardware

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*copying from a non-meta")]


@pytest.fixture
def run_on_meta(image_directory, tmp_path):
    """A function that trains into a second epoch, with a checkpoint and resume, and writes the result."""

    def run(**keys):
        defaults = {"data": str(image_directory), "updates": 3, "batch_size": 100, "sigma": 0.1, "denoising": 2}
        settings = Settings(**TINY_SETTINGS | defaults | keys)
        with MetaDeviceMode() as device:
            problem = Problem(settings, device="meta")
            trainer = Trainer(settings, problem)
            device.read_count = 0
            assert [*trainer.run_pretraining(), *itertools.islice(trainer.run_updates(), 1)][-1] is None
            assert device.read_count == 0
            checkpoint = tree_map_only(torch.Tensor, torch.Tensor.cpu, trainer.state_dict())
            (trainer := Trainer(settings, problem)).load_state_dict(checkpoint)
            device.read_count = 0
            list(trainer.run_updates())
            assert len(trainer.history) == 2
            assert device.read_count == 2 * 3  # for each epoch: the loss, the validation MSE and its PSNR
            with (directory := RunDirectory(tmp_path)).lease:
                assert write_result(directory, {"settings": {}}, trainer, "meta")["scores"]["flop"] > 0

    return run


@pytest.mark.parametrize(
    "keys",
    [{"algorithm": name} for name in ALGORITHMS.list_general_names()]
    + [{"matrix": name, "backprojection": "pinv"} for name in ("dct", "fourier", "inpainting")]
    + [{"recipe": "paper", "denoising": None}, {"start": "linear"}, OPTIONAL_COMPONENT_SETTINGS | {"precision": "fp32"}]
    + [{"matrix": "fourier", "coils": 2, "phase": "simulated", "algorithm": "admm"}, {"colour": True}]
    + [{"matrix": "radon", "backprojection": "fbp", "start": "fbp", "augment": "dihedral", "noise": "relative"}]
    + [{"learn_matrix": True, "backprojection": "wiener", "augment": "crop"}],
    ids=str,
)
def test_run_stays_on_its_device_and_synchronizes_once_per_epoch(run_on_meta, monkeypatch, keys):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda device: True)
    run_on_meta(**keys)


def test_conjugate_gradients_stay_on_the_device(run_on_meta, monkeypatch):
    monkeypatch.setattr(operators.base, "MAX_GRAM_ROWS", 0)
    run_on_meta(backprojection="pinv", steps=1)


class CreatesCpuTensor(DnCNN):
    def forward(self, x):
        return super().forward(x).add_(torch.ones(1))


def test_cpu_tensor_is_detected(run_on_meta):
    with pytest.raises(AssertionError, match="mixes devices"):
        run_on_meta(projector=f"{__name__}:CreatesCpuTensor", precision="fp32")

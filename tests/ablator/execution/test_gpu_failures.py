"""Retiring faulty GPUs. Each GPU is only a value of CUDA_VISIBLE_DEVICES for a real CPU worker."""

import pytest

from ablator.execution import gpu_discovery, local, task_queue
from ablator.execution.gpu_discovery import Gpu
from ablator.execution.protocol import Slot

pytestmark = pytest.mark.slow
PROJECTOR_SOURCE = """
import os
from core.models.projectors import DnCNN

class Faulty(DnCNN):
    def __init__(self, layers, channels):
        if os.environ["CUDA_VISIBLE_DEVICES"] in list(os.environ["FAULTY_GPUS"]):
            raise RuntimeError(os.environ["ERROR"])
        super().__init__(layers, channels)
"""
ECC_ERROR, PROBE_ERROR = "CUDA error: uncorrectable ECC error", "it fell off the bus"


@pytest.fixture
def run_on_gpus(study, monkeypatch):
    """Return a function that trains with a slot per character of `gpus`, and returns the number of failed attempts."""

    def run(gpus, faulty, run_count, error=ECC_ERROR, probe_error=None, exit_code=0):
        (study.directory / "faulty.py").write_text(PROJECTOR_SOURCE)
        monkeypatch.setenv("FAULTY_GPUS", faulty)
        monkeypatch.setenv("ERROR", error)
        monkeypatch.setattr(local, "allocate_slots", lambda *_: [Slot("cpu", 1, 2**33, gpu) for gpu in gpus])
        monkeypatch.setattr(gpu_discovery, "probe_gpu", lambda device_id: Gpu(device_id, error=probe_error))
        grid = study.write_grid(projector="faulty:Faulty", seed=[*range(run_count)], updates=1)
        study("run", grid, exit_code=exit_code)
        return len(study.query_rows("select * from attempts where error is not null"))

    return run


def test_gpu_that_fails_its_probe_is_retired_at_once(study, run_on_gpus, caplog):
    assert run_on_gpus("01", faulty="1", run_count=4, probe_error=PROBE_ERROR) == 1
    assert study.get_state_counts() == {"done": 4}
    assert f"Retiring GPU 1: {PROBE_ERROR}" in caplog.text


def test_gpu_is_retired_when_its_failed_runs_finish_elsewhere(study, run_on_gpus, caplog, monkeypatch):
    monkeypatch.setattr(task_queue, "MAX_GPU_FAULTS", 1)
    assert run_on_gpus("01", faulty="1", run_count=2)
    assert study.get_state_counts() == {"done": 2}
    assert "Retiring GPU 1" in caplog.text


@pytest.mark.parametrize(("error", "attempt_count"), [("CUDA error: device-side assert", 2), ("my own mistake", 1)])
def test_run_that_fails_everywhere_retires_no_gpu(study, run_on_gpus, caplog, error, attempt_count):
    assert run_on_gpus("01", faulty="01", run_count=1, error=error, exit_code=1) == attempt_count
    assert study.get_state_counts() == {"failed": 1}
    assert "Retiring" not in caplog.text


def test_runs_stay_planned_when_the_last_gpu_is_retired(study, run_on_gpus, caplog):
    run_on_gpus("0", faulty="0", run_count=5, probe_error=PROBE_ERROR, exit_code=1)
    assert study.get_state_counts() == {"failed": 1, "planned": 4}
    assert "No GPU is left" in caplog.text


def test_full_gpu_closes_slots_before_a_run_fails(run_on_gpus, caplog):
    assert run_on_gpus("00", faulty="0", run_count=1, error="CUDA out of memory", exit_code=1) == 2
    assert "one worker fewer" in caplog.text

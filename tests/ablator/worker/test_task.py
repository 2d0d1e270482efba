"""What a worker's task sees and records."""

import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from helpers import REPOSITORY

import ablator
from ablator.worker.run_log import open_run_log, write_log_line
from core.utils.hardware import has_native_bf16


def test_each_thread_prints_to_its_own_log(tmp_path, monkeypatch):
    for stream in ("stdout", "stderr"):
        monkeypatch.setattr(sys, stream, getattr(sys, stream))  # restores them after the test
    barrier = Barrier(2)

    def write_log(name):
        with open_run_log(tmp_path / name):
            barrier.wait()
            print(name)
            print(name, file=sys.stderr)
            write_log_line(name)
        return [line.split()[-1] for line in (tmp_path / name).read_text().splitlines()]

    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(write_log, "ab")) == [["a"] * 3, ["b"] * 3]


@pytest.mark.slow
def test_cpu_worker_sees_no_gpu_and_results_record_the_precision(study, monkeypatch):
    (study.directory / "plugin.py").write_text(
        "import os\nfrom core.models.projectors import DnCNN\n"
        "assert os.environ['CUDA_VISIBLE_DEVICES'] == '' and 'TORCH_ALLOW_TF32_CUBLAS_OVERRIDE' not in os.environ"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    study("run", study.write_grid(projector="plugin:DnCNN", precision=["mixed", "fp32"], updates=1), "--device", "cpu")
    mixed = "bf16" if has_native_bf16(torch.device("cpu")) else "fp32"
    assert ablator.results().set_index("precision").trained_in.to_dict() == {"mixed": mixed, "fp32": "fp32"}


@pytest.mark.slow
def test_attempt_records_why_it_trained_eagerly(study):
    (study.directory / "plugin.py").write_text(
        f"import sys\nsys.path.append({str(REPOSITORY / 'tests')!r})\nfrom dispatch import FxCapturer\n"
        "from core.training import cuda_graphs\nfrom ablator.diagnostics.device_checks import HostSyncProjector\n"
        "cuda_graphs.CAPTURERS['cpu'] = FxCapturer"
    )
    study("run", study.write_grid(projector="plugin:HostSyncProjector"), "--device", "cpu")
    assert study.get_state_counts() == {"done": 1}
    assert "captured" in study.query_rows("select eager_because from attempts")[0]["eager_because"]

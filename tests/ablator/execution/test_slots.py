"""Finding GPUs and dividing them into slots."""

import pytest
import torch

from ablator.execution import gpu_discovery
from ablator.execution.gpu_discovery import Gpu
from ablator.execution.protocol import Slot
from ablator.execution.slots import allocate_gpu_slots, allocate_slots, plan_sharing
from ablator.schema.cost_estimates import ResourceDemand, estimate_demand
from core.utils.errors import InputError

GB = 2**30


def test_each_gpu_is_probed_separately_and_its_error_is_logged(monkeypatch, caplog):
    program = (
        "import os\nif os.environ['CUDA_VISIBLE_DEVICES'] == '5':\n"
        "    raise RuntimeError('CUDA error: no kernel image is available\\nFor debugging, try this')\n"
        "print('[\"H100\", 80000000000]')"
    )
    monkeypatch.setattr(gpu_discovery, "_PROBE_PROGRAM", program)
    monkeypatch.setattr(gpu_discovery, "has_driver", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    demand = ResourceDemand(9, GB, GB, is_small=False)
    assert [(slot.device, slot.gpu) for slot in allocate_slots(None, demand)] == [("cuda", "7")]
    assert "no kernel image is available. This build of torch" in caplog.text
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    assert {slot.device for slot in allocate_slots(None, demand)} == {"cpu"}
    assert "No GPU works" in caplog.text
    with pytest.raises(InputError, match=r"GPU 5 of .*V100"):
        allocate_slots("cuda", demand)


@pytest.mark.parametrize(("cuda_version", "remedy"), [(12040, "CUDA 12.6 build"), (11080, "No supported build")])
def test_old_driver_is_reported_with_a_build_that_runs_on_it(monkeypatch, cuda_version, remedy):
    error = f"The NVIDIA driver on your system is too old (found version {cuda_version}). Please update your GPU driver"
    monkeypatch.setattr(gpu_discovery, "_PROBE_PROGRAM", f"raise RuntimeError({error!r})")
    assert remedy in gpu_discovery.probe_gpu("0").remedy


def test_amd_gpu_is_used_with_a_rocm_build_and_reported_without_one(monkeypatch, tmp_path, caplog):
    assert gpu_discovery.is_rocm_build() == bool(torch.version.hip)
    monkeypatch.setattr(gpu_discovery, "NVIDIA_DEVICE_FILES", ())
    monkeypatch.setattr(gpu_discovery, "AMD_DEVICE_FILE", tmp_path)
    monkeypatch.setattr(gpu_discovery, "_PROBE_PROGRAM", "print('[\"MI300X\", 80000000000]')")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,3")
    demand = ResourceDemand(9, GB, GB, is_small=False)
    monkeypatch.setattr(gpu_discovery, "is_rocm_build", lambda: False)
    assert {slot.device for slot in allocate_slots(None, demand)} == {"cpu"}
    assert "Install torch's ROCm build" in caplog.text
    monkeypatch.setattr(gpu_discovery, "is_rocm_build", lambda: True)
    environments = [slot.build_environment() for slot in allocate_slots(None, demand)]
    assert [env["CUDA_VISIBLE_DEVICES"] for env in environments] == ["2", "3"]
    assert not any("HIP_VISIBLE_DEVICES" in env for env in environments)


def test_idle_openmp_threads_sleep_unless_the_user_sets_a_wait_policy(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    assert Slot("cpu", 2, GB).build_environment()["OMP_WAIT_POLICY"] == "PASSIVE"
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    env = Slot("cpu", 2, GB).build_environment()
    assert (env["OMP_WAIT_POLICY"], env.get("GOMP_SPINCOUNT")) == ("ACTIVE", None)


@pytest.mark.parametrize(
    ("demand", "core_count", "host_gb", "expected"),
    [
        (ResourceDemand(99, GB, GB, True), 16, 128, "abababa"),  # b has memory for three
        (ResourceDemand(99, GB, GB, False), 16, 128, "ab"),
        (ResourceDemand(99, GB, GB, True), 4, 128, "abab"),
        (ResourceDemand(99, GB, GB, True), 16, 12, "ab"),
        (ResourceDemand(1, GB, GB, True), 16, 128, "a"),
        (ResourceDemand(99, 99 * GB, GB, True), 1, 1, "ab"),
    ],
)
def test_small_runs_share_a_gpu_within_memory_and_core_limits(demand, core_count, host_gb, expected):
    slots = allocate_gpu_slots([Gpu("b", "", 10 * GB), Gpu("a", "", 80 * GB)], demand, core_count, host_gb * GB)
    assert "".join(slot.gpu for slot in slots) == expected
    assert all(slot.workers_per_gpu == expected.count(slot.gpu) for slot in slots)


@pytest.mark.parametrize(
    ("core_count", "host_gb", "gpu_gb", "expected"),
    [(16, 128, 80, (12, 4)), (2, 128, 80, (12, 2)), (16, 6, 80, (12, 1)), (16, 128, 16, (5, 4)), (16, 128, 4, (1, 1))],
)
def test_streams_fill_a_gpu_when_cores_or_host_memory_are_scarce(core_count, host_gb, gpu_gb, expected):
    demand = ResourceDemand(99, GB, GB, is_small=True, can_interleave=True)
    assert plan_sharing(demand, 1, core_count, host_gb * GB, gpu_gb * GB) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "extra", "can_interleave", "is_timed"),
    [
        ({}, "", True, False),
        ({"projector": "plugin:ResNet"}, "", False, False),
        ({}, '[[table]]\nnumber = 1\nrows = "rate"\nmetric = ["psnr_db", "inference_ms"]', True, True),
    ],
)
def test_plugins_share_no_process_and_timed_runs_no_gpu(study, keys, extra, can_interleave, is_timed):
    (study.directory / "plugin.py").write_text("from core.models.projectors import ResNet")
    study("plan", study.write_grid(extra, seed=[0, 1], **keys))
    ((_, specs),) = study.workspace.read_studies()
    demand = estimate_demand(specs, study.workspace.find_timed_runs())
    assert (demand.can_interleave, demand.is_timed) == (can_interleave, is_timed)
    assert plan_sharing(demand, 1, 16).run_count == (1 if is_timed else 2)

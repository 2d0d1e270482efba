"""The usable host memory follows the job's cgroup limit or its SLURM allocation."""

import pytest

from ablator.execution.host_memory import get_usable_memory_bytes


@pytest.mark.parametrize(
    ("cgroups", "limit_file", "environment", "expected_megabytes"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max", {}, 300),
        ("5:cpu:/other\n4:memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes", {}, 300),
        ("0::/", "unused", {"SLURM_MEM_PER_CPU": "50", "SLURM_CPUS_ON_NODE": "4"}, 200),
        ("0::/", "unused", {"SLURM_MEM_PER_GPU": "70", "CUDA_VISIBLE_DEVICES": "2,3"}, 140),
    ],
)
def test_usable_memory_is_the_job_limit(tmp_path, monkeypatch, cgroups, limit_file, environment, expected_megabytes):
    for name, text in (("proc/self/cgroup", cgroups), (f"sys/fs/cgroup/{limit_file}", str(300 * 2**20))):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, value in (environment | {"SLURM_JOB_ID": "7"}).items():
        monkeypatch.setenv(name, value)
    assert get_usable_memory_bytes(2, tmp_path) == expected_megabytes * 2**20

"""The host memory available to this process and its children, under SLURM and cgroup limits."""

import os
from contextlib import suppress
from pathlib import Path

import psutil


def get_usable_memory_bytes(core_count: int, root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().available, *_read_cgroup_limits(root)]
    if "SLURM_JOB_ID" in os.environ:
        cpu_count = int(os.environ.get("SLURM_CPUS_ON_NODE") or core_count)
        gpu_count = len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
        for unit, count in (("NODE", 1), ("CPU", cpu_count), ("GPU", gpu_count)):
            limits.append(int(os.environ.get(f"SLURM_MEM_PER_{unit}") or 0) * count * 2**20)
    return min(filter(None, limits))


def _read_cgroup_limits(root: Path) -> list[int]:
    """Return the memory limits, in bytes, of this process's cgroup (v1 or v2) and of its ancestors."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            for directory in (leaf := Path(group.lstrip("/")), *leaf.parents):
                with suppress(OSError, ValueError):  # the file holds "max" if there is no limit
                    limits.append(int((root / "sys/fs/cgroup" / mount / directory / name).read_text()))
    return limits

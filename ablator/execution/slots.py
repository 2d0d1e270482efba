"""Divides a machine's GPUs, or its cores, into slots for workers."""

import logging
import math
import os
import socket
from typing import NamedTuple

import loky

from ablator.execution.gpu_discovery import Gpu, discover_gpus
from ablator.execution.host_memory import get_usable_memory_bytes
from ablator.execution.protocol import Slot
from ablator.schema.cost_estimates import WORKER_BYTES, ResourceDemand
from core.utils.errors import InputError

CUDA_HOST_BYTES = 2**32  # the CUDA libraries
CUDA_DEVICE_BYTES = 2**31  # their kernels and workspaces, and one validation batch
# Both are indexed by `ResourceDemand.is_small`. Kernels overlap only between the streams of one process; a further
# process uses the GPU while the others set up, score or save their runs.
MAX_RUNS_PER_GPU = {True: 12, False: 4}
MAX_PROCESSES_PER_GPU = {True: 4, False: 2}

log = logging.getLogger("ablator")


class GpuSharing(NamedTuple):
    run_count: int
    process_count: int


def get_max_workers_per_gpu(demand: ResourceDemand) -> int:
    if (override := os.environ.get("ABLATOR_RUNS_PER_GPU")) is None:
        if demand.is_timed or not (demand.can_interleave or demand.is_small):
            return 1
        return (MAX_RUNS_PER_GPU if demand.can_interleave else MAX_PROCESSES_PER_GPU)[demand.is_small]
    if not override.isdecimal() or not int(override):
        raise InputError(f'ABLATOR_RUNS_PER_GPU must be a positive integer, not "{override}"')
    return int(override)


def plan_sharing(
    demand: ResourceDemand, gpu_count: int, core_count: int, host_bytes: float = math.inf, gpu_bytes: float = math.inf
) -> GpuSharing:
    """Return the most runs and processes that fit on one GPU. `core_count` and `host_bytes` serve all the GPUs."""
    for run_count in range(min(get_max_workers_per_gpu(demand), demand.run_count // gpu_count), 1, -1):
        max_process_count = min(run_count, MAX_PROCESSES_PER_GPU[demand.is_small], max(1, core_count // gpu_count))
        for process_count in range(max_process_count, 0, -1) if demand.can_interleave else [run_count]:
            sharing = GpuSharing(run_count, process_count)
            if (
                (demand.can_interleave or gpu_count * process_count <= core_count)
                and gpu_count * estimate_host_bytes(demand, sharing) <= host_bytes
                and run_count * (demand.device_bytes + CUDA_DEVICE_BYTES) <= gpu_bytes
            ):
                return sharing
    return GpuSharing(1, 1)


def estimate_host_bytes(demand: ResourceDemand, sharing: GpuSharing) -> int:
    """Return the host memory for one GPU. A process prepares one run at a time, and the others are on the GPU."""
    return sharing.process_count * (demand.host_bytes + CUDA_HOST_BYTES)


def allocate_slots(device: str | None, demand: ResourceDemand) -> list[Slot]:
    """Return slots on every working GPU, or else one per core as far as memory allows. Spare cores become threads."""
    core_count = loky.cpu_count(only_physical_cores=True)
    slurm_cpus = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    if "SLURM_JOB_ID" in os.environ and slurm_cpus:
        core_count = min(core_count, int(slurm_cpus))
    host_bytes = get_usable_memory_bytes(core_count)
    if gpus := find_working_gpus(device):
        return allocate_gpu_slots(gpus, demand, core_count, host_bytes)
    slot_count = max(1, min(core_count, demand.run_count, host_bytes // (demand.device_bytes + WORKER_BYTES)))
    return [Slot("cpu", core_count // slot_count, max(1, host_bytes // slot_count - WORKER_BYTES))] * slot_count


def find_working_gpus(device: str | None) -> list[Gpu]:
    """Log the GPUs that fail their probe. Raise InputError if `device` is "cuda" and none passes."""
    gpus = discover_gpus(device)
    working = [gpu for gpu in gpus if not gpu.error]
    errors = [f"GPU {gpu.device_id} of {socket.gethostname()}: {gpu.error}. {gpu.remedy}" for gpu in gpus if gpu.error]
    if device == "cuda" and not working:
        message = 'device is "cuda", but torch cannot use a GPU here; to train on the CPU, pass --device cpu'
        raise InputError("\n".join([message, *errors]))
    for error in errors:
        log.warning("Skipping %s", error)
    if errors and not working:
        log.warning("No GPU works; falling back to the CPU")
    return working


def allocate_gpu_slots(gpus: list[Gpu], demand: ResourceDemand, core_count: int, host_bytes: int) -> list[Slot]:
    """Return slots in round-robin order, so that every GPU gets a task before any gets a second."""
    gpus = sorted(gpus, key=lambda gpu: -gpu.free_bytes)[: demand.run_count]
    plans = [plan_sharing(demand, len(gpus), core_count, host_bytes, gpu.free_bytes) for gpu in gpus]
    thread_count = max(1, core_count // sum(plan.process_count for plan in plans))
    slots = []
    for index in range(max(plan.run_count for plan in plans)):
        for gpu, (run_count, process_count) in zip(gpus, plans, strict=True):
            if index < run_count:
                slot = Slot("cuda", thread_count, gpu.free_bytes // run_count, gpu.device_id, run_count)
                slots.append(slot._replace(process_index=index % process_count) if process_count < run_count else slot)
    return slots

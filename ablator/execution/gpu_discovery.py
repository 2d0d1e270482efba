"""Finds the working GPUs. Each is probed in its own process, so that a faulty one cannot hide the others."""

import json
import os
import re
import runpy
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

PROBE_TIMEOUT_SECONDS = 180  # torch can take minutes to load from a busy network file system

NVIDIA_DEVICE_FILES, AMD_DEVICE_FILE = (Path("/dev/nvidiactl"), Path("/dev/dxg")), Path("/dev/kfd")
HIP_VARIABLE = "HIP_VISIBLE_DEVICES"  # ROCm obeys CUDA_VISIBLE_DEVICES only if this one is unset

_COUNT_PROGRAM = "import torch; print(torch.cuda.device_count())"
_PROBE_PROGRAM = """
import json, torch
x = torch.ones(2, 8, 8, 8, device="cuda")
if (total := (torch.nn.functional.conv2d(x, x).flatten() @ x.new_ones(4)).item()) != 2048:
    raise SystemExit(f"a test convolution sums to {total}, not 2048")
print(json.dumps([torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0]]))
"""
REMEDIES = {  # by a pattern in the probe's stderr
    "not compiled with CUDA": "Install a build of torch with CUDA",
    "no kernel image|not compatible with the current PyTorch|unable to find an engine": (
        "This build of torch does not support the GPU. For a V100 or older, install torch's CUDA 12.6 build"
    ),
    r"driver on your system is too old \(found version 1[01]\d{3}\)": (
        "No supported build of torch runs on this driver; have it updated to version 525 or later"
    ),
    "driver on your system is too old|driver version is insufficient": (
        "Install torch's CUDA 12.6 build (cu126), which runs on drivers from version 525, or have the driver updated"
    ),
    "out of memory|busy or unavailable": "Another process is using it; nvidia-smi shows which",
}
DEFAULT_REMEDY = "Check it with nvidia-smi or rocm-smi; on SLURM, --sbatch=--exclude=NODE avoids its node"


class Gpu(NamedTuple):
    device_id: str  # an entry of CUDA_VISIBLE_DEVICES
    name: str = ""
    free_bytes: int = 0
    error: str | None = None
    remedy: str | None = None


def has_driver() -> bool:
    return any(path.exists() for path in (*NVIDIA_DEVICE_FILES, AMD_DEVICE_FILE))


def is_rocm_build() -> bool:
    """Read torch/version.py, because importing torch takes seconds."""
    spec = find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("hip"))


def select_gpu(env: Mapping[str, str], device_id: str) -> dict[str, str]:
    """Return a copy of `env` in which only the GPU `device_id` is visible, or none if it is empty."""
    return {name: value for name, value in env.items() if name != HIP_VARIABLE} | {"CUDA_VISIBLE_DEVICES": device_id}


def discover_gpus(device: str | None) -> list[Gpu]:
    """Probe and return every visible GPU, working or not. `device` is "cpu", "cuda", or None for either."""
    if device == "cpu" or (device is None and not has_driver()):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if AMD_DEVICE_FILE.exists():
        if is_rocm_build():
            visible = os.environ.get(HIP_VARIABLE, visible)
        elif not any(path.exists() for path in NVIDIA_DEVICE_FILES):
            return [
                Gpu("0", error="it is an AMD GPU, and torch is not built for ROCm", remedy="Install torch's ROCm build")
            ]
    if visible is not None:
        device_ids = [entry.strip() for entry in visible.split(",") if entry.strip() not in ("", "-1")]
    else:
        output = _run_python(_COUNT_PROGRAM, os.environ).stdout.split() if has_driver() else []
        # If torch counts no GPU, probing GPU 0 yields the reason.
        device_ids = [str(index) for index in range(max(1, int(output[-1]) if output else 0))]
    with ThreadPoolExecutor() as executor:
        return list(executor.map(probe_gpu, device_ids))


def probe_gpu(device_id: str) -> Gpu:
    probe = _run_python(_PROBE_PROGRAM, select_gpu(os.environ, device_id))
    if not probe.returncode:
        return Gpu(device_id, *json.loads(probe.stdout.splitlines()[-1]))
    lines = probe.stderr.strip().splitlines() or [f"the probe exited with status {probe.returncode}"]
    # CUDA errors end in lines of generic advice, so look for the exception's own line.
    error = next((line for line in reversed(lines) if "Error: " in line and not line.startswith(" ")), lines[-1])
    remedy = next((text for pattern, text in REMEDIES.items() if re.search(pattern, probe.stderr)), DEFAULT_REMEDY)
    return Gpu(device_id, error=error.rstrip("."), remedy=remedy)


def _run_python(program: str, env: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-c", program]
    try:
        return subprocess.run(command, env=env, capture_output=True, errors="replace", timeout=PROBE_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"the probe timed out after {PROBE_TIMEOUT_SECONDS} s")

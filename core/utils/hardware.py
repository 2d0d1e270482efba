"""Device capabilities, and the process-wide settings for precision, cuDNN and memory allocation."""

import ctypes
import platform
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch


def has_native_bf16(device: torch.device) -> bool:
    """Return whether bf16 convolutions run natively. Emulated ones are slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@contextmanager
def preserve_fp32_precision() -> Iterator[list[Any]]:
    """Yield torch's backend settings that have an `fp32_precision`, and restore them and the older flags on exit."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    settings = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv]
    precisions = [setting.fp32_precision for setting in settings]
    # Reading an older flag raises if the caller has set `fp32_precision` against it. It then has torch's default.
    allows_tf32, matmul_precision = True, "highest"
    with suppress(RuntimeError):
        allows_tf32 = cudnn.allow_tf32
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
    try:
        yield settings
    finally:
        _set_precision_flags(allows_tf32, matmul_precision)
        for setting, precision in zip(settings, precisions, strict=True):
            setting.fp32_precision = precision


def _set_precision_flags(allows_tf32: bool, matmul_precision: str) -> None:
    """Set the flags that predate `fp32_precision`. This overwrites `fp32_precision` too."""
    torch.backends.cudnn.allow_tf32 = allows_tf32
    torch.set_float32_matmul_precision(matmul_precision)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Prevent fp32 products from being rounded to TF32, as cuDNN does by default, or to bf16, as a caller may set."""
    with preserve_fp32_precision() as settings:
        _set_precision_flags(False, "highest")  # unless they agree with `fp32_precision`, a plugin cannot read them
        for setting in settings:
            setting.fp32_precision = "ieee"
        yield


def prepare_device(device: torch.device) -> None:
    """Make a GPU the current CUDA device, or tune the host's allocator for training on the CPU."""
    if device.type == "cpu":
        reuse_freed_memory()
    elif device.type == "cuda":
        torch.cuda.set_device(torch.cuda.current_device() if device.index is None else device.index)


def set_cudnn_autotuning(is_enabled: bool) -> None:
    """Set whether cuDNN benchmarks its kernels, once per shape and thread. That is faster only if shapes repeat."""
    torch.backends.cudnn.benchmark = is_enabled


def synchronize(device: torch.device) -> None:
    """Block until the work queued on the current stream has finished."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def describe_platform(device: torch.device) -> str:
    """Return the device name and torch version, which determine the rounding and the speed of a computation."""
    return f"{get_device_name(device)}, torch {torch.__version__}"


def get_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    free_bytes, address_limit = psutil.virtual_memory().available, resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_limit == resource.RLIM_INFINITY:
        return free_bytes
    return min(free_bytes, address_limit - psutil.Process().memory_info().vms)  # `ulimit -v`


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{model[1] if model else platform.machine()} CPU, {torch.get_num_threads()} thread(s)"


def reuse_freed_memory() -> None:
    """Make glibc keep freed blocks. By default it unmaps large ones, so every update page-faults on its activations."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)

"""The Triton kernels without a GPU: their results in Triton's interpreter, and their compilation for two GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run_cases(*arguments, **environment):
    """Run kernel_cases.py in a child process, because Triton chooses between interpreter and compiler on import."""
    command = [sys.executable, Path(__file__).parents[2] / "kernel_cases.py", *arguments]
    child = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return json.loads(child.stdout)


def test_outputs_and_gradients_match_the_modules():
    errors = run_cases("interpret", TRITON_INTERPRET="1")
    assert len(errors) == 5
    for case in errors:
        assert case["training"] < 1e-5
        assert case["split"] < 1e-5 < case["inference"] < 1e-2  # fp16 feature maps, with and without their low parts


@pytest.mark.parametrize(
    ("capability", "instruction", "max_shared_bytes"),
    [("80", "mma.sync", 163 * 1024), ("90", "wgmma", 227 * 1024)],
    ids=["A100", "H100"],
)
def test_every_kernel_compiles_and_uses_tensor_cores(capability, instruction, max_shared_bytes):
    kernels = run_cases("compile", capability)
    matmul_kernels = [kernel for kernel in kernels if kernel["name"] != "sum_taps_kernel"]
    names = {"convolve_kernel", "weight_gradient_kernel", "expand_kernel", "project_kernel"}
    assert {kernel["name"] for kernel in matmul_kernels} == names
    assert all(instruction in kernel["uses"] for kernel in matmul_kernels)
    assert max(kernel["shared_bytes"] for kernel in kernels) <= max_shared_bytes

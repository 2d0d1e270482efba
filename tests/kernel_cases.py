"""Cases for the Triton kernels, which tests run on a GPU or, in a child process, without one.

TRITON_INTERPRET=1 python kernel_cases.py interpret  # prints each case's relative errors
python kernel_cases.py compile 90                    # prints each kernel's properties for that compute capability
"""

import copy
import json
import sys

import torch
from torch import nn

from core.models.kernels import dncnn
from core.models.kernels.config import KernelConfig
from core.models.projectors import DnCNN

# Batch, height, width, channels and layers. They leave partial tiles along every axis.
INTERPRETED_CASES = [(3, 4, 9, 16, 2), (1, 1, 65, 32, 1), (2, 3, 5, 64, 1), (17, 2, 3, 16, 1)]
CONFIGS = [  # together they use every tiling
    KernelConfig(index, index) for index in range(len(dncnn.CONVOLUTION_TILINGS))
]


class Case:
    """Two DnCNNs with random BatchNorm statistics. In training, the second is applied twice, as in AMP."""

    def __init__(self, batch_size, height, width, channels, layers, device="cpu"):
        torch.manual_seed(0)
        self.projectors = nn.ModuleList(DnCNN(layers, channels) for _ in range(2)).eval()
        self.projectors.to(device, memory_format=torch.channels_last)
        for norm in (module for module in self.projectors.modules() if isinstance(module, nn.BatchNorm2d)):
            norm.running_var.uniform_(0.1, 0.3)
            for tensor in (norm.running_mean, norm.weight.data, norm.bias.data):
                tensor += 0.1 * torch.randn_like(tensor)
        self.image, self.cotangent = torch.randn(2, batch_size, 1, height, width, device=device)
        reference, self.expected = copy.deepcopy(self.projectors).double(), {}
        for is_training in (True, False):
            with torch.set_grad_enabled(is_training):
                self.expected[is_training] = self.apply(reference, reference, torch.float64)

    def apply(self, passes, projectors, dtype=torch.float32):
        """Return the output and, if gradients are enabled, those of the image and of every parameter."""
        image = self.image.to(dtype, copy=True).requires_grad_()
        if not torch.is_grad_enabled():
            return [passes[1](image).to(dtype)]
        hidden = passes[0](image).to(dtype)
        output = passes[1](hidden).to(dtype) + passes[1](image - hidden)
        return [output.detach(), *torch.autograd.grad(output, [image, *projectors.parameters()], self.cotangent)]

    def measure_error(self, passes):
        """Return the largest relative error of any tensor, against the modules in float64."""
        pairs = zip(self.apply(passes, self.projectors), self.expected[torch.is_grad_enabled()], strict=True)
        return float(torch.stack([(actual - expected).norm() / expected.norm() for actual, expected in pairs]).max())

    def measure_errors(self, config, training_dtype, inference_dtype):
        errors = {"training": self.measure_error(dncnn.build_passes(self.projectors, config, training_dtype))}
        with torch.no_grad():
            for name, is_split in (("inference", False), ("split", True)):
                errors[name] = self.measure_error(
                    dncnn.build_passes(self.projectors, config, inference_dtype, is_split)
                )
        return errors


def compile_kernels(capability):
    """Compile the kernels of the paper's size for that compute capability, and launch none."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver
    from triton.runtime.jit import JITFunction

    class OfflineDriver:
        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = launch(function, *arguments, grid=grid, warmup=True, **options)
        instructions = [name for name in ("wgmma", "mma.sync") if name in kernel.asm["ptx"]]
        kernels[kernel.hash] = {"name": kernel.name, "shared_bytes": kernel.metadata.shared, "uses": instructions}

    dncnn.has_tma = lambda device: capability >= 90
    kernels, launch = {}, JITFunction.run
    driver.set_active(OfflineDriver())
    JITFunction.run = compile_only
    Case(16, 2, 50, 64, 1).measure_errors(CONFIGS[0], torch.bfloat16, torch.bfloat16)
    return list(kernels.values())


def interpret_case(index, has_tma):
    """Return the relative errors in fp32 and fp16, since Triton's interpreter has no bf16 arithmetic."""
    dncnn.has_tma = lambda device: has_tma
    return Case(*INTERPRETED_CASES[index]).measure_errors(CONFIGS[index], torch.float32, torch.float16)


if __name__ == "__main__":
    if sys.argv[1] == "interpret":  # the first case with pointers, then all with tensor descriptors
        print(json.dumps([interpret_case(0, False), *(interpret_case(index, True) for index in range(len(CONFIGS)))]))
    else:
        print(json.dumps(compile_kernels(int(sys.argv[2]))))

"""Compare masks, metrics and VarNet with those of the `fastmri` package, and time a VarNet update beside its own.

    python benchmarks/fastmri_reference.py [CASCADES [COILS]]

It needs `fastmri` (github.com/facebookresearch/fastMRI), and uses a GPU if there is one.
"""

import itertools
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from fastmri import evaluate
from fastmri.data import subsample, transforms
from fastmri.models import VarNet

from core.config.keys import DRAWN_MASKS
from core.config.settings import Settings
from core.data.scan_masks import draw_column_mask
from core.evaluation.volume_scores import compute_volume_metrics
from core.measurement.factory import build_operator
from core.measurement.scan_slices import measure_slice
from core.models.backends import ExecutionOptions
from core.models.factory import build_network
from core.utils import hardware

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
REPEAT_COUNT = 2


def compare_masks() -> None:
    cases = list(itertools.product(DRAWN_MASKS, (40, 320, 368, 372, 213), ((4, 0.08), (8, 0.04)), range(50)))
    equal_count = 0
    for kind, width, (acceleration, fraction), index in cases:
        seed = tuple(map(ord, f"file{1000000 + index}.h5"))
        expected = subsample.create_mask_for_mask_type(kind, [fraction], [acceleration])((1, width, 2), seed=seed)[0]
        actual = draw_column_mask(kind, width, acceleration, fraction, seed).is_sampled
        equal_count += np.array_equal(actual.ravel(), expected.numpy().ravel())
    print(f"masks: {equal_count} of {len(cases)} are equal")


def compare_metrics() -> None:
    target = torch.rand(5, 60, 50) * torch.linspace(0.2, 1, 5).view(-1, 1, 1) * 3e-4
    estimate = target + 2e-5 * torch.randn_like(target)
    scores = compute_volume_metrics(estimate[None] / target.max(), target / target.max())
    for name, function in {"psnr_db": evaluate.psnr, "ssim": evaluate.ssim, "nmse": evaluate.nmse}.items():
        expected = function(target.numpy(), estimate.numpy()).item()
        print(f"{name}: {expected:.6f}, relative difference {abs(scores[name].item() / expected - 1):.1e}")


def build_networks(cascade_count: int) -> tuple[torch.nn.Module, torch.nn.Module]:
    """Return our VarNet and fastMRI's, with the same weights."""
    settings = Settings(protocol="fastmri", matrix="fourier", acceleration=4, algorithm="varnet", steps=cascade_count)
    ours, reference = build_network(settings, build_operator(settings)), VarNet(cascade_count)
    pairs = zip(
        [ours.algorithm.map_network, *ours.projectors],
        [reference.sens_net.norm_unet.unet, *(cascade.model.unet for cascade in reference.cascades)],
        strict=True,
    )
    for unet, other in pairs:
        own_layers = unet.encoders, unet.upsamplers, unet.decoders, unet.output
        layers = other.down_sample_layers, other.conv, other.up_transpose_conv, other.up_conv
        weights = ([w for layer in group for w in layer.parameters()] for group in (own_layers, layers))
        for weight, source in zip(*weights, strict=True):
            weight.data.copy_(source)
    return ours.to(DEVICE), reference.to(DEVICE)


def time_update(network: torch.nn.Module, compute_loss: Callable[[], torch.Tensor]) -> float:
    """Return the least seconds of a forward pass, a backward pass and an Adam step: CPU time, unless on a GPU."""
    clock, durations = time.process_time if DEVICE.type == "cpu" else time.perf_counter, []
    optimizer = torch.optim.Adam(network.parameters(), 1e-6)
    for _ in range(REPEAT_COUNT):
        start = clock()
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        hardware.synchronize(DEVICE)
        durations.append(clock() - start)
    return min(durations)


def compare_varnets(cascade_count: int = 12, coil_count: int = 15) -> None:
    ours, reference = build_networks(cascade_count)
    kspace = torch.randn(coil_count, 640, 368, dtype=torch.complex64, device=DEVICE)
    mask = draw_column_mask("random", 368, 4, 0.08, [0])
    is_sampled = torch.from_numpy(mask.is_sampled).to(DEVICE).view(1, 1, 1, -1, 1)
    options = ExecutionOptions(bf16=hardware.has_native_bf16(DEVICE))

    def run_ours(values: torch.Tensor, height: int, options: ExecutionOptions = options) -> torch.Tensor:
        return ours.reconstruct_slice(measure_slice(values, mask, (height, 320)), options, slice(-1, None))

    def run_reference(values: torch.Tensor, height: int) -> torch.Tensor:
        output = reference(torch.view_as_real(values)[None] * is_sampled, is_sampled, mask.center_size[1])
        return transforms.center_crop(output, (height, 320))

    with torch.no_grad():
        expected = run_reference(kspace[:3, :40], 40)
        error = (run_ours(kspace[:3, :40], 40, ExecutionOptions()) - expected).norm() / expected.norm()
    print(f"VarNet with the same weights: relative difference {error:.1e}")
    reference_seconds = time_update(reference, lambda: run_reference(kspace, 320).mean())
    print(f"update of {cascade_count} cascades on {coil_count}×640×368, fastmri in fp32: {reference_seconds:.2f} s")
    for height in (320, 640):
        seconds = time_update(ours, lambda height=height: run_ours(kspace, height).mean())
        precision, ratio = "bf16" if options.bf16 else "fp32", reference_seconds / seconds
        print(f"ours in {precision}, for a target of {height} rows: {seconds:.2f} s, {ratio:.2f} times as fast")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    compare_masks()
    compare_metrics()
    compare_varnets(*map(int, sys.argv[1:]))

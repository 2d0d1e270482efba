"""Per-patch metrics of flattened patches (..., n) with values in [0, 1]."""

import math
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from core.config.registry import METRICS, list_step_metrics
from core.utils.psnr import compute_mse, convert_mse_to_psnr, to_magnitude
from core.utils.shape import COLOR, Shape, to_shape

SSIM_WINDOW = 7
MIN_MEAN_SQUARE = 1e-10
LUMA_WEIGHTS = (65.481 / 255, 128.553 / 255, 24.966 / 255)
EXTRA_METRIC_KEY = "plugin_metric"

ExtraMetric = Callable[[Tensor, Tensor, Shape], Tensor]  # from estimates and truths (batch, n) to (batch,)


def compute_metrics(
    estimate: Tensor, truth: Tensor, shape: Shape, extra_metric: ExtraMetric | None = None
) -> dict[str, Tensor]:
    """Return every registered image metric, by name. Complex patches are scored on their magnitude.

    `extra_metric` comes last, under EXTRA_METRIC_KEY. Of an `estimate` with an axis of steps, it scores the last.
    """
    pair = to_magnitude(estimate, shape), to_magnitude(truth, shape)
    scores = {name: METRICS.load(name)(*pair, *[shape] * METRICS[name].needs_shape) for name in list_step_metrics()}
    if extra_metric:
        has_steps = estimate.ndim > truth.ndim
        values = extra_metric(
            (estimate[-1] if has_steps else estimate).reshape(-1, shape.n), truth.reshape(-1, shape.n), shape
        )
        scores[EXTRA_METRIC_KEY] = values.view((1,) * has_steps + truth.shape[:-1])
    return scores


def compute_psnr_db(estimate: Tensor, truth: Tensor) -> Tensor:
    return convert_mse_to_psnr(compute_mse(estimate, truth))


def compute_nmse(estimate: Tensor, truth: Tensor) -> Tensor:
    """Return ‖estimate − truth‖² / ‖truth‖². The denominator has a floor, so that a black image's value is finite."""
    return compute_mse(estimate, truth) / truth.square().mean(-1).clamp(min=MIN_MEAN_SQUARE)


def compute_psnr_y(estimate: Tensor, truth: Tensor, shape: Shape) -> Tensor:
    """Return the PSNR of the luma of ITU-R BT.601, which spans 16 to 235 of 255. A gray image is its own luma."""
    if shape.channels != COLOR:
        return compute_psnr_db(estimate, truth)
    channel_errors = (estimate - truth).chunk(COLOR, dim=-1)
    error = reduce(torch.add, map(torch.mul, channel_errors, LUMA_WEIGHTS))
    return convert_mse_to_psnr(error.square().mean(-1))


def compute_ssim(estimate: Tensor, truth: Tensor, shape: Shape | None = None) -> Tensor:
    """Return SSIM with scikit-image's defaults (a uniform 7×7 window), averaged over the channels."""
    sizes = (shape or to_shape(math.isqrt(truth.shape[-1])))[1:]
    window = min(SSIM_WINDOW, min(sizes) - 1 + min(sizes) % 2)

    def box_filter(rows: Tensor) -> Tensor:
        planes = rows.unflatten(-1, (-1, *sizes))
        for axis, size in zip((-2, -1), sizes, strict=True):
            first, *others = (planes.narrow(axis, shift, size - window + 1) for shift in range(window))
            planes = reduce(Tensor.add_, others, first.clone())
        return planes.div_(window**2)

    a, b, bessel_factor = box_filter(estimate), box_filter(truth), window**2 / (window**2 - 1)
    variances = bessel_factor * (box_filter(estimate.square() + truth.square()) - a * a - b * b)
    covariance = bessel_factor * (box_filter(estimate * truth) - a * b)
    c1, c2 = 0.01**2, 0.03**2
    return ((2 * a * b + c1) / (a * a + b * b + c1) * (2 * covariance + c2) / (variances + c2)).mean(dim=(-3, -2, -1))


def compute_input_snr_db(noiseless: Tensor, sigma: float) -> float:
    """Return the mean of ‖Ax‖²/(mσ²) in dB over `noiseless` measurements (patches, m), excluding all-zero rows."""
    power = noiseless.double().square().mean(1)
    return float(10 * torch.log10(power[power > 0] / sigma**2).mean())

"""MSE and PSNR of flattened patches (..., n) with values in [0, 1]."""

import torch
from torch import Tensor

from core.utils.shape import COMPLEX, Shape

MAX_PSNR_DB = 100.0


def to_magnitude(rows: Tensor, shape: Shape) -> Tensor:
    """Return the magnitude of complex patches, on which they are scored. Real patches are unchanged."""
    return torch.hypot(*rows.chunk(2, dim=-1)) if shape.channels == COMPLEX else rows


def compute_mse(estimate: Tensor, truth: Tensor) -> Tensor:
    return (estimate - truth).square().mean(-1)


def compute_magnitude_mse(estimate: Tensor, truth: Tensor, shape: Shape) -> Tensor:
    return compute_mse(to_magnitude(estimate, shape), to_magnitude(truth, shape))


def convert_mse_to_psnr(mse: Tensor) -> Tensor:
    """Return 10·log₁₀(1/MSE) in dB, capped so that one exact patch cannot make a mean infinite."""
    return (-10 * mse.log10()).clamp(max=MAX_PSNR_DB)

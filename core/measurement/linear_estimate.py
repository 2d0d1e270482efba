"""The linear minimum-MSE (LMMSE) estimate, used as a baseline and as an initial estimate."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from core.measurement.operators import Operator
from core.measurement.patch_statistics import PatchStatistics
from core.utils.psnr import compute_mse, convert_mse_to_psnr

PRIOR_WEIGHTS = (1e-4, 0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 1)
RIDGE = 1e-7  # relative to the mean measurement variance; regularizes rank-deficient operators
FP32_RIDGE = 1e-6  # relative to the total measurement variance; exceeds the rounding of an fp32 covariance
BAND_SIZE = 512  # the rows or columns of a large matrix that are processed together
MAX_VALIDATION_PATCHES = 512  # enough to rank PRIOR_WEIGHTS as the whole split would
MAX_EXHAUSTIVE_ROWS = 1024  # with more measurements, the prior's weight is found by hill climbing


class LinearEstimate(nn.Module):
    """x̂ = yW + b."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, y: Tensor) -> Tensor:
        return torch.addmm(self.bias, y, self.weight)


def solve_linear_estimate(operator: Operator, sigma: float, mean: Tensor, covariance: Tensor) -> LinearEstimate:
    """Return the estimate for a given prior. It is differentiable in the operator, and valid in a CUDA graph."""
    cross = operator(covariance).T
    gram = operator(cross).double()
    ridge = sigma**2 + FP32_RIDGE * gram.detach().diagonal().sum().clamp(min=1e-12)
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    factor = torch.linalg.cholesky_ex((gram + gram.T) / 2 + ridge * identity).L
    whitening = torch.linalg.solve_triangular(factor, identity, upper=False).float()
    weight = whitening.T @ (whitening @ cross)
    return LinearEstimate(weight, mean - (operator(mean[None]) @ weight)[0])


def fit_linear_estimate(operator: Operator, sigma: float, x: Tensor, val_x: Tensor, val_y: Tensor) -> LinearEstimate:
    """Fit W = (ACAᵀ + σ²I)⁻¹AC to the training patches `x`, with the covariance C of highest validation PSNR.

    The sample covariance needs many patches, so C shrinks it toward the stationary prior of `PatchStatistics`.
    """
    statistics, m = PatchStatistics(x, operator.image_shape), val_y.shape[1]
    # The Cholesky factorization reads only the lower triangle of these Gram matrices ACAᵀ. The others are AC.
    sample_gram, prior_gram = (x.new_zeros(m, m, dtype=torch.float64) for _ in range(2))
    sample_cross, prior_cross = (x.new_zeros(m, x.shape[1], dtype=torch.float64) for _ in range(2))
    for rows in statistics.iterate_centered():
        y = operator(rows).double().T
        _add_lower_gram(sample_gram, y)
        sample_cross.addmm_(y, rows.double())
    bands = prior_cross.split(BAND_SIZE)
    for band, identity_rows in zip(bands, torch.eye(m, device=x.device).split(BAND_SIZE), strict=True):
        band.copy_(statistics.apply_dct(operator.adjoint(identity_rows).double()) * statistics.stds)
    _add_lower_gram(prior_gram, prior_cross)
    for band in bands:
        band.copy_(statistics.apply_dct(band * statistics.stds, inverse=True))

    noise_variance = sigma**2 + RIDGE * sample_gram.diagonal().mean().clamp(min=1e-12)
    stride, mean_y = -(-len(val_x) // MAX_VALIDATION_PATCHES), operator(statistics.mean[None])
    val_x, val_y = val_x[::stride] - statistics.mean, (val_y[::stride] - mean_y).double()

    def factorize(prior_weight: float) -> Tensor:
        gram = sample_gram.lerp(prior_gram, prior_weight)
        gram.diagonal().add_(noise_variance)
        return torch.linalg.cholesky(gram)

    def compute_val_psnr(prior_weight: float) -> float:
        coefficients = _solve_factorized(factorize(prior_weight), val_y.T).T
        estimate = (coefficients @ sample_cross).lerp(coefficients @ prior_cross, prior_weight)
        return float(convert_mse_to_psnr(compute_mse(estimate, val_x)).mean())

    if m <= MAX_EXHAUSTIVE_ROWS:
        prior_weight = max(PRIOR_WEIGHTS, key=compute_val_psnr)
    else:
        prior_weight = _climb_to_best_weight(compute_val_psnr, x.shape[1] / sum(x.shape))
    factor, weight = factorize(prior_weight), x.new_empty(sample_cross.shape)
    for band, sample, prior in zip(*(t.split(BAND_SIZE, 1) for t in (weight, sample_cross, prior_cross)), strict=True):
        band.copy_(_solve_factorized(factor, sample.lerp(prior, prior_weight)))
    return LinearEstimate(weight, statistics.mean - (mean_y @ weight)[0])


def _add_lower_gram(gram: Tensor, rows: Tensor) -> None:
    """Add `rows @ rows.T` to the lower triangle of `gram`, at about half the cost of the full product."""
    for start in range(0, len(rows), BAND_SIZE):
        end = start + BAND_SIZE
        gram[start:end, :end].addmm_(rows[start:end], rows[:end].T)


def _solve_factorized(factor: Tensor, columns: Tensor) -> Tensor:
    """Equals `torch.cholesky_solve`, which would copy `factor` in every call."""
    whitened = torch.linalg.solve_triangular(factor, columns, upper=False)
    return torch.linalg.solve_triangular(factor.T, whitened, upper=True)


def _climb_to_best_weight(compute_score: Callable[[float], float], initial_weight: float) -> float:
    score = cache(lambda index: compute_score(PRIOR_WEIGHTS[index]))
    indices = range(len(PRIOR_WEIGHTS))
    best = min(indices, key=lambda index: abs(PRIOR_WEIGHTS[index] - initial_weight))
    while (better := max((i for i in (best, best - 1, best + 1) if i in indices), key=score)) != best:
        best = better
    return PRIOR_WEIGHTS[best]

"""Measurement operators A, from flattened images (batch, n) to measurements (batch, m)."""

from core.measurement.operators.base import Normalized, Operator
from core.measurement.operators.imaging import Blur, Downsample
from core.measurement.operators.matrices import Dense, Gaussian, Sparse, build_matrix_operator
from core.measurement.operators.radon import Radon
from core.measurement.operators.transforms import DCT, Fourier, Inpainting, Selection

__all__ = [
    "DCT", "Blur", "Dense", "Downsample", "Fourier", "Gaussian", "Inpainting", "Normalized", "Operator", "Radon",
    "Selection", "Sparse", "build_matrix_operator",
]  # fmt: skip

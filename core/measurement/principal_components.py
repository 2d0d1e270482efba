"""The operator `pca`, whose rows are the leading principal components of the training patches."""

import numpy as np
import torch

from core.data.matrices import ceil_fraction
from core.data.patches import Patches
from core.measurement.operators import Dense
from core.measurement.patch_statistics import MAX_PATCHES_PER_PIXEL, estimate_covariance
from core.utils.shape import Shape


class PrincipalComponents(Dense):
    """Orthonormal rows, by decreasing variance. They span all channels, and are computed on the CPU."""

    def __init__(self, shape: Shape, rate: float, patches: Patches) -> None:
        indices = np.sort(patches.train)  # their order depends on `blocks`
        indices = indices[:: -(-len(indices) // (MAX_PATCHES_PER_PIXEL * shape.n))]
        # Nearly equal eigenvalues would turn fp32 rounding, which differs between machines, into different rows.
        x = torch.from_numpy(patches.get_normalized_rows(indices)).double()
        vectors = torch.linalg.eigh(estimate_covariance(x, shape)[1]).eigenvectors.numpy()
        rows = vectors.T[::-1][: shape.channels * ceil_fraction(rate, shape.pixel_count)]
        signs = np.sign(rows @ np.random.RandomState(0).rand(shape.n))
        super().__init__(rows * signs[:, None], shape)

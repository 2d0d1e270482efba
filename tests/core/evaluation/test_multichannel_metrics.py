"""Metrics of rectangular, complex and color patches."""

import numpy as np
import pytest
import torch
from skimage.metrics import structural_similarity

from core.evaluation import metrics
from core.utils.shape import Shape


def test_metrics_match_scikit_image():
    rng = np.random.default_rng(0)
    for shape in (Shape(1, 9, 14), Shape(2, 14, 9), Shape(3, 8, 11)):
        truth = rng.random(shape)
        pair = truth + rng.normal(0, 0.1, shape), truth
        actual = metrics.compute_metrics(*(torch.from_numpy(image).flatten() for image in pair), shape)
        a, b = (np.hypot(*image)[None] if shape.channels == 2 else image for image in pair)
        assert float(actual["psnr_db"]) == pytest.approx(-10 * np.log10(np.mean((a - b) ** 2)))
        assert float(actual["ssim"]) == pytest.approx(structural_similarity(a, b, data_range=1, channel_axis=0))

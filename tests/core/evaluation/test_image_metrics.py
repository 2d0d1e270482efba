import numpy as np
import pytest
import torch
from skimage.metrics import structural_similarity

from core.evaluation import metrics
from core.utils.psnr import convert_mse_to_psnr


@pytest.mark.parametrize("size", [8, 21])
def test_ssim_matches_scikit_image(size):
    truth = torch.rand(3, size * size)
    estimate = truth + 0.2 * torch.randn_like(truth)
    pairs = zip(estimate.view(3, size, size).numpy(), truth.view(3, size, size).numpy(), strict=True)
    expected = [structural_similarity(a, b, data_range=1) for a, b in pairs]
    np.testing.assert_allclose(metrics.compute_ssim(estimate, truth), expected, atol=1e-5)


def test_psnr_is_capped_and_input_snr_skips_black_patches():
    assert convert_mse_to_psnr(torch.tensor([0.01, 0, 10])).tolist() == pytest.approx([20, 100, -10])
    assert metrics.compute_input_snr_db(torch.tensor([[1.0, 1], [0, 0], [10, 10]]), 0.1) == pytest.approx(30)

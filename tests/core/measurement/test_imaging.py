"""Blur and downsampling agree with SciPy and Pillow, and act on whole images."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torch.nn import functional

from core.config.settings import Settings
from core.evaluation.metrics import compute_psnr_y
from core.inference.tiled_inference import fit_to_image
from core.measurement.factory import build_operator
from core.measurement.operators import Blur, Downsample, Operator
from core.measurement.operators.imaging import upsample_bicubic
from core.utils.errors import InputError
from core.utils.shape import Shape

IMAGE = np.random.default_rng(0).random((30, 36), np.float32)


class BoxBlur(Operator):
    def forward(self, x):
        return functional.avg_pool2d(x.view(-1, 1, self.size, self.size), 3, 1, 1).flatten(1)


class FixedSizeBlur(Operator):
    def forward(self, x):
        return functional.avg_pool2d(x.view(-1, 1, 8, 8), 3, 1, 1).flatten(1)


class RandomMask(Operator):
    def __init__(self, size, rate):
        super().__init__(size, rate)
        self.mask = (torch.rand(size**2) < 0.95).float()

    def forward(self, x):
        return x * self.mask


def measure_whole_image(image, **keys):
    operator = fit_to_image(build_operator(Settings(**{"size": 12} | keys)), (1, *image.shape), torch.device("cpu"))
    return operator, operator(torch.from_numpy(image).view(1, -1))


def test_blur_is_a_circular_convolution(tmp_path):
    _, y = measure_whole_image(IMAGE, matrix="blur", **{"matrix.sigma": 2.0})
    np.testing.assert_allclose(y.view(30, 36), ndimage.gaussian_filter(IMAGE, 2, mode="wrap", radius=6), atol=1e-5)
    np.save(path := tmp_path / "kernel.npy", kernel := np.arange(15.0).reshape(3, 5))
    operator, y = measure_whole_image(IMAGE, matrix="blur", **{"matrix.kernel": str(path)})
    np.testing.assert_allclose(operator.scale * y.view(30, 36), ndimage.convolve(IMAGE, kernel, mode="wrap"), atol=1e-3)


@pytest.mark.parametrize("arguments", [{"sigma": 0.0}, {"kernel": 4}, {"kernel": True}, {"kernel": 3.5}])
def test_invalid_kernel_is_refused(arguments):
    with pytest.raises(InputError, match=f"matrix.{next(iter(arguments))}"):
        Blur(8, **arguments)


@pytest.mark.parametrize("factor", [2, 3])
def test_downsampling_and_its_baseline_match_pillow_away_from_the_border(factor):
    operator, y = measure_whole_image(IMAGE, matrix="downsample", **{"matrix.factor": factor})
    small = operator.scale * y.view(30 // factor, -1).numpy()
    expected = np.asarray(Image.fromarray(IMAGE).resize(small.shape[::-1], Image.Resampling.BICUBIC))
    np.testing.assert_allclose(small[2:-2, 2:-2], expected[2:-2, 2:-2], atol=1e-5)
    expected = np.asarray(Image.fromarray(small).resize((36, 30), Image.Resampling.BICUBIC))
    np.testing.assert_allclose(upsample_bicubic(operator, y).view(30, 36)[6:-6, 6:-6], expected[6:-6, 6:-6], atol=1e-5)


@pytest.mark.parametrize(
    "operator", [Blur(Shape(1, 7, 10)), Downsample(Shape(1, 7, 10), factor=3)], ids=["blur", "down"]
)
def test_adjoint_and_pinv_are_exact_at_any_size(operator):
    a = operator(torch.eye(70)).T
    torch.testing.assert_close(operator.adjoint(identity := torch.eye(len(a))), a)
    expected = torch.linalg.solve(a @ a.T + 0.05 * identity, a)
    torch.testing.assert_close(operator.pinv(identity, 0.05), expected, atol=1e-4, rtol=0)


def test_plugin_blur_is_rebuilt_for_the_whole_image():
    operator, y = measure_whole_image(IMAGE[:, :30].copy(), matrix=f"{__name__}:BoxBlur", size=8)
    expected = ndimage.uniform_filter(IMAGE[:, :30], 3, mode="constant")
    np.testing.assert_allclose(operator.scale * y.view(30, 30), expected, atol=1e-5)


@pytest.mark.parametrize("matrix", ["gaussian", f"{__name__}:FixedSizeBlur", f"{__name__}:RandomMask"])
def test_other_operators_keep_measuring_blocks(matrix):
    operator = build_operator(Settings(matrix=matrix, size=8))
    assert fit_to_image(operator, (1, 32, 32), torch.device("cpu")) is operator


def test_luma_psnr_uses_bt601():
    truth = torch.zeros(3, 3 * 16)
    errors = (0.1 * torch.eye(3)).repeat_interleave(16, dim=1)
    expected = [-20 * np.log10(0.1 * weight * 219 / 255) for weight in (0.299, 0.587, 0.114)]
    assert compute_psnr_y(errors, truth, Shape(3, 4, 4)).tolist() == pytest.approx(expected, abs=1e-3)
    assert compute_psnr_y(truth[:1, :16] + 0.1, truth[:1, :16], Shape(1, 4, 4)).item() == pytest.approx(20)

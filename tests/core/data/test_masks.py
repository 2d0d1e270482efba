import numpy as np
import pytest
import scipy.io
from helpers import make_smooth_image
from PIL import Image

from core.data.masks import read_masks
from core.utils.errors import InputError


@pytest.mark.parametrize("size", [32, 33])
@pytest.mark.parametrize("suffix", ["npy", "png", "jpg", "mat"])
@pytest.mark.parametrize("shift", [np.fft.fftshift, np.asarray])
def test_mask_is_independent_of_format_and_centering(tmp_path, size, suffix, shift):
    is_low_frequency = np.abs(np.fft.fftfreq(size)) < 0.15
    mask, path = (
        np.outer(is_low_frequency, is_low_frequency) | (np.random.default_rng(0).random((size, size)) < 0.2),
        tmp_path / f"m.{suffix}",
    )
    if suffix in ("png", "jpg"):
        Image.fromarray(255 * shift(mask).astype(np.uint8)).save(path, quality=90)
    else:
        np.save(path, shift(mask)) if suffix == "npy" else scipy.io.savemat(path, {"m": shift(mask)})
    np.testing.assert_array_equal(read_masks(path, "fourier")[0], mask)
    np.testing.assert_array_equal(read_masks(path, "inpainting")[0], shift(mask))


def test_line_masks_and_invalid_masks(tmp_path):
    lines, path = np.abs(np.fft.fftfreq(16)) < 0.2, tmp_path / "m.npy"
    for shape in ((16,), (1, 16), (16, 1)):
        np.save(path, np.fft.fftshift(lines).reshape(shape))
        np.testing.assert_array_equal(read_masks(path, "fourier")[0], np.broadcast_to(lines.reshape(shape), (16, 16)))
    np.save(path, uniform := np.arange(64) % 3 == 0)
    with pytest.raises(InputError, match="set centred"):
        read_masks(path, "fourier")
    np.testing.assert_array_equal(read_masks(path, "fourier", centered=True)[0][0], np.fft.ifftshift(uniform))
    np.save(path, make_smooth_image(0))
    with pytest.raises(InputError, match="binary"):
        read_masks(path, "fourier")


@pytest.mark.parametrize("shape", [(2, 16), (2000,), (2, 2, 8, 8), (3, 8, 8)])
def test_invalid_inpainting_mask_shape_is_named(tmp_path, shape):
    np.save(tmp_path / "m.npy", np.ones(shape))
    with pytest.raises(InputError) as error:
        read_masks(tmp_path / "m.npy", "inpainting")
    assert str(shape) in str(error.value)

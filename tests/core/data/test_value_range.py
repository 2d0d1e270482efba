"""The value range, outliers, blank images and scanner padding."""

import numpy as np
import pytest
import tifffile
from helpers import make_smooth_image
from scipy.ndimage import uniform_filter

from core.config.settings import Settings
from core.data.padding import fill_untagged_padding
from core.data.patch_extraction import extract_patches
from core.measurement.problem import Problem
from core.utils.errors import InputError

RADIUS = np.hypot(*np.mgrid[-31.5:32, -31.5:32])


def make_ct_stack(count=60):
    return np.stack([np.clip(1.4 * make_smooth_image(i, (16, 16)) - 0.2, 0, 1) for i in range(count)]) * 2040 - 1024


def make_disc_slices(background):
    """Return 12 slices with a disc of tissue on `background`."""
    return np.stack([np.where(RADIUS < 20, 100 + 900 * make_smooth_image(i, (64, 64)), background) for i in range(12)])


def save_stack(directory, stack, **keys):
    """Save `stack`, and return settings that read it."""
    np.save(directory / "ct.npy", stack)
    return Settings(**{"data": str(directory / "ct.npy"), "crop": "whole", "size": 16, **keys})


def test_float_images_share_one_range(tmp_path):
    scans = [np.minimum(1.2 * make_smooth_image(peak, (8, 8)), 1) * peak for peak in (1000, 2000, 4095, 4095)]
    for index, scan in enumerate(scans):
        tifffile.imwrite(tmp_path / f"{index}.tif", scan.astype(np.float32))
    patches, _ = extract_patches(Settings(data=str(tmp_path), size=8))
    np.testing.assert_allclose(patches.get_normalized_rows(np.arange(4)), np.reshape(scans, (4, 64)) / 4095, rtol=1e-6)


@pytest.mark.parametrize(
    ("region", "value"),
    [
        (np.s_[7, 3, 3], 32767),
        (np.s_[7, 3, 3], 1100),
        (np.s_[:, 3, 3], 4000),
        (np.s_[7, :4], -3000 + np.arange(64).reshape(4, 16)),
        (np.s_[7, 8:], 9e3),
    ],
)
def test_extreme_values_neither_set_the_range_nor_are_clipped(tmp_path, region, value):
    (stack := make_ct_stack())[region] = value
    patches, _ = extract_patches(save_stack(tmp_path, stack))
    assert (patches.low, patches.peak) == (-1024, 1016)
    expected = (stack.reshape(60, -1) + 1024) / 2040
    np.testing.assert_allclose(patches.get_normalized_rows(np.arange(60)), expected, atol=1e-5)


@pytest.mark.slow
def test_corrupt_image_in_any_split_does_not_change_the_linear_baseline(tmp_path):
    split_names, clean_stack = ("train", "val", "test"), make_ct_stack(300)
    clean, _ = extract_patches(settings := save_stack(tmp_path, clean_stack))
    expected_db = Problem(settings, clean).baseline_psnr_db
    # Hot pixels drop the image, and padding is filled.
    corruptions = [(np.s_[3, 3], 32767, True), (np.s_[3, 3], -32768, True), (np.s_[:2], -3024, False)]
    for split in split_names:
        index = getattr(clean, split)[0]
        for region, value, is_dropped in corruptions:
            (stack := clean_stack.copy())[index][region] = value
            patches, _ = extract_patches(save_stack(tmp_path, stack))
            assert (patches.low, patches.peak) == (clean.low, clean.peak)
            for name in split_names:
                assert {*getattr(patches, name)} == {*getattr(clean, name)} - ({index} if is_dropped else set())
            if value != -32768:  # gives the same splits and range as 32767
                assert Problem(settings, patches).baseline_psnr_db == pytest.approx(expected_db, abs=0.25)  # 1 of 30


def test_split_is_redrawn_if_its_only_image_is_an_outlier(tmp_path):
    stack = make_ct_stack(8)
    (corrupt,) = extract_patches(save_stack(tmp_path, stack))[0].test
    stack[corrupt, 3, 3] = 32767
    patches, summary = extract_patches(save_stack(tmp_path, stack))
    assert summary["images"] == [5, 1, 1]
    assert corrupt not in [*patches.train, *patches.val, *patches.test]


def test_narrowed_range_drops_no_test_patch(tmp_path):
    stack = make_ct_stack() / 4
    test_indices = extract_patches(save_stack(tmp_path, stack))[0].test
    stack[test_indices[0], 3, 3] = 400
    assert extract_patches(save_stack(tmp_path, stack, peak=100))[0].test.tolist() == test_indices.tolist()


@pytest.mark.parametrize(
    ("padding", "shift", "scale"),
    [(-3024, 0, 1), (-2000, 0, 1), (-1500, 0, 1), (-32768, 0, 1), (-2000, 1024, 1), (-3.024, 0, 1000)],
)
def test_untagged_padding_is_filled_with_the_minimum(tmp_path, padding, shift, scale):
    stack = ((make_disc_slices(np.random.default_rng(0).integers(-1024, -980, (64, 64))) + shift) / scale).astype(
        np.float32
    )
    stack[:, RADIUS > 31] = (shift - 1024) / scale
    expected = extract_patches(save_stack(tmp_path, stack, size=64, subject=".*"))[0]
    stack[:, RADIUS > 31] = padding
    patches, summary = extract_patches(save_stack(tmp_path, stack, size=64, subject=".*"))
    assert patches.compute_digest() == expected.compute_digest()
    assert (summary["padded"], summary["padding"]) == (12, [pytest.approx(padding)])


def test_resampled_padding_is_filled_with_its_blended_border():
    image = uniform_filter(np.where(RADIUS > 31, -3024, make_disc_slices(-1000)[0]).astype(np.int16), 3)
    filled, padding = fill_untagged_padding(image)
    assert (padding, filled.dtype) == (-3024, np.int16)
    assert -1024 <= filled.min() <= -1000
    np.testing.assert_array_equal(filled[RADIUS < 29], image[RADIUS < 29])


@pytest.mark.parametrize(
    "image",
    [
        make_disc_slices(0)[0],
        make_disc_slices(0)[0] / 500 - 1,
        (make_disc_slices(0)[0] - 170) / 270,
        make_disc_slices(-1024)[0],
        make_disc_slices(-1000)[0] / 1000,
        np.select([RADIUS < 5, RADIUS < 20], [1000, 0], -1000),
        np.select([RADIUS < 5, RADIUS < 20], [0.5, -0.2], -2),
        np.where(RADIUS < 20, 32767, -32768),
        np.where(RADIUS < 20, 1, -1).astype(np.int8),
        (make_disc_slices(-9000)[0] * 9 - 9000).clip(-5000),
        (make_disc_slices(0)[0] / 4).astype(np.uint8),
    ],
)
def test_background_is_not_padding(image):
    filled, padding = fill_untagged_padding(image)
    assert padding is None
    np.testing.assert_array_equal(filled, image)


def test_low_and_peak_override_the_range(tmp_path):
    patches, _ = extract_patches(save_stack(tmp_path, make_ct_stack(), peak=3071))
    assert (patches.low, patches.peak) == (-1024, 3071)
    with pytest.raises(InputError, match="low = 2000 and peak = 1016"):
        extract_patches(save_stack(tmp_path, make_ct_stack(), low=2000))


@pytest.mark.parametrize("crop", ["whole", "tiles"])
@pytest.mark.parametrize("noise_std", [0, 1])
def test_blank_slices_are_dropped_except_by_the_center_crop(tmp_path, crop, noise_std):
    expected, _ = extract_patches(save_stack(tmp_path, stack := make_ct_stack(), size=8, crop=crop))
    before, after = noise_std * np.random.default_rng(0).normal(size=(2, 9, 16, 16)) - 1024
    stack = np.concatenate([before, stack, after])
    patches, summary = extract_patches(save_stack(tmp_path, stack, size=8, crop=crop))
    assert patches.compute_digest() == expected.compute_digest()
    assert summary["left_out"] == {"blank": 18}
    assert len(extract_patches(save_stack(tmp_path, stack, size=4, crop="centre", split="patch"))[0].pixels) == 9 * 78


def test_nan_error_names_the_image_index(tmp_path):
    (stack := make_ct_stack())[3, 0, 0] = np.nan
    with pytest.raises(InputError, match=r"image 3 .*NaN"):
        extract_patches(save_stack(tmp_path, stack))

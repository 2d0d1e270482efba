"""A test set in other units than the training images is converted by its type, or rejected with both ranges."""

import io

import numpy as np
import pytest
import tifffile
from helpers import make_smooth_image, write_dicom, write_kspace

from core.config.settings import Settings
from core.data import disk_arrays, image_sets
from core.data.image_sets import ImageSet, write_image_set
from core.data.images import find_files, list_images
from core.data.patch_extraction import extract_patches
from core.data.units import check_measurement_range, measure_training_range, read_inference_ranges
from core.utils.errors import InputError

IMAGES = np.stack([np.clip(1.2 * make_smooth_image(seed, (16, 16)) - 0.1, 0, 1) for seed in range(6)])
ENCODINGS = {
    "8-bit": (255 * IMAGES).round().astype(np.uint8),
    "12-bit": (4095 * IMAGES).round().astype(np.uint16),
    "16-bit": (65535 * IMAGES).round().astype(np.uint16),
    "unit": IMAGES.astype(np.float32),
    "float 255": (255 * IMAGES).astype(np.float32),
    "signed": (2 * IMAGES - 1).astype(np.float32),
    "Hounsfield": (2000 * IMAGES - 1000).round().astype(np.int16),
    "shifted Hounsfield": (2000 * IMAGES).round().astype(np.int16),
}


def write_tiffs(directory, images):
    directory.mkdir()
    for index, image in enumerate(images):
        tifffile.imwrite(directory / f"{index}.tif", image)
    return str(directory)


def extract_training_patches(directory, encoding, **keys):
    return extract_patches(Settings(data=write_tiffs(directory / "train", ENCODINGS[encoding]), size=8, **keys))[0]


def read_test_set(directory, patches, data, training_peak=None, **keys):
    with (path := directory / "set.npz").open("wb") as file:
        write_image_set(
            file, Settings(data=data, **keys), measure_training_range(patches, Settings(peak=training_peak))
        )
    return ImageSet(path)


def assert_normalized(image_set, expected=IMAGES):
    pairs = zip(image_set.iter_pixels(), image_set.entries, strict=True)
    actual = [(pixels[0] - entry.low) / (entry.peak - entry.low) for pixels, entry in pairs]
    np.testing.assert_allclose(actual, expected, atol=0.003)


@pytest.mark.parametrize(
    ("training", "test"),
    [
        *((training, test) for training in ("8-bit", "16-bit", "unit") for test in ("8-bit", "16-bit", "unit")),
        *((encoding, encoding) for encoding in ("12-bit", "signed", "Hounsfield")),
        ("8-bit", "float 255"),
        ("12-bit", "8-bit"),
    ],
)
def test_same_images_are_normalized_alike_in_any_convertible_type(tmp_path, training, test):
    patches = extract_training_patches(tmp_path, training)
    assert_normalized(read_test_set(tmp_path, patches, write_tiffs(tmp_path / "test", ENCODINGS[test])))


@pytest.mark.parametrize(
    ("training", "test"),
    [
        ("16-bit", "12-bit"),
        ("8-bit", "12-bit"),
        ("12-bit", "16-bit"),
        ("12-bit", "unit"),
        ("unit", "float 255"),
        ("unit", "signed"),
        ("signed", "unit"),
        ("Hounsfield", "unit"),
        ("Hounsfield", "shifted Hounsfield"),
    ],
)
def test_other_units_are_rejected_with_both_ranges_until_the_test_gives_its_own(tmp_path, training, test):
    patches, data = extract_training_patches(tmp_path, training), write_tiffs(tmp_path / "test", ENCODINGS[test])
    (low, peak), training_range = ((ENCODINGS[name].min(), ENCODINGS[name].max()) for name in (test, training))
    with pytest.raises(InputError, match="span {:g} to {:g}, .* span {:g} to {:g};".format(low, peak, *training_range)):
        read_test_set(tmp_path, patches, data)
    assert_normalized(read_test_set(tmp_path, patches, data, low=float(low), peak=float(peak)))


def test_dark_image_keeps_the_range_of_its_set_and_one_in_other_units_is_named(tmp_path):
    patches, gains = extract_training_patches(tmp_path, "8-bit"), np.float32([1, 1, 1, 1, 1, 0.08])[:, None, None]
    data = write_tiffs(tmp_path / "dark", ENCODINGS["unit"] * gains)
    assert_normalized(read_test_set(tmp_path, patches, data), IMAGES * gains)
    data = write_tiffs(tmp_path / "mixed", [*ENCODINGS["unit"][:5], ENCODINGS["float 255"][5]])
    with pytest.raises(InputError, match=r"5\.tif span 0 to 255"):
        read_test_set(tmp_path, patches, data)


def test_narrow_training_window_applies_to_a_test_set_in_the_same_units(tmp_path):
    patches = extract_training_patches(tmp_path, "Hounsfield", low=-100, peak=100)
    image_set = read_test_set(tmp_path, patches, write_tiffs(tmp_path / "test", ENCODINGS["Hounsfield"]), 100)
    assert image_set.entries[0][-2:] == (-100, 100)


def test_kspace_is_scaled_by_its_volume_and_dicom_is_never_converted(tmp_path):
    write_kspace(tmp_path / "scan.h5", seed=0, coil_count=1, gain=1e-4)
    patches = extract_training_patches(tmp_path, "12-bit")
    image_set = read_test_set(tmp_path, patches, str(tmp_path / "scan.h5"), phase="none")
    assert {entry[-2:] for entry in image_set.entries} == {(0, 1)}
    assert max(pixels.max() for pixels in image_set.iter_pixels()) == pytest.approx(1, abs=1e-4)
    write_dicom(tmp_path / "scan.dcm", ENCODINGS["16-bit"][0])
    with pytest.raises(InputError, match=r"scan\.dcm span 0 to 65535"):
        read_test_set(tmp_path, extract_patches(Settings(size=8, patches=20))[0], str(tmp_path / "scan.dcm"))


def test_scan_with_blank_slices_gets_the_range_of_a_test_set(tmp_path):
    patches, slices = extract_training_patches(tmp_path, "16-bit"), [*ENCODINGS["unit"], ENCODINGS["unit"][0] / 1000]
    images = list_images(find_files(write_tiffs(tmp_path / "scan", slices)))
    assert read_inference_ranges(images, Settings(), patches) == [(0, 1)] * 7
    assert read_inference_ranges([], Settings(), patches) == []


def test_raw_measurements_in_other_units_are_rejected(tmp_path):
    patches = extract_training_patches(tmp_path, "8-bit")
    y = patches.get_normalized_rows(patches.val)
    check_measurement_range(y / 5, y, "dark.npy", patches)
    with pytest.raises(InputError, match=r"unit\.npy measures an image of about 0 to 1, .* span 0 to 255"):
        check_measurement_range(y / 255, y, "unit.npy", patches)


def test_large_test_set_is_memory_mapped_with_the_same_content(tmp_path, monkeypatch):
    assert image_sets.MAX_VALUE_COUNT >= 7135 * 2 * 320**2  # fastMRI's knee validation set
    settings = Settings(data=write_tiffs(tmp_path / "test", ENCODINGS["unit"]))
    expected = write_image_set(io.BytesIO(), settings, None)[0]
    monkeypatch.setattr(disk_arrays, "MAX_IN_MEMORY_BYTES", 0)
    assert write_image_set(io.BytesIO(), settings, None, tmp_path)[0] == expected

"""Cropping and splitting patches."""

import shutil

import numpy as np
import pytest
import torch
from helpers import make_smooth_image, write_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from core.config.settings import Settings
from core.data import splits
from core.data.coils import stack_coil_maps
from core.data.patch_extraction import extract_patches
from core.utils.errors import InputError

GRAY = (255 * make_smooth_image(0, (16, 24))).astype(np.uint8)


def extract_small_patches(data, **keys):
    return extract_patches(Settings(data=str(data), size=8, **keys))[0]


def write_numbered_images(directory, names):
    """Write images in which the minimum of every 8×8 tile is the image's index."""
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        tile = (100 * np.random.default_rng(index).permutation(64) // 63).reshape(8, 8).astype(np.uint8)
        Image.fromarray(np.tile(tile + index, (2, 3))).save(directory / name)


def get_image_indices(patches):
    return [set(patches.pixels[split].min(axis=(1, 2))) for split in (patches.train, patches.val, patches.test)]


@given(st.lists(st.integers(0, 60), min_size=3).filter(lambda groups: len(set(groups)) >= 3))
def test_no_group_is_in_two_splits(groups):
    subsets = splits.split_by_group(groups)
    assert sorted(np.concatenate(subsets)) == list(range(len(groups)))
    groups_by_split = [{groups[i] for i in subset} for subset in subsets]
    assert all(groups_by_split)
    assert sum(map(len, groups_by_split)) == len(set(groups))


def test_default_split_keeps_an_image_and_its_copy_together(tmp_path):
    write_numbered_images(tmp_path, [f"{i:02}.png" for i in range(50)])
    for i in range(50):
        shutil.copy(tmp_path / f"{i:02}.png", tmp_path / f"copy of {i:02}.png")
    train, val, test = get_image_indices(extract_small_patches(tmp_path))
    assert [len(train), len(val), len(test), len(train | val | test)] == [36, 9, 5, 50]


@pytest.mark.parametrize("pattern", ["p{}/{}.png", "p{}/series{}/x.png", "scans/p{}/{}.png"])
def test_patient_stays_in_one_split(tmp_path, pattern):
    write_numbered_images(tmp_path, [pattern.format(patient, scan) for patient in range(10) for scan in range(4)])
    assert [len({i // 4 for i in split}) for split in get_image_indices(extract_small_patches(tmp_path))] == [7, 2, 1]


@pytest.mark.parametrize("crop", ["tiles", "centre"])
def test_directory_names_define_the_split(tmp_path, crop):
    write_numbered_images(tmp_path, ["Train/a.png", "val/a.png", "test/a.png", "test/b/c.png"])
    patches = extract_small_patches(tmp_path, crop=crop)
    assert [patches.pixels[split].max() - 100 for split in (patches.train, patches.val, patches.test)] == [0, 1, 3]
    shutil.rmtree(tmp_path / "val")
    with pytest.raises(InputError, match="none is left for validation"):
        extract_small_patches(tmp_path)


def test_patch_split_matches_the_paper():
    order = np.random.default_rng(0).permutation(25_000)
    expected = torch.utils.data.random_split(order[:22_500], [18_000, 4_500], torch.Generator().manual_seed(42))
    train, val, test = splits.split_by_patch(25_000)
    assert [train.tolist(), val.tolist()] == [order[subset.indices].tolist() for subset in expected]
    assert test.tolist() == order[22_500:].tolist()


def test_center_crop_matches_the_paper(tmp_path):
    color = np.random.default_rng(0).integers(1, 256, (29, 31, 3), dtype=np.uint8)
    Image.fromarray(color).save(tmp_path / "a.JPEG")
    Image.fromarray(GRAY[:, :21] | 1).save(tmp_path / "b.png")
    patches = extract_small_patches(tmp_path, crop="centre", split="patch", patches=17).pixels
    first = np.asarray(Image.open(tmp_path / "a.JPEG").convert("L"))[2:26, 4:28]  # 2.5 and 3.5 round to even
    second = np.pad(GRAY[:, :21] | 1, [(4, 4), (1, 2)])
    expected = [image[r : r + 8, c : c + 8] for image in (first, second) for r in (0, 8, 16) for c in (0, 8, 16)]
    np.testing.assert_array_equal(patches, expected[:17])


def test_tiles_are_spread_over_all_images_and_exclude_constant_ones(tmp_path):
    write_numbered_images(tmp_path, [f"{i:02}.png" for i in range(40)])
    assert set.union(*get_image_indices(extract_small_patches(tmp_path, patches=10))) == set(range(0, 40, 4))
    assert set(np.bincount(extract_small_patches(tmp_path, patches=100).pixels.min(axis=(1, 2)))) == {2, 3}
    Image.new("L", (64, 64), 77).save(tmp_path / "flat.png")
    assert len(extract_small_patches(tmp_path).pixels) == 40 * 6


def test_unrelated_files_are_skipped_and_a_corrupt_image_is_named(tmp_path):
    expected = extract_small_patches(write_images(tmp_path)).compute_digest()
    for name in (".DS_Store", "._001.png", "notes.txt", "Thumbs.db"):
        (tmp_path / name).write_text("not an image")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert extract_small_patches(tmp_path).compute_digest() == expected
    (tmp_path / "003.png").write_bytes((tmp_path / "003.png").read_bytes()[:200])
    with pytest.raises(InputError, match=r"003\.png"):
        extract_small_patches(tmp_path)


def test_coil_maps_are_zero_padded_and_needed_for_every_image():
    two, three = np.ones((2, 4, 4)), np.ones((3, 4, 4))
    assert stack_coil_maps([two, three])[:, :, 0, 0].tolist() == [[1, 1, 0], [1, 1, 1]]
    assert stack_coil_maps([None, None]) is None
    with pytest.raises(InputError, match="1 of 2"):
        stack_coil_maps([two, None])

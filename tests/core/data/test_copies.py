"""Edited copies of an image are one subject, and images that merely look alike are not."""

import io

import numpy as np
import pytest
from helpers import make_smooth_image
from PIL import Image

from core.config.settings import Settings
from core.data import copies
from core.data.images import find_files
from core.data.patch_extraction import extract_patches
from core.data.similarity import find_component_roots


@pytest.fixture(scope="module")
def photos():
    """The sample photos, at a third of their size."""
    return [Image.open(file.path).convert("L").reduce(3) for file in find_files(None)]


def edit_image(image, rng):
    """Crop up to 4% from each border, reorient, rescale and re-encode."""
    left, top, right, bottom = rng.uniform(0, 0.04, 4) * (2 * image.size)
    image = image.crop((left, top, image.width - right, image.height - bottom)).transpose(int(rng.integers(7)))
    image = image.resize([round(rng.uniform(0.8, 1.5) * length) for length in image.size])
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return Image.open(buffer)


def compute_thumbnails(images):
    return np.stack([copies.compute_thumbnail(np.asarray(image)) for image in images])


def find_roots(images):
    return find_component_roots(len(images), copies.find_copies(compute_thumbnails(images)))


@pytest.mark.parametrize("seed", range(3))
def test_edited_copies_are_linked_to_their_own_original(photos, seed):
    rng = np.random.default_rng(seed)
    edited = [edit_image(photo, rng) for photo in photos]
    assert find_roots(photos + edited) == 2 * list(range(len(photos)))
    links = copies.find_copies_between(compute_thumbnails(edited), compute_thumbnails(photos[1:]))
    assert set(map(tuple, links.tolist())) == {(index + 1, index) for index in range(len(photos) - 1)}


def test_descriptor_of_each_orientation_is_derived_exactly(photos):
    thumbnails = compute_thumbnails(photos)
    for orientation in range(copies.ORIENTATION_COUNT):
        expected = copies._compute_descriptors(copies._orient_images(thumbnails, orientation))
        derived = copies._orient_descriptors(copies._compute_descriptors(thumbnails), orientation)
        np.testing.assert_allclose(derived, expected.reshape(derived.shape), atol=1e-4)


def test_clusters_with_more_copies_than_candidates_are_joined(photos):
    variants = [photos[0], photos[0].crop((12, 12, *photos[0].size))]
    images = [variant.transpose(method) for variant in variants for method in Image.Transpose]
    assert find_roots(images + photos[1:]) == [0] * 14 + list(range(14, 13 + len(photos)))


def test_copies_are_found_when_only_some_index_cells_are_probed():
    images = [make_smooth_image(seed) for seed in range(500)]
    assert len(images) > copies.PROBE_COUNT**2
    assert find_roots(images + [np.rot90(image[1:, :-1]) for image in images[:30]]) == [*range(500), *range(30)]


@pytest.mark.parametrize("contrast", [0.1, 1])
def test_slices_that_share_only_an_outline_are_not_copies(contrast):
    radius = np.hypot(*np.mgrid[-31.5:32, -31.5:32] * [[[1]], [[1.2]]])
    skull = 2 * ((radius > 24) & (radius < 27))
    slices = [skull + (radius < 23) * (1 + contrast * make_smooth_image(seed, (64, 64))) for seed in range(30)]
    assert find_roots([*slices, slices[7][:, ::-1]]) == [*range(30), 7]


def test_tiny_and_constant_images_are_not_copies_by_chance():
    images = [make_smooth_image(seed, (8, 8)) for seed in range(100)] + [np.zeros((8, 8)), np.ones((9, 9))]
    assert find_roots([*images, images[5].T]) == [*range(102), 5]


@pytest.mark.parametrize("pattern", ["{photo}_{turns}.png", "rot{turns}/{photo}.png"])
def test_photo_in_four_orientations_is_one_subject(tmp_path, photos, pattern):
    for index, photo in enumerate(photos):
        for turns in range(4):
            (path := tmp_path / pattern.format(photo=index, turns=turns)).parent.mkdir(exist_ok=True)
            photo.rotate(90 * turns, expand=True).save(path, compress_level=0)
    summary = extract_patches(Settings(data=str(tmp_path), size=16, patches=200))[1]
    assert (summary["subjects"], summary["images"]) == ([10, 3, 1], [40, 12, 4])


def test_copy_of_a_validation_image_is_dropped_from_train_without_its_directory(tmp_path, photos):
    names = [f"{split}/p{index % 2}/{index}.png" for split in ("train", "val", "test") for index in range(4)]
    for name, photo in zip([*names, "train/p0/copy.png"], [*photos[:12], photos[4].rotate(180)], strict=True):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        photo.save(tmp_path / name)
    summary = extract_patches(Settings(data=str(tmp_path), size=16))[1]
    assert (summary["images"], list(summary["left_out"].values())) == ([4, 4, 4], [1])

"""No subject leaks across splits in any directory layout, and classes are not mistaken for subjects."""

import re

import nibabel
import numpy as np
import pytest
from helpers import make_smooth_image, write_dicom
from PIL import Image

from core.config.settings import Settings
from core.data.patch_extraction import extract_patches
from core.utils.errors import InputError

SLICE_COUNT = 12


def make_volume(patient):
    """Return gradually changing slices whose first pixel is `patient`."""
    slices = (255 * make_smooth_image(patient, (SLICE_COUNT, 24, 24))).astype(np.uint8)
    slices[:, 0, 0] = patient
    return slices


def make_unrelated_images(patient):
    slices = np.stack([255 * make_smooth_image(100 * patient + i, (24, 24)) for i in range(SLICE_COUNT)]).astype(
        np.uint8
    )
    slices[:, 0, 0] = patient
    return slices


def write_volumes(directory, pattern, volumes):
    for patient, slices in enumerate(volumes):
        for depth, image in enumerate(slices):
            name = pattern.format(p=patient, d=depth, word=["ann", "bo", "cy", "di", "ed"][patient % 5], odd=depth % 2)
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(directory / name)


def split_dataset(data, **keys):
    patches, summary = extract_patches(Settings(data=str(data), size=24, crop="whole", **keys))
    return [
        patches.pixels[split, 0, 0].round().tolist() for split in (patches.train, patches.val, patches.test)
    ], summary


def assert_no_leak(data, count, criterion, **keys):
    splits, summary = split_dataset(data, **keys)
    assert sum(len(set(split)) for split in splits) == count == sum(summary["subjects"])
    assert summary["told_by"] == [criterion]


@pytest.mark.parametrize("count", [3, 5, 10])
@pytest.mark.parametrize("pattern", ["p{p}/{d}.png", "scans/{p}/series{odd}/{d}.png", "t{odd}/case_{p}/{d}.png"])
def test_even_a_few_numbered_directories_are_subjects(tmp_path, pattern, count):
    write_volumes(tmp_path, pattern, map(make_unrelated_images, range(count)))
    assert_no_leak(tmp_path, count, "folder")


@pytest.mark.parametrize(
    ("pattern", "criterion"),
    [("{word}/{d}.png", "folder"), ("{p}_{d}.png", "likeness"), ("sub-{p}_{d}.png", "BIDS name")],
)
def test_slices_stay_together(tmp_path, pattern, criterion):
    write_volumes(tmp_path, pattern, map(make_volume, range(5)))
    assert_no_leak(tmp_path, 5, criterion)


@pytest.mark.slow
def test_subjects_in_stacks_volumes_and_dicom_files(tmp_path):
    np.save(tmp_path / "stack.npy", np.concatenate([make_volume(p) for p in range(10)]))
    assert_no_leak(tmp_path / "stack.npy", 10, "likeness")
    for name in ("npy", "nii", "dicom"):
        (tmp_path / name).mkdir()
    for p in range(4):
        np.save(tmp_path / f"npy/{p}.npy", slices := make_unrelated_images(p))
        nibabel.save(nibabel.Nifti1Image(np.moveaxis(slices, 0, -1), np.eye(4)), tmp_path / f"nii/{p}.nii.gz")
        for depth, image in enumerate(slices):
            write_dicom(tmp_path / f"dicom/{depth}-{p}.dcm", image, PatientID=f"id{p}")
    for name, criterion in (("npy", "volume"), ("nii", "volume"), ("dicom", "DICOM patient")):
        assert_no_leak(tmp_path / name, 4, criterion)


def test_subject_regex_defines_the_subjects(tmp_path):
    write_volumes(tmp_path, "{d}_of_{p}.png", map(make_unrelated_images, range(6)))
    assert_no_leak(tmp_path, 6, "`subject`", subject=r"of_(\d+)")
    with pytest.raises(InputError, match=r"does not match 0_of_0\.png"):
        split_dataset(tmp_path, subject="patient")


def test_too_few_subjects_error_names_the_criterion_and_an_image(tmp_path):
    write_volumes(tmp_path, "p{p}/{d}.png", map(make_volume, range(2)))
    with pytest.raises(InputError, match=r"too few subjects to split: 2.*by folder.*`subject`.*p1/9\.png"):
        split_dataset(tmp_path)
    assert split_dataset(tmp_path, subject=".*")[1]["subjects"] == [18, 4, 2]


def make_volume_with_dissimilar_ends(patient):
    """Return a volume whose outermost slices correlate weakly with their neighbors."""
    slices, other = make_volume(patient), make_unrelated_images(patient + 1)
    before, after = (0.25 * slices[end] + 0.75 * other[end] for end in (0, -1))
    slices = np.concatenate([[before], slices, [after]]).astype(np.uint8)
    slices[:, 0, 0] = patient
    return slices


def test_outermost_slices_belong_to_their_scan(tmp_path):
    write_volumes(tmp_path, "{p}_{d}.png", map(make_volume_with_dissimilar_ends, range(4)))
    assert sum(split_dataset(tmp_path)[1]["subjects"]) == 4


def test_slice_sequence_excludes_adjacent_unrelated_images(tmp_path):
    write_volumes(tmp_path, "{p}_{d}.png", [make_unrelated_images(1), make_volume(2), make_unrelated_images(3)])
    assert 22 <= sum(split_dataset(tmp_path)[1]["subjects"]) <= 25


@pytest.mark.parametrize("is_stack", [False, True])
def test_two_scans_are_rejected_with_a_regex_that_splits_by_blocks(tmp_path, is_stack):
    scans = [(255 * make_smooth_image(scan, (25, 24, 24))).astype(np.uint8) for scan in range(2)]
    scans[1][0] = make_unrelated_images(1)[0]
    slices = np.concatenate(scans)
    slices[:, 0, 0] = np.arange(50)
    np.save(tmp_path / "all.npy", slices) if is_stack else write_volumes(tmp_path, "head_{d:02}.png", [slices])
    with pytest.raises(InputError, match=r"(?s)too few subjects to split: 2.*leaks across splits") as error:
        split_dataset(tmp_path)
    splits, summary = split_dataset(tmp_path, subject=re.search("add subject = '(.*?)'", str(error.value))[1])
    assert summary["images"] == [30, 10, 10]
    assert [len({index // 10 for index in split}) for split in splits] == [3, 1, 1]


def test_duplicate_patients_are_merged(tmp_path):
    write_volumes(tmp_path, "full{p}/{d}.png", map(make_volume, range(5)))
    write_volumes(
        tmp_path,
        "quarter{p}/{d}.png",
        (make_volume(p) ^ (make_unrelated_images(p + 7) // 64 * (make_volume(p) > 9)) for p in range(5)),
    )
    assert sum(len(set(split)) for split in split_dataset(tmp_path)[0]) == 5


@pytest.mark.slow
def test_near_duplicates_share_a_subject(tmp_path):
    for index in range(60):
        image = Image.fromarray((255 * make_smooth_image(index, (24, 24))).astype(np.uint8)).resize((96, 96))
        image.save(tmp_path / f"a{index}.png")
        image.resize((70, 70)).point(lambda v: 0.8 * v + 9).save(tmp_path / f"b{index * 7 % 60}.jpg", quality=60)
    summary = split_dataset(tmp_path)[1]
    assert (summary["subjects"], summary["images"]) == ([43, 11, 6], [86, 22, 12])


@pytest.mark.parametrize("pattern", ["{word}/{d}.png", "class_{p}/{d}.png", "n0144076{p}/{d}.png"])
def test_classes_of_similar_images_are_in_every_split(tmp_path, pattern):
    def make_class_images(class_index):
        details = np.concatenate([make_unrelated_images(5 * class_index + i) for i in range(5)])
        images = (0.55 * make_volume(class_index)[6] + 0.45 * details).astype(np.uint8)
        images[:, 0, 0] = class_index
        return images

    write_volumes(tmp_path, pattern, map(make_class_images, range(2)))
    splits, summary = split_dataset(tmp_path)
    assert [set(split) for split in splits] == [{0, 1}] * 3
    assert sum(summary["subjects"]) > 110


def test_predefined_split_drops_the_training_images_of_a_test_subject(tmp_path):
    for split, patients in (("train", [0, 1, 2]), ("val", [3]), ("test", [2])):
        (tmp_path / split).mkdir()
        for p in patients:
            for depth, image in enumerate(make_unrelated_images(p)[split == "test" :: 2]):
                write_dicom(tmp_path / split / f"{p}-{depth}.dcm", image, PatientID=f"id{p}")
    splits, summary = split_dataset(tmp_path)
    assert [set(split) for split in splits] == [{0, 1}, {3}, {2}]
    assert list(summary["left_out"].values()) == [6]

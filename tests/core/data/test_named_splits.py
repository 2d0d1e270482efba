"""Directory and file names define the split, and a split that none names is taken from another."""

from pathlib import Path

import numpy as np
import pytest
from helpers import write_images, write_kspace

from core.config.settings import Settings
from core.data.images import ImageFile
from core.data.named_splits import find_predefined_splits
from core.data.patch_extraction import extract_patches
from core.utils.errors import InputError


def label_names(names):
    return find_predefined_splits([ImageFile(Path(name), Path(name).parts[:-1]) for name in names.split()])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("multicoil_train/a.h5 multicoil_val/a.h5", [0, 1]),
        ("DIV2K_train_HR/1.png DIV2K_valid_HR/2.png", [0, 1]),
        ("train2017/1.jpg val2017/1.jpg test2017/1.jpg", [0, 1, 2]),
        ("TrainingData/1.png TestImages/1.png", [0, 2]),
        ("ground_truth_train_000.hdf5 ground_truth_validation_000.hdf5 ground_truth_test_000.hdf5", [0, 1, 2]),
        ("north/train/1.png south/train/1.png south/val/1.png", [0, 0, 1]),
        ("test_data/train/test_tube/1.png test_data/val/bullet_train/1.png", [0, 1]),
        ("bullet_train/1.png test_tube/1.png cat/1.png", None),
        ("train_station.jpg test_tube.jpg cat.jpg", None),
        ("a/train_1.jpg b/test_1.jpg b/cat.jpg", None),
        ("train/1.png train/2.png", None),
        ("train/1.png plane/1.png", None),
        ("constrain/1.png contest/1.png", None),
    ],
)
def test_split_words_are_recognized_in_names(names, expected):
    assert label_names(names) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("knee_train/1.h5 knee_val/1.h5 knee_challenge/1.h5", "knee_challenge/1.h5 is outside"),
        ("images/train/1.png images/val/1.png preview.png", "preview.png is outside"),
        ("val/1.png test/1.png", "none named train"),
    ],
)
def test_incomplete_naming_is_rejected(names, message):
    with pytest.raises(InputError, match=message):
        label_names(names)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"train": 10, "val": 4}, [["train"] * 10, ["val"] * 2, ["val"] * 2]),
        ({"train": 10, "test": 4}, [["train"] * 8, ["train"] * 2, ["test"] * 4]),
        ({"train": 10, "val": 1}, [["train"] * 8, ["train"] * 2, ["val"]]),
    ],
)
def test_missing_split_is_derived(tmp_path, counts, expected):
    for index, (name, count) in enumerate(counts.items()):
        write_images(tmp_path / name, count, first_seed=100 * index)
    sources = np.array([name for name in sorted(counts) for _ in range(counts[name])])
    patches, summary = extract_patches(Settings(data=str(tmp_path), size=32))
    assert [
        sources[patches.origins[split]].tolist() for split in (patches.train, patches.val, patches.test)
    ] == expected
    assert "split" in summary["notes"][-1]


def test_fastmri_validation_volumes_are_never_trained_on(tmp_path):
    for seed in range(5):
        (directory := tmp_path / ("multicoil_train" if seed < 3 else "multicoil_val")).mkdir(exist_ok=True)
        write_kspace(directory / f"{seed}.h5", seed, coil_count=1)
    patches, summary = extract_patches(Settings(data=str(tmp_path), size=16, crop="whole", phase="none"))
    assert patches.origins[patches.train].tolist() == list(range(6))
    assert summary["subjects"] == [3, 1, 1]

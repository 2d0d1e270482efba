"""Assign patches to the training, validation and test splits. A split's label is 0, 1 or 2, in that order."""

import hashlib
from collections.abc import Hashable, Sequence

import numpy as np

from core.data import TEST_GROUP_COUNT
from core.utils.errors import InputError

SPLIT_NAMES = ("train", "val", "test")
SPLIT_FRACTIONS = (0.72, 0.18, 0.10)
TRAIN, VAL, TEST = range(3)

SplitIndices = tuple[np.ndarray, np.ndarray, np.ndarray]


def split_by_patch(count: int) -> SplitIndices:
    """Reproduce the paper's split, in which the patches of one image can be in different splits."""
    train_val, test = np.split(np.random.default_rng(0).permutation(count), [count * 9 // 10])
    train, val = np.split(train_val[_emulate_torch_randperm(len(train_val), seed=42)], [len(train_val) * 4 // 5])
    if not (len(train) and len(val) and len(test)):
        raise InputError(f"too few patches to split: {count}; training, validation and test need one each")
    return train, val, test


def _emulate_torch_randperm(count: int, seed: int) -> list[int]:
    """Return the permutation that `torch.utils.data.random_split` uses, without the seconds of importing torch."""
    order = list(range(count))
    for i, draw in enumerate(np.random.RandomState(seed).randint(0, 2**32, count, dtype=np.uint32).tolist()):
        j = i + draw % (count - i)
        order[i], order[j] = order[j], order[i]
    return order


def split_by_group(groups: Sequence[Hashable]) -> SplitIndices:
    """Assign whole groups by a seeded shuffle, at least one to each split. `groups` has one entry per patch."""
    index_by_group = {group: index for index, group in enumerate(dict.fromkeys(groups))}
    group_indices = np.array([index_by_group[group] for group in groups])
    val_count, test_count = (max(1, round(fraction * len(index_by_group))) for fraction in SPLIT_FRACTIONS[1:])
    sorted_labels = np.repeat([0, 1, 2], [len(index_by_group) - val_count - test_count, val_count, test_count])
    labels, sizes = np.random.default_rng(0).permutation(sorted_labels), np.bincount(group_indices)
    if sizes[labels == 0].sum() < 0.5 * len(groups):  # a large group is outside the training split: assign by size
        labels[np.argsort(-sizes, kind="stable")] = sorted_labels
    return split_by_label(labels[group_indices])


def split_by_label(labels: np.ndarray) -> SplitIndices:
    if missing := [name for label, name in enumerate(SPLIT_NAMES) if label not in labels]:
        raise InputError(
            f"the {missing[0]} directory gives no patch: its images are blank, too small, or of subjects that are "
            "also in a later split. If the subjects were misidentified, set `subject`"
        )
    return np.flatnonzero(labels == 0), np.flatnonzero(labels == 1), np.flatnonzero(labels == 2)


def select_leak_free_images(subjects: Sequence[Hashable], labels: Sequence[int]) -> list[int]:
    """Return the indices of the images in their subject's last split, so that the test set loses none."""
    last_labels = {subjects[i]: labels[i] for i in np.argsort(labels).tolist()}
    return [i for i, subject in enumerate(subjects) if labels[i] == last_labels[subject]]


def get_test_group(subject: Hashable) -> int:
    """Hash `subject` alone, so that its group does not depend on how its images are cropped."""
    return hashlib.sha256(repr(subject).encode()).digest()[0] % TEST_GROUP_COUNT

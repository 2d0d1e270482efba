"""Read the split from directory or file names, such as train/, multicoil_val/ or ground_truth_test_000.hdf5."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache

import numpy as np

from core.data.images import ImageFile
from core.data.splits import SPLIT_FRACTIONS, SPLIT_NAMES, TEST, TRAIN, VAL
from core.utils.errors import InputError

SPLIT_BY_WORD = {
    "train": TRAIN, "training": TRAIN, "val": VAL, "valid": VAL, "validation": VAL, "test": TEST, "testing": TEST,
}  # fmt: skip
UNLABELED = -1
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@lru_cache(1024)
def _parse_name(name: str) -> tuple[int, tuple[str, ...]]:
    """Return the label of the one split that `name` mentions, or UNLABELED, and its other words."""
    words = [word.lower() for word in _WORD.findall(name)]
    labels = {SPLIT_BY_WORD[word] for word in words if word in SPLIT_BY_WORD}
    return labels.pop() if len(labels) == 1 else UNLABELED, tuple(word for word in words if word not in SPLIT_BY_WORD)


def label_files(files: Sequence[ImageFile]) -> list[int] | None:
    """Return each file's label or UNLABELED, from its outermost name with a split word. None if no split is named.

    Classes such as bullet_train/ and test_tube/ name no split: they differ in other words, and have unlabeled siblings.
    """
    paths = [(*file.directories, file.path.stem) for file in files]
    shared_depth = next((i for i, names in enumerate(zip(*paths, strict=False)) if len(set(names)) > 1), 0)
    labels, labels_by_template = [], defaultdict(set)
    for path in paths:
        parsed = ((depth, *_parse_name(path[depth])) for depth in range(shared_depth, len(path)))
        depth, label, words = next((item for item in parsed if item[1] != UNLABELED), (0, UNLABELED, ()))
        labels.append(label)
        if label != UNLABELED and (depth == shared_depth or depth < len(path) - 1):  # a nested file may be a class
            labels_by_template[words].add(label)
    is_paired = any(len(group) > 1 for group in labels_by_template.values())
    return labels if is_paired or (UNLABELED not in labels and len(set(labels)) > 1) else None


def find_predefined_splits(files: Sequence[ImageFile]) -> list[int] | None:
    """Return each file's split label if names define the split, which needs train and at least one of the others."""
    if (labels := label_files(files)) is None:
        return None
    if UNLABELED in labels:
        raise InputError(
            f"{files[labels.index(UNLABELED)].path} is outside the train, val and test directories; "
            "move it, or let `data` be a pattern that excludes it"
        )
    if TRAIN not in labels:
        raise InputError("the subdirectories are named like splits, but none named train holds images")
    return labels


def get_budget_fractions(labels: np.ndarray) -> list[float]:
    """Return each label's fraction of `patches`. An unnamed split adds its own to the one that it is taken from."""
    if not labels.any():
        return [1.0]
    fractions = list(SPLIT_FRACTIONS)
    for label in (label for label in (VAL, TEST) if label not in labels):
        fractions[label - 1], fractions[label] = fractions[label - 1] + fractions[label], 0.0
    return fractions


def derive_missing_split(
    labels: np.ndarray, subjects: Sequence[Hashable], named_labels: set[int]
) -> tuple[np.ndarray, list[str]]:
    """Move whole subjects into the split that is not among `named_labels`. Also return a note for `plan`."""
    if len(named_labels) == len(SPLIT_NAMES) or named_labels != set(labels.tolist()):
        return labels, []  # `split_by_label` reports a named split that has no image left

    def move_subjects(labels: np.ndarray, source: int, fraction: float) -> np.ndarray:
        members = list(dict.fromkeys(subjects[i] for i in np.flatnonzero(labels == source).tolist()))
        if len(members) < 2:
            raise InputError(
                "train holds one subject, so none is left for validation; add a directory for each of train, val and "
                "test, or set `subject` if the subjects were misidentified"
            )
        order = np.random.default_rng(0).permutation(len(members))
        moved = {members[i] for i in order[: max(1, round(fraction * len(members)))]}
        return labels + [subject in moved for subject in subjects]

    if len({subjects[i] for i in np.flatnonzero(labels == VAL).tolist()}) > 1:
        return move_subjects(labels, VAL, 0.5), ["half of the subjects in val are the test split"]
    description = "a fifth of the subjects in train are the validation split"
    description += "" if TEST in named_labels else ", and the one in val is the test split"
    return move_subjects(np.where(labels == VAL, TEST, labels), TRAIN, 0.2), [description]

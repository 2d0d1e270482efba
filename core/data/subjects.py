"""Group images by subject (a patient, a scan or an image with its copies), so that no subject leaks across splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import numpy as np

from core.data.images import ImageInfo
from core.data.similarity import Links, find_component_roots, find_near_duplicates, find_slice_sequences
from core.data.splits import split_by_group
from core.utils.errors import InputError

MIN_SUBJECT_DIRECTORIES = 10  # from this count, directories are subjects even if their names have no digits
_NON_SUBJECT_NAME = re.compile(
    r"n\d{8}|(class|label|category|batch|part|fold|shard|se|series|scan|seq|echo|run|visit|ses|t)[-_ ]?\d+", re.I
)
_BIDS_SUBJECT = re.compile(r"(?<![a-z\d])sub-[a-z\d]+", re.I)

Identifiers = dict[str, list[Hashable]]  # by criterion: each image's subject, or None where the criterion gives none


class Subjects(NamedTuple):
    labels: list[Hashable]  # one per image
    criteria: list[str]  # those that grouped any images


def find_subjects(
    images: Sequence[ImageInfo],
    splits: list[int],
    digests: Sequence[bytes],
    signatures: np.ndarray,
    copies: Links,
    regex: str | None,
) -> Subjects:
    """Group `images` by `regex`, or else by metadata and similarity. `splits` has their predefined split labels."""
    if regex:
        identifiers: Identifiers = {"`subject`": [_match_subject(image, regex) for image in images]}
        roots = metadata_roots = find_component_roots(len(images), _link_equal_values(identifiers["`subject`"]))
    else:
        sequences = _link_sequences(images, splits, signatures)
        duplicates = np.concatenate([find_near_duplicates(signatures), copies])
        identifiers = _collect_identifiers(images, splits, sequences)
        metadata_roots, roots = _merge_similar_images(identifiers, duplicates, sequences)
        if len(set(roots)) == 1 < len(set(identifiers["folder"])):  # rot0/, rot90/, … hold the same subjects
            del identifiers["folder"]
            metadata_roots, roots = _merge_similar_images(identifiers, duplicates, sequences)
    # Copies move to one subject, without merging their subjects. It is in the last split, so training loses only them.
    originals = find_component_roots(len(images), _link_equal_values(digests) + copies.tolist())
    targets = {originals[i]: i for i in sorted(range(len(images)), key=lambda i: (splits[i], -i))}
    roots = [roots[targets[original]] for original in originals]
    # The label comes from the subject's first image, so that it does not depend on how the images are cropped.
    labels = [next((values[root] for values in identifiers.values() if values[root]), digests[root]) for root in roots]
    criteria = [criterion for criterion, values in identifiers.items() if any(values)]
    return Subjects(labels, criteria + (["likeness"] if len(set(roots)) < len(set(metadata_roots)) else []))


def _merge_similar_images(identifiers: Identifiers, duplicates: Links, sequences: Links) -> tuple[list[int], list[int]]:
    """Return each image's component root by `identifiers` alone, and with the links by similarity."""
    is_identified = np.array([any(values) for values in zip(*identifiers.values(), strict=True)])
    links = [link for values in identifiers.values() for link in _link_equal_values(values)]
    roots, similar = find_component_roots(len(is_identified), links), np.concatenate([duplicates, sequences])
    links += similar[~is_identified[similar].all(1)].tolist() + _link_duplicate_subjects(roots, duplicates)
    return roots, find_component_roots(len(roots), links)


def validate_subject_count(subjects: Sequence[Hashable], images: Sequence[ImageInfo], criteria: Sequence[str]) -> None:
    if (count := len(set(subjects))) >= 3:
        return
    message = f"too few subjects to split: {count}; training, validation and test need one each"
    if count == len(images):
        raise InputError(f'{message}. Add images, or set split = "patch" to share an image between splits')
    raise InputError(
        f"{message}. The {len(images):,} images were grouped by {' and '.join(criteria) or 'identical content'}. Add "
        f"subjects, or identify them with `subject`, a regular expression on names such as {images[-1].name}.\n"
        f"To train on these alone, add {_suggest_subject_regex(images)}. A subject then leaks across splits, so "
        "scores will be higher than on a new subject, and may favor designs that memorize"
    )


def _suggest_subject_regex(images: Sequence[ImageInfo]) -> str:
    """Minimize leakage: choose the longest blocks of consecutive images that give each split more than 5%."""
    for digit_count in (3, 2, 1):
        regex = "(.*)" + r"\d" * digit_count + r"\D*[.\]]"
        with suppress(InputError):
            blocks = [_match_subject(image, regex) for image in images]
            are_consecutive = len(list(groupby(blocks))) <= min(2 * len(set(blocks)), len(blocks) / 2)
            is_splittable = are_consecutive and len(set(blocks)) >= 3
            if is_splittable and min(map(len, split_by_group(blocks))) > max(1, len(blocks) / 20):
                return f"subject = '{regex}', which keeps up to {10**digit_count} consecutive images together"
    return "subject = '.*', which separates even adjacent images"


def _match_subject(image: ImageInfo, regex: str) -> Hashable:
    if not (match := re.search(regex, image.name)):
        raise InputError(f"subject = '{regex}' does not match {image.name}")
    return match.groups() or (match[0],)


def _collect_identifiers(images: Sequence[ImageInfo], splits: list[int], sequences: Links) -> Identifiers:
    is_slice = np.isin(np.arange(len(images)), sequences) | [image.count > 1 or image.is_scan for image in images]
    directories: list[Hashable] = [None] * len(images)
    volumes = directories.copy()
    for split in set(splits):
        members = {i: image for i, image in enumerate(images) if splits[i] == split}
        has_patient_ids = len({image.patient for image in members.values()}) >= 3  # more reliable than the pixels
        has_slices = not has_patient_ids and bool(is_slice[list(members)].mean() > 0.3)
        depth = _find_subject_depth({image.file.directories for image in members.values()}, has_slices)
        has_volumes = len({image.file for image in members.values()}) >= 3  # 1 or 2 stacks are likely whole datasets
        for i, image in members.items():
            if depth is not None and len(image.file.directories) > depth:
                name = image.file.directories[depth]  # without its parents: images/p1 and masks/p1 are one patient
                directories[i] = (name,) if len(members) == len(images) else (split, name)
            if image.count > 1 and (image.is_scan or has_volumes):
                volumes[i] = (*image.file.directories, image.file.path.name)
    return {
        "folder": directories,
        "DICOM patient": [image.patient for image in images],
        "BIDS name": [match[0] if (match := _BIDS_SUBJECT.search(image.name)) else None for image in images],
        "volume": volumes,
    }


def _find_subject_depth(paths: set[tuple[str, ...]], has_slices: bool) -> int | None:
    """Return the depth at which directories are subjects. A few unnumbered directories of photographs are classes."""
    levels = [{path[depth] for path in paths if len(path) > depth} for depth in range(max(map(len, paths)))]
    branching = [depth for depth, names in enumerate(levels) if len(names) > 1]
    for depth in branching:
        candidates = [name for name in levels[depth] if not _NON_SUBJECT_NAME.fullmatch(name)]
        is_numbered = sum(bool(re.search(r"\d", name)) for name in candidates) > len(levels[depth]) / 2
        if is_numbered or (len(levels[depth]) >= MIN_SUBJECT_DIRECTORIES and (candidates or depth == branching[0])):
            return depth
    return branching[0] if branching and has_slices else None


def _link_sequences(images: Sequence[ImageInfo], splits: list[int], signatures: np.ndarray) -> Links:
    """Link consecutive slices of one split, in natural sort order (9 before 10). DICOM slices are sorted already."""
    names = ["" if image.slice_position else image.file.path.name for image in images]
    padded_names = [re.sub(r"\d+", lambda match: match[0].zfill(20), name) for name in names]
    order = np.array(sorted(range(len(images)), key=lambda i: (images[i].file.directories, padded_names[i])))
    links = order[find_slice_sequences(signatures[order])]
    return links[np.equal(*np.array(splits)[links].T)]


def _link_duplicate_subjects(roots: Sequence[int], duplicates: Links) -> list[tuple[int, int]]:
    """Link two subjects if most images of one have a near-duplicate in the other, as for one scan at two doses."""
    duplicated, sizes = defaultdict(set), Counter(roots)
    for a, b in [*duplicates.tolist(), *duplicates[:, ::-1].tolist()]:
        duplicated[roots[a], roots[b]].add(a)
    return [pair for pair, indices in duplicated.items() if len(indices) > max(1, sizes[pair[0]] / 2)]


def _link_equal_values(values: Sequence[Hashable]) -> list[tuple[int, int]]:
    first_indices: dict[Hashable, int] = {}
    return [(first_indices.setdefault(value, i), i) for i, value in enumerate(values) if value is not None]

"""Decide which images of a dataset's files belong together, and describe what was skipped or inferred."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from core.data.readers.arrays import ARRAY_SUFFIXES
from core.data.readers.contents import COIL_IMAGES, KSPACE, FileContents, ReadOptions, format_items
from core.utils.errors import InputError

MAX_NOTE_COUNT = 12
USE_PATTERN = 'Select one kind with a pattern in `data`, such as "scans/name_*"'


class FileSummary(NamedTuple):
    path: Path
    auxiliary_kinds: Sequence[str | None] = (None,)  # one entry per image
    category: str | None = None
    notes: Sequence[str] = ()
    shape: tuple[int, ...] = ()  # of the first image

    @property
    def is_array_file(self) -> bool:
        return self.path.name.lower().endswith(ARRAY_SUFFIXES)


def summarize_file(path: Path, contents: FileContents) -> FileSummary:
    kinds = contents.auxiliary_kinds or [None] * len(contents.shapes)
    return FileSummary(path, kinds, contents.category, contents.notes, next(iter(contents.shapes), ()))


def select_images(files: Sequence[FileSummary], options: ReadOptions) -> tuple[list[list[int]], list[str]]:
    """Return the indices of each file's images that are used, and notes for `plan`.

    Auxiliary images, such as segmentations, are skipped unless the data consists of one such kind.
    """
    counts = Counter(kind for file in files for kind in file.auxiliary_kinds)
    if None not in counts and len(counts) > 1:
        listing = " and ".join(_format_count(count, str(kind)) for kind, count in counts.items())
        raise InputError(f"the files hold {listing}, and no other image. {USE_PATTERN}")
    used_kind = None if None in counts else next(iter(counts))
    notes = [
        f"{'the data consists of' if kind == used_kind else 'skipped'} {_format_count(count, kind)}"
        for kind, count in counts.items()
        if kind
    ]
    if empty := [file.path.name for file in files if not file.auxiliary_kinds]:
        notes.append(f"skipped {_format_count(len(empty), 'file')} without images, such as {empty[0]}")
    indices = [[i for i, kind in enumerate(file.auxiliary_kinds) if kind == used_kind] for file in files]
    used = [file for file, file_indices in zip(files, indices, strict=True) if file_indices]
    _check_categories(used)
    return indices, [*notes, *_describe_mixtures(used), *_describe_unused_keys(used, options), *_merge_notes(used)]


def _check_categories(files: Sequence[FileSummary]) -> None:
    examples = {file.category: file.path for file in reversed(files)}
    for category in (KSPACE, COIL_IMAGES):
        if category in examples and (others := [key for key in examples if key != category]):
            other = f"{examples[others[0]]} holds {others[0] or 'images'}"
            raise InputError(f"{examples[category]} holds {category}, but {other}. {USE_PATTERN}")


def _describe_mixtures(files: Sequence[FileSummary]) -> Iterator[str]:
    """Name the categories and, among stacks in array files, the image shapes, if there are several."""
    by_category, by_shape = defaultdict(list), defaultdict(list)
    for file in files:
        by_category[file.category or "other images"].append(file.path.name)
        if file.is_array_file and file.category != KSPACE and len(file.auxiliary_kinds) > 1:
            by_shape["×".join(map(str, file.shape))].append(file.path.name)
    for prefix, groups in (("one value range is shared by", by_category), ("the stacks differ in size:", by_shape)):
        if len(groups) > 1:
            items = [f"{key} ({_format_count(len(names), 'file')}, from {names[0]})" for key, names in groups.items()]
            yield f"{prefix} {format_items(items)}"


def _describe_unused_keys(files: Sequence[FileSummary], options: ReadOptions) -> Iterator[str]:
    if not any(file.is_array_file for file in files):
        names = [f"#{options.array}"] * bool(options.array) + ["axes"] * bool(options.axes)
        yield from (f"{name} has no effect, since no file holds arrays" for name in names)
    if options.fftshift and files[0].category != KSPACE:
        yield "fftshift has no effect, since no file holds k-space"


def _merge_notes(files: Sequence[FileSummary]) -> list[str]:
    names = defaultdict(list)
    for file in files:
        for note in file.notes:
            names[note].append(file.path.name)
    lines = [f"{group[0] if len(group) == 1 else f'{len(group):,} files'}: {note}" for note, group in names.items()]
    if len(lines) > MAX_NOTE_COUNT:
        lines[MAX_NOTE_COUNT - 1 :] = [f"and {len(lines) - MAX_NOTE_COUNT + 1:,} more notes on other files"]
    return lines


def describe_unread_files(paths: Sequence[Path]) -> list[str]:
    suffixes = [suffix for suffix, _ in Counter(path.suffix.lower() or "no suffix" for path in paths).most_common()]
    return [f"skipped {_format_count(len(paths), 'file')} of other types: {format_items(suffixes)}"] if paths else []


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

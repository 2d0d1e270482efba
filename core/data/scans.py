"""The manifest of a dataset of raw k-space, and reading its slices from the user's files."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from core.data.images import ImageFile
from core.data.readers.contents import KSpaceVolume, ReadOptions
from core.data.splits import TEST, TRAIN, VAL
from core.utils.errors import InputError

SCAN_SET_VERSION = 1  # increment whenever the same files would give another manifest
PREFETCH_COUNT = 4  # slices


class Scan(NamedTuple):
    """One volume. The field order is stored in the manifest."""

    name: str
    path: str  # relative to the manifest's root, if it is inside
    options: Sequence[str | int | None]  # the fields of `ReadOptions`
    stamp: str  # the size and modification time of its files
    digest: str  # of samples of its content
    patient: str | None
    slice_count: int
    coil_count: int
    encoded_size: Sequence[int]
    target_size: Sequence[int]
    acquired_columns: Sequence[int]  # start and stop; the other columns are zero padding
    scale: float  # the unit of the loss: the stated maximum, or that of the middle slice
    fftshift: str | None  # given or detected
    split: int = TEST
    group: int = 0  # the test group of its subject

    @property
    def file(self) -> ImageFile:
        return ImageFile(Path(self.path), (), *ReadOptions._make(self.options))


def read_stamp(file: ImageFile) -> str:
    return " ".join(f"{stat.st_size} {stat.st_mtime_ns}" for stat in map(os.stat, file.source_paths))


class ScanSet(NamedTuple):
    scans: Sequence[Scan]

    def select_split(self, label: int) -> list[Scan]:
        return [scan for scan in self.scans if scan.split == label]

    def count_samples(self) -> list[int]:
        """Return the counts of training slices, validation slices and test volumes."""
        slice_counts = [sum(scan.slice_count for scan in self.select_split(label)) for label in (TRAIN, VAL)]
        return [*slice_counts, len(self.select_split(TEST))]

    def compute_digest(self) -> str:
        """Hash everything but the files' locations and stamps. A file's name counts, as it seeds the mask."""
        rows = [(Path(scan.path).name, *scan._replace(path="", stamp="", scale=0)) for scan in self.scans]
        return hashlib.sha256(json.dumps([SCAN_SET_VERSION, rows]).encode()).hexdigest()[:16]

    def save(self, file: IO[bytes], root: Path) -> None:
        """Write an .npz file. Paths inside `root` are stored relative to it, so that it can be moved."""
        paths = (Path(scan.path) for scan in self.scans)
        relative = (path.relative_to(root) if path.is_relative_to(root) else path for path in paths)
        rows = [scan._replace(path=str(path)) for scan, path in zip(self.scans, relative, strict=True)]
        np.savez(file, scans=np.frombuffer(json.dumps(rows).encode(), np.uint8))

    @classmethod
    def load(cls, path: Path, root: Path) -> "ScanSet":
        with np.load(path) as arrays:
            scans = map(Scan._make, json.loads(arrays["scans"].tobytes()))
        return cls([scan._replace(path=str(root / scan.path)) for scan in scans])


def check_unchanged(scan: Scan) -> None:
    try:
        problem = None if read_stamp(scan.file) == scan.stamp else "has changed"
    except FileNotFoundError:
        problem = "was moved or deleted"
    if problem:
        raise InputError(f"{scan.path} {problem} since the grid was planned; plan it again")


class _SliceReader(ExitStack):
    """Keeps the last volume open."""

    _scan: Scan | None = None
    _volume: KSpaceVolume | None = None

    def read_slice(self, scan: Scan, index: int) -> np.ndarray:
        check_unchanged(scan)
        if scan is not self._scan:
            self.close()
            self._scan, self._volume = scan, self.enter_context(scan.file.open_contents()).kspace
        assert self._volume
        kspace = np.ascontiguousarray(self._volume.read_kspace(index), np.complex64)
        if not np.isfinite(kspace.view(np.float32)).all():
            raise InputError(f"{scan.path}, slice {index} holds NaN or infinite values")
        return kspace


def read_slices(requests: Iterable[tuple[Scan, int]]) -> Iterator[np.ndarray]:
    """Yield the k-space (coils, height, width) of each (volume, slice index). A thread reads a few slices ahead."""
    pending: deque[Future[np.ndarray]] = deque()
    with _SliceReader() as reader, ThreadPoolExecutor(1) as pool:
        for request in requests:
            pending.append(pool.submit(reader.read_slice, *request))
            if len(pending) > PREFETCH_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

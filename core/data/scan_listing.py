"""Build the manifest of raw k-space files from their headers and from samples, and split it by subject."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from core.config.keys import FASTMRI
from core.config.settings import Settings
from core.data import TEST_GROUP_COUNT, named_splits, splits
from core.data.copies import compute_thumbnail, find_copies
from core.data.espirit import centered_fft
from core.data.fingerprints import Fingerprints
from core.data.image_sets import get_display_names
from core.data.images import READER_THREAD_COUNT, ImageFile, ImageInfo, list_data, select_reader_values
from core.data.patch_extraction import DatasetSummary
from core.data.readers.arrays import HDF5_SUFFIXES
from core.data.readers.contents import KSPACE, FileContents, KSpaceVolume, ReadOptions, format_items
from core.data.readers.kspace import check_fully_sampled
from core.data.scans import Scan, ScanSet, read_stamp
from core.data.similarity import NO_LINKS, compute_signature
from core.data.subjects import Subjects, find_subjects
from core.utils.errors import InputError

BLOCK_BYTES, MIN_BLOCK_COUNT, BLOCKS_PER_SLICE = 4096, 64, 2  # the samples of a file that its digest covers
MAX_WHOLE_DIGEST_BYTES = 2**22  # a smaller file is hashed whole


class _VolumeSample(NamedTuple):
    scan: Scan
    info: ImageInfo  # of the middle slice
    digest: bytes  # of the first coil's k-space in that slice, which does not depend on the file's other contents
    signature: np.ndarray
    thumbnail: np.ndarray


class ScanListing(NamedTuple):
    scan_set: ScanSet
    summary: DatasetSummary
    fingerprints: Fingerprints


def get_volume(path: Path, contents: FileContents) -> KSpaceVolume:
    """Return the k-space in `contents`. Without a stored target, fastMRI's header gives the target size."""
    if not (volume := contents.kspace) or contents.category != KSPACE:
        raise InputError(f'{path} holds no k-space, which protocol = "{FASTMRI}" needs')
    if volume.target_size == volume.encoded_size and (size := _read_header_size(path)):
        return volume._replace(target_size=(min(size[0], volume.encoded_size[0]), min(size[1], volume.encoded_size[1])))
    return volume


def _read_header_size(path: Path) -> list[int] | None:
    if path.suffix.lower() not in HDF5_SUFFIXES:
        return None
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        if "ismrmrd_header" not in file or any(name.startswith("reconstruction_") for name in file):
            return None
        root = ElementTree.fromstring(file["ismrmrd_header"][()])
    size = [int(root.findtext(f"{{*}}encoding/{{*}}reconSpace/{{*}}matrixSize/{{*}}{axis}") or 0) for axis in "xy"]
    return size if all(size) else None


def read_target_size(file: ImageFile) -> tuple[int, int] | None:
    """Return the size of the file's images if it holds k-space, and otherwise None."""
    with file.open_contents() as contents:
        return get_volume(file.path, contents).target_size if contents.category == KSPACE else None


def find_acquired_columns(is_sampled: np.ndarray) -> tuple[int, int]:
    """Return the start and the stop of the columns between any zero padding."""
    columns = np.flatnonzero(is_sampled.reshape(-1, is_sampled.shape[-1]).any(0))
    return (int(columns[0]), int(columns[-1]) + 1) if len(columns) else (0, is_sampled.shape[-1])


def _hash_file_samples(file: ImageFile, slice_count: int) -> str:
    """Hash evenly spaced blocks, so many that some lie in every slice."""
    hasher, block_count = hashlib.sha256(), max(MIN_BLOCK_COUNT, BLOCKS_PER_SLICE * slice_count)
    for path in file.source_paths:
        with path.open("rb", buffering=0) as stream:
            hasher.update(str(size := path.stat().st_size).encode())
            if size <= MAX_WHOLE_DIGEST_BYTES:
                hasher.update(stream.readall())
                continue
            for index in range(block_count + 1):
                stream.seek((size - BLOCK_BYTES) * index // block_count)
                hasher.update(stream.read(BLOCK_BYTES))
    return hasher.hexdigest()[:16]


def _sample_volume(info: ImageInfo, name: str) -> _VolumeSample:
    file, stamp = info.file, read_stamp(info.file)
    with file.open_contents() as contents:
        volume = get_volume(file.path, contents)
        kspace = volume.read_first_coil(info.index) if volume.read_first_coil else volume.read_kspace(info.index)[0]
        if not np.isfinite(kspace).all():
            raise InputError(f"{file.path}, slice {info.index} holds NaN or infinite values")
        is_sampled = kspace != 0 if volume.read_first_coil and kspace.any() else volume.read_sampling(info.index)
        check_fully_sampled(file.path, is_sampled, volume.mask)
        scale = volume.peak or np.linalg.norm(centered_fft(volume.read_kspace(info.index), inverse=True), axis=0).max()
    if not 0 < scale < np.inf:
        raise InputError(f"{file.path} has a maximum of {scale} in slice {info.index}; expected a positive number")
    (height, width), image = volume.target_size, np.abs(centered_fft(kspace, inverse=True)) / scale
    image = image[(image.shape[0] - height) // 2 :, (image.shape[1] - width) // 2 :][:height, :width]
    scan = Scan(
        name, str(file.path.absolute()), ReadOptions(file.array, file.slice_axis, file.axes, file.fftshift), stamp,
        _hash_file_samples(file, volume.slice_count), volume.patient, volume.slice_count, volume.coil_count,
        volume.encoded_size, volume.target_size, find_acquired_columns(is_sampled), float(scale), volume.fftshift,
    )  # fmt: skip
    digest = hashlib.sha256(np.ascontiguousarray(kspace, np.complex64).data).digest()
    return _VolumeSample(scan, info, digest, compute_signature(image), compute_thumbnail(image))


def _sample_volumes(settings: Settings) -> tuple[list[_VolumeSample], list[str]]:
    images, notes = list_data(settings.data, **select_reader_values(vars(settings)))
    middles = [image for image in images if image.index == image.count // 2]
    names = get_display_names([ImageInfo(image.file) for image in middles])
    with ThreadPoolExecutor(READER_THREAD_COUNT) as pool:
        samples = list(pool.map(_sample_volume, middles, names))
    for field, noun in (("encoded_size", "k-space"), ("target_size", "targets")):
        counts = Counter("×".join(map(str, getattr(sample.scan, field))) for sample in samples)
        notes += [f"{noun} of {format_items([f'{size} ({n:,})' for size, n in counts.items()])}"] * (len(counts) > 1)
    return samples, notes


def _find_subjects(samples: Sequence[_VolumeSample], labels: list[int], regex: str | None) -> Subjects:
    _, infos, digests, signatures, thumbnails = zip(*samples, strict=True)
    copies = NO_LINKS if regex else find_copies(np.stack(thumbnails))
    return find_subjects(infos, labels, digests, np.stack(signatures), copies, regex)


def _collect_fingerprints(samples: Sequence[_VolumeSample]) -> Fingerprints:
    return Fingerprints.from_rows((sample.scan.name, sample.digest, sample.thumbnail) for sample in samples)


def list_test_scans(settings: Settings) -> tuple[ScanSet, Fingerprints, list[str]]:
    """Return all volumes of `settings.data` as a test split, their fingerprints, and notes for `plan`."""
    samples, notes = _sample_volumes(settings)
    subjects = _find_subjects(samples, [0] * len(samples), None).labels
    groups = {subject: index % TEST_GROUP_COUNT for index, subject in enumerate(dict.fromkeys(subjects))}
    scans = [sample.scan._replace(group=groups[subject]) for sample, subject in zip(samples, subjects, strict=True)]
    return ScanSet(scans), _collect_fingerprints(samples), notes


def _split_subjects(subjects: Sequence[Hashable], criteria: Sequence[str]) -> np.ndarray:
    if (count := len(set(subjects))) < 3:
        raise InputError(
            f"too few subjects to split: {count}; training, validation and test need one each, and a volume is never "
            f"divided. The {len(subjects):,} volumes were grouped by {' and '.join(criteria) or 'content'}. Add "
            "subjects, or identify them with `subject`, a regular expression on their names"
        )
    labels = np.empty(len(subjects), int)
    for label, indices in enumerate(splits.split_by_group(subjects)):
        labels[indices] = label
    return labels


def list_scans(settings: Settings) -> ScanListing:
    """List the volumes of `settings.data`, with each subject in one split."""
    samples, notes = _sample_volumes(settings)
    predefined = named_splits.find_predefined_splits([sample.info.file for sample in samples])
    named_labels = predefined or [0] * len(samples)
    all_subjects, criteria = _find_subjects(samples, named_labels, settings.subject)
    kept = splits.select_leak_free_images(all_subjects, named_labels)
    subjects = [all_subjects[i] for i in kept]
    if predefined:
        labels, split_notes = named_splits.derive_missing_split(np.array(predefined)[kept], subjects, set(predefined))
        notes += split_notes
    else:
        labels = _split_subjects(subjects, criteria)
    subsets = splits.split_by_label(labels)
    scans = [
        samples[i].scan._replace(split=int(label), group=splits.get_test_group(subject))
        for i, label, subject in zip(kept, labels, subjects, strict=True)
    ]
    leaked_count = sum(sample.scan.slice_count for sample in samples) - sum(scan.slice_count for scan in scans)
    summary = DatasetSummary(
        files=dict(Counter(sample.info.file.path.suffix.lower() for sample in samples).most_common()),
        found=sum(sample.scan.slice_count for sample in samples),
        shape=list(scans[0].encoded_size),
        images=[sum(scans[i].slice_count for i in subset) for subset in subsets],
        subjects=[len({subjects[i] for i in subset}) for subset in subsets],
        told_by=criteria,
        is_split_by_name=bool(predefined),
        left_out={"whose subject is also on a later side": leaked_count} if leaked_count else {},
        padded=0,
        padding=[],
        low=0.0,
        peak=1.0,
        coils=max(scan.coil_count for scan in scans),
        notes=notes,
        volumes=list(map(len, subsets)),
    )
    protected = [samples[i] for i in kept if named_labels[i] != splits.TEST]
    return ScanListing(ScanSet(scans), summary, _collect_fingerprints(protected))

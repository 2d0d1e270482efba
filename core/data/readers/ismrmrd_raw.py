"""Assemble the Cartesian acquisitions of a raw ISMRMRD file into k-space, with the readout along the rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from core.data.readers import kspace
from core.data.readers.arrays import HDF5_SUFFIXES
from core.data.readers.axes import SliceReader
from core.data.readers.contents import FileContents, ReadOptions
from core.data.readers.kspace_layout import shift_volume
from core.utils.errors import InputError

IMAGE_COUNTERS = ("repetition", "set", "contrast", "phase", "slice")  # each combination is one image
NON_IMAGING_FLAGS = (
    "NOISE_MEASUREMENT", "NAVIGATION_DATA", "PHASECORR_DATA", "HPFEEDBACK_DATA", "DUMMYSCAN_DATA", "RTFEEDBACK_DATA",
    "SURFACECOILCORRECTIONSCAN_DATA", "PHASE_STABILIZATION_REFERENCE", "PHASE_STABILIZATION",
)  # fmt: skip


def find_group_names(path: Path) -> list[str]:
    """Return the names of the file's groups that hold an ISMRMRD header and acquisitions."""
    if path.suffix.lower() not in HDF5_SUFFIXES:
        return []
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        groups = {name: item for name, item in file.items() if isinstance(item, h5py.Group) and "xml" in item}
        return [name for name, group in groups.items() if isinstance(group.get("data"), h5py.Dataset)]


@contextmanager
def open_ismrmrd(path: Path, group_names: list[str], options: ReadOptions) -> Iterator[FileContents]:
    import h5py
    from ismrmrd.file import Container

    if options.array is None and len(group_names) > 1:
        raise InputError(f'{path} holds {", ".join(group_names)}. End the path with "#{group_names[0]}" to choose')
    with h5py.File(path, "r", locking=False) as file:  # the library's own `File` would need a file lock
        container = Container(file[options.array or group_names[0]])
        header = container.header
        encoding = header.encoding[0]
        if (trajectory := encoding.trajectory.value) != "cartesian":
            raise InputError(f"{path} has a {trajectory} trajectory; data needs Cartesian k-space")
        array = _AcquisitionArray(path, container.acquisitions, encoding)
        volume = kspace.build_volume(SliceReader(array, ["slice", "coil", "kz", "ky", "kx"]))
        patient = header.subjectInformation and header.subjectInformation.patientID
        volume = volume._replace(target_size=_compute_target_size(encoding), patient=patient or None)
        notes = array.notes + ["axes has no effect on ISMRMRD acquisitions"] * bool(options.axes)
        yield kspace.build_contents(path, shift_volume(volume, options.fftshift), notes)


def _compute_target_size(encoding: Any) -> tuple[int, int]:
    """Return the reconstructed field of view in encoded pixels, which removes oversampling."""

    def compute_length(axis: str) -> int:
        spaces = encoding.encodedSpace, encoding.reconSpace
        length, recon_length = (getattr(space.matrixSize, axis) for space in spaces)
        extent, recon_extent = (getattr(space.fieldOfView_mm, axis) for space in spaces)
        return min(length, round(length * recon_extent / extent) if extent and recon_extent else recon_length)

    return compute_length("x"), compute_length("y")


def _has_flag(headers: np.ndarray, name: str) -> np.ndarray:
    import ismrmrd

    return headers["flags"] & np.uint64(1 << (getattr(ismrmrd, f"ACQ_IS_{name}") - 1)) != 0


def _center_indices(indices: np.ndarray, limit: Any, length: int) -> np.ndarray:
    """Shift encoding steps so that the declared center is at `length` // 2, as partial Fourier sampling needs."""
    shifted = indices.astype(int) + (0 if limit is None else length // 2 - limit.center)
    return shifted if shifted.min() >= 0 and shifted.max() < length else indices.astype(int)


class _AcquisitionArray:
    """An array of (images, coils, partitions, readout, phase encoding), whose first axis is read on demand."""

    dtype = np.dtype(np.complex64)

    def __init__(self, path: Path, acquisitions: Any, encoding: Any) -> None:
        headers = acquisitions.data.fields("head")[:]
        is_skipped = np.any([_has_flag(headers, name) for name in NON_IMAGING_FLAGS], axis=0)
        mode = encoding.parallelImaging and encoding.parallelImaging.calibrationMode
        is_embedded = bool(mode and mode.value == "embedded")  # its calibration lines belong to the image's k-space
        is_calibration = _has_flag(headers, "PARALLEL_CALIBRATION") & (not is_embedded)
        is_skipped |= is_calibration & ~_has_flag(headers, "PARALLEL_CALIBRATION_AND_IMAGING")
        is_skipped |= headers["encoding_space_ref"] != 0
        if is_skipped.all():
            raise InputError(f"{path} has no imaging acquisitions, only noise, calibration or navigator data")
        self.acquisitions, self.indices, headers = acquisitions, np.flatnonzero(~is_skipped), headers[~is_skipped]
        if _has_flag(headers, "REVERSE").any():
            raise InputError(f"{path} has reversed readouts, as in EPI, which need a phase correction first")
        size, limits, counters = encoding.encodedSpace.matrixSize, encoding.encodingLimits, headers["idx"]
        self.columns = _center_indices(counters["kspace_encode_step_1"], limits.kspace_encoding_step_1, size.y)
        self.partitions = _center_indices(counters["kspace_encode_step_2"], limits.kspace_encoding_step_2, size.z)
        self.starts = headers["discard_pre"].astype(int)
        self.stops = headers["number_of_samples"].astype(int) - headers["discard_post"]
        self.offsets = size.x // 2 - headers["center_sample"].astype(int)  # from a sample's index to its row
        is_complete = self.stops - self.starts == size.x
        self.offsets[is_complete] = -self.starts[is_complete]
        fits = (self.starts + self.offsets >= 0) & (self.stops + self.offsets <= size.x)
        if not (fits & (self.columns < size.y) & (self.partitions < size.z)).all():
            raise InputError(f"{path} has acquisitions outside its encoded matrix of {size.x}×{size.y}×{size.z}")
        keys = np.stack([counters[name] for name in IMAGE_COUNTERS], axis=1)
        self.image_indices = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
        self.shape = int(self.image_indices.max()) + 1, int(headers["active_channels"][0]), size.z, size.x, size.y
        self.notes = ["noise, calibration and navigator acquisitions are skipped"] * bool(is_skipped.any())
        if len(np.unique([self.image_indices, self.partitions, self.columns], axis=1).T) < len(headers):
            self.notes.append("repeated lines are averaged")
        if varying := [name for name in IMAGE_COUNTERS[:-1] if np.ptp(counters[name])]:
            self.notes.append(f"each {' and '.join(varying)} gives separate images")

    def __getitem__(self, key: tuple[Any, ...]) -> np.ndarray:
        values, counts = np.zeros(self.shape[1:], np.complex64), np.zeros(self.shape[2:], np.float32)
        for i in np.flatnonzero(self.image_indices == key[0]):
            start, stop, offset = self.starts[i], self.stops[i], self.offsets[i]
            line = self.partitions[i], slice(start + offset, stop + offset), self.columns[i]
            values[:, *line] += self.acquisitions[self.indices[i]].data[:, start:stop]
            counts[line] += 1
        return values / np.maximum(counts, 1)

"""Applying a network that was trained under fastMRI's protocol to the k-space files of a scanner or of fastMRI."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ablator.schema.records import Spec
from ablator.storage.workspace import Workspace
from ablator.worker.frozen_inputs import load_scans
from core.data.images import ImageFile
from core.data.masks import read_masks
from core.data.readers.arrays import load_array
from core.data.readers.contents import KSpaceVolume
from core.data.readers.kspace import is_undersampled
from core.data.scan_listing import find_acquired_columns, get_volume
from core.data.scan_masks import MaskSource, ScanMask
from core.data.scans import Scan
from core.evaluation.volume_scores import compute_volume_metrics
from core.measurement.scan_slices import measure_slice, remove_padding
from core.models.scan_network import ScanNetwork
from core.utils.errors import InputError

MAX_KZ_GAP_FRACTION = 0.01  # of the points of a 3-D scan, which can be measured as exactly 0
_NPY_AXES = {2: "ky kx", 3: "coil ky kx", 4: "slice coil ky kx"}


class ReconstructedScan(NamedTuple):
    volume: np.ndarray  # (slices, height, width), in the units of the file
    panels: dict[str, np.ndarray]  # the middle slice at each stage, by title
    psnr_db: dict[str, float]  # by stage; empty for an undersampled scan
    ssim: float | None


@contextmanager
def _open_volume(file: ImageFile, training: Scan) -> Iterator[KSpaceVolume]:
    """Open `file`. Aliasing hides where an image is centered, so an undersampled one is centered as `training` is."""
    if not (is_same_type := file.path.suffix == Path(training.path).suffix):
        file = replace(file, axes=None, slice_axis=None, fftshift=None)
    if file.path.suffix.lower() == ".npy" and not file.axes:
        file = replace(file, axes=_NPY_AXES.get(load_array(file.path).ndim))
    with replace(file, fftshift=(training.fftshift if is_same_type else None) or "none").open_contents() as contents:
        volume = get_volume(file.path, contents)
        if file.path.suffix.lower() == ".npy" or _is_undersampled(volume):
            yield volume
            return
    with file.open_contents() as contents:
        yield get_volume(file.path, contents)


def _is_undersampled(volume: KSpaceVolume) -> bool:
    return is_undersampled(volume.read_sampling(volume.slice_count // 2), volume.mask)


def _select_target_size(volume: KSpaceVolume, training: Sequence[Scan]) -> Sequence[int]:
    """Return the declared size, or else that of the training volume with the same readout and the nearest width."""
    height, width = volume.encoded_size
    similar = [scan for scan in training if scan.encoded_size[0] == height]
    if volume.target_size != volume.encoded_size or not similar:
        return volume.target_size
    nearest = min(similar, key=lambda scan: abs(scan.encoded_size[1] - width))
    is_cropped = nearest.target_size[1] < nearest.encoded_size[1]
    return nearest.target_size[0], min(width, nearest.target_size[1]) if is_cropped else width


def reconstruct_scan(
    workspace: Workspace, spec: Spec, network: ScanNetwork, file: ImageFile, mask_file: Path | None
) -> ReconstructedScan:
    """Reconstruct an undersampled scan as it is. A fully sampled one is masked as a test volume is, and scored."""
    training, name, finals, middle = load_scans(workspace, spec).scans, str(file.path), [], None
    with _open_volume(file, training[0]) as volume:
        shape, size = (volume.coil_count, *volume.encoded_size), _select_target_size(volume, training)
        is_sampled = volume.read_sampling(middle_index := volume.slice_count // 2)
        has_truth = not _is_undersampled(volume)
        if not has_truth and is_sampled.ndim == 3 and (is_sampled != is_sampled.any(0)).mean() > MAX_KZ_GAP_FRACTION:
            raise InputError(f"{name} is undersampled along kz, so its slices cannot be reconstructed separately")
        mask = _select_mask(network, file, volume, is_sampled if has_truth else None, mask_file)
        unit = volume.peak or float(np.abs(volume.read_kspace(middle_index)).max()) or 1.0
        for index in range(volume.slice_count):
            if not np.isfinite(kspace := volume.read_kspace(index)).all():
                raise InputError(f"{name}, slice {index} holds NaN or infinite values")
            is_nonzero = np.asarray(kspace.any(0)) if kspace.any() else np.ones(shape[1:], bool)
            slice_mask = mask or network.build_mask(is_nonzero, shape, name, is_inferred=True)
            measured = measure_slice(torch.tensor(kspace, dtype=torch.complex64), slice_mask, size, unit)
            stages = torch.cat([measured.target[None], measured.zero_filled[None], network.reconstruct_slice(measured)])
            finals.append(stages if has_truth else stages[-1:].clone())
            middle = stages if index == middle_index else middle
    assert middle is not None
    images, titles = torch.stack(finals, dim=1), ["zero-filled", *(f"step {i}" for i in range(1, len(middle) - 1))]
    previews, result = (middle / middle[0 if has_truth else -1].max()).numpy(), (unit * images[-1]).numpy()
    if not has_truth:
        return ReconstructedScan(result, dict(zip(titles, previews[1:], strict=True)), {}, None)
    scores = compute_volume_metrics(images[1:] / images[0].max(), images[0] / images[0].max())
    psnr_db = dict(zip(titles, scores["psnr_db"].tolist(), strict=True))
    titles = ["truth", *(f"{title}: {value:.2f} dB" for title, value in psnr_db.items())]
    return ReconstructedScan(result, dict(zip(titles, previews, strict=True)), psnr_db, float(scores["ssim"][-1]))


def _select_mask(
    network: ScanNetwork, file: ImageFile, volume: KSpaceVolume, acquired: np.ndarray | None, mask_file: Path | None
) -> ScanMask | None:
    """Return the mask for all slices, or None to use their nonzero entries. `acquired` is given for a full scan."""
    shape, name = (volume.coil_count, *volume.encoded_size), str(file.path)
    if mask_file:
        given = ScanMask.from_array(np.fft.fftshift(read_masks(mask_file, "fourier", True)[0]))
        return network.build_mask(given.is_sampled, shape, name, is_inferred=False)
    if acquired is None:
        return None
    (masks := MaskSource(network.settings)).check_volume(name, volume.encoded_size, volume.coil_count)
    return remove_padding(masks.get_volume_mask(shape[2], file.path.name), find_acquired_columns(acquired))

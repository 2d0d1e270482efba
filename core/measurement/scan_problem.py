"""The inverse problem of measured scans, whose slices are read as they are needed and each have their own operator."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

from core.config.settings import Settings
from core.data.patches import Patches
from core.data.scan_listing import list_scans
from core.data.scan_masks import MaskSource, ScanMask
from core.data.scans import Scan, ScanSet, check_unchanged, read_slices
from core.data.splits import TEST, TRAIN, VAL
from core.measurement.noise import Noise
from core.measurement.problem import Pairs, Problem
from core.measurement.scan_slices import MeasuredSlice, build_nominal_operator, measure_slice, remove_padding
from core.utils.cache import Cache
from core.utils.psnr import compute_mse, convert_mse_to_psnr


class ScanSplit:
    """The volumes of one split. Its slices are numbered consecutively."""

    def __init__(self, scans: Sequence[Scan], masks: MaskSource, device: torch.device) -> None:
        self.scans, self.masks, self.device = scans, masks, device
        self.offsets = np.cumsum([0, *(scan.slice_count for scan in scans)])
        self.slice_count = int(self.offsets[-1])

    def _locate_slice(self, index: int) -> tuple[Scan, int]:
        scan_index = int(np.searchsorted(self.offsets, index, "right")) - 1
        return self.scans[scan_index], int(index - self.offsets[scan_index])

    def iter_slices(
        self, indices: Sequence[int], seeds: Sequence[Sequence[int]] | None = None
    ) -> Iterator[tuple[Scan, MeasuredSlice]]:
        """Yield the slices at `indices`, in units of `Scan.scale`. Each mask has its seed, or else is its volume's."""
        for position, kspace in enumerate(read_slices(map(self._locate_slice, indices))):
            scan = self._locate_slice(indices[position])[0]
            mask = remove_padding(self._select_mask(scan, seeds[position] if seeds else None), scan.acquired_columns)
            yield scan, measure_slice(torch.from_numpy(kspace).to(self.device), mask, scan.target_size, scan.scale)

    def _select_mask(self, scan: Scan, seed: Sequence[int] | None) -> ScanMask:
        width = scan.encoded_size[1]
        return self.masks.draw_mask(width, seed) if seed else self.masks.get_volume_mask(width, Path(scan.path).name)

    def iter_volumes(self) -> Iterator[Iterator[MeasuredSlice]]:
        """Yield an iterator over each volume's slices, which must be consumed before the next."""
        for _, pairs in groupby(self.iter_slices(range(self.slice_count)), lambda pair: id(pair[0])):
            yield (measured for _, measured in pairs)

    def sample_slices(self, count: int) -> Iterator[MeasuredSlice]:
        """Yield up to `count` evenly spaced slices of evenly spaced volumes. A volume's only one is its middle."""
        scan_count = min(count, len(self.scans))
        fractions = (np.arange(count // scan_count) + 0.5) / (count // scan_count)
        scan_indices = [i * len(self.scans) // scan_count for i in range(scan_count)]
        indices = {int(self.offsets[i] + f * self.scans[i].slice_count) for i in scan_indices for f in fractions}
        return (measured for _, measured in self.iter_slices(sorted(indices)))


class ScanPairs(Pairs):
    """Slices differ in size, so they are in `split`. `x` and `y` repeat one nominal row, for probing a network."""

    split: ScanSplit


class ScanProblem(Problem):
    """fastMRI's protocol. A training sample is a slice, and a validation or test sample is a volume."""

    def __init__(self, settings: Settings, scans: ScanSet | None = None, device: torch.device | str = "cpu") -> None:
        self._settings, self._cache, self._problem_id = settings.resolved(), Cache(), ""
        self.shape, self.sigma, self.noise, self.device = settings.shape, 0.0, Noise(), torch.device(device)
        self.operator = build_nominal_operator(self._settings).to(self.device)
        self.has_linear_estimate, self.tuned_weights, self.is_streamed, self.chunk_size = False, {}, True, 1
        self._masks = MaskSource(self._settings)
        self._set_scans((scans or list_scans(settings).scan_set).scans)

    def _set_scans(self, scans: Sequence[Scan]) -> None:
        self.scan_set = ScanSet(scans)
        for scan in scans:
            check_unchanged(scan)
        for scan in {(*scan.encoded_size, scan.coil_count > 1): scan for scan in scans}.values():
            self._masks.check_volume(scan.name, scan.encoded_size, scan.coil_count)
        train_count, _, test_count = self.scan_set.count_samples()
        groups = np.array([scan.group for scan in self.scan_set.select_split(TEST)])
        # No validation patch is listed, so there are no points within an epoch: a volume is scored only as a whole.
        self.patches = Patches(np.empty(0), 0, 1, np.arange(train_count), np.arange(0), np.arange(test_count), groups)

    def with_test_scans(self, scans: Sequence[Scan]) -> "ScanProblem":
        """Return this problem with another test split. The baselines share their tuned weights."""
        other = copy.copy(self)
        for name in ("test", "baseline_psnr_db"):
            vars(other).pop(name, None)
        other._set_scans([*(scan for scan in self.scan_set.scans if scan.split != TEST), *scans])
        return other

    def get_split(self, name: str) -> ScanSplit:
        label = {"train": TRAIN, "val": VAL, "test": TEST}[name]
        return ScanSplit(self.scan_set.select_split(label), self._masks, self.device)

    def bind_slice(self, measured: MeasuredSlice) -> Problem:
        """Return a problem with the operator of that slice, for a classical solver."""
        other = copy.copy(self)
        other.operator, other.shape = measured.operator, measured.operator.image_shape
        return other

    def _build_pairs(self, split: str) -> Pairs:
        scan_split = self.get_split(split)
        x = torch.rand(1, self.shape.n, generator=torch.Generator().manual_seed(0)).to(self.device)
        pairs = ScanPairs(*(row.expand(scan_split.slice_count, -1) for row in (x, self.operator(x))))
        pairs.split = scan_split
        return pairs

    @cached_property
    def baseline_psnr_db(self) -> float:
        """The mean PSNR of zero filling."""
        errors = []
        for slices in self.get_split("test").iter_volumes():
            estimate, target = map(torch.cat, zip(*((s.zero_filled, s.target) for s in slices), strict=True))
            errors.append(compute_mse(estimate.flatten(), target.flatten()) / target.max() ** 2)
        return float(convert_mse_to_psnr(torch.stack(errors)).mean())

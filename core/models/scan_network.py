"""An unrolled network for measured scans, in which every slice brings its own operator."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from core.data.scan_masks import MIN_CENTER_SIZE, ScanMask
from core.measurement.scan_slices import MeasuredSlice, measure_slice
from core.models.backends import DEFAULT_OPTIONS, ExecutionOptions
from core.models.unrolled import Unrolled
from core.models.varnet import VarNet
from core.utils.errors import InputError


class ScanNetwork(Unrolled):
    @contextmanager
    def bind_slice(self, measured: MeasuredSlice) -> Iterator[None]:
        """Use the operator of that slice until the context exits."""
        nominal, self.operator = self.operator, measured.operator
        try:
            yield
        finally:
            self.operator = nominal

    def reconstruct_slice(
        self, measured: MeasuredSlice, options: ExecutionOptions = DEFAULT_OPTIONS, steps: slice = slice(None)
    ) -> Tensor:
        """Return the magnitude images (steps, height, width) after `steps`, which compare with `measured.target`."""
        if is_varnet := isinstance(self.algorithm, VarNet):
            self.algorithm.options = options
        with self.bind_slice(measured):
            iterates = self.compute_iterates(measured.y, options=options)[steps, 0]
        if is_varnet:
            return measured.crop_output(iterates.unflatten(1, measured.operator.image_shape)[:, 0])
        return torch.cat([measured.compute_output(x) for x in iterates.split(1)])

    def forward(self, kspace: Tensor, mask: Tensor | None = None, size: Sequence[int] | None = None) -> Tensor:
        """Return magnitudes (slices, height, width) for centered, complex `kspace` (slices, coils, rows, columns).

        `mask` is (columns,) or (rows, columns); by default the nonzero entries are the sampled ones. The images are in
        the units of `kspace`, and are cropped to `size`: by default, that of the run's targets.
        """
        if kspace.ndim != 4 or not kspace.is_complex():
            raise InputError(
                f"expected complex k-space of (slices, coils, rows, columns), not {kspace.dtype} of {(*kspace.shape,)}"
            )
        size, images = list(map(min, size or self.settings.shape[1:], kspace.shape[2:])), []
        for values in kspace:
            is_sampled = (values.ne(0).any(0) if mask is None else mask.ne(0)).cpu().numpy()
            scan_mask = self.build_mask(is_sampled, values.shape, "kspace", is_inferred=mask is None)
            measured = measure_slice(values.cfloat(), scan_mask, size, unit := float(values.abs().max()) or 1.0)
            images.append(unit * self.reconstruct_slice(measured, steps=slice(-1, None)))
        return torch.cat(images)

    def build_mask(self, is_sampled: np.ndarray, shape: Sequence[int], name: str, is_inferred: bool) -> ScanMask:
        """Return the mask for k-space of `shape` (coils, rows, columns). If `is_inferred`, it marks nonzero values."""
        is_sampled = np.atleast_2d(is_sampled)
        if is_sampled.shape not in ((1, shape[2]), (*shape[1:],)):
            raise InputError(f"the mask has shape {is_sampled.shape}, but {name} has shape {(*shape,)}")
        if not is_sampled.any():
            raise InputError(f"{name} has no sampled point")
        rows, columns = (np.asarray(is_sampled.any(axis)) for axis in (1, 0))
        is_dense_in_rows = rows[rows.argmax() : len(rows) - rows[::-1].argmax()].mean() > 0.99
        if is_inferred and is_dense_in_rows and is_sampled[rows][:, columns].mean() > 0.99:
            is_sampled = columns[None]  # the other zeros are a partial echo or measured values, as in the training data
        mask = ScanMask.from_array(is_sampled)
        if (fraction := self.settings.center_fraction) and not mask.center_size[0]:  # calibrate as in training
            width = max(MIN_CENTER_SIZE, round(fraction * shape[2]))
            mask = mask._replace(center_size=(0, min(width, mask.center_size[1])))
        if shape[0] > 1:
            mask.check_center(name)
        return mask

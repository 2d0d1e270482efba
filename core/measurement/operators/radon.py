"""The Radon transform for parallel-beam CT, and filtered backprojection (FBP)."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from core.config.ct_geometry import count_detectors, count_views, get_radon_arguments
from core.config.registry import OPERATORS
from core.measurement.operators.base import Normalized, Operator, apply_linear_map
from core.measurement.operators.projection import OctantProjector
from core.measurement.operators.solvers import LinearMap
from core.utils.shape import Shape, Size

# A view in the k-th 45° sector is a view from 0° to 45° of the image after this flip, and in sectors 1 and 2 a
# transposition.
_FLIPPED_DIMS = ((), (0, 1), (0,), (1,))
_TRANSPOSED_SECTORS = (1, 2)
CPU_BATCH_VALUES, GPU_BATCH_VALUES = 2**17, 2**24
_DEFAULTS, _VERSION = get_radon_arguments({}), OPERATORS["radon"].version


def _apply_in_chunks(rows: Tensor, apply: LinearMap, transposed: LinearMap) -> Tensor:
    """Limit the batch that is copied in eight orientations. An exported program must accept any batch size."""
    if torch.compiler.is_exporting():
        return apply(rows)
    chunk_size = max(1, (CPU_BATCH_VALUES if rows.device.type == "cpu" else GPU_BATCH_VALUES) // rows.shape[1])
    outputs = [apply_linear_map(chunk, apply, transposed) for chunk in rows.split(chunk_size)]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


class _SectorGroup(nn.Module):
    """The views of sectors whose transformed images have one shape, and so share their interpolation weights."""

    rows: Tensor

    def __init__(
        self, shape: Shape, sectors: tuple[int, ...], view_sectors: np.ndarray, angles: np.ndarray, version: int
    ) -> None:
        """`view_sectors` and `angles` describe every view. An angle is relative to its sector, in units of 45°."""
        super().__init__()
        self.sectors, self.view_indices = sectors, np.flatnonzero(np.isin(view_sectors, sectors))
        distinct, angle_indices = np.unique(angles[self.view_indices].round(12), return_inverse=True)
        height, width = shape[:0:-1] if sectors[0] in _TRANSPOSED_SECTORS else shape[1:]
        self.projector = OctantProjector(height, width, count_detectors(shape), distinct * np.pi / 4, version)
        rows = angle_indices * len(sectors) + np.searchsorted(sectors, view_sectors[self.view_indices])
        self.register_buffer("rows", torch.from_numpy(rows), persistent=False)

    def project(self, images: Tensor) -> Tensor:
        """Map (height, width, batch) to (this group's views, detectors, batch)."""
        flipped = ((images.flip(_FLIPPED_DIMS[k]) if k else images, k in _TRANSPOSED_SECTORS) for k in self.sectors)
        stacked = torch.cat([image.transpose(0, 1) if is_transposed else image for image, is_transposed in flipped], 2)
        views = self.projector.project(stacked).unflatten(2, (len(self.sectors), -1))
        return views.transpose(1, 2).flatten(0, 1).index_select(0, self.rows)

    def backproject(self, sinograms: Tensor) -> Tensor:
        count = len(self.sectors)
        views = sinograms.new_zeros(self.projector.angle_count * count, *sinograms.shape[1:])
        views = views.index_copy(0, self.rows, sinograms).unflatten(0, (-1, count)).transpose(1, 2).flatten(2)
        images = []
        for k, image in zip(
            self.sectors, self.projector.backproject(views).unflatten(2, (count, -1)).unbind(2), strict=True
        ):
            image = image.transpose(0, 1) if k in _TRANSPOSED_SECTORS else image
            images.append(image.flip(_FLIPPED_DIMS[k]) if k else image)
        return sum(images[1:], images[0])


class ParallelBeam(Operator):
    """Line integrals in pixel units, view after view. View i is at the angle (i + offset) · 180° / view_count."""

    view_order: Tensor
    inverse_order: Tensor

    def __init__(self, size: Size, view_count: int, offset: float = 0.0, version: int = _VERSION) -> None:
        super().__init__(size)
        self.view_count, self.detector_count = view_count, count_detectors(size)
        positions = 4 * (np.arange(view_count) + offset) / view_count
        sectors = np.minimum(positions.astype(int), 3)
        angles = np.where(sectors % 2, sectors + 1 - positions, positions - sectors)
        is_square = self.image_shape.height == self.image_shape.width
        groups = [(0, 1, 2, 3)] if is_square else [(0, 3), _TRANSPOSED_SECTORS]
        used_groups = (group for group in groups if np.isin(sectors, group).any())
        self._groups = [_SectorGroup(self.image_shape, group, sectors, angles, version) for group in used_groups]
        self.groups = nn.ModuleList(self._groups)
        order = torch.from_numpy(np.concatenate([group.view_indices for group in self._groups]))
        self.register_constants(view_order=order, inverse_order=order.argsort())

    def forward(self, x: Tensor) -> Tensor:
        return _apply_in_chunks(x, self._project, self._backproject)

    def adjoint(self, v: Tensor) -> Tensor:
        return _apply_in_chunks(v, self._backproject, self._project)

    def _project(self, x: Tensor) -> Tensor:
        images = x.T.unflatten(0, self.image_shape[1:])
        sinograms = torch.cat([group.project(images) for group in self._groups]).index_select(0, self.inverse_order)
        return sinograms.flatten(0, 1).T.contiguous()

    def _backproject(self, v: Tensor) -> Tensor:
        sinograms = v.T.unflatten(0, (self.view_count, -1)).index_select(0, self.view_order)
        parts = sinograms.split([len(group.view_indices) for group in self._groups])
        images = [group.backproject(part) for group, part in zip(self._groups, parts, strict=True)]
        return sum(images[1:], images[0]).flatten(0, 1).T.contiguous()


class Radon(Normalized):
    """`ParallelBeam` with ⌈rate · longer side⌉ views, divided by its spectral norm."""

    raw: ParallelBeam
    frequencies: Tensor
    ramp: Tensor

    def __init__(
        self,
        size: Size,
        rate: float,
        offset: float = _DEFAULTS["offset"],
        attenuation: float = _DEFAULTS["attenuation"],
        *,
        version: int = _VERSION,
    ) -> None:
        super().__init__(ParallelBeam(size, count_views(size, rate), offset, version))
        # The optical depth of a ray is this times its normalized measurement.
        self.depth_per_unit = attenuation / max(self.image_shape[1:]) * self.scale
        self.fft_length = 2 ** math.ceil(math.log2(2 * self.raw.detector_count))
        # Sampling the ramp's kernel, not |f|, avoids a bias at zero frequency (Kak and Slaney, 1988, chapter 3).
        lags = np.fft.fftfreq(self.fft_length, 1 / self.fft_length).round()
        kernel = np.where(lags % 2, -1 / (np.pi * np.maximum(abs(lags), 1)) ** 2, (lags == 0) / 4)
        ramp = np.fft.rfft(kernel).real * np.pi / self.raw.view_count * self.scale**2
        self.register_constants(
            ramp=torch.tensor(ramp, dtype=torch.float32),  # Aᵀ after this filter inverts A, given enough views
            frequencies=torch.linspace(0, 1, len(ramp)),  # as fractions of the Nyquist frequency
        )

    def filter_views(self, y: Tensor, response: Tensor) -> Tensor:
        """Filter each view in `y`, of any number of channels, by `response`, which is sampled at `frequencies`."""
        spectra = torch.fft.rfft(y.unflatten(1, (-1, self.raw.detector_count)), self.fft_length)
        return torch.fft.irfft(spectra * response, self.fft_length)[..., : self.raw.detector_count].flatten(1)


def find_radon(operator: Operator) -> Radon:
    """Return `operator`, or the `Radon` that it applies to each channel."""
    return next(module for module in operator.modules() if isinstance(module, Radon))


def reconstruct_fbp(operator: Operator, y: Tensor, cutoff: float = 1.0) -> Tensor:
    """Return the FBP with a Hann window that reaches 0 at `cutoff` times the Nyquist frequency."""
    radon = find_radon(operator)
    window = (math.pi / 2 * (radon.frequencies / cutoff).clamp(max=1)).cos().square()
    return operator.adjoint(radon.filter_views(y, radon.ramp * window))

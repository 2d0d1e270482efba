"""Matrix-free parallel-beam projection at angles φ from 0° to 45°, and its transpose.

It is distance-driven (De Man and Basu, 2004). The pixel in column u and row v, both counted from the center, covers an
interval of width cos φ around u·cos φ − v·sin φ, and each detector receives the fraction that it overlaps. A row's
intervals tile the detectors, so a constant image has no ripple at any angle, and neither has a constant view's
backprojection. Both directions compute these weights chunk by chunk and only gather, with `embedding_bag`, so
they are deterministic and never wait for the device. Tensors have the batch last, which all weights are shared by.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

CPU_CHUNK_SIZE, GPU_CHUNK_SIZE = 2**17, 2**24  # the weights that exist at once. On a CPU they fit in its cache
PADDING = 3  # zero columns at each side of an image, for rays that miss a row


def _build_centered_grid(count: int) -> np.ndarray:
    return np.arange(count) - (count - 1) / 2


def _get_chunk_length(tensor: Tensor, weights_per_item: int) -> int:
    return max(1, (CPU_CHUNK_SIZE if tensor.device.type == "cpu" else GPU_CHUNK_SIZE) // weights_per_item)


def _sum_rows(table: Tensor, indices: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return Σⱼ weights[i, j] · table[indices[i, j]] for each i."""
    return functional.embedding_bag(indices, table, mode="sum", per_sample_weights=weights)


class OctantProjector(nn.Module):
    """Rotating an image by 180° reverses its views, so each direction computes weights for half of its output."""

    def __init__(self, height: int, width: int, detector_count: int, angles: np.ndarray, version: int) -> None:
        """Version 1, which stored runs were trained with, gives every interval the width 1."""
        super().__init__()
        self.height, self.width, self.detector_count, self.angle_count = height, width, detector_count, len(angles)
        cos, sin = np.cos(angles), np.sin(angles)
        rows, columns, detectors = map(_build_centered_grid, (height, width, detector_count))
        widths = cos if version > 1 else np.ones_like(cos)
        constants = {
            # At a distance of d detectors, a pixel's weight is peak − slope · |d|, clamped to [0, 1].
            "peaks": (1 + widths) / (2 * widths),
            "column_slopes": cos / widths,  # for d in columns
            # The upper detector's weight, as a line in the position past the lower one. One value per column and angle.
            "slopes": np.tile(1 / widths, width),
            "intercepts": np.tile((widths - 1) / (2 * widths), width),
            # The column at which a ray crosses a row is the sum of these two, of shape (angles, detectors, rows).
            "ray_columns": (detectors[: -(-detector_count // 2)] / cos[:, None])[:, :, None],
            "ray_shifts": (np.tan(angles)[:, None] * rows + (width - 1) / 2)[:, None],
            "row_starts": np.arange(height) * (width + 2 * PADDING) + PADDING - 1,
            # The detector position of a pixel is the sum of these two, of shape (rows, columns, angles).
            "pixel_positions": columns[:, None] * cos,
            "pixel_shifts": ((detector_count - 1) / 2 - rows[: -(-height // 2), None] * sin)[:, None],
            "view_starts": np.arange(len(angles)) * detector_count,
        }
        for name, array in constants.items():
            dtype = torch.int32 if array.dtype.kind == "i" else torch.float32
            self.register_buffer(name, torch.tensor(array, dtype=dtype), persistent=False)

    def project(self, images: Tensor) -> Tensor:
        """Map (height, width, batch) to (angles, detectors, batch)."""
        pair = torch.cat([images, images.flip(0, 1)], 2)
        table = functional.pad(pair, (0, 0, PADDING, PADDING)).flatten(0, 1)
        length = _get_chunk_length(images, self.detector_count * self.height // 2)
        names = "ray_columns", "ray_shifts", "peaks", "column_slopes"
        chunks = (self.get_buffer(name).split(length) for name in names)
        halves = torch.cat([self._sum_rays(table, *chunk) for chunk in zip(*chunks, strict=True)])
        halves = halves.view(self.angle_count, -1, 2, images.shape[2])
        return torch.cat([halves[:, :, 0], halves[:, : self.detector_count // 2, 1].flip(1)], 1)

    def _sum_rays(
        self, table: Tensor, ray_columns: Tensor, ray_shifts: Tensor, peaks: Tensor, slopes: Tensor
    ) -> Tensor:
        """In each row, a ray reaches the pixels within √2 columns at most: the nearest and its two neighbors."""
        columns, peaks, slopes = ray_columns.to(table.dtype) + ray_shifts, peaks[:, None, None], slopes[:, None, None]
        nearest = columns.round()
        distances = columns.sub_(nearest).mul_(slopes)  # signed
        indices = nearest.clamp_(1 - PADDING, self.width + PADDING - 2).int().add_(self.get_buffer("row_starts"))
        indices, overlap = indices.flatten(0, 1), peaks - slopes
        left = _sum_rows(table, indices, (overlap - distances).relu_().flatten(0, 1))
        right = _sum_rows(table[2:], indices, (overlap + distances).relu_().flatten(0, 1))
        return left + right + _sum_rows(table[1:], indices, (peaks - distances.abs_()).clamp_(max=1).flatten(0, 1))

    def backproject(self, sinograms: Tensor) -> Tensor:
        """Map (angles, detectors, batch) to (height, width, batch)."""
        table = torch.cat([sinograms, sinograms.flip(1)], 2).flatten(0, 1)
        differences, chunks = table[1:] - table[:-1], []
        names = "pixel_positions", "slopes", "intercepts"
        pixel_positions, slopes, intercepts = (self.get_buffer(name).to(table.dtype) for name in names)
        view_starts = self.get_buffer("view_starts")
        for shifts in self.get_buffer("pixel_shifts").split(_get_chunk_length(table, self.width * self.angle_count)):
            positions = (pixel_positions + shifts).flatten(0, 1)  # strictly between the first and the last detector
            indices = positions.int().add_(view_starts)
            upper_weights = intercepts.addcmul(positions.frac_().view(-1, len(slopes)), slopes).clamp_(0, 1)
            chunks.append(_sum_rows(table, indices) + _sum_rows(differences, indices, upper_weights.view_as(indices)))
        halves = torch.cat(chunks).view(-1, self.width, 2, sinograms.shape[2])
        return torch.cat([halves[:, :, 0], halves[: self.height // 2, :, 1].flip(0, 1)])

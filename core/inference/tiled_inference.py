"""Block-based compressed sensing of whole images: zero-pad, measure each block, reconstruct, crop and clip.

Reconstruction runs one window of blocks at a time, so activation memory does not grow with the image size.
"""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.evaluation import metrics
from core.measurement.noise import Noise
from core.measurement.operators import Operator
from core.measurement.stage import MeasurementStage
from core.utils.blocks import BlockGrid, merge_blocks, split_blocks
from core.utils.hardware import disable_tf32
from core.utils.psnr import to_magnitude
from core.utils.shape import COMPLEX, Shape

INDEPENDENT_WINDOW_SIZE = 256  # in pixels, when each block is reconstructed independently
JOINT_WINDOW_SIZE = 640  # when blocks are reconstructed jointly
JOINT_MARGIN = 96  # context around a joint window, which is cropped


class ReferenceImage(NamedTuple):
    """`pixels` is (channels, height, width) in the file's units. `low` maps to 0 and `peak` to 1."""

    pixels: np.ndarray
    low: float
    peak: float

    def to_unit_range(self, rows: slice = slice(None), columns: slice = slice(None)) -> Tensor:
        return torch.from_numpy((self.pixels[:, rows, columns].astype(np.float32) - self.low) / (self.peak - self.low))

    @property
    def is_in_range(self) -> bool:
        """Whether the image is real and within [low, peak]. Only then are estimates clipped to [0, 1]."""
        return len(self.pixels) != COMPLEX and self.low <= self.pixels.min() and self.pixels.max() <= self.peak


def fit_to_image(operator: Operator, shape: tuple[int, ...], device: torch.device) -> Operator:
    """Return a blur or a downsampling that measures an image of `shape` as one block. Other operators are unchanged."""
    resized = None if shape == operator.image_shape else operator.resize(Shape(*shape))
    return resized.to(device) if resized else operator


@disable_tf32()
@torch.no_grad()
def measure_blocks(
    image: ReferenceImage, operator: Operator, noise: Noise, device: torch.device, side_info: Tensor | None = None
) -> Tensor:
    """Return y of shape (block rows, block columns, m). The pixels seed the noise, so it is the same in every test."""
    block, (_, height, width) = operator.image_shape, image.pixels.shape
    seed, column_count = zlib.crc32(np.ascontiguousarray(image.pixels).data) + 1, -(-width // block.width)
    bands, stage = [], MeasurementStage(operator, noise.for_operator(operator))
    for row, top in enumerate(range(0, height, block.height)):
        band = image.to_unit_range(slice(top, top + block.height))
        band = torch.nn.functional.pad(band, (0, -width % block.width, 0, block.height - band.shape[1]))
        indices = (seed << 24) + row * column_count + np.arange(column_count)
        bands.append(stage.measure(split_blocks(band, block).to(device), indices, side_info))
    return torch.stack(bands)


class Window(NamedTuple):
    rows: slice
    columns: slice
    pixels: Tensor  # (stages, channels, height, width)


def iterate_windows(
    method: Callable[[Tensor, BlockGrid], Tensor], y: Tensor, block: Shape, extent: tuple[int, ...], is_joint: bool
) -> Iterator[Window]:
    """Reconstruct an image of `extent` (height, width) by windows. `method` returns ([stages,] blocks, n)."""

    def iterate_spans(axis: int) -> Iterator[tuple[slice, slice, slice]]:
        """Yield each window's blocks, the crop that removes its margin, and its pixel range in the image."""
        size, count = block[1 + axis], y.shape[axis]
        step = max(1, (JOINT_WINDOW_SIZE if is_joint else INDEPENDENT_WINDOW_SIZE) // size)
        margin = max(2, -(-JOINT_MARGIN // size)) if is_joint else 0
        step = count if count <= step + 2 * margin else step
        for first in range(0, count, step):
            start, top, bottom = max(0, first - margin), first * size, min((first + step) * size, extent[axis])
            crop = slice(top - start * size, bottom - start * size)
            yield slice(start, first + step + margin), crop, slice(top, bottom)

    for block_rows, row_crop, rows in iterate_spans(0):
        for block_columns, column_crop, columns in iterate_spans(1):
            block_grid = (window_y := y[block_rows, block_columns]).shape[0], window_y.shape[1]
            with torch.no_grad():
                images = merge_blocks(method(window_y.flatten(0, 1), block_grid), block_grid, block)
            yield Window(rows, columns, images[:, :, row_crop, column_crop].cpu())


def reconstruct_image(
    method: Callable[[Tensor, BlockGrid], Tensor],
    y: Tensor,
    block: Shape,
    truth: ReferenceImage,
    is_joint: bool,
    on_window: Callable[[Window], None] = lambda window: None,
) -> tuple[Tensor, Tensor]:
    """Return the last stage's image (channels, height, width) and the MSE of every stage."""
    image, errors, is_clipped = torch.empty(truth.pixels.shape), torch.zeros((), dtype=torch.float64), truth.is_in_range
    for window in iterate_windows(method, y, block, truth.pixels.shape[1:], is_joint):
        rows, columns, pixels = window
        image[:, rows, columns] = (pixels.clamp_(0, 1) if is_clipped else pixels)[-1]
        expected = to_magnitude(truth.to_unit_range(rows, columns).flatten(), block)
        errors = errors + (to_magnitude(pixels.flatten(-3), block) - expected).double().square().sum(1)
        on_window(window)
    return image, errors / (image.numel() // (2 if block.channels == COMPLEX else 1))


def compute_tiled_ssim(image: Tensor, truth: ReferenceImage) -> float:
    """Return the SSIM of the whole image, computed over overlapping bands of rows to bound memory."""
    _, height, width = image.shape
    overlap, step = metrics.SSIM_WINDOW - 1, max(1, INDEPENDENT_WINDOW_SIZE**2 // width)
    total = 0.0
    for top in range(0, max(1, height - overlap), step):
        bands = image[:, top : top + step + overlap], truth.to_unit_range(slice(top, top + step + overlap))
        shape = Shape(*bands[0].shape)
        estimate, expected = (to_magnitude(band.flatten(), shape) for band in bands)
        total += max(1, shape.height - overlap) * float(metrics.compute_ssim(estimate, expected, shape))
    return total / max(1, height - overlap)


def to_display_array(images: Tensor) -> np.ndarray:
    """Convert (..., channels, height, width) to (..., height, width[, 3]). A complex image gives its magnitude."""
    images = images.cpu().movedim(-3, -1)
    return (images.norm(dim=-1) if images.shape[-1] == COMPLEX else images.squeeze(-1)).numpy()

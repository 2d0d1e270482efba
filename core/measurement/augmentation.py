"""Random flips, rotations and crops of training images, as one gather on the device."""

import torch
from torch import Tensor

MAX_SHIFT_FRACTION = 0.5  # of a block's height or width, in either direction: every block alignment is then reached


def augment_images(images: Tensor, max_shifts: tuple[int, int] = (0, 0)) -> Tensor:
    """Flip, rotate and crop each image of (batch, channels, height, width). Only square images turn by 90°.

    The crop is offset by up to `max_shifts` (rows, columns), and the image is mirrored where the crop extends past it.
    """
    batch_size, channels, height, width = images.shape
    rows, columns = (
        _draw_positions(batch_size, size, max_shift, images.device)
        for size, max_shift in zip((height, width), max_shifts, strict=True)
    )
    positions = rows[:, :, None] * width + columns[:, None]
    if height == width:
        positions = torch.where(torch.rand(batch_size, 1, 1, device=images.device) < 0.5, positions.mT, positions)
    return images.flatten(2).gather(2, positions.flatten(1)[:, None].expand(-1, channels, -1)).view(images.shape)


def _draw_positions(batch_size: int, size: int, max_shift: int, device: torch.device) -> Tensor:
    """Return the source index of each pixel along one axis, of shape (batch, size)."""
    last = size - 1
    shifts = torch.randint(-max_shift, max_shift + 1, (batch_size, 1), device=device)
    positions = last - (last - (torch.arange(size, device=device) + shifts).abs()).abs()
    return torch.where(torch.rand(batch_size, 1, device=device) < 0.5, last - positions, positions)

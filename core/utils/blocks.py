"""Convert between images and their flattened, non-overlapping blocks. The operator measures each block separately."""

from torch import Tensor

from core.utils.shape import Shape

BlockGrid = tuple[int, int]  # (rows, columns) of blocks in an image
SINGLE_BLOCK = (1, 1)


def merge_blocks(rows: Tensor, block_grid: BlockGrid, block: Shape) -> Tensor:
    """Convert (images · blocks, n), with blocks in row-major order, to (images, channels, height, width)."""
    if block_grid != SINGLE_BLOCK:
        rows = rows.reshape(-1, *block_grid, *block).permute(0, 3, 1, 4, 2, 5)
    return rows.reshape(-1, block.channels, block_grid[0] * block.height, block_grid[1] * block.width)


def split_blocks(images: Tensor, block: Shape) -> Tensor:
    """Invert `merge_blocks`."""
    rows, columns = images.shape[-2] // block.height, images.shape[-1] // block.width
    if (rows, columns) != SINGLE_BLOCK:
        images = images.reshape(-1, block.channels, rows, block.height, columns, block.width).permute(0, 2, 4, 1, 3, 5)
    return images.reshape(-1, block.n)

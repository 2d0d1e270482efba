import torch
from hypothesis import given
from hypothesis import strategies as st

from core.utils.blocks import merge_blocks, split_blocks
from core.utils.shape import Shape


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3))
def test_blocks_are_split_and_merged_in_row_major_order(channels, row_count, column_count):
    block_shape, image = Shape(channels, 4, 5), torch.rand(2, channels, 4 * row_count, 5 * column_count)
    blocks = split_blocks(image, block_shape)
    assert torch.equal(blocks[column_count - 1].view(block_shape), image[0, :, :4, -5:])
    assert torch.equal(merge_blocks(blocks, (row_count, column_count), block_shape), image)

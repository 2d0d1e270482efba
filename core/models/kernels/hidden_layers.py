"""The 3×3 convolutions from C to C channels of a DnCNN, with bias and ReLU fused in.

Feature maps are stacked as (slots, batch, height, width, C), and out-of-bounds loads give the zero padding. A tile is
one image row of a few pixels from each of a few images. A program computes ROW_COUNT vertically adjacent tiles, so that
each loaded tile serves up to three kernel rows, which cuts the traffic from the L2 cache. Weights are
(layers · C, 9 · C), which is a channels-last `Conv2d.weight` in memory.

LAYOUT is (height, width, images in a tile, columns in a tile, C, has_tma). Where the GPU has a tensor memory
accelerator (Hopper and later), maps and weights are tensor descriptors, and otherwise pointers.
"""

import triton
import triton.language as tl


@triton.jit
def _locate_tile(index: tl.tensor, LAYOUT: tl.constexpr, ROW_COUNT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the first image, row and column of the group of tiles with that index."""
    x_count: tl.constexpr = (LAYOUT[1] + LAYOUT[3] - 1) // LAYOUT[3]
    y_count: tl.constexpr = (LAYOUT[0] + ROW_COUNT - 1) // ROW_COUNT
    return index // (x_count * y_count) * LAYOUT[2], index // x_count % y_count * ROW_COUNT, index % x_count * LAYOUT[3]


@triton.jit
def _locate_pixels(
    slot: tl.tensor, image: tl.tensor, row: tl.tensor, column: tl.tensor, batch_size: tl.tensor, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the flat index of each pixel of a tile, and whether it is in bounds."""
    pixels = tl.arange(0, LAYOUT[2] * LAYOUT[3])
    images, rows, columns = image + pixels // LAYOUT[3], row + 0 * pixels, column + pixels % LAYOUT[3]
    is_inside = (images < batch_size) & (rows >= 0) & (rows < LAYOUT[0]) & (columns >= 0) & (columns < LAYOUT[1])
    return ((slot * batch_size + images) * LAYOUT[0] + rows) * LAYOUT[1] + columns, is_inside


@triton.jit
def _load_tiles(
    maps: tl.tensor, slot: tl.tensor, image: tl.tensor, row: tl.tensor, column: tl.tensor, batch_size: tl.tensor,
    LAYOUT: tl.constexpr, COUNT: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return COUNT vertically adjacent tiles, each of shape (pixels, C)."""
    tiles = ()
    for offset in tl.static_range(COUNT):
        if LAYOUT[5]:
            tile = maps.load([slot, image, row + offset, column, 0]).reshape(LAYOUT[2] * LAYOUT[3], LAYOUT[4])
        else:
            pixels, is_inside = _locate_pixels(slot, image, row + offset, column, batch_size, LAYOUT)
            tile = tl.load(maps + pixels[:, None] * LAYOUT[4] + tl.arange(0, LAYOUT[4]), is_inside[:, None], 0.0)
        tiles += (tile,)
    return tiles


@triton.jit
def _store_tile(
    tile: tl.tensor, maps: tl.tensor, slot: tl.tensor, image: tl.tensor, row: tl.tensor, column: tl.tensor,
    batch_size: tl.tensor, LAYOUT: tl.constexpr,
) -> None:  # fmt: skip
    if LAYOUT[5]:
        maps.store([slot, image, row, column, 0], tile.reshape(maps.block_shape))
    else:
        pixels, is_inside = _locate_pixels(slot, image, row, column, batch_size, LAYOUT)
        tl.store(maps + pixels[:, None] * LAYOUT[4] + tl.arange(0, LAYOUT[4]), tile, is_inside[:, None])


@triton.jit
def _load_tap(weights: tl.tensor, first_row: tl.tensor, tap: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Return one tap's matrix, of shape (output channels, input channels)."""
    if LAYOUT[5]:
        matrix = weights.load([first_row, tap * LAYOUT[4]])
    else:
        channels = tl.arange(0, LAYOUT[4])
        matrix = tl.load(weights + ((first_row + channels[:, None]) * 9 + tap) * LAYOUT[4] + channels)
    return matrix


@triton.jit(do_not_specialize=["layer", "layer_count", "source_slot", "target_slot", "batch_size"])
def convolve_kernel(
    maps: tl.tensor, weights: tl.tensor, biases: tl.tensor, masks: tl.tensor, layer: tl.tensor, layer_count: tl.tensor,
    source_slot: tl.tensor, target_slot: tl.tensor, batch_size: tl.tensor, LAYOUT: tl.constexpr,
    ROW_COUNT: tl.constexpr, IS_BACKWARD: tl.constexpr, IS_SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    """Compute ReLU(conv(source) + bias) or, if IS_BACKWARD, the gradient at the previous layer's pre-activation.

    `masks` has one int64 for each slot and pixel, whose bit c says whether channel c is positive. If IS_SPLIT, a value
    is the sum of a high part and a low part in the next slot, and the weights' low parts follow their high parts.
    """
    CHANNELS: tl.constexpr = LAYOUT[4]
    image, row, column = _locate_tile(tl.program_id(0), LAYOUT, ROW_COUNT)
    channels = tl.arange(0, CHANNELS)
    bits = (tl.full((CHANNELS,), 1, tl.int64) << channels)[None, :]

    totals, words = (), ()
    for offset in tl.static_range(ROW_COUNT):
        totals += (tl.zeros((LAYOUT[2] * LAYOUT[3], CHANNELS), tl.float32),)
        if IS_BACKWARD:  # loaded early, so that the products hide the latency
            pixels, is_inside = _locate_pixels(target_slot, image, row + offset, column, batch_size, LAYOUT)
            words += (tl.load(masks + pixels, is_inside, 0),)
    if not IS_BACKWARD:
        bias = tl.load(biases + layer * CHANNELS + channels)[None, :]

    for index in range(9 if IS_SPLIT else 3):
        kernel_column, slot, weight_row = index % 3, source_slot, layer * CHANNELS
        if IS_SPLIT:  # low × high, high × low, then high × high
            slot += tl.where(index // 3 == 0, 1, 0)
            weight_row += tl.where(index // 3 == 1, layer_count * CHANNELS, 0)
        taps = ()
        for kernel_row in tl.static_range(3):
            if IS_BACKWARD:
                taps += (_load_tap(weights, weight_row, 8 - 3 * kernel_row - kernel_column, LAYOUT),)
            else:
                taps += (_load_tap(weights, weight_row, 3 * kernel_row + kernel_column, LAYOUT).T,)
        tiles = _load_tiles(maps, slot, image, row - 1, column + kernel_column - 1, batch_size, LAYOUT, ROW_COUNT + 2)
        updated = ()
        for offset in tl.static_range(ROW_COUNT):
            total = totals[offset]
            for kernel_row in tl.static_range(3):
                total = tl.dot(tiles[offset + kernel_row], taps[kernel_row], total)
            updated += (total,)
        totals = updated

    dtype: tl.constexpr = maps.dtype if LAYOUT[5] else maps.dtype.element_ty
    for offset in tl.static_range(ROW_COUNT):
        if IS_BACKWARD:
            total = tl.where(words[offset][:, None] & bits != 0, totals[offset], 0.0)
        else:
            total = tl.maximum(totals[offset] + bias, 0.0, tl.PropagateNan.ALL)
            if masks is not None:
                pixels, is_inside = _locate_pixels(target_slot, image, row + offset, column, batch_size, LAYOUT)
                tl.store(masks + pixels, tl.sum(tl.where(total > 0, bits, 0), 1), is_inside)
        high = total.to(dtype)
        _store_tile(high, maps, target_slot, image, row + offset, column, batch_size, LAYOUT)
        if IS_SPLIT:
            low = (total - high.to(tl.float32)).to(dtype)
            _store_tile(low, maps, target_slot + 1, image, row + offset, column, batch_size, LAYOUT)


@triton.jit(do_not_specialize=["group_count", "batch_size"])
def weight_gradient_kernel(
    activations: tl.tensor, gradients: tl.tensor, partial_sums: tl.tensor, group_count: tl.tensor,
    batch_size: tl.tensor, LAYOUT: tl.constexpr, ROW_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Accumulate one kernel column of one layer's weight gradient over one split of the groups of tiles.

    A row of `partial_sums` holds one split's weight gradients of all layers, then their bias gradients. The caller adds
    the rows, which unlike atomic additions is deterministic.
    """
    CHANNELS: tl.constexpr = LAYOUT[4]
    dtype: tl.constexpr = gradients.dtype if LAYOUT[5] else gradients.dtype.element_ty
    kernel_column, split, layer = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    top = tl.zeros((CHANNELS, CHANNELS), tl.float32)
    middle = tl.zeros((CHANNELS, CHANNELS), tl.float32)
    bottom = tl.zeros((CHANNELS, CHANNELS), tl.float32)
    bias_sum = tl.zeros((CHANNELS, 16), tl.float32)
    ones = tl.full((LAYOUT[2] * LAYOUT[3], 16), 1.0, tl.float32).to(dtype)
    for index in range(split, group_count, tl.num_programs(1)):
        image, row, column = _locate_tile(index, LAYOUT, ROW_COUNT)
        outputs = _load_tiles(gradients, layer + 1, image, row, column, batch_size, LAYOUT, ROW_COUNT)
        shifted_column = column + kernel_column - 1
        inputs = _load_tiles(activations, layer, image, row - 1, shifted_column, batch_size, LAYOUT, ROW_COUNT + 2)
        for offset in tl.static_range(ROW_COUNT):
            top = tl.dot(outputs[offset].T, inputs[offset], top)
            middle = tl.dot(outputs[offset].T, inputs[offset + 1], middle)
            bottom = tl.dot(outputs[offset].T, inputs[offset + 2], bottom)
            bias_sum = tl.dot(outputs[offset].T, ones, bias_sum)
    channels, output_count = tl.arange(0, CHANNELS), tl.num_programs(2) * CHANNELS
    partial_sums += split * output_count * (9 * CHANNELS + 1)
    target = partial_sums + ((layer * CHANNELS + channels[:, None]) * 9 + kernel_column) * CHANNELS + channels[None, :]
    tl.store(target, top)
    tl.store(target + 3 * CHANNELS, middle)
    tl.store(target + 6 * CHANNELS, bottom)
    if kernel_column == 0:
        tl.store(partial_sums + (output_count * 9 + layer) * CHANNELS + channels, tl.sum(bias_sum, 1) / 16)

"""A DnCNN's first convolution, from 1 to C channels, and its last, from C to 1, as products with 9 of 16 taps.

Images are fp32 and flat; feature maps are (pixels, C). `weights` holds the first layer's weight as (C, 9), its bias,
and the last layer's weight as (9, C). `masks` and IS_SPLIT are as in `hidden_layers`.
"""

import triton
import triton.language as tl


@triton.jit
def _find_neighbors(
    pixels: tl.tensor, taps: tl.tensor, pixel_count: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    SIGN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the flat index of each pixel's neighbor under each tap, and whether it lies in the same image."""
    row_shift, column_shift = SIGN * (taps // 3 - 1), SIGN * (taps % 3 - 1)
    rows, columns = pixels // WIDTH % HEIGHT + row_shift, pixels % WIDTH + column_shift
    is_inside = (rows >= 0) & (rows < HEIGHT) & (columns >= 0) & (columns < WIDTH)
    neighbors = pixels + row_shift * WIDTH + column_shift
    return neighbors, is_inside & (pixels < pixel_count) & (tl.zeros_like(pixels) + taps < 9)


@triton.jit
def _locate_weights(taps: tl.tensor, channels: tl.tensor, CHANNELS: tl.constexpr, IS_LAST: tl.constexpr) -> tl.tensor:
    return 10 * CHANNELS + taps * CHANNELS + channels if IS_LAST else channels * 9 + taps


@triton.jit(do_not_specialize=["pixel_count"])
def expand_kernel(
    image: tl.tensor, weights: tl.tensor, maps: tl.tensor, masks: tl.tensor, pixel_count: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, IS_BACKWARD: tl.constexpr,
    IS_SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the first layer's output or, if IS_BACKWARD, the gradient at the last ReLU's input."""
    pixels, taps, channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 16), tl.arange(0, CHANNELS)
    is_pixel, bits = pixels < pixel_count, (tl.full((CHANNELS,), 1, tl.int64) << channels)[None, :]
    offsets = _locate_weights(taps[:, None], channels[None, :], CHANNELS, IS_BACKWARD)
    matrix = tl.load(weights + offsets, taps[:, None] < 9, 0.0)
    sign: tl.constexpr = -1 if IS_BACKWARD else 1
    neighbors, is_inside = _find_neighbors(pixels[:, None], taps[None, :], pixel_count, HEIGHT, WIDTH, sign)
    precision: tl.constexpr = "tf32x3" if IS_SPLIT else "tf32"
    total = tl.dot(tl.load(image + neighbors, is_inside, 0.0), matrix, input_precision=precision)
    if IS_BACKWARD:
        total = tl.where(tl.load(masks + pixels, is_pixel, 0)[:, None] & bits != 0, total, 0.0)
    else:
        total = tl.maximum(total + tl.load(weights + 9 * CHANNELS + channels)[None, :], 0.0, tl.PropagateNan.ALL)
        if masks is not None:
            tl.store(masks + pixels, tl.sum(tl.where(total > 0, bits, 0), 1), is_pixel)
    target, high = maps + pixels[:, None] * CHANNELS + channels[None, :], total.to(maps.dtype.element_ty)
    tl.store(target, high, is_pixel[:, None])
    if IS_SPLIT:
        tl.store(target + pixel_count * CHANNELS, total - high.to(tl.float32), is_pixel[:, None])


@triton.jit(do_not_specialize=["pixel_count"])
def project_kernel(
    maps: tl.tensor, weights: tl.tensor, tap_images: tl.tensor, pixel_count: tl.tensor, CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr, IS_BACKWARD: tl.constexpr, IS_SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    """Reduce the channels to one image for each tap of the last layer or, if IS_BACKWARD, of the first."""
    pixels, taps, channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 16), tl.arange(0, CHANNELS)
    is_pixel = (pixels < pixel_count)[:, None]
    offsets = _locate_weights(taps[None, :], channels[:, None], CHANNELS, not IS_BACKWARD)
    matrix = tl.load(weights + offsets, taps[None, :] < 9, 0.0)
    source = maps + pixels[:, None] * CHANNELS + channels[None, :]
    features = tl.load(source, is_pixel, 0.0)
    # The weights get a low part too: the output is added to an fp32 iterate.
    high = matrix.to(features.dtype)
    total = tl.dot(features, (matrix - high.to(tl.float32)).to(features.dtype))
    if IS_SPLIT:
        total = tl.dot(tl.load(source + pixel_count * CHANNELS, is_pixel, 0.0), high, total)
    total = tl.dot(features, high, total)
    tl.store(tap_images + taps[None, :] * pixel_count + pixels[:, None], total, is_pixel & (taps[None, :] < 9))


@triton.jit(do_not_specialize=["pixel_count"])
def sum_taps_kernel(
    tap_images: tl.tensor, image: tl.tensor, pixel_count: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, IS_BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Add the nine shifted images of `project_kernel`."""
    pixels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(9):
        neighbors, is_inside = _find_neighbors(pixels, tap, pixel_count, HEIGHT, WIDTH, -1 if IS_BACKWARD else 1)
        total += tl.load(tap_images + tap * pixel_count + neighbors, is_inside, 0.0)
    tl.store(image + pixels, total, pixels < pixel_count)


@triton.jit
def _accumulate_gradient(
    image: tl.tensor, maps: tl.tensor, partial_sums: tl.tensor, pixel_count: tl.tensor, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, IS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    taps, channels = tl.arange(0, 16)[None, :], tl.arange(0, CHANNELS)
    total = tl.zeros((CHANNELS, 16), tl.float32)
    for start in range(tl.program_id(0) * BLOCK, pixel_count, tl.num_programs(0) * BLOCK):
        pixels = start + tl.arange(0, BLOCK)[:, None]
        neighbors, is_inside = _find_neighbors(pixels, taps, pixel_count, HEIGHT, WIDTH, -1 if IS_LAST else 1)
        columns = tl.where(taps == 9, 1.0, tl.load(image + neighbors, is_inside, 0.0))  # tap 9 sums the bias gradient
        features = tl.load(maps + pixels * CHANNELS + channels[None, :], pixels < pixel_count, 0.0)
        total = tl.dot(features.T, columns.to(features.dtype), total)
    offsets = _locate_weights(taps, channels[:, None], CHANNELS, IS_LAST)
    offsets = tl.where(taps == 9, 9 * CHANNELS + channels[:, None], offsets)
    tl.store(partial_sums + tl.program_id(0) * 19 * CHANNELS + offsets, total, taps < (9 if IS_LAST else 10))


@triton.jit(do_not_specialize=["pixel_count"])
def weight_gradient_kernel(
    image: tl.tensor, first_gradients: tl.tensor, output_gradient: tl.tensor, last_activations: tl.tensor,
    partial_sums: tl.tensor, pixel_count: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradient of `weights` over one split of the pixels to that row of `partial_sums`."""
    if tl.program_id(1) == 0:
        _accumulate_gradient(image, first_gradients, partial_sums, pixel_count, HEIGHT, WIDTH, CHANNELS, BLOCK, False)
    else:
        _accumulate_gradient(
            output_gradient, last_activations, partial_sums, pixel_count, HEIGHT, WIDTH, CHANNELS, BLOCK, True
        )

"""Detect and fill the constant padding that a scanner writes outside its field of view."""

import numpy as np

AIR_HU = -1024  # the lowest physical value of a CT, in Hounsfield units
MIN_PADDING_PIXELS = 3
BLEND_RADIUS = 2  # pixels around the padding that resampling may have blended with it
MIN_DISTINCT_VALUES = 32  # a synthetic phantom has fewer


def fill_padding(image: np.ndarray, is_padding: np.ndarray) -> np.ndarray:
    """Replace the padding with the minimum of the other pixels."""
    return image if is_padding.all() else np.where(is_padding, image[~is_padding].min(), image)


def fill_untagged_padding(image: np.ndarray) -> tuple[np.ndarray, float | None]:
    """Return the filled image and the padding value, or `image` and None if no padding is detected.

    A masked background is also constant and far below the other pixels, so 0 and air's value never count as padding.
    """
    if image.min() < 0 and (found := _find_padding_below_air(image) or _find_rescaled_padding(image)):
        value, is_padding = found
        return fill_padding(image, is_padding), value
    return image, None


def _find_padding_below_air(image: np.ndarray) -> tuple[float, np.ndarray] | None:
    from scipy.ndimage import binary_propagation

    values, counts = np.unique(image[is_below_air := image < 1.1 * AIR_HU], return_counts=True)
    if counts.max(initial=0) < MIN_PADDING_PIXELS:
        return None
    is_constant = image == (value := float(values[counts.argmax()]))
    region = binary_propagation(is_constant, mask=is_below_air)
    if not (_dilate_mask(is_constant, BLEND_RADIUS) | _dilate_mask(~region, BLEND_RADIUS)).all():
        return None  # a gradient wider than the blended border is image content
    content = image[~_dilate_mask(region, 1)]
    if not content.size or content.min() < 0.9 * value or 0 < content.min() == content.max():  # last: a binary image
        return None
    return value, image < min(content.min(), AIR_HU)


def _find_rescaled_padding(image: np.ndarray) -> tuple[float, np.ndarray] | None:
    """Detect padding in any units by its neighbors: a field of view borders on air, and a mask on the object."""
    is_padding = image == (value := float(image.min()))
    is_air = any(AIR_HU - 1 < value * scale < -999 for scale in (1, 1000))
    if is_air or not MIN_PADDING_PIXELS <= is_padding.sum() < image.size:
        return None
    content = image[~is_padding].astype(float)
    gap = (minimum := content.min()) - value
    if minimum >= 0 or gap < 0.25 * (np.quantile(content, 0.95) - minimum):
        return None
    borders_on_air = np.median(image[_dilate_mask(is_padding, 1) & ~is_padding]) - minimum < 0.1 * gap
    return (value, is_padding) if borders_on_air and len(np.unique(content)) >= MIN_DISTINCT_VALUES else None


def _dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    from scipy.ndimage import maximum_filter

    return maximum_filter(mask, 2 * radius + 1)

"""Crop, resize and tile an image whose last two axes are height and width."""

import numpy as np
from PIL import Image

MAX_MAGNITUDE_ERROR = 0.005  # as a fraction of the image's maximum

Box = tuple[float, float, float, float]  # left, top, right, bottom


def center_crop(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Crop the center. A smaller image is zero-padded, with any odd pixel at the bottom or right."""
    deficits = np.maximum(0, np.subtract((height, width), image.shape[-2:]))
    image = np.pad(image, [(0, 0)] * (image.ndim - 2) + [(total // 2, total - total // 2) for total in deficits])
    top, left = round((image.shape[-2] - height) / 2), round((image.shape[-1] - width) / 2)
    return image[..., top : top + height, left : left + width]


def compute_crop_size(shape: tuple[int, ...], height: int, width: int) -> tuple[int, int]:
    """Return the size of the largest crop of `shape` that has the aspect ratio `height` : `width`."""
    factor = min(shape[-2] / height, shape[-1] / width)
    return max(1, round(factor * height)), max(1, round(factor * width))


def resize_image(image: np.ndarray, height: int, width: int, box: Box | None = None) -> np.ndarray:
    """Resize the region `box`. Bilinear resampling antialiases and, unlike bicubic, stays in the value range."""
    if image.dtype.kind == "c":
        real, imaginary = (resize_image(component, height, width, box) for component in (image.real, image.imag))
        return real + np.complex64(1j) * imaginary
    if image.ndim > 2:
        return np.stack([resize_image(plane, height, width, box) for plane in image])
    return np.asarray(Image.fromarray(image.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR, box))


def resize_complex_planes(planes: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize (real, imaginary) planes, so that their magnitude is the resized magnitude within MAX_MAGNITUDE_ERROR.

    Averaging complex values cancels signal where the phase varies, as it does if k-space peaks off center.
    """
    resized, magnitude = resize_image(planes, height, width), resize_image(np.hypot(*planes), height, width)
    if np.abs(np.hypot(*resized) - magnitude).max() <= MAX_MAGNITUDE_ERROR * magnitude.max():
        return resized
    phase = np.arctan2(resized[1], resized[0])
    return magnitude * np.stack([np.cos(phase), np.sin(phase)])


def split_tiles(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Split an image whose size is a multiple of the tile size into (tiles, …, height, width), in row-major order."""
    channels, row_count, column_count = image.shape[:-2], image.shape[-2] // height, image.shape[-1] // width
    tiles = image.reshape(*channels, row_count, height, column_count, width)
    return np.moveaxis(tiles, (-4, -2), (0, 1)).reshape(row_count * column_count, *channels, height, width)

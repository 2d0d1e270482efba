"""Convert a decoded image to the channels (gray, complex or RGB) that the settings select."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from core.config.settings import Settings
from core.data.crops import center_crop, compute_crop_size, resize_complex_planes, resize_image
from core.data.images import DecodedImage
from core.data.padding import fill_untagged_padding
from core.data.readers.contents import LUMA_WEIGHTS, ColorMode
from core.data.value_range import IntensityStats, compute_stats
from core.utils.errors import InputError

PHASE_TERM_COUNT = 3  # cosine terms per axis in a simulated phase


class PreparedImage(NamedTuple):
    pixels: np.ndarray  # (height, width) or (channels, height, width)
    gray: np.ndarray  # (height, width), uncropped; used for the value range and for similarity
    stats: IntensityStats
    digest: bytes  # SHA-256 of `gray`
    padding: float | None  # the value of the untagged padding that was filled
    maps: np.ndarray | None  # coil maps


def get_color_mode(settings: Settings) -> ColorMode:
    return "color" if settings.colour else "complex" if settings.phase == "measured" else "gray"


def prepare_image(decoded: DecodedImage, settings: Settings) -> PreparedImage:
    """Convert the channels and, if `settings.crop` is "whole", crop and resize to the patch size."""
    image, padding, maps = decoded.pixels, None, decoded.maps
    if image.dtype.kind == "c" and settings.phase is None:
        raise InputError(f'{decoded.info.name} is complex; set phase = "measured", or "none" for its magnitude')
    if image.ndim == 3:
        gray = (image @ LUMA_WEIGHTS).astype(image.dtype)
    else:
        gray, padding = fill_untagged_padding(np.abs(image) if image.dtype.kind == "c" else image)
    pixels, stats, digest = gray, compute_stats(gray), hashlib.sha256(gray.tobytes()).digest()
    if decoded.info.is_scaled:
        stats = stats._replace(low=0.0, peak=1.0)
    if settings.colour:
        pixels = np.moveaxis(image, -1, 0) if image.ndim == 3 else np.stack([gray] * 3)
        stats = compute_stats(pixels.reshape(-1, pixels.shape[-1]))._replace(std=stats.std)
    elif settings.phase in ("measured", "simulated"):
        values = image if settings.phase == "measured" else gray * np.exp(1j * _simulate_phase(gray.shape, digest))
        pixels, stats = np.stack([values.real, values.imag]).astype(np.float32), stats._replace(low=0.0)
    if settings.crop == "whole":
        crop_size = compute_crop_size(gray.shape, *settings.shape[1:])
        resize = resize_complex_planes if settings.phase == "measured" else resize_image
        pixels = resize(center_crop(pixels, *crop_size), *settings.shape[1:])
        maps = None if maps is None else _crop_coil_maps(maps, np.divide(crop_size, gray.shape))
    return PreparedImage(pixels, gray, stats, digest, padding, maps)


def describe_resampling(shapes: Iterable[tuple[int, ...]], settings: Settings) -> list[str]:
    """Return a line for `plan` if `prepare_image` crops or resizes any of the images, which have `shapes`."""
    size = settings.shape[1:]
    counts = Counter(tuple(shape) for shape in shapes if tuple(shape) != size)
    if settings.crop != "whole" or not counts:
        return []
    steps = []
    if any(compute_crop_size(shape, *size) != shape for shape in counts):
        steps.append("cropped")
    if any(compute_crop_size(shape, *size) != size for shape in counts):
        steps.append("resized")
    source = "×".join(map(str, counts.most_common(1)[0][0])) + (" and other sizes" if len(counts) > 1 else "")
    line = f"{counts.total():,} of the images {'is' if counts.total() == 1 else 'are'} {' and '.join(steps)}"
    enlarged_count = sum(count for shape, count in counts.items() if compute_crop_size(shape, *size) < size)
    return [f"{line} from {source} to {size[0]}×{size[1]}" + (f", {enlarged_count:,} enlarged" * bool(enlarged_count))]


def _simulate_phase(shape: tuple[int, ...], digest: bytes) -> np.ndarray:
    """Draw a smooth phase, seeded by the image's `digest`, that varies by a few radians across the image."""
    rng = np.random.default_rng(list(digest[:8]))
    rows, columns = (np.cos(np.pi * np.outer(np.linspace(0, 1, size), range(PHASE_TERM_COUNT))) for size in shape)
    return rng.uniform(-np.pi, np.pi) + rows @ rng.normal(0, 0.5, (PHASE_TERM_COUNT,) * 2) @ columns.T


def _crop_coil_maps(maps: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Crop the central `fractions` of the height and width, and resize the result to the maps' own size."""
    _, height, width = maps.shape
    top, left = np.multiply((height, width), 1 - fractions) / 2
    return resize_image(maps, height, width, (left, top, width - left, height - top))

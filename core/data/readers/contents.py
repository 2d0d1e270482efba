"""The return type of every reader, and the conversions from stored samples to gray or RGB."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from core.utils.errors import InputError

ColorMode = Literal["gray", "color", "complex"]
COLOR_MODE: ContextVar[ColorMode] = ContextVar("color_mode", default="gray")  # what readers convert images to
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


KSPACE, COIL_IMAGES = "k-space", "coil images"  # the values of `FileContents.category` that cannot be mixed with others


class ReadOptions(NamedTuple):
    """The user's choices, which take precedence over a file's metadata. All but `array` are grid keys."""

    array: str | None = None  # the name after "#"
    slice_axis: int | None = None
    axes: str | None = None
    fftshift: str | None = None


class KSpaceVolume(NamedTuple):
    """The header of a Cartesian scan, and functions that read one slice of it. The scan may be undersampled."""

    slice_count: int
    coil_count: int
    encoded_size: tuple[int, int]
    target_size: tuple[int, int]  # of the central crop that the file declares as its image
    read_kspace: Callable[[int], np.ndarray]  # (coils, *encoded_size), whose centered inverse FFT is the coil images
    read_sampling: Callable[[int], np.ndarray]  # whether each point is nonzero: encoded_size, after kz in a 3-D scan
    mask: np.ndarray | None = None  # as stored in the file
    peak: float | None = None  # the maximum of the target, if the file states it
    patient: str | None = None
    read_first_coil: Callable[[int], np.ndarray] | None = None  # `read_kspace(index)[0]`, if it can be read alone
    fftshift: str | None = None  # that was applied


class FileContents(NamedTuple):
    shapes: Sequence[tuple[int, ...]]  # each image's (height, width), before any orientation tag is applied
    read_image: Callable[[int], np.ndarray]
    is_scan: bool = False  # the format guarantees that all images in the file show one subject
    patient: str | None = None
    slice_position: tuple[str, float] | None = None  # a DICOM slice's series UID and position in the series
    is_complex: bool = False
    is_scaled: bool = False  # the reader normalizes the values to [0, 1]
    coil_count: int = 1
    read_maps: Callable[[int], np.ndarray] | None = None  # coil maps, if there are several coils
    notes: Sequence[str] = ()  # what the reader inferred, converted or did not read; `plan` prints them
    category: str | None = None  # such as "DICOM CT". Values of different categories have different units
    auxiliary_kinds: Sequence[str | None] = ()  # per image, if any is no ordinary image: "DICOM phase image"
    kspace: KSpaceVolume | None = None


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert each library's own exceptions for a corrupt file to an InputError that names `path`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"cannot read {path}: {error or type(error).__name__}") from error


def format_items(items: Sequence[str], max_count: int = 4) -> str:
    return ", ".join(items[:max_count]) + (f" and {len(items) - max_count:,} more" if len(items) > max_count else "")


def get_white_level(dtype: np.dtype) -> float:
    return float(np.iinfo(dtype).max) if dtype.kind in "iu" else 1.0


def convert_samples(samples: np.ndarray, white_level: float | None = None) -> np.ndarray:
    """Convert (height, width, samples) of gray or RGB, with optional alpha, to `COLOR_MODE` on a white background."""
    if (sample_count := samples.shape[-1]) == 1:
        return samples[..., 0]
    if samples.dtype == np.uint8:
        return convert_pillow_image(Image.fromarray(np.ascontiguousarray(samples)))
    if sample_count >= 3 and COLOR_MODE.get() == "color":
        pixels, alpha = samples[..., :3], samples[..., -1:]
    else:
        pixels, alpha = samples[..., :3] @ LUMA_WEIGHTS if sample_count >= 3 else samples[..., 0], samples[..., -1]
    white_level = white_level or get_white_level(samples.dtype)
    return pixels if sample_count == 3 else white_level - (white_level - pixels) * (alpha / white_level)


def convert_pillow_image(image: Image.Image) -> np.ndarray:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB" if COLOR_MODE.get() == "color" else "L"))


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Transpose and flip `pixels` as the TIFF or EXIF Orientation tag specifies."""
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]

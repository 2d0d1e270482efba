"""Read TIFF with tifffile, and PNG, JPEG and the other single-image formats with Pillow."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from core.data.readers import contents
from core.data.readers.contents import COLOR_MODE, FileContents, convert_pillow_image, convert_samples

WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, PALETTE, CMYK, YCBCR = 0, 1, 2, 3, 5, 6  # values of PhotometricInterpretation
PREMULTIPLIED_ALPHA, ALPHA = 1, 2  # values of ExtraSamples
JPEG_COMPRESSIONS = (6, 7)


@contextmanager
def open_with_pillow(path: Path, header: bytes) -> Iterator[FileContents]:
    with Image.open(path) as image:

        def read_image(_: int) -> np.ndarray:
            if image.format == "PNG" and header[24] == 16:  # the bit depth: Pillow would truncate color and alpha to 8
                import imagecodecs

                pixels = convert_samples(np.atleast_3d(imagecodecs.png_decode(path.read_bytes())))
            else:
                pixels = np.asarray(image) if image.mode[0] in "IF" else convert_pillow_image(image)
            return contents.apply_orientation(pixels, image.getexif().get(ExifTags.Base.Orientation, 1))

        notes = ["only the first frame of the animation is read"] * getattr(image, "is_animated", False)
        yield FileContents([(image.height, image.width)], read_image, notes=notes)


@contextmanager
def open_tiff(path: Path) -> Iterator[FileContents]:
    """Read each page, and each depth plane and gray channel of a page, as one image."""
    import tifffile

    with tifffile.TiffFile(path, is_ome=False) as file:  # an OME series would include other files
        if not file.pages:
            raise ValueError("the TIFF has no pages")
        pages: list[Any] = [page.aspage() for page in file.pages]
        pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
        notes = ["thumbnail and mask pages are skipped"] * (len(pages) < len(file.pages))
        notes += ["each gray channel is a separate image"] * any(_count_planes(page)[1] > 1 for page in pages)
        stack = None
        if len(pages) == 1 and file.series[0].is_truncated:  # beyond 4 GB, ImageJ writes only the first page's header
            stack = file.series[0].asarray(out="memmap").reshape(-1, *pages[0].shaped)
            pages *= len(stack)
        locations = [(i, *plane) for i, page in enumerate(pages) for plane in np.ndindex(_count_planes(page))]

        @lru_cache(1)
        def decode_page(page_index: int) -> np.ndarray:
            stored = pages[page_index].asarray(squeeze=False) if stack is None else stack[page_index]
            return np.moveaxis(stored, 0, -1).reshape(*stored.shape[1:4], -1)

        def read_image(index: int) -> np.ndarray:
            page_index, depth, channel = locations[index]
            page, samples = pages[page_index], decode_page(page_index)[depth]
            pixels = _convert_page(page, samples[..., channel, None] if _count_planes(page)[1] > 1 else samples)
            return contents.apply_orientation(pixels, page.tags.valueof("Orientation", 1))

        shapes = [(pages[i].imagelength, pages[i].imagewidth) for i, *_ in locations]
        yield FileContents(shapes, read_image, notes=notes)


def _has_alpha(page: Any) -> bool:
    return len(page.extrasamples) == 1 and page.extrasamples[0] in (PREMULTIPLIED_ALPHA, ALPHA)


def _count_planes(page: Any) -> tuple[int, int]:
    """Return the counts of depth planes and of gray channels."""
    is_gray = page.photometric in (WHITE_IS_ZERO, BLACK_IS_ZERO) and not _has_alpha(page)
    return page.imagedepth, page.samplesperpixel if is_gray else 1


def _convert_page(page: Any, samples: np.ndarray) -> np.ndarray:
    photometric, bits = page.photometric, page.bitspersample
    if photometric == PALETTE:
        palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)  # some writers use only 8 of the 16 bits
        return convert_samples(palette.astype(np.uint8)[samples[..., 0].astype(int)])
    if isinstance(bits, int) and bits < 8:
        samples, bits = samples.astype(np.uint8) * np.uint8(255 // (2**bits - 1)), 8
    is_unsigned = samples.dtype.kind == "u"
    white = 2**bits - 1 if is_unsigned and isinstance(bits, int) else contents.get_white_level(samples.dtype)
    if photometric == CMYK and samples.dtype == np.uint8:
        return convert_pillow_image(Image.frombytes("CMYK", samples.shape[1::-1], samples[..., :4].tobytes()))
    if photometric == YCBCR and page.compression not in JPEG_COMPRESSIONS:  # the JPEG decoder returns RGB
        if COLOR_MODE.get() != "color":
            return samples[..., 0]
        return convert_pillow_image(Image.frombytes("YCbCr", samples.shape[1::-1], samples.tobytes()))
    if photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, YCBCR):
        raise ValueError(f"unsupported color space {photometric!r} at {bits} bits; save it as gray or RGB")
    colors = samples[..., : 3 if photometric in (RGB, YCBCR) else 1]
    if photometric == WHITE_IS_ZERO:
        colors = np.asarray(white if is_unsigned else colors.max(), colors.dtype) - colors
    if not _has_alpha(page):
        return convert_samples(colors)
    if page.extrasamples[0] == ALPHA:
        return convert_samples(np.dstack([colors, samples[..., -1]]), white)
    return convert_samples(np.minimum(colors + (white - samples[..., -1:].astype(float)), white).astype(samples.dtype))

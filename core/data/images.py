"""Find, list and decode the images that the key `data` names."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from core.data import readers
from core.data.file_patterns import expand_data_path
from core.data.readers import dataset_checks
from core.data.readers.arrays import split_array_path
from core.data.readers.contents import COLOR_MODE, ColorMode, FileContents, ReadOptions
from core.utils.errors import InputError

# The photographs in scikit-image's wheel, without its drawings and the second view of its stereo pair.
SAMPLE_FILE_NAMES = (
    "astronaut.png", "brick.png", "camera.png", "chelsea.png", "coffee.png", "coins.png", "grass.png", "gravel.png",
    "ihc.png", "moon.png", "motorcycle_left.png", "page.png", "rocket.jpg", "text.png",
)  # fmt: skip
READER_THREAD_COUNT = min(8, os.cpu_count() or 1)
READER_KEYS = ReadOptions._fields[1:]  # the grid keys that say how to read a file

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class ImageFile:
    path: Path
    directories: tuple[str, ...] = ()  # path components between `data` and the file
    array: str | None = None  # the name after "#" in `data`
    slice_axis: int | None = None
    axes: str | None = None
    fftshift: str | None = None

    @property
    def source_paths(self) -> list[Path]:
        """The files that determine the images. A BART array has a separate header."""
        return [self.path, self.path.with_suffix(".hdr")] if self.path.suffix.lower() == ".cfl" else [self.path]

    def open_contents(self) -> AbstractContextManager[FileContents]:
        return readers.open_image_file(self.path, ReadOptions(self.array, self.slice_axis, self.axes, self.fftshift))


@dataclass(frozen=True, slots=True)
class ImageInfo:
    """Image `index` of the `count` in `file`. The fields from `is_scan` on are those of `FileContents`."""

    file: ImageFile
    index: int = 0
    count: int = 1
    known_shape: tuple[int, ...] | None = None
    is_scan: bool = False
    patient: str | None = None
    slice_position: tuple[str, float] | None = None
    is_complex: bool = False
    is_scaled: bool = False
    coil_count: int = 1

    @property
    def name(self) -> str:
        """The string that the `subject` pattern is matched against, such as "site/scan.nii[042]"."""
        suffix = f"[{self.index:0{len(str(self.count - 1))}}]" if self.count > 1 else ""
        return "/".join([*self.file.directories, self.file.path.name]) + suffix

    def read_shape(self) -> tuple[int, ...]:
        """Return (height, width) without decoding. An orientation tag may swap the two."""
        if self.known_shape:
            return self.known_shape
        with self.file.open_contents() as contents:
            return contents.shapes[0]


class DecodedImage(NamedTuple):
    info: ImageInfo
    pixels: np.ndarray  # (height, width), real or complex; or (height, width, 3)
    maps: np.ndarray | None  # coil maps


class ImageListing(NamedTuple):
    images: list[ImageInfo]
    notes: list[str]  # lines for `plan`: what was skipped, inferred or converted


def select_reader_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: values.get(key) for key in READER_KEYS}


def find_files(
    data: Path | str | None, slice_axis: int | None = None, axes: str | None = None, fftshift: str | None = None
) -> list[ImageFile]:
    """List the image files of `data`: a directory, a file, a glob pattern, or None for the sample images."""
    return _select_files(data, slice_axis, axes, fftshift)[0]


def _select_files(data: Path | str | None, *options: Any) -> tuple[list[ImageFile], list[Path]]:
    """Return the files that have a reader, and the paths of the others."""
    if data is None:
        package = find_spec("skimage")
        assert package and package.origin
        return [ImageFile(Path(package.origin).parent / "data" / name) for name in SAMPLE_FILE_NAMES], []
    (source, array), candidates = split_array_path(data), expand_data_path(data)
    files = [ImageFile(path, parents, array, *options) for path, parents in candidates if readers.is_readable(path)]
    if not files:
        raise InputError(f"no images in {source} (looked for {', '.join(readers.SUFFIXES)})")
    used = {path for file in files for path in file.source_paths}
    return files, [path for path, _ in candidates if path not in used]


def list_data(
    data: Path | str | None, slice_axis: int | None = None, axes: str | None = None, fftshift: str | None = None
) -> ImageListing:
    """List the images of `data`, with notes on how they are read."""
    files, other_paths = _select_files(data, slice_axis, axes, fftshift)
    images, notes = _build_listing(files)
    return ImageListing(images, notes + dataset_checks.describe_unread_files(other_paths))


def list_images(files: Sequence[ImageFile]) -> list[ImageInfo]:
    """List the images in file order, except that each directory's DICOM slices are sorted by position."""
    return _build_listing(files).images


def _build_listing(files: Sequence[ImageFile]) -> ImageListing:
    images, summaries = zip(*map(_list_file_images, files), strict=True)
    if not any(images):
        raise InputError(f"{files[0].path} holds no image")
    options = ReadOptions(files[0].array, files[0].slice_axis, files[0].axes, files[0].fftshift)
    indices, notes = dataset_checks.select_images(summaries, options)
    kept = [file_images[i] for file_images, file_indices in zip(images, indices, strict=True) for i in file_indices]
    slices = (image for image in kept if image.slice_position)
    sorted_slices = iter(sorted(slices, key=lambda image: (image.file.directories, image.slice_position)))
    return ImageListing([next(sorted_slices) if image.slice_position else image for image in kept], notes)


def find_first_array_image(files: Sequence[ImageFile]) -> ImageInfo | None:
    """Return the first image in a format that can hold complex values, as a representative of all such images."""
    array_files = (file for file in files if file.path.name.lower().endswith(readers.COMPLEX_SUFFIXES))
    first = None
    for images, summary in map(_list_file_images, array_files):
        if images and not any(summary.auxiliary_kinds):
            return images[0]
        first = first or next(iter(images), None)
    return first


def _list_file_images(file: ImageFile) -> tuple[list[ImageInfo], dataset_checks.FileSummary]:
    if file.path.name.lower().endswith(readers.SINGLE_IMAGE_SUFFIXES):
        return [ImageInfo(file)], dataset_checks.FileSummary(file.path)
    with file.open_contents() as contents:
        shapes, metadata = contents.shapes, contents[2:8]  # the fields from `is_scan` to `coil_count`
        images = [ImageInfo(file, index, len(shapes), shape, *metadata) for index, shape in enumerate(shapes)]
        return images, dataset_checks.summarize_file(file.path, contents)


def map_images(
    images: Sequence[ImageInfo], function: Callable[[int, DecodedImage], T], color_mode: ColorMode = "gray"
) -> list[T]:
    """Return `function(index, decoded)` for each image. Each file is opened once, and no pixels are retained."""

    def process_file(indices: list[int]) -> list[T]:
        file, results = images[indices[0]].file, []
        with file.open_contents() as contents:
            COLOR_MODE.set(color_mode)  # for this thread only
            for i in indices:
                pixels = _convert_pixels(contents.read_image(images[i].index), images[i])
                maps = contents.read_maps(images[i].index) if color_mode == "complex" and contents.read_maps else None
                results.append(function(i, DecodedImage(images[i], pixels, maps)))
        return results

    indices_by_file = [list(indices) for _, indices in groupby(range(len(images)), lambda i: images[i].file)]
    # Coil maps need many small BLAS calls, between which BLAS's own threads would spin.
    estimates_maps = color_mode == "complex" and any(image.coil_count > 1 for image in images)
    blas_limit = threadpool_limits(1, "blas") if estimates_maps else nullcontext()
    with blas_limit, ThreadPoolExecutor(READER_THREAD_COUNT) as pool:
        return [result for results in pool.map(process_file, indices_by_file) for result in results]


def read_single_image(path: Path) -> np.ndarray:
    if len(images := list_images(find_files(path))) > 1:
        raise InputError(f"{path} holds {len(images)} images; expected 1")
    return map_images(images, lambda _, decoded: decoded.pixels)[0]


def _convert_pixels(pixels: np.ndarray, image: ImageInfo) -> np.ndarray:
    """Keep 8-bit and 16-bit integers, in native byte order. Convert other types to finite float32 or complex64."""
    if pixels.dtype.kind in "fcb" or pixels.dtype.itemsize > 2:
        with np.errstate(over="ignore"):
            pixels = pixels.astype(np.complex64 if pixels.dtype.kind == "c" else np.float32)
        if not np.isfinite(pixels).all():
            location = f"{image.file.path}, image {image.index}" if image.count > 1 else image.file.path
            raise InputError(f"{location} holds NaN or infinite values")
    return np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("="))

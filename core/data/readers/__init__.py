"""One reader per file format. Each returns images as a viewer would display them, at their stored bit depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from core.data.readers import array_files, dicom, ismrmrd_raw, nifti, raster
from core.data.readers.arrays import ARRAY_SUFFIXES
from core.data.readers.contents import FileContents, ReadOptions, wrap_read_errors

SINGLE_IMAGE_SUFFIXES = (".bmp", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm")  # listed without opening
RASTER_SUFFIXES = (*SINGLE_IMAGE_SUFFIXES, ".gif", ".webp", ".tif", ".tiff")
COMPLEX_SUFFIXES = (*nifti.SUFFIXES, *ARRAY_SUFFIXES)
SUFFIXES = (*RASTER_SUFFIXES, *dicom.SUFFIXES, *COMPLEX_SUFFIXES)


def is_readable(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) or dicom.is_dicom(path)


@contextmanager
def open_image_file(path: Path, options: ReadOptions) -> Iterator[FileContents]:
    name = path.name.lower()
    with wrap_read_errors(path):
        if (groups := ismrmrd_raw.find_group_names(path)) and options.array in (None, *groups):
            reader = ismrmrd_raw.open_ismrmrd(path, groups, options)
        elif name.endswith(ARRAY_SUFFIXES):
            reader = array_files.open_array_file(path, options)
        elif name.endswith(nifti.SUFFIXES):
            reader = nifti.open_nifti(path, options.slice_axis)
        elif not name.endswith(RASTER_SUFFIXES):
            reader = dicom.open_dicom(path)
        else:
            with path.open("rb") as file:  # suffixes are often wrong, so the signature decides
                header = file.read(25)
            reader = raster.open_tiff(path) if header[:2] in (b"II", b"MM") else raster.open_with_pillow(path, header)
        with reader as contents:
            yield contents

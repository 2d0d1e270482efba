"""An image reads back unchanged from every encoding that a library can write."""

from pathlib import Path

import h5py
import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import scipy.io
import scipy.sparse
import tifffile
from helpers import make_smooth_image, write_dicom
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from pydicom.pixels import apply_modality_lut

from core.data.images import find_files, list_images, map_images, read_single_image
from core.data.matrices import read_matrix
from core.utils.errors import InputError

GRAY = (255 * make_smooth_image(0, (16, 24))).astype(np.uint8)
STACK = np.stack([1000 * make_smooth_image(i, (12, 20)) for i in range(7)]).astype(np.int16)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


def read_images(data, slice_axis=None):
    return map_images(list_images(find_files(data, slice_axis)), lambda _, decoded: decoded.pixels)


def invert_orientation(expected, orientation):
    """Return the pixels and EXIF data that Pillow displays as `expected`."""
    exif, shape = Image.Exif(), expected.shape[:: -1 if orientation > 4 else 1]
    exif[274] = orientation
    index_image = Image.fromarray(np.arange(expected.size, dtype=np.int32).reshape(shape))
    index_image.info["exif"] = exif.tobytes()
    stored = np.empty(expected.size, expected.dtype)
    stored[np.asarray(ImageOps.exif_transpose(index_image)).ravel()] = expected.ravel()
    return stored.reshape(shape), exif


@given(
    dtype=st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]),
    layout=st.sampled_from(["minisblack", "miniswhite", "contig", "separate"]),
    orientation=st.integers(1, 8),
    options=st.fixed_dictionaries(
        {
            "byteorder": st.sampled_from("<>"),
            "compression": st.sampled_from([None, "zlib", "lzw", "packbits", "zstd", "lzma"]),
            "tile": st.sampled_from([None, (16, 16)]),
            "bigtiff": st.booleans(),
        }
    ),
)
def test_tiff_round_trip(output_directory, dtype, layout, orientation, options):
    max_value = np.iinfo(dtype).max if dtype[0] != "f" else 1000
    expected = ((GRAY / 255 - (0 if dtype[0] == "u" else 0.5)) * max_value).astype(dtype)
    stored = invert_orientation(expected, orientation)[0]
    if layout in ("contig", "separate"):
        stored = np.stack([stored] * 3, axis=-1 if layout == "contig" else 0)
        options |= {"photometric": "rgb", "planarconfig": layout}
    elif layout == "miniswhite" and dtype[0] == "u":
        stored, options = max_value - stored, options | {"photometric": layout}
    tifffile.imwrite(output_directory / "a.tif", stored, extratags=[(274, "H", 1, orientation)], **options)
    np.testing.assert_allclose(read_single_image(output_directory / "a.tif"), expected.astype(float), rtol=1e-6)


@given(
    image_format=st.sampled_from(["png", "tiff", "bmp", "gif", "webp", "jpeg2000", "ppm"]),
    mode=st.sampled_from(["L", "RGB", "P", "RGBA", "LA", "CMYK", "alpha only"]),
    orientation=st.integers(1, 8),
)
def test_pillow_formats_are_detected_despite_a_wrong_suffix(output_directory, image_format, mode, orientation):
    stored, exif = invert_orientation(GRAY, orientation if image_format in ("png", "tiff", "webp") else 1)
    image = Image.fromarray(stored)
    if mode == "P" and image_format in ("png", "tiff", "bmp", "gif"):
        (image := Image.fromarray(255 - stored)).putpalette([level for level in range(255, -1, -1) for _ in "RGB"])
    elif mode == "alpha only" and image_format in ("png", "tiff"):
        image = Image.fromarray(np.dstack([0 * stored, 255 - stored]))
    elif (
        mode == "RGB" or (image_format == "tiff" and mode != "P") or (image_format == "png" and mode in ("RGBA", "LA"))
    ):
        image = image.convert("RGB").convert(mode)
    image.save(output_directory / "a.JPEG", image_format, exif=exif, lossless=True)
    np.testing.assert_allclose(read_single_image(output_directory / "a.JPEG"), GRAY, atol=1)


@pytest.mark.parametrize("sample_count", [1, 2, 3, 4])
def test_16_bit_png_keeps_its_depth_and_is_composited_on_white(tmp_path, sample_count):
    expected = (4095 * make_smooth_image(0, (16, 24))).astype(np.uint16)
    planes = [expected] * (3 if sample_count > 2 else 1)
    if sample_count % 2 == 0:
        planes.append(np.where(GRAY > 100, 65535, 0).astype(np.uint16))
        expected = np.where(GRAY > 100, expected, 65535)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.dstack(planes).squeeze()))
    np.testing.assert_allclose(read_single_image(tmp_path / "a.png"), expected, rtol=1e-6)


def test_one_bit_and_jpeg_tiffs(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GRAY < 128, photometric="miniswhite")
    np.testing.assert_array_equal(read_single_image(tmp_path / "a.tif"), 255 * (GRAY >= 128))
    tifffile.imwrite(tmp_path / "b.tif", np.dstack([GRAY] * 3), compression="jpeg")
    np.testing.assert_allclose(read_single_image(tmp_path / "b.tif"), GRAY, atol=6)


def save_matlab_v73(path, **arrays):
    """Write the HDF5 layout of MATLAB's `save -v7.3`."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            if scipy.sparse.issparse(array):
                (group := file.create_group(name)).attrs["MATLAB_sparse"] = (array := array.tocsc()).shape[0]
                group.update({"data": array.data, "ir": array.indices, "jc": array.indptr})
            elif array.dtype.kind == "c":
                file[name] = np.rec.fromarrays([array.real.T, array.imag.T], names="real,imag")
            else:
                file[name] = array.T


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


WRITERS = {
    "a.npz": lambda path, **arrays: np.savez(path, **arrays),
    "a.h5": save_hdf5,
    "old.mat": lambda path, **arrays: scipy.io.savemat(path, arrays),
    "new.mat": save_matlab_v73,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("axis", [0, 2])
def test_stacks_in_files_of_named_arrays(tmp_path, name, axis):
    WRITERS[name](path := tmp_path / name, scan=np.moveaxis(STACK, 0, axis), spacing=np.ones(3))
    np.testing.assert_array_equal(read_images(path), STACK)
    WRITERS[name](path, scan=np.moveaxis(STACK, 0, axis), labels=STACK // 500)
    with pytest.raises(InputError, match=r"several arrays: .*labels \(7, 12, 20\).*#"):
        read_images(path)
    np.testing.assert_array_equal(read_images(f"{path}#scan"), STACK)
    np.testing.assert_array_equal(read_images(f"{tmp_path}#scan"), STACK)
    with pytest.raises(InputError, match="has no array scna"):
        read_images(f"{path}#scna")


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True}])
def test_each_tiff_page_is_an_image(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", STACK, **options)
    np.testing.assert_array_equal(read_images(tmp_path / "a.tif"), STACK)


def test_singleton_color_and_complex_arrays(tmp_path):
    for index, image in enumerate(STACK):
        np.save(tmp_path / f"{index}.npy", [image, image[None], image[..., None], np.dstack([image] * 3)][index % 4])
    np.save(tmp_path / "labels.npy", np.arange(7))
    np.testing.assert_allclose(read_images(tmp_path), STACK, atol=1e-3)
    for batch in (STACK[:, None], np.stack([STACK] * 3, axis=1), np.stack([STACK] * 3, axis=-1)):
        np.save(tmp_path / "0.npy", batch)
        np.testing.assert_allclose(read_images(tmp_path / "0.npy"), STACK, atol=1e-3)
    np.save(tmp_path / "0.npy", STACK * 1j)
    np.testing.assert_allclose(read_images(tmp_path / "0.npy"), STACK * 1j)


def test_ambiguous_slice_axis_must_be_set(tmp_path):
    np.save(path := tmp_path / "a.npy", volume := make_smooth_image(0, (20, 24, 28)).astype(np.float32))
    with pytest.raises(InputError, match=r"\(20, 24, 28\).*slice_axis = 0.*or 2"):
        read_images(path)
    for axis in (0, 1, 2, -1):
        np.testing.assert_array_equal(read_images(path, axis), np.moveaxis(volume, axis, 0))


@pytest.mark.parametrize("name", ["anatomical.nii", "example4d.nii.gz", "functional.nii", "test.mgz"])
def test_nibabel_sample_scans(name):
    scan = nibabel.load(path := Path(nibabel.__file__).parent / "tests/data" / name)
    volume = (nibabel.as_closest_canonical(scan) if name == "test.mgz" else scan).get_fdata()  # its axes are permuted
    slices = np.moveaxis(volume.reshape(*volume.shape[:2], -1, order="F"), 2, 0)
    np.testing.assert_allclose(read_images(path), slices, rtol=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        "CT_small",
        "MR_small",
        "MR_small_bigendian",
        "MR_small_implicit",
        "MR_small_RLE",
        "MR_small_jp2klossless",
        "rtdose",
    ],
)
def test_pydicom_sample_scans(name):
    scan = pydicom.dcmread(path := Path(pydicom.__file__).parent / "data/test_files" / f"{name}.dcm")
    expected = apply_modality_lut(scan.pixel_array, scan)
    np.testing.assert_allclose(read_images(path), expected.reshape(-1, scan.Rows, scan.Columns), rtol=1e-6)


def test_dicom_is_rescaled_filled_and_sorted_by_position(tmp_path):
    for depth, name in enumerate(["IM5", "1.2.840.3", "z.dcm", "IM10", "a.IMA", "IM2", "IM1"]):
        (padded := STACK[depth].copy())[:2] = -2000
        position = {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "ImagePositionPatient": [0, 0, 2.5 * depth - 5]}
        write_dicom(
            tmp_path / name, padded, RescaleSlope=2, RescaleIntercept=-1024, PixelPaddingValue=-2000, **position
        )
    (tmp_path / "README").write_text("no scan")
    expected = 2 * STACK - 1024
    expected[:, :2] = expected[:, 2:].min(axis=(1, 2), keepdims=True)
    np.testing.assert_array_equal(read_images(tmp_path), expected)
    assert {image.patient for image in list_images(find_files(tmp_path))} == {"anyone"}


def test_monochrome1_dicom_is_inverted(tmp_path):
    write_dicom(tmp_path / "a.dcm", (4095 - STACK[0]).astype(np.uint16), "MONOCHROME1", bits=12)
    np.testing.assert_array_equal(read_single_image(tmp_path / "a.dcm"), STACK[0])


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.dcm", "a.nii.gz", "a.h5", "a.mat", "a.npy", "a.npz"])
@pytest.mark.parametrize("content", [b"", b"arbitrary text content" * 20])
def test_read_error_names_the_corrupt_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"cannot read .*{name}"):
        read_images(tmp_path)


@pytest.mark.parametrize("name", ["old.mat", "new.mat"])
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csc_array, lambda matrix: matrix * (1 + 2j)])
def test_matlab_matrices(tmp_path, name, convert):
    matrix = convert(np.random.default_rng(0).integers(-1, 2, (10, 64)).astype(float))
    WRITERS[name](tmp_path / name, phi=matrix, rate=np.ones((1, 1)))
    actual = read_matrix(tmp_path / name)
    assert scipy.sparse.issparse(actual) == scipy.sparse.issparse(matrix)
    assert abs(actual - matrix).max() == 0

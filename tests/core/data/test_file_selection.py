"""Which images of `data` are read, in which order and orientation, and what the notes say about the others."""

import io
import struct
from itertools import permutations, product

import h5py
import nibabel
import numpy as np
import pytest
import scipy.io
from helpers import make_smooth_image, write_dicom, write_images
from PIL import Image
from pydicom import DataElement, Dataset, dcmread

from core.data.file_patterns import get_data_root, is_part_of_data
from core.data.images import find_files, list_data, map_images
from core.data.masks import read_masks
from core.data.readers.arrays import read_array
from core.utils.errors import InputError

STACK = np.stack([1000 * make_smooth_image(i, (12, 20)) for i in range(6)]).astype(np.uint16)


def read_data(data, **options):
    images, notes = list_data(data, **options)
    return np.array(map_images(images, lambda _, decoded: decoded.pixels)), notes


def test_glob_patterns(tmp_path):
    root = tmp_path / "study [1]"
    for name in ("a", "a/deep", "b", ".hidden"):
        write_images(root / name, 2, (8, 8))
    everything = [file.path for file in find_files(root)]
    for pattern, expected in {
        "*": ["a/000", "a/001", "a/deep/000", "a/deep/001", "b/000", "b/001"],
        "**": ["a/000", "a/001", "a/deep/000", "a/deep/001", "b/000", "b/001"],
        "*/000.png": ["a/000", "b/000"],
        "**/*1.png": ["a/001", "a/deep/001", "b/001"],
        "[b-c]": ["b/000", "b/001"],
    }.items():
        files = find_files(root / pattern)
        assert ["/".join([*file.directories, file.path.stem]) for file in files] == expected
        assert [path for path in everything if is_part_of_data(path, root / pattern)] == [file.path for file in files]
    assert get_data_root(f"{root}/a/0*#name") == root / "a"
    assert is_part_of_data(root / "a/new.png", root)
    with pytest.raises(InputError, match=r"no file matches .*\*\.tif"):
        find_files(root / "*.tif")
    with pytest.raises(InputError, match="no such file"):
        find_files(root / "c")


def test_sinograms_are_skipped_and_other_stacks_are_reported(tmp_path):
    for name, values in (("ground_truth_train_000", STACK), ("observation_train_000", STACK[:, :10])):
        with h5py.File(tmp_path / f"{name}.hdf5", "w") as file:
            file["data"] = values
    (tmp_path / "scan.nrrd").touch()
    np.save(tmp_path / "angles.npy", np.arange(9))
    images, notes = read_data(tmp_path, slice_axis=0)
    np.testing.assert_array_equal(images, STACK)
    assert notes == [
        "skipped 6 sinograms",
        "skipped 1 file without images, such as angles.npy",
        "skipped 1 file of other types: .nrrd",
    ]
    assert "the data consists of 6 sinograms" in list_data(tmp_path / "obs*").notes
    (tmp_path / "observation_train_000.hdf5").rename(tmp_path / "views.hdf5")
    assert any("12×20 (1 file" in note and "10×20 (1 file" in note for note in list_data(tmp_path, 0).notes)


def test_unread_frames_and_unused_keys_are_reported(tmp_path):
    first, second = (Image.fromarray((image // 4).astype(np.uint8)) for image in STACK[:2])
    first.save(tmp_path / "a.gif", save_all=True, append_images=[second])
    assert list_data(tmp_path, axes="y x", fftshift="both").notes == [
        "axes has no effect, since no file holds arrays",
        "fftshift has no effect, since no file holds k-space",
        "a.gif: only the first frame of the animation is read",
    ]


def test_axes_names_color_channels(tmp_path):
    np.save(tmp_path / "a.npy", STACK[:3])
    images = list_data(tmp_path, axes="rgb y x").images
    np.testing.assert_array_equal(map_images(images, lambda _, item: item.pixels, "color"), [np.dstack(STACK[:3])])


def make_item(**tags):
    (item := Dataset()).update(tags)
    return [item]


@pytest.mark.parametrize(
    ("tags", "kind"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "P", "ND"]}, "phase image"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "R_FFE", "R", "FFE"]}, "real-part image"),
        ({"ComplexImageComponent": "IMAGINARY"}, "imaginary-part image"),
        ({0x00430010: ("LO", "GEMS_PARM_01"), 0x0043102F: ("SS", 1)}, "phase image"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "localizer"),
        ({"Modality": "RTDOSE"}, "dose map"),
        ({"Modality": "SEG"}, "segmentation"),
    ],
)
def test_auxiliary_dicom_images_are_skipped_unless_they_are_alone(tmp_path, tags, kind):
    write_dicom(tmp_path / "a.dcm", STACK[0], Modality="MR", ImageType=["ORIGINAL", "PRIMARY", "M", "ND"])
    write_dicom(tmp_path / "b.dcm", STACK[1], Modality="MR")
    scan = dcmread(tmp_path / "b.dcm")
    scan.update({tag: DataElement(tag, *value) if isinstance(tag, int) else value for tag, value in tags.items()})
    scan.save_as(tmp_path / "b.dcm")
    for data, expected, verb in (
        (tmp_path, STACK[:1], "skipped"),
        (tmp_path / "b*", STACK[1:2], "the data consists of"),
    ):
        images, notes = read_data(data)
        np.testing.assert_array_equal(images, expected)
        assert notes == [f"{verb} 1 DICOM {kind}"]


def test_mixed_modalities_are_reported(tmp_path):
    for modality in ("CT", "PT"):
        write_dicom(tmp_path / f"{modality}.dcm", STACK[0], Modality=modality)
    (note,) = list_data(tmp_path).notes
    assert note == "one value range is shared by DICOM CT (1 file, from CT.dcm), DICOM PT (1 file, from PT.dcm)"
    for modality in ("RTDOSE", "SEG"):
        write_dicom(tmp_path / f"x{modality}.dcm", STACK[0], Modality=modality)
    with pytest.raises(InputError, match="1 DICOM dose map and 1 DICOM segmentation, and no other image"):
        list_data(tmp_path / "x*")


def test_enhanced_dicom_frames_are_sorted_rescaled_and_selected(tmp_path):
    depths, components = [2, 0, 0, 1, 2, 1], ["MAGNITUDE", "PHASE", "MAGNITUDE", "MAGNITUDE", "PHASE", "PHASE"]
    frames = [
        make_item(
            PlanePositionSequence=make_item(ImagePositionPatient=[0, 3 * depth, 0]),
            MRImageFrameTypeSequence=make_item(ComplexImageComponent=component),
            PixelValueTransformationSequence=make_item(RescaleSlope=1 + index, RescaleIntercept=0),
        )[0]
        for index, (depth, component) in enumerate(zip(depths, components, strict=True))
    ]
    shared = make_item(PlaneOrientationSequence=make_item(ImageOrientationPatient=[1, 0, 0, 0, 0, -1]))
    groups = {"PerFrameFunctionalGroupsSequence": frames, "SharedFunctionalGroupsSequence": shared}
    write_dicom(tmp_path / "a.dcm", STACK, Modality="MR", **groups)
    images, notes = read_data(tmp_path)
    np.testing.assert_array_equal(images, [(1 + index) * STACK[index] for index in (2, 3, 0)])
    assert notes == ["skipped 3 DICOM phase images", "a.dcm: the frames are sorted by position"]


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_nifti_is_oriented_by_its_affine(tmp_path, name):
    canonical = nibabel.Nifti1Image(np.moveaxis(STACK, 0, 2), np.eye(4))
    for order, signs in list(product(permutations(range(3)), product((1, -1), repeat=3)))[::3]:
        nibabel.save(stored := canonical.as_reoriented(np.c_[order, signs]), tmp_path / name)
        images, (note,) = read_data(tmp_path / name)
        is_permuted = order != (0, 1, 2)
        np.testing.assert_array_equal(images, STACK if is_permuted else np.moveaxis(stored.dataobj, 2, 0))
        assert note.startswith(f"{name}: axial slices, {'reoriented' if is_permuted else 'as stored'}")


def test_thick_nifti_slices_stay_whole_and_labels_are_skipped(tmp_path):
    sagittal = nibabel.Nifti1Image(STACK, np.diag([5.0, 1, 1, 1])).as_reoriented(np.array([[2, 1], [0, -1], [1, -1]]))
    for name in ("a.nii", "a_seg.nii"):
        nibabel.save(sagittal, tmp_path / name)
    images, notes = read_data(tmp_path)
    np.testing.assert_array_equal(images, STACK)
    assert notes == ["skipped 6 NIfTI label images", "a.nii: sagittal slices, reoriented from PIR to RAS"]


def test_matlab_doubles_that_are_stored_as_bytes_keep_their_class(tmp_path):
    scipy.io.savemat(buffer := io.BytesIO(), {"image": (pixels := (STACK[0] > 500).astype(np.uint8)), "z": [[1j, 2]]})
    # MATLAB writes the class double (6) above the same bytes, where SciPy writes the class uint8 (9).
    content = buffer.getvalue().replace(struct.pack("=3I", 6, 8, 9), struct.pack("=3I", 6, 8, 6), 1)
    (path := tmp_path / "a.mat").write_bytes(content)
    assert scipy.io.loadmat(path)["image"].dtype == np.uint8
    np.testing.assert_array_equal(read_data(path)[0], pixels[None].astype(np.float32), strict=True)
    np.testing.assert_array_equal(read_array(f"{path}#z", np.iscomplexobj, "vector"), [[1j, 2]])
    path.write_bytes(buffer.getvalue())
    assert read_data(path)[0].dtype == np.uint8


def test_matlab_shapes_are_not_squeezed(tmp_path):
    lines = np.random.default_rng(0).random((20, 1, 32)) < 0.5
    scipy.io.savemat(
        path := tmp_path / "a.mat", {"s": {"stack": lines, "rows": lines[0].T}, "c": np.array([lines, 1], object)}
    )
    for name in ("s/stack", "c/1"):
        np.testing.assert_array_equal(read_masks(f"{path}#{name}", "fourier", False), lines.repeat(32, 1))
    np.testing.assert_array_equal(read_masks(f"{path}#s/rows", "fourier", False)[0], lines[0].T.repeat(32, 1))

"""K-space gives the same images in every layout and format, or an error that names the key that decides."""

from itertools import permutations

import h5py
import numpy as np
import pytest
import scipy.io
from helpers import make_smooth_image

from core.config.settings import Settings
from core.data import espirit
from core.data.channels import describe_resampling, prepare_image
from core.data.coils import read_coil_maps, simulate_coil_maps
from core.data.crops import resize_image
from core.data.espirit import centered_fft, estimate_coil_maps
from core.data.images import find_files, list_data, map_images
from core.data.masks import read_masks
from core.utils.errors import InputError


def make_volume(slice_count=3, size=(24, 20)):
    """Return slices of an object on a dark background, with a maximum of 1."""
    rows, columns = np.ix_(*(np.linspace(-1, 1, length) for length in size))
    volume = np.stack([0.5 + make_smooth_image(i, size) for i in range(slice_count)]) * (rows**2 + columns**2 < 0.7)
    return volume / volume.max()


VOLUME, MAPS = make_volume(), simulate_coil_maps(4, 24, 20)
KSPACE = centered_fft(VOLUME[:, None] * MAPS).astype(np.complex64)  # (slices, coils, ky, kx)


def save_arrays(path, **arrays):
    if path.suffix == ".mat":
        scipy.io.savemat(path, arrays)
    elif path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def save_cfl(path, array):
    dimensions = " ".join(map(str, (*array.shape, *[1] * (16 - array.ndim))))
    path.with_suffix(".hdr").write_text(f"# Dimensions\n{dimensions} \n# Command\nphantom\n")
    array.astype("<c8").ravel("F").tofile(path)
    return path


def check_images(data, expected=VOLUME, coil_count=4, **options):
    """Assert that `data` has the magnitudes `expected`, scaled to a maximum of 1. Return the notes."""
    images, notes = list_data(data, **options)
    magnitudes = np.array(map_images(images, lambda _, decoded: np.abs(decoded.pixels)))
    np.testing.assert_allclose(magnitudes, expected / expected.max(), atol=1e-5)
    assert images[0].coil_count == coil_count
    return "\n".join(notes)


@pytest.mark.parametrize("suffix", ["h5", "npz"])
@pytest.mark.parametrize(("order", "axes"), [((0, 1, 2, 3), "slice coil ky kx"), ((0, 2, 3, 1), "slice ky kx coil")])
def test_conventional_layouts_are_recognized_and_reported(tmp_path, suffix, order, axes):
    path, kspace = tmp_path / f"a.{suffix}", KSPACE.transpose(order)
    assert f'read as axes = "{axes}"' in check_images(save_arrays(path, kspace=kspace))
    assert f'"{axes} complex"' in check_images(save_arrays(path, kspace=np.stack([kspace.real, kspace.imag], -1)))


def test_any_axis_order_can_be_named(tmp_path):
    names, parts = ["complex", "slice", "coil", "ky", "kx"], np.stack([KSPACE.real, KSPACE.imag])
    for order in list(permutations(range(5)))[::7]:
        np.save(tmp_path / "a.npy", parts.transpose(order))
        assert not check_images(tmp_path / "a.npy", axes=" ".join(names[axis] for axis in order))
    np.save(tmp_path / "a.npy", VOLUME[:, None, None] * MAPS)
    check_images(tmp_path / "a.npy", axes="Slice, coil, y, x")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axes": "slice coils ky kx"}, 'did you mean "coil"'),
        ({"axes": "slice coil y kx"}, "must name y and x"),
        ({"axes": "coil coil ky kx"}, "repeat only slice"),
        ({"axes": "coil ky kx"}, r"names 3 axes.*\(3, 4, 24, 20\)"),
        ({"axes": "complex coil ky kx"}, "complex axis of length 2"),
        ({"axes": "rgb coil y x"}, "rgb axis"),
        ({"slice_axis": 2}, "slice_axis = 2"),
    ],
)
def test_invalid_axes_are_rejected(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        list_data(save_arrays(tmp_path / "a.h5", kspace=KSPACE), **options)


@pytest.mark.parametrize("size", [(24, 20), (25, 21)])
@pytest.mark.parametrize("is_centered", [True, False])
def test_calgary_campinas_layout_and_plain_fft_are_centered(tmp_path, size, is_centered):
    volume = make_volume(3, size)
    kspace = np.fft.fft2(volume[:, None] * simulate_coil_maps(6, *size), norm="ortho")
    stored = np.moveaxis(np.fft.fftshift(kspace, (2, 3)) if is_centered else kspace, 1, -1)
    path = save_arrays(tmp_path / "a.h5", kspace=np.ascontiguousarray(stored, np.complex64).view(np.float32))
    notes = check_images(path, volume, 6)
    assert 'fftshift = "both"' in notes
    assert "alternate" in notes
    assert ("from the corner" in notes) != is_centered
    check_images(path, np.fft.fftshift(volume, (1, 2)), 6, fftshift="none")
    with find_files(path)[0].open_contents() as contents:
        coil_images = centered_fft(contents.kspace.read_kspace(1), inverse=True)
    np.testing.assert_allclose(coil_images, volume[1] * simulate_coil_maps(6, *size), atol=1e-5)


def test_an_uncertain_image_origin_must_be_set(tmp_path):
    path = save_arrays(tmp_path / "a.h5", kspace=KSPACE * (-1.0) ** np.arange(20))
    with pytest.raises(InputError, match='fftshift = "x"'):
        list_data(path)
    check_images(path, fftshift="x")
    periodic = np.tile(2 + np.sin(2 * np.pi * np.arange(20) / 20), (3, 4, 24, 1))
    periodic += np.sin(2 * np.pi * np.arange(24) / 24)[:, None] / 2
    with pytest.raises(InputError, match="origin is ambiguous"):
        list_data(save_arrays(tmp_path / "a.npz", kspace=centered_fft(periodic)))
    check_images(save_arrays(path, kspace=centered_fft(periodic)), periodic[:, 0])


def test_matlab_kspace_is_preferred_to_its_mask_and_maps(tmp_path):
    arrays = {"kspace": np.moveaxis(KSPACE[0], 0, -1), "mask": np.eye(24, 20)}
    path = save_arrays(tmp_path / "a.mat", **arrays, sens_maps=np.moveaxis(MAPS, 0, -1))
    assert "only kspace is read, not mask, sens_maps" in check_images(path, VOLUME[:1])
    check_images(f"{path}#kspace", VOLUME[:1])
    with pytest.raises(InputError, match='axes = "ky kx coil" or axes = "ky kx slice"'):
        list_data(save_arrays(path, **arrays))
    check_images(save_arrays(path, **arrays, image=VOLUME[1] / VOLUME[1].max()), VOLUME[1:2], 1)
    with pytest.raises(InputError, match="several arrays"):
        list_data(save_arrays(path, **arrays, weights=VOLUME[1]))
    save_arrays(path, kspace=KSPACE.transpose(2, 3, 0, 1))
    with pytest.raises(InputError, match='"ky kx slice coil" or axes = "ky kx coil slice"'):
        list_data(path)
    check_images(path, slice_axis=2)


def test_unnamed_arrays_are_not_mistaken_for_images(tmp_path):
    np.save(path := tmp_path / "a.npy", KSPACE[0])
    with pytest.raises(InputError, match='peaks as k-space does; set axes = "slice ky kx"'):
        list_data(path)
    check_images(path, VOLUME[:1], axes="coil ky kx")
    image = VOLUME[0] / VOLUME[0].max() * np.exp(1j * np.linspace(0, 6, 20))
    np.save(path, np.stack([image.real, image.imag]))
    with pytest.raises(InputError, match='axes = "complex y x"'):
        list_data(path)
    check_images(path, VOLUME[:1], 1, axes="complex y x")
    np.save(path, small_object := np.pad(make_volume(1, (96, 96))[0] + 0j, 120))
    check_images(path, np.abs(small_object)[None], 1)


def test_undersampling_is_judged_by_the_values(tmp_path):
    mask = (np.arange(20) % 2 == 0) | (abs(np.arange(20) - 10) < 3)
    check_images(save_arrays(tmp_path / "a.h5", kspace=KSPACE, mask=mask))
    low_pass = abs(np.arange(20) - 10) < 5
    for arrays, zero_count in (({"kspace": KSPACE * mask}, 8), ({"kspace": KSPACE * low_pass, "mask": low_pass}, 11)):
        with pytest.raises(InputError, match=f"undersampled: its k-space is zero in {zero_count} of 20 columns"):
            check_images(save_arrays(tmp_path / "a.h5", **arrays))
    with find_files(tmp_path)[0].open_contents() as contents:  # the header and raw slices are still available
        assert contents.kspace[:4] == (3, 4, (24, 20), (24, 20))
        np.testing.assert_array_equal(contents.kspace.read_kspace(2), KSPACE[2] * low_pass)
    padded = KSPACE * (np.arange(20) > 3)  # partial Fourier
    check_images(save_arrays(tmp_path / "a.h5", kspace=padded), np.linalg.norm(centered_fft(padded, True), axis=1))


def test_bart_kspace_images_maps_and_masks(tmp_path):
    slices = KSPACE.transpose(2, 3, 1, 0).reshape(24, 20, 1, 4, *[1] * 9, 3)
    assert "other types" not in check_images(save_cfl(tmp_path / "ksp.cfl", slices).parent)
    check_images(save_cfl(tmp_path / "img.cfl", np.moveaxis(VOLUME, 0, 2)), coil_count=1)
    with pytest.raises(InputError, match=r"ksp\.cfl holds k-space, but .*img\.cfl holds complex images.*pattern"):
        list_data(tmp_path)
    check_images(tmp_path / "ksp*")
    for stored in (np.moveaxis(MAPS, 0, -1)[:, :, None], np.moveaxis(MAPS, 0, -1)[None]):
        np.testing.assert_array_equal(read_coil_maps(save_cfl(tmp_path / "sens.cfl", stored)), MAPS[None])
    with pytest.raises(InputError, match="2 sets of maps"):
        read_coil_maps(save_cfl(tmp_path / "sens.cfl", np.stack([stored] * 2, -1)))
    mask = VOLUME[0] > 0
    np.testing.assert_array_equal(read_masks(save_cfl(tmp_path / "pattern.cfl", mask[None]), "inpainting")[0], mask)
    (tmp_path / "ksp.cfl").write_bytes(bytes(8))
    with pytest.raises(InputError, match=r"8 bytes, but the shape \(24, 20, 1, 4"):
        list_data(tmp_path / "ksp.cfl")
    (tmp_path / "ksp.hdr").unlink()
    with pytest.raises(InputError, match=r"ksp\.hdr is missing"):
        list_data(tmp_path / "ksp.cfl")
    with pytest.raises(InputError, match="not an array file"):
        read_coil_maps(tmp_path / "img.hdr")


def test_3d_kspace_is_transformed_along_kz(tmp_path):
    volume = make_volume(10)
    kspace = centered_fft(volume * MAPS[:, None], axes=(1, 2, 3))
    assert '"ky kx kz coil"' in check_images(save_cfl(tmp_path / "a.cfl", kspace.transpose(2, 3, 1, 0)), volume)
    with pytest.raises(InputError, match='axes = "coil kz ky kx"'):
        list_data(path := save_arrays(tmp_path / "a.h5", kspace=kspace))
    check_images(path, volume, axes="coil kz ky kx")
    with pytest.raises(InputError, match="for a 3-D scan, or slice_axis = 2"):
        list_data(save_cfl(tmp_path / "a.cfl", KSPACE.transpose(2, 3, 0, 1)))
    check_images(tmp_path / "a.cfl", slice_axis=2)
    kspace[:, ::2] = 0
    with pytest.raises(InputError, match="undersampled"):
        check_images(save_arrays(path, kspace=kspace), axes="coil kz ky kx", fftshift="none")


def save_ismrmrd(path, kspace, first_column=0, first_row=0, column_step=1, trajectory="cartesian"):
    """Write shuffled acquisitions of (slices, coils, readout, columns) with two averages, after a noise scan."""
    import ismrmrd

    slice_count, coil_count, height, width = kspace.shape
    spaces = "".join(
        f"<{name}><matrixSize><x>{x}</x><y>{width}</y><z>1</z></matrixSize>"
        f"<fieldOfView_mm><x>{5 * x}</x><y>{5 * width}</y><z>5</z></fieldOfView_mm></{name}>"
        for name, x in (("encodedSpace", height), ("reconSpace", height // 2))
    )
    limits = f"<minimum>0</minimum><maximum>{width - first_column - 1}</maximum>"
    limits += f"<center>{width // 2 - first_column}</center>"
    xml = f"""<ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD">
        <subjectInformation><patientID>p7</patientID></subjectInformation>
        <experimentalConditions><H1resonanceFrequency_Hz>1</H1resonanceFrequency_Hz></experimentalConditions>
        <encoding>{spaces}<encodingLimits><kspace_encoding_step_1>{limits}</kspace_encoding_step_1></encodingLimits>
        <trajectory>{trajectory}</trajectory></encoding></ismrmrdHeader>"""
    acquisitions = [ismrmrd.Acquisition.from_array(np.ones((coil_count, 7), np.complex64))]
    acquisitions[0].set_flag(ismrmrd.ACQ_IS_NOISE_MEASUREMENT)
    for column in np.random.default_rng(0).permutation(range(first_column, width, column_step)):
        for index in range(slice_count):
            for average, error in enumerate((0.5, -0.5) if column == width // 2 else (0,)):
                samples = np.pad(kspace[index, :, first_row:, column] + error, ((0, 0), (2, 0)), constant_values=9)
                center = height // 2 - first_row + 2
                line = ismrmrd.Acquisition.from_array(samples.astype(np.complex64), discard_pre=2, center_sample=center)
                line.idx.slice, line.idx.average, line.idx.kspace_encode_step_1 = index, average, column - first_column
                acquisitions.append(line)
    path.unlink(missing_ok=True)
    with ismrmrd.File(str(path)) as file:
        file["dataset"].header, file["dataset"].acquisitions = ismrmrd.xsd.CreateFromDocument(xml), acquisitions
    return path


@pytest.mark.slow
def test_ismrmrd_acquisitions_are_assembled_by_their_counters(tmp_path):
    kspace = centered_fft(np.pad(VOLUME[:, None] * MAPS, ((0, 0), (0, 0), (12, 12), (0, 0))))
    notes = check_images(path := save_ismrmrd(tmp_path / "a.h5", kspace))
    assert all(text in notes for text in ("noise", "averaged", "cropped from 48×20 to the declared 24×20"))
    assert list_data(path).images[0].patient == "p7"
    with h5py.File(path, "a") as file:
        file["dataset/csm"] = np.rec.fromarrays([MAPS.real.mT[None], MAPS.imag.mT[None]], names="real,imag")
    np.testing.assert_array_equal(read_coil_maps(path), MAPS[None])
    save_ismrmrd(path, kspace, first_column=4, first_row=10)
    kspace[..., :4] = kspace[..., :10, :] = 0
    check_images(path, np.linalg.norm(centered_fft(kspace, True), axis=1)[:, 12:-12])
    with pytest.raises(InputError, match="undersampled"):
        check_images(save_ismrmrd(path, centered_fft(VOLUME[:, None] * MAPS), column_step=2))
    with pytest.raises(InputError, match="radial trajectory"):
        list_data(save_ismrmrd(path, kspace[:1], trajectory="radial"))


@pytest.mark.parametrize("offset", [0, 8, 20])
def test_off_center_kspace_keeps_its_magnitude_and_maps_when_resized(tmp_path, offset):
    volume, maps = make_volume(1, (128, 128)), simulate_coil_maps(2, 128, 128)
    path = save_arrays(tmp_path / "a.h5", kspace=np.roll(centered_fft(volume[:, None] * maps), offset, 2))
    settings = Settings(size=32, crop="whole", phase="measured")
    (image,) = map_images(list_data(path).images, lambda _, decoded: prepare_image(decoded, settings), "complex")
    np.testing.assert_allclose(np.hypot(*image.pixels), resize_image(volume[0], 32, 32), atol=0.005)
    assert np.abs((image.maps.conj() * resize_image(maps, 48, 48)).sum(0))[16:32, 16:32].min() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "column_count"), [("embedded", 20), ("separate", 10)])
def test_embedded_calibration_lines_belong_to_the_kspace(tmp_path, mode, column_count):
    import ismrmrd

    with ismrmrd.File(str(path := save_ismrmrd(tmp_path / "a.h5", KSPACE[:1]))) as file:
        header, lines = file["dataset"].header, file["dataset"].acquisitions[:]
        for line in (line for line in lines if line.idx.kspace_encode_step_1 % 2):
            line.set_flag(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)
        header.encoding[0].parallelImaging = ismrmrd.xsd.parallelImagingType(
            accelerationFactor=ismrmrd.xsd.accelerationFactorType(kspace_encoding_step_1=2, kspace_encoding_step_2=1),
            calibrationMode=ismrmrd.xsd.calibrationModeType(mode),
        )
        file["dataset"].header, file["dataset"].acquisitions = header, lines
    with find_files(path)[0].open_contents() as contents:
        assert contents.kspace.read_sampling(0).any(0).sum() == column_count


def test_resampling_is_described():
    settings = Settings(size=32, crop="whole")
    assert describe_resampling([(32, 32)], settings) == describe_resampling([(64, 64)], Settings(size=32)) == []
    assert describe_resampling([(40, 32), (32, 32)], settings) == ["1 of the images is cropped from 40×32 to 32×32"]
    assert describe_resampling([(64, 64), (64, 64), (16, 16)], settings) == [
        "3 of the images are resized from 64×64 and other sizes to 32×32, 1 enlarged"
    ]


@pytest.mark.slow
def test_coil_maps_equal_sigpys(monkeypatch):
    from sigpy.mri.app import EspiritCalib

    noise = np.random.default_rng(0).normal(0, 0.01, (4, 24, 20, 2)).view(complex)[..., 0]
    maps = estimate_coil_maps(kspace := KSPACE[0] + noise)

    def run_sigpy(calibration):
        padded = np.pad(calibration, ((0, 0), (14, 14), (14, 14)))
        return EspiritCalib(padded, 20, crop=0, max_iter=30, show_pbar=False).run()

    monkeypatch.setattr(espirit, "_compute_maps", run_sigpy)
    np.testing.assert_allclose(maps, estimate_coil_maps(kspace), atol=1e-5)

"""Patch extraction from color images, complex images and k-space."""

import h5py
import numpy as np
import pytest
import torch
from helpers import make_smooth_image, write_kspace
from PIL import Image

from core.config.settings import Settings
from core.data import coils
from core.data.patch_extraction import extract_patches
from core.measurement.operators.mri import resize_maps
from core.utils.errors import InputError
from core.utils.shape import Shape


@pytest.mark.parametrize(("suffix", "dtype"), [("png", np.uint8), ("tif", np.uint16), ("npy", np.float32)])
def test_color_and_rectangular_patches(tmp_path, suffix, dtype):
    import tifffile

    images = [np.dstack([make_smooth_image(3 * i + c, (8, 12)) for c in range(3)]) for i in range(6)]
    for index, image in enumerate(images := [(200 * image).astype(dtype) for image in images]):
        write = {"png": lambda path, array: Image.fromarray(array).save(path), "tif": tifffile.imwrite, "npy": np.save}
        write[suffix](tmp_path / f"{index}.{suffix}", image)
    patches = extract_patches(Settings(data=str(tmp_path), size=8, width=12, colour=True))[0]
    np.testing.assert_array_equal(patches.pixels, np.moveaxis(images, -1, 1))
    assert extract_patches(Settings(data=str(tmp_path), size=4, width=6))[0].pixels.shape == (24, 4, 6)


def test_simulated_phase_preserves_magnitude_and_measured_phase_is_kept(image_directory, tmp_path):
    gray, phased = (
        extract_patches(Settings(data=str(image_directory), size=16, phase=phase))[0] for phase in (None, "simulated")
    )
    np.testing.assert_allclose(np.hypot(*np.moveaxis(phased.pixels, 1, 0)), gray.pixels, atol=1e-3)
    assert np.angle(phased.pixels[:, 0] + 1j * phased.pixels[:, 1]).std() > 1
    np.save(path := tmp_path / "scans.npy", scans := (phased.pixels[:, 0] + 1j * phased.pixels[:, 1])[::4])
    with pytest.raises(InputError, match="is complex; set phase"):
        extract_patches(Settings(data=str(path), size=16))
    patches = extract_patches(Settings(data=str(path), size=16, phase="measured"))[0]
    np.testing.assert_array_equal(patches.pixels[:, 0] + 1j * patches.pixels[:, 1], scans)


@pytest.mark.parametrize("coil_count", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_fastmri_volumes_yield_their_reconstructions_and_coil_maps(tmp_path, coil_count):
    for index in range(3):
        write_kspace(tmp_path / f"file{index}.h5", index, coil_count, gain=10.0**-index)
    keys = {"data": str(tmp_path), "size": 48, "crop": "whole", "matrix": "fourier", "phase": "measured"}
    patches, summary = extract_patches(Settings(**keys))
    assert (summary["subjects"], patches.low, patches.peak) == ([1, 1, 1], 0, 1)
    with h5py.File(tmp_path / "file2.h5") as file:
        target = file["reconstruction_rss" if coil_count > 1 else "reconstruction_esc"][:]
    np.testing.assert_allclose(np.hypot(*np.moveaxis(patches.pixels[-2:], 1, 0)), target / target.max(), atol=1e-4)
    assert (patches.maps is None) == (coil_count == 1)
    if coil_count > 1:
        maps = resize_maps(torch.from_numpy(patches.maps[-1:]), Shape(2, 48, 48))[0].numpy()
        assert np.abs((maps.conj() * coils.simulate_coil_maps(4, 96, 48)[:, 24:72]).sum(0))[4:-4, 4:-4].min() > 0.99

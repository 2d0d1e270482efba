"""Reading a user's k-space."""

import numpy as np
import pytest
import torch
from helpers import make_smooth_image

from core.config.settings import Settings
from core.data.espirit import centered_fft
from core.inference.raw_measurements import read_measurements
from core.measurement.problem import Problem
from core.utils.errors import InputError

IMAGE = 40 * make_smooth_image(0, (12, 16))
KSPACE = centered_fft(IMAGE)


@pytest.fixture
def read_kspace(image_directory, tmp_path):
    settings = Settings(data=str(image_directory), matrix="fourier", phase="simulated", size=12, width=16)

    def read(kspace, maps=None):
        np.save(kspace_file := tmp_path / "kspace.npy", kspace)
        if maps is not None:
            np.save(tmp_path / "maps.npy", maps)
        maps_file = None if maps is None else tmp_path / "maps.npy"
        return read_measurements(Problem(settings), settings, kspace_file, None, maps_file)

    return read


def test_backprojection_of_full_kspace_is_the_image_in_its_original_units(read_kspace):
    measurements = read_kspace(KSPACE)
    real, imaginary = measurements.peak * measurements.operator.adjoint(measurements.y[0]).view(2, 12, 16)
    np.testing.assert_allclose(torch.complex(real, imaginary), IMAGE, atol=1e-3)


@pytest.mark.parametrize(
    ("kspace", "maps", "message"),
    [
        (np.fft.ifftshift(KSPACE), None, r"peaks at \(0, 0\)"),
        (0 * KSPACE, None, "zero at every"),
        (KSPACE, np.ones((2, 12, 16), complex), r"--coils .* \(2, 12, 16\)"),
    ],
)
def test_invalid_kspace_is_rejected(read_kspace, kspace, maps, message):
    with pytest.raises(InputError, match=message):
        read_kspace(kspace, maps)

"""Generating sensing matrices and reading them from files."""

import numpy as np
import pytest

from core.data import matrices
from core.utils.errors import InputError


def test_row_counts_avoid_floating_point_error():
    rates = (0.1, 0.2, 0.3, 0.4)
    assert [matrices.ceil_fraction(rate, 32**2) for rate in rates] == [103, 205, 308, 410]
    assert [matrices.ceil_fraction(rate, 50**2) for rate in rates] == [250, 500, 750, 1000]
    assert [matrices.ceil_fraction(rate, 64**2) for rate in rates] == [410, 820, 1229, 1639]
    assert matrices.ceil_fraction(0.07, 100) == 7


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.ones((5, 60)), r"expected \(m, size × width\)"),
        (np.ones(64), "holds no matrix"),
        (np.full((5, 64), np.nan), "NaN"),
        (np.full((5, 64), 1e300), "infinite"),
        (np.zeros((5, 64)), "all zero"),
        (np.array([{"a": 1}]), "Python objects"),
        (np.array([["a"] * 4]), "no matrix of numbers"),
    ],
)
def test_invalid_matrix_is_rejected(tmp_path, matrix, message):
    np.save(tmp_path / "A.npy", matrix)
    with pytest.raises(InputError, match=message):
        matrices.read_matrix(tmp_path / "A.npy")


def test_oversized_matrix_is_rejected_before_reading(tmp_path):
    np.lib.format.open_memmap(tmp_path / "A.npy", "w+", np.float32, (2**15, 2**16))  # a sparse file of 8 GiB
    with pytest.raises(InputError, match="too large for memory"):
        matrices.read_matrix(tmp_path / "A.npy")
    (tmp_path / "A.npy").unlink()

"""Adjoints, pseudo-inverses and reference values of the built-in operators."""

import numpy as np
import pytest
import scipy.fft
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from core.config import registry
from core.config.settings import Settings
from core.data import matrices
from core.measurement import operators, sizes
from core.measurement.factory import build_operator
from core.measurement.operators import build_matrix_operator
from core.measurement.operators.mri import PerImageOperator, build_multicoil_operator
from core.measurement.stage import MeasurementStage
from core.utils.shape import Shape


def make_matrix_factory(is_sparse, is_complex):
    def build(size, rate):
        rng = np.random.default_rng(1)
        shape = matrices.ceil_fraction(rate, size * size), size * size
        matrix = (rng.normal(size=shape) + (1j * rng.normal(size=shape) if is_complex else 0)) * 7
        return build_matrix_operator(scipy.sparse.csr_array(matrix) if is_sparse else matrix)

    return build


# The others need training patches or imply their rate, and have tests of their own.
OPERATORS = {name: registry.OPERATORS.load(name) for name in ("gaussian", "radon", "inpainting", "dct", "fourier")}
FACTORIES = OPERATORS | {f"file-{s}-{c}": make_matrix_factory(s, c) for s in (False, True) for c in (False, True)}
IMAGE_TYPES = [{}, {"phase": "simulated"}, {"colour": True}]
PROBLEMS = [{"matrix": name} | keys for name in OPERATORS for keys in IMAGE_TYPES]
PROBLEMS += [{"matrix": "fourier", "coils": 3} | keys for keys in IMAGE_TYPES[:2]]


def to_matrix(operator):
    return operator(torch.eye(operator.size**2)).T.double().numpy()


def draw_complex(*shape, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(np.complex64)


def to_rows(images):
    return torch.from_numpy(np.hstack([images.real.reshape(len(images), -1), images.imag.reshape(len(images), -1)]))


def assert_is_adjoint(operator, batch_size=3):
    torch.manual_seed(0)
    x = torch.randn(batch_size, operator.image_shape.n, requires_grad=True)
    v = torch.randn_like(operator(x))
    assert torch.allclose((operator(x) * v).sum(1), (x * operator.adjoint(v)).sum(1), atol=2e-4)
    assert torch.allclose(torch.autograd.grad((operator(x) * v).sum(), x)[0], operator.adjoint(v), atol=1e-5)
    assert torch.allclose(normal := operator.apply_normal(x), operator.adjoint(operator(x)), atol=1e-5)
    assert torch.allclose(torch.autograd.grad(normal, x, normal)[0], operator.apply_normal(normal), atol=1e-4)


@pytest.mark.parametrize("name", FACTORIES)
@given(size=st.integers(4, 13), rate=st.floats(0.01, 1))
def test_adjoint_identity(name, size, rate):
    operator = FACTORIES[name](size, rate)
    torch.manual_seed(0)
    x = torch.randn(3, size * size, requires_grad=True)
    v = torch.randn_like(operator(x))
    assert torch.allclose((operator(x) * v).sum(1), (x * operator.adjoint(v)).sum(1), atol=1e-4)
    assert torch.allclose(torch.autograd.grad((operator(x) * v).sum(), x)[0], operator.adjoint(v), atol=1e-5)
    if name in OPERATORS:
        assert v.shape[1] == matrices.count_rows(name, size, rate)


@pytest.mark.slow
@pytest.mark.parametrize("keys", PROBLEMS, ids=str)
@given(height=st.integers(4, 11), width=st.integers(4, 11), rate=st.floats(0.05, 1))
def test_adjoint_and_pinv_for_every_shape(keys, height, width, rate):
    settings = Settings(**keys, size=height, width=width, rate=rate).resolved()
    assert_is_adjoint(operator := build_operator(settings))
    a = operator(torch.eye(settings.shape.n)).T.double().numpy()
    assert len(a) == sizes.get_measurement_count(settings)
    assert keys["matrix"] == "gaussian" or np.linalg.norm(a, 2) < 1.001
    v = np.random.default_rng(0).normal(size=(2, len(a)))
    expected = np.linalg.solve(a @ a.T + 0.5 * np.eye(len(a)), v.T).T @ a
    np.testing.assert_allclose(operator.pinv(torch.tensor(v).float(), 0.5), expected, atol=1e-3)


@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.parametrize("max_rows", [4096, 0], ids=["exact", "iterative"])
def test_pinv_solves_the_regularized_system(name, max_rows, monkeypatch):
    monkeypatch.setattr(operators.base, "MAX_GRAM_ROWS", max_rows)
    operator = FACTORIES[name](8, 0.4)
    a = to_matrix(operator)
    v = np.random.default_rng(0).normal(size=(3, len(a)))
    v[0] = 0
    expected = np.linalg.solve(a @ a.T + 0.05 * np.eye(len(a)), v.T).T @ a
    np.testing.assert_allclose(operator.pinv(torch.tensor(v).float(), 0.05), expected, atol=2e-4)


@pytest.mark.parametrize("name", sorted(FACTORIES.keys() - {"gaussian"}))
def test_spectral_norm_is_one(name):
    assert np.linalg.norm(to_matrix(FACTORIES[name](12, 0.3)), 2) == pytest.approx(1, abs=1e-4)


def test_gaussian_matches_the_reference_implementation():
    raw = np.random.default_rng(0).normal(0, 1 / np.sqrt(103), (103, 1024))
    np.testing.assert_allclose(
        to_matrix(OPERATORS["gaussian"](32, 0.1)), raw / np.linalg.norm(raw, axis=1).max(), atol=1e-7
    )


def get_block_indices(size, rows, columns):
    return {row * size + column for row in rows for column in columns}


@pytest.mark.parametrize(
    ("size", "fixed"),
    [
        (32, get_block_indices(32, range(10), range(10)) | get_block_indices(32, [10], range(3))),
        (50, get_block_indices(50, range(16), range(15)) | get_block_indices(50, range(10), [15])),
        (64, get_block_indices(64, range(20), range(20)) | get_block_indices(64, [20], range(10))),
    ],
)
def test_dct_rows_match_the_reference_implementation(size, fixed):
    assert set(matrices.sample_dct_rows(size, 0.1)) == fixed
    others = sorted(set(range(size * size)) - fixed)
    indices = np.random.default_rng(0).choice(
        others, matrices.ceil_fraction(0.3, size * size) - len(fixed), replace=False
    )
    rows = sorted([*fixed, *indices])
    x = np.random.default_rng(1).random((size, size))
    y = OPERATORS["dct"](size, 0.3)(torch.tensor(x).float().view(1, -1))[0]
    np.testing.assert_allclose(y, scipy.fft.dctn(x, norm="ortho").ravel()[rows], atol=1e-4)


def test_fourier_samples_the_center_of_kspace():
    lines = np.flatnonzero(matrices.build_fourier_mask(32, 0.25).all(axis=1))
    assert len(lines) == 8
    assert {0, 1, 31} <= set(lines)
    x = np.random.default_rng(0).random((32, 32))
    kspace = np.fft.fft2(x, norm="ortho")[lines].ravel()
    y = OPERATORS["fourier"](32, 0.25)(torch.tensor(x).float().view(1, -1))[0]
    np.testing.assert_allclose(y, np.concatenate([kspace.real, kspace.imag]), atol=1e-5)


def test_sparse_matrix_file_is_not_densified(tmp_path):
    scipy.sparse.save_npz(tmp_path / "A.npz", scipy.sparse.eye_array(100, 256**2, format="coo"))
    assert build_matrix_operator(matrices.read_matrix(tmp_path / "A.npz")).raw.matrix.layout == torch.sparse_csr


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_a_complex_matrix_multiplies_a_complex_image(convert):
    matrix, images = draw_complex(9, 20), draw_complex(2, 20, seed=1)
    assert_is_adjoint(operator := build_matrix_operator(convert(matrix), Shape(2, 4, 5)))
    torch.testing.assert_close(operator(to_rows(images)) * operator.scale, to_rows(images @ matrix.T))
    assert operator.scale == pytest.approx(np.linalg.norm(matrix, 2), rel=1e-4)


@pytest.mark.slow
@given(st.integers(4, 13), st.integers(4, 13), st.integers(1, 5), st.sampled_from([(0, 1), (1, 0), (0, 0)]))
def test_multicoil_matches_sigpy_sense(height, width, coil_count, lines):
    import sigpy.mri  # takes seconds

    maps, images = draw_complex(coil_count, height, width), draw_complex(2, height, width, seed=1)
    mask = np.random.default_rng(0).random((height, width)) < 0.7
    mask &= np.add.outer(lines[0] * np.arange(height), lines[1] * np.arange(width)) % 2 == 0
    operator = build_multicoil_operator(Shape(2, height, width), np.fft.ifftshift(mask), maps)
    sense = sigpy.mri.linop.Sense(maps, weights=mask.astype(np.float32))
    kspace = np.stack([sense(image) for image in images])
    expected = to_rows(np.fft.ifftshift(kspace, (2, 3))[:, :, np.fft.ifftshift(mask)])
    assert (operator(to_rows(images)) * operator.scale - expected).norm() < 1e-5 * expected.norm()
    backprojection = to_rows(np.stack([sense.H(scan) for scan in kspace]))
    assert (operator.adjoint(expected) * operator.scale - backprojection).norm() < 1e-5 * backprojection.norm()
    assert (
        operator.apply_normal(to_rows(images)) * operator.scale**2 - backprojection
    ).norm() < 1e-5 * backprojection.norm()


@given(st.integers(4, 13), st.integers(4, 13), st.sampled_from([0, 1, 3]), st.booleans(), st.sampled_from([1, 2]))
def test_normal_operator_with_fully_sampled_lines(height, width, coil_count, are_rows, channels):
    mask = np.arange(height)[:, None] % 3 == 0 if are_rows else np.arange(width) % 3 == 1
    maps = draw_complex(coil_count, height, width) if coil_count else None
    operator = build_multicoil_operator(Shape(channels, height, width), mask | np.zeros((height, width), bool), maps)
    assert_is_adjoint(operator)
    assert operator.has_full_lines


def test_per_image_masks_and_maps():
    shape, maps = Shape(2, 6, 9), draw_complex(4, 3, 6, 9)
    masks = np.random.default_rng(0).random((4, 6, 9)) < np.array([0.2, 0.4, 0.6, 0.8])[:, None, None]
    operator, x, indices = PerImageOperator(shape, masks, maps), torch.randn(3, shape.n), np.array([2, 0, 3])
    bound, y = operator.unpack_measurements(
        MeasurementStage(operator).measure(x, indices, operator.get_side_info(indices))
    )
    assert_is_adjoint(bound)
    for row, backprojection, image in zip(x, bound.adjoint(y), indices, strict=True):
        single = build_multicoil_operator(shape, masks[image], maps[image])
        torch.testing.assert_close(backprojection[None], single.adjoint(single(row[None])))

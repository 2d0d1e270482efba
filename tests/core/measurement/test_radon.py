"""The matrix-free Radon transform, its noise models, filtered backprojection and the ellipse phantoms."""

from itertools import islice

import numpy as np
import pytest
import torch
from dispatch import OperationCounter
from hypothesis import given
from hypothesis import strategies as st

from core.config import ct_geometry
from core.config.settings import Settings
from core.data.ellipses import generate_dataset, generate_phantoms
from core.evaluation.baselines import build_baseline
from core.evaluation.metrics import compute_psnr_db
from core.measurement.factory import build_operator
from core.measurement.operators import projection, radon
from core.measurement.operators.radon import ParallelBeam, Radon, reconstruct_fbp
from core.measurement.problem import Problem
from core.models.filtered_backprojection import FilteredBackprojection
from core.utils.blocks import SINGLE_BLOCK
from core.utils.errors import InputError
from core.utils.shape import Shape

ELLIPSES = {"data": "random ellipses", "matrix": "radon", "size": 16, "patches": 20}


def build_reference_matrix(height, width, view_count, offset, version):
    """Return the definition: the fraction of each pixel's interval that each detector overlaps."""
    y, x = (grid.ravel() - grid.mean() for grid in np.indices((height, width)))
    angles = (np.arange(view_count) + offset)[:, None, None] * np.pi / view_count
    count = int(np.ceil(np.hypot(height, width))) + 1
    distances = x * np.cos(angles) - y * np.sin(angles) - (np.arange(count)[:, None] - (count - 1) / 2)
    widths = np.maximum(abs(np.cos(angles)), abs(np.sin(angles))) if version == 2 else 1
    overlaps = np.minimum(distances + widths / 2, 0.5) - np.maximum(distances - widths / 2, -0.5)
    return (np.maximum(0, overlaps) / widths).reshape(-1, height * width)


@pytest.mark.parametrize("is_square", [True, False])
@given(
    height=st.integers(4, 11), width=st.integers(4, 11), view_count=st.integers(1, 17),
    offset=st.sampled_from([0, 0.5, 0.3]), chunk_size=st.sampled_from([1, 2**17]), version=st.sampled_from([2, 1]),
)  # fmt: skip
def test_projector_and_adjoint_equal_the_reference_matrix(
    is_square, height, width, view_count, offset, chunk_size, version
):
    width = height if is_square else width
    operator = ParallelBeam(Shape(1, height, width), view_count, offset, version)
    expected = build_reference_matrix(height, width, view_count, offset, version)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(projection, "CPU_CHUNK_SIZE", chunk_size)
        monkeypatch.setattr(radon, "CPU_BATCH_VALUES", max(chunk_size, 2**13))
        np.testing.assert_allclose(operator(torch.eye(height * width)).T, expected, atol=3e-6)
        np.testing.assert_allclose(operator.adjoint(torch.eye(len(expected))), expected, atol=3e-6)


@pytest.mark.parametrize(("view_count", "offset"), [(4, 0), (30, 0.5), (37, 0.1)])
def test_every_view_equals_the_line_integrals_of_a_gaussian(view_count, offset):
    operator, std, (center_x, center_y) = ParallelBeam(64, view_count, offset), 6, (3.3, -5.1)
    y, x = np.indices((64, 64)) - 31.5
    image = np.exp(-((x - center_x) ** 2 + (y - center_y) ** 2) / (2 * std**2))
    angles = (np.arange(view_count) + offset)[:, None] * np.pi / view_count
    positions = np.arange(operator.detector_count) - (operator.detector_count - 1) / 2
    distances = positions - center_x * np.cos(angles) + center_y * np.sin(angles)
    expected = np.sqrt(2 * np.pi) * std * np.exp(-(distances**2) / (2 * std**2))
    actual = operator(torch.tensor(image, dtype=torch.float32).view(1, -1)).view(expected.shape)
    np.testing.assert_allclose(actual, expected, atol=0.008 * expected.max())
    np.testing.assert_allclose(operator.adjoint(torch.ones(1, expected.size)), view_count, rtol=1e-6)


@pytest.mark.slow
def test_lodopab_geometry_forms_no_matrix_and_has_a_matched_adjoint():
    operator, generator = ParallelBeam(362, 1000), torch.Generator().manual_seed(0)
    x, v = torch.randn(1, 362**2, generator=generator), torch.randn(1, 1000 * 513, generator=generator)
    with OperationCounter() as counter:
        y, backprojection = operator(x), operator.adjoint(v)
    assert counter.max_element_count < 3 * v.numel()
    assert sum(buffer.numel() for buffer in operator.buffers()) < v.numel()
    mismatch = (y.double() * v).sum() - (x.double() * backprojection).sum()
    assert abs(mismatch) < 1e-7 * y.norm() * v.norm()
    torch.testing.assert_close(y.view(1000, 513).sum(1), x.sum().expand(1000), rtol=0, atol=0.05)


@given(size=st.integers(4, 1024), view_count=st.integers(1, 10_000))
def test_views_resolve_to_a_rate_that_gives_them_again(size, view_count):
    settings = Settings(matrix="radon", size=size, views=view_count).resolved()
    assert ct_geometry.count_views(size, settings.rate) == settings.resolved().views == view_count


@pytest.mark.parametrize(("size", "rate"), [(50, 0.1), (50, 0.25), (33, 0.1), (32, 0.3), (64, 0.125), (100, 0.07)])
def test_round_rates_keep_their_run_ids(size, rate):
    values = {"matrix": "radon", "size": size, "rate": rate}
    assert ct_geometry.canonicalize_views(values)["rate"] == rate


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"views": 5, "rate": 0.5}, "views = 5, but rate = 0.5 gives 8 views"),
        ({"views": 5, "rate": {"mix": [0.25, 0.5]}}, "mix of rates"),
        ({"matrix.offset": 1.0}, "matrix.offset = 1.0"),
        ({"matrix.attenuation": 0.0}, "matrix.attenuation = 0.0"),
        ({"matrix": "dct", "backprojection": "fbp"}, 'backprojection = "fbp" needs matrix = "radon"'),
        ({"matrix": "dct", "start": "fbp"}, 'start = "fbp" needs matrix = "radon"'),
        ({"colour": True}, "omit colour"),
        ({"peak": 2}, "omit peak"),
        ({"crop": "centre"}, "nothing to crop"),
    ],
    ids=str,
)
def test_invalid_settings_are_rejected(keys, message):
    with pytest.raises(InputError, match=message):
        Problem(Settings(**ELLIPSES | keys))


def test_transmission_counts_are_poisson_at_every_rate():
    settings = Settings(**ELLIPSES, photons=500, rate=0.25, **{"matrix.attenuation": 3.0})
    for problem in (first := Problem(settings), first.at_rate(1.0)):
        x, y = problem.train
        to_counts = lambda y, scale=problem.operator.scale: 500 * torch.exp(-3 / 16 * scale * y)  # noqa: E731
        counts, means = to_counts(y), to_counts(problem.operator(x))
        torch.testing.assert_close(counts, counts.round(), rtol=0, atol=0.01)
        scores = (counts - means) / means.sqrt()
        assert (float(scores.mean()), float(scores.std())) == pytest.approx((0, 1), abs=0.08)
    assert 0.5 < settings.nominal_sigma / first.noise_std < 2


def test_rays_without_photons_are_finite():
    problem = Problem(Settings(**ELLIPSES, photons=5, **{"matrix.attenuation": 50.0}))
    expected_maximum = np.log(5 / 0.1) * 16 / 50 / problem.operator.scale
    assert float(problem.train.y.max()) == pytest.approx(expected_maximum, rel=1e-5)


@pytest.mark.parametrize("indices", [np.arange(2), None], ids=["seeded", "fresh"])
def test_relative_noise_scales_with_each_row(indices):
    noise = Problem(Settings(**ELLIPSES, noise="relative", sigma=0.1)).noise
    y = torch.tensor([[1.0, -3.0], [10.0, 30.0]]).repeat(1, 2000)
    torch.manual_seed(0)
    assert (noise.perturb_measurements(y, indices) - y).std(1).tolist() == pytest.approx([0.2, 2], rel=0.05)


@pytest.mark.parametrize("keys", [{}, {"width": 21}, {"colour": True}], ids=str)
def test_fbp_inverts_a_smooth_image(keys):
    settings = Settings(matrix="radon", size=32, views=62, **keys)
    channels, height, width = settings.shape
    image = torch.outer(torch.hann_window(height), torch.hann_window(width))
    x = (torch.linspace(1, 0.2, channels)[:, None, None] * image).view(1, -1)
    operator = build_operator(settings)
    assert (reconstruct_fbp(operator, operator(x)) - x).norm() < 0.03 * x.norm()


@pytest.mark.parametrize("view_count", [2, 8, 100])
def test_filtered_gradient_step_is_stable_and_better_conditioned(view_count):
    operator = Radon(16, view_count / 16)
    y = operator(torch.eye(256))
    filtered, plain = (
        torch.linalg.eigvalsh(matrix).flip(0)
        for matrix in (FilteredBackprojection(1)(y, 0, operator).detach(), operator.adjoint(y))
    )
    assert filtered[0] < 2
    assert filtered[19] / filtered[0] > 1.2 * plain[19] / plain[0]


@pytest.mark.slow
def test_tuned_fbp_matches_the_published_ellipse_benchmark():
    """Otero Baguer et al. (2020) give 24.18 dB on these 100 images, with a Hann window cut off at 0.705."""
    keys = {"size": 128, "views": 30, "noise": "relative", "sigma": 0.025, "matrix.offset": 0.5, "patches": 1000}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("core.data.ellipses.count_phantoms", lambda _: [1, 100, 100])
        problem = Problem(Settings(**ELLIPSES | keys))
    baseline, cutoff = build_baseline("fbp", problem, problem.operator)
    x, y = problem.test
    assert float(compute_psnr_db(baseline(y, SINGLE_BLOCK), x).mean()) == pytest.approx(24.18, abs=0.1)
    assert cutoff == pytest.approx(0.705, abs=0.07)


def test_phantoms_span_the_range_and_held_out_images_do_not_depend_on_patches():
    assert all((image.min(), image.max()) == (0, 1) for image in islice(generate_phantoms(0, 4, 7), 50))
    small, large = (generate_dataset(Settings(**ELLIPSES | {"patches": count})).patches for count in (20, 40))
    assert len(np.unique(large.pixels, axis=0)) == 40
    for split in ("train", "val", "test"):
        images = small.pixels[getattr(small, split)]
        np.testing.assert_array_equal(images, large.pixels[getattr(large, split)][: len(images)])

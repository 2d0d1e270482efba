"""fastMRI's protocol: masks, the split, reading slices, scores by volume, training and VarNet."""

import copy
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import make_smooth_image, write_scan
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from ablator.worker.scans import build_slice_baseline
from core.config.keys import DRAWN_MASKS
from core.config.settings import Settings
from core.data import scan_listing, scans
from core.data.coils import simulate_coil_maps
from core.data.espirit import centered_fft
from core.data.images import ImageFile
from core.data.scan_masks import ScanMask, draw_column_mask
from core.evaluation.inference_cost import create_flop_counter
from core.evaluation.scoring import score
from core.evaluation.training_cost import estimate_network_cost
from core.evaluation.volume_scores import score_volumes
from core.measurement.factory import build_operator
from core.measurement.scan_slices import measure_slice
from core.models.backends import ExecutionOptions
from core.models.factory import build_network
from core.problem import Problem, ScanProblem
from core.training import Trainer
from core.training.scan_step import ScanTrainingStep
from core.utils.errors import InputError

KEYS = {"protocol": "fastmri", "matrix": "fourier", "acceleration": 2, "center_fraction": 0.2, "size": 16}
NETWORK = {"steps": 2, "layers": 1, "channels": 4, "batch_size": 2, "updates": 4, "precision": "fp32"}
VARNET = {"algorithm": "varnet", "algorithm.map_layers": 1, "algorithm.map_channels": 2}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("scans")
    for seed, (split, coil_count, width) in enumerate(
        [("train", 3, 20), ("train", 1, 23), ("train", 2, 16), ("val", 2, 20), ("test", 4, 21), ("test", 2, 20)]
    ):
        write_scan(path / f"multicoil_{split}/file{seed}.h5", seed, coil_count, width, gain=10.0**-seed)
    return path


def build_problem(directory, **keys):
    settings = Settings(**KEYS | NETWORK | keys, data=str(directory))
    return settings, ScanProblem(settings)


@pytest.mark.parametrize(
    ("kind", "columns"),
    [
        ("random", [4, 9, 10, 14, 23, 24, 25, 26, 28, 29, 32, 35, 41]),
        ("equispaced", [1, 5, 9, 13, 17, 21, 23, 24, 25, 26, 29, 33, 37, 41, 45, 49]),
        ("equispaced_fraction", [1, 6, 12, 17, 23, 24, 25, 26, 28, 33, 39, 44]),
    ],
)
def test_masks_are_those_of_fastmri(kind, columns):
    """The expected columns were drawn by fastmri.data.subsample."""
    mask = draw_column_mask(kind, 50, 4, 0.08, list(map(ord, "file1000000.h5")))
    assert np.flatnonzero(mask.is_sampled).tolist() == columns


@pytest.mark.parametrize("kind", ["random", "equispaced_fraction"])
def test_masks_sample_the_inverse_of_the_acceleration(kind):
    masks = np.concatenate([draw_column_mask(kind, 368, 8, 0.04, [seed]).is_sampled for seed in range(200)])
    assert masks.mean() == pytest.approx(1 / 8, rel=0.03)
    assert np.flatnonzero(masks.all(0)).tolist() == list(range(177, 192))


def test_the_fully_sampled_center_is_found():
    is_sampled = np.zeros((12, 11), bool)
    is_sampled[4:8, 3:9] = is_sampled[0] = True
    assert ScanMask.from_array(is_sampled).center_size == (4, 6)
    assert ScanMask.from_array(is_sampled[[5, 5]]).center_size == (0, 6)
    with pytest.raises(InputError, match="fully sampled center"):
        ScanMask.from_array(~is_sampled).check_center("the mask")


def test_zero_filling_is_scored_by_volume_as_fastmri_does(directory):
    split = build_problem(directory)[1].get_split("test")
    scores = score_volumes(lambda measured: measured.zero_filled[None], split)
    assert [scan.name for scan in split.scans] == ["multicoil_test/file4", "multicoil_test/file5"]
    for index, path in enumerate(Path(scan.path) for scan in split.scans):
        with h5py.File(path) as file:
            kspace, target = file["kspace"][:], file["reconstruction_rss"][:]
        mask = draw_column_mask("random", kspace.shape[-1], 2, 0.2, list(map(ord, path.name))).is_sampled
        estimate = np.linalg.norm(centered_fft(kspace * mask, inverse=True), axis=1)[:, 8:24, 2:18]
        target, estimate = target / target.max(), estimate / target.max()
        expected = {
            "psnr_db": peak_signal_noise_ratio(target, estimate, data_range=1),
            "ssim": np.mean(
                [structural_similarity(*pair, data_range=1) for pair in zip(target, estimate, strict=True)]
            ),
            "nmse": np.sum((estimate - target) ** 2) / np.sum(target**2),
        }
        assert {name: scores[name][0, index].item() for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("shape", [(3, 9, 11), (1, 12, 10), (2, 12, 11)])
@pytest.mark.parametrize("has_columns", [True, False])
def test_a_slice_reveals_only_its_sampled_points_and_keeps_them(shape, has_columns):
    generator = torch.Generator().manual_seed(0)
    kspace, other = torch.randn(2, *shape, dtype=torch.complex64, generator=generator)
    is_sampled = (torch.rand(1 if has_columns else shape[1], shape[2], generator=generator) < 0.3).numpy()
    is_sampled[0 if has_columns else slice(3, 8), 4:7] = True
    mask = ScanMask.from_array(is_sampled)
    measured = measure_slice(kspace, mask, (6, 7))
    changed = measure_slice(torch.where(torch.tensor(is_sampled), kspace, 3 * other), mask, (6, 7))
    x = torch.randn(1, measured.operator.image_shape.n, generator=generator)
    torch.testing.assert_close(changed.y, measured.y, atol=1e-4, rtol=0)
    torch.testing.assert_close(changed.compute_output(x), measured.compute_output(x), atol=1e-3, rtol=0)
    torch.testing.assert_close(measured.compute_output(0 * x)[0], measured.zero_filled)
    full = measure_slice(kspace, ScanMask.from_array(is_sampled | True), (6, 7))
    x = torch.randn(1, full.operator.image_shape.n, generator=generator)
    torch.testing.assert_close(full.compute_output(x)[0], measured.target, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_tuned_baselines_beat_zero_filling(tmp_path):
    radii = np.hypot(*np.ogrid[-1:1:32j, -1:1:64j])
    for seed in range(3):
        image = (radii < 0.8) * (0.5 + (make_smooth_image(seed, (32, 64)) > 0.5))
        with h5py.File(tmp_path / f"{seed}.h5", "w") as file:
            kspace = centered_fft(image * simulate_coil_maps(4, 32, 64))[None]
            file.update(kspace=kspace, reconstruction_rss=image[None])
    problem = build_problem(tmp_path, size=32, width=64, mask="equispaced")[1]
    for name in ("cg", "tv"):
        scores = score_volumes(build_slice_baseline(name, problem)[0], problem.get_split("test"))
        assert scores["psnr_db"].item() > problem.baseline_psnr_db + 3


def test_the_header_gives_the_size_of_a_scan_without_a_target(tmp_path):
    write_scan(path := tmp_path / "a.h5", 0)
    size = "<encoding><reconSpace><matrixSize><x>14</x><y>12</y></matrixSize></reconSpace></encoding>"
    with h5py.File(path, "r+") as file:
        del file["reconstruction_rss"]
        file["ismrmrd_header"] = f'<ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD">{size}</ismrmrdHeader>'
    assert scan_listing.read_target_size(ImageFile(path)) == (14, 12)


def test_a_patient_or_a_copy_is_in_one_split(directory, tmp_path):
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    write_scan(tmp_path / "multicoil_train/second_visit.h5", 20, patient="patient 4")
    write_scan(tmp_path / "multicoil_train/copy.h5", 3, 2, gain=1e-3, patient="anonymous")
    listing = scan_listing.list_scans(Settings(data=str(tmp_path)))
    assert listing.summary["volumes"] == [3, 1, 2]
    assert listing.scan_set.compute_digest() == build_problem(directory)[1].scan_set.compute_digest()


def test_listing_reads_no_whole_slice_and_its_digest_covers_every_slice(tmp_path, monkeypatch):
    for seed in range(3):
        write_scan(tmp_path / f"{seed}.h5", seed, slice_count=4)
    for name, value in {"MAX_WHOLE_DIGEST_BYTES": 0, "BLOCK_BYTES": 8, "MIN_BLOCK_COUNT": 1}.items():
        monkeypatch.setattr(scan_listing, name, value)
    get_volume = scan_listing.get_volume
    monkeypatch.setattr(scan_listing, "get_volume", lambda *a: get_volume(*a)._replace(read_kspace=None))
    digests = set()
    for index in range(4):
        with h5py.File(tmp_path / "0.h5", "r+") as file:
            file["kspace"][index] *= 2
        digests.add(scan_listing.list_scans(Settings(data=str(tmp_path))).scan_set.compute_digest())
    assert len(digests) == 4


def test_reading_stays_a_few_slices_ahead_and_notices_a_changed_file(directory, tmp_path):
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    scan = build_problem(tmp_path)[1].scan_set.scans[0]
    requests = iter([(scan, 0)] * 100)
    next(slices := scans.read_slices(requests))
    assert requests.__length_hint__() == 99 - scans.PREFETCH_COUNT
    os.utime(scan.path, (0, 0))
    with pytest.raises(InputError, match="has changed since the grid was planned"):
        list(slices)


@pytest.mark.slow
def test_training_masks_are_fresh_and_a_resumed_run_draws_the_same(directory, monkeypatch):
    settings, problem = build_problem(directory, updates=6)
    trainer, masks, draw_mask = Trainer(settings, problem), [], problem.train.split.masks.draw_mask
    monkeypatch.setattr(problem.train.split.masks, "draw_mask", lambda *a: masks.append(draw_mask(*a)) or masks[-1])
    for _ in trainer.run_updates():
        if trainer.update_count == 4:
            state = copy.deepcopy(trainer.state_dict())
    assert len({mask.is_sampled.tobytes() for mask in masks}) == 12 + 1  # and the validation volume's, in both epochs
    (resumed := Trainer(settings, problem)).load_state_dict(state)
    list(resumed.run_updates())
    torch.testing.assert_close(resumed.network.state_dict(), trainer.network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("keys", [{"omega": 0.5}, {"loss": "last"}, {"loss": "skip", "skip": 2, "steps": 4}])
def test_the_loss_is_the_weighted_mean_over_steps_and_slices(directory, keys):
    settings, problem = build_problem(directory, recipe="paper", projector="resnet", **keys)
    step = ScanTrainingStep((trainer := Trainer(settings, problem)).recipe, problem.train)
    slices = problem.train.split.iter_slices([5, 2], [(0, 0, 0), (0, 0, 1)])
    errors = [(trainer.network.reconstruct_slice(s) - s.target).square().mean((1, 2)) for _, s in slices]
    step.start_epoch(0, np.array([5, 2]), 0)
    step(torch.tensor([5, 2]))
    torch.testing.assert_close(step.loss_sum, sum(errors) / 2 @ step.step_weights)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [VARNET, {"algorithm": "admm", "projector": "gated"}], ids=["varnet", "admm"])
def test_training_lowers_the_error(directory, keys):
    settings, problem = build_problem(directory, **keys, updates=15, batch_size=1)
    trainer = Trainer(settings, problem, options=ExecutionOptions(recompute=True))
    initial_psnr_db = score(trainer.network, problem.test).psnr_db[-1].mean()
    initial_weights = copy.deepcopy(dict(trainer.network.algorithm.named_parameters()))
    list(trainer.run_updates())
    assert score(trainer.load_best_network(), problem.test).psnr_db[-1].mean() > initial_psnr_db + 0.5
    assert not any(weight.equal(initial_weights[name]) for name, weight in trainer.network.algorithm.named_parameters())


def test_varnet_computes_the_published_update_in_kspace():
    settings = Settings(**KEYS | NETWORK | VARNET | {"steps": 3})
    torch.manual_seed(0)
    network, mask = build_network(settings, build_operator(settings)), draw_column_mask("random", 19, 2, 0.2, [0])
    network.algorithm.eta.data = torch.tensor([0.9, 0.5, 1.2])
    y = (torch.randn(3, 17, 19, dtype=torch.complex64) * torch.tensor(mask.is_sampled)).numpy()
    with torch.no_grad():
        maps, kspace = network.algorithm.estimate_maps(torch.tensor(y)[None], mask.center_size)[0].numpy(), y
        for eta, projector in zip(network.algorithm.eta.tolist(), network.projectors, strict=True):
            image = torch.tensor((centered_fft(kspace, inverse=True) * maps.conj()).sum(0))
            correction = torch.complex(*projector(torch.stack([image.real, image.imag])[None])[0]).numpy()
            kspace = kspace - eta * (kspace - y) * mask.is_sampled + centered_fft(maps * correction)
        actual = network.reconstruct_slice(measure_slice(torch.tensor(y), mask, (17, 19)))[-1]
    np.testing.assert_allclose(actual, np.linalg.norm(centered_fft(kspace, inverse=True), axis=0), atol=1e-3)


def test_varnet_has_the_published_size_and_its_estimated_cost():
    keys = KEYS | {"algorithm": "varnet", "size": 32}
    assert estimate_network_cost(Settings(**keys)).weight_count == pytest.approx(29.9e6, abs=0.05e6)
    settings = Settings(**keys, steps=1, channels=2, layers=3, maps_shape=(1, 3)).resolved()
    network = build_network(settings, build_operator(settings))
    with create_flop_counter() as counter, torch.no_grad():
        network.compute_iterates(network.operator(torch.rand(1, settings.shape.n)))
    assert (
        counter.get_flop_counts()["Global"][torch.ops.aten.convolution] == estimate_network_cost(settings).forward_flops
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *(({key: value}, key) for key, value in {"blocks": 2, "sigma": 0.1, "start": "linear", "patches": 9}.items()),
        *(({key: value}, key) for key, value in {"augment": "crop", "backprojection": "wiener", "coils": 4}.items()),
        ({"learn_matrix": True}, "learn_matrix = true"),
        ({"matrix": "dct"}, 'needs matrix = "fourier"'),
        ({"center_fraction": 0.5}, "below 1/acceleration"),
        ({"mask": "equispaced", "acceleration": 2.5}, "integer acceleration"),
        ({"mask": "mask.npy"}, "is a file"),
        ({"protocol": "simulated", "algorithm": "varnet"}, "needs raw k-space"),
    ],
)
def test_unsupported_keys_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        Settings(**KEYS | keys).resolved()


def test_problem_does_not_simulate_under_the_protocol():
    with pytest.raises(InputError, match="ScanProblem"):
        Problem(Settings(**KEYS))


@pytest.mark.parametrize("kind", DRAWN_MASKS)
def test_drawn_masks_apply_to_simulated_images(image_directory, kind):
    keys = KEYS | {"protocol": None, "mask": kind, "crop": "whole", "data": str(image_directory)}
    problem = Problem(Settings(**keys))
    (index,), x = problem.patches.test[:1], problem.test.x[0].view(16, 16).numpy()
    mask = draw_column_mask(kind, 16, 2, 0.2, [index]).is_sampled
    expected = centered_fft(centered_fft(x) * mask, inverse=True).real
    np.testing.assert_allclose(problem.backproject(problem.test.y[:1]).view(16, 16), expected, atol=1e-5)

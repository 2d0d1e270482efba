"""Validation points within an epoch fill a short run's history, and change nothing else."""

import itertools

import pytest
import torch

from core.config.settings import Settings
from core.evaluation.scoring import compute_final_mse
from core.training import interim_validation
from core.training.interim_validation import InterimValidation
from core.utils.psnr import convert_mse_to_psnr


@pytest.mark.parametrize(("updates", "updates_per_epoch"), [(200, 1125), (1600, 1125), (400, 100), (168_900, 563)])
@pytest.mark.parametrize("blocks", [1, 2])
def test_history_has_enough_points_at_a_small_cost(updates, updates_per_epoch, blocks):
    interim = InterimValidation(Settings(blocks=blocks).resolved(), updates, updates_per_epoch, 4500)
    point_count = sum(map(interim.is_due, range(1, updates + 1)))
    assert point_count + -(-updates // updates_per_epoch) >= 9
    assert point_count * len(interim.indices) <= 0.03 * 3 * 16 * updates
    assert point_count == 0 or updates < 10 * updates_per_epoch


@pytest.mark.slow
def test_points_change_no_weights_survive_a_resume_and_estimate_the_full_score(make_trainer, run_trainer, monkeypatch):
    keys = {"algorithm": "amp", "learn_matrix": True, "updates": 16, "batch_size": 4, "denoising": 0, "steps": 1}
    without_points = run_trainer(**keys)
    monkeypatch.setattr(interim_validation, "MIN_INTERVAL", 6)
    monkeypatch.setattr(interim_validation, "COST_FRACTION", 0.2)
    interrupted, resumed = make_trainer(**keys), make_trainer(**keys)
    list(itertools.islice(interrupted.run_updates(), 12))
    resumed.load_state_dict(interrupted.state_dict())
    list(resumed.run_updates())
    torch.testing.assert_close(resumed.best_weights, without_points.best_weights, rtol=0, atol=0)
    assert not without_points.interim.records
    assert [(point["updates"], point["epoch"]) for point in resumed.interim.records] == [(6, 0.375), (12, 0.75)]
    full_psnr = convert_mse_to_psnr(compute_final_mse(interrupted.network, interrupted.problem.val)).mean()
    assert len(resumed.interim.indices) < len(resumed.problem.val.x)
    assert resumed.interim.records[-1]["val_psnr_db"] == pytest.approx(float(full_psnr), abs=0.1)

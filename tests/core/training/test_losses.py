import pytest
import torch
from torch import nn

from core.config.settings import Settings
from core.training.losses import L1, MSE, LogMSE, compute_step_distances, compute_step_weights
from core.utils.blocks import merge_blocks
from core.utils.shape import Shape


def test_step_weights_follow_the_loss():
    def get_weights(**keys):
        return compute_step_weights(Settings(steps=6, **keys)).tolist()

    assert get_weights(omega=0.5) == [1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1]
    assert get_weights(loss="skip", skip=4) == [0, 1, 0, 0, 0, 1]
    assert get_weights(loss="skip", skip=1) == get_weights(omega=1) == [1] * 6
    assert get_weights(loss="skip", skip=6) == get_weights(loss="last") == [0, 0, 0, 0, 0, 1]


def test_built_in_and_plugin_distances_match_their_formulas():
    iterates, truth = torch.rand(3, 8, 16), torch.rand(8, 16)
    errors = (iterates - truth).reshape(3, 2, 64)

    def to_images(rows):
        return merge_blocks(rows, (2, 2), Shape(1, 4, 4))

    class ReimplementedLogMSE(LogMSE):
        def forward(self, estimate, truth):
            return (1 + (estimate - truth).square().mean((1, 2, 3)) / 0.5).log()

    log_mse = (1 + errors.square().mean(2) / 0.5).log().mean(1)
    cases = {MSE(): errors.square().mean((1, 2)), LogMSE(0.5): log_mse, ReimplementedLogMSE(): log_mse}
    cases |= dict.fromkeys([L1(), nn.L1Loss()], errors.abs().mean((1, 2)))
    for distance, expected in cases.items():
        torch.testing.assert_close(compute_step_distances(distance, iterates, truth, to_images), expected)


@pytest.mark.slow
def test_divergence_guard_accepts_a_negative_distance(run_trainer, monkeypatch):
    monkeypatch.setattr(L1, "reduce_errors", lambda self, errors: errors.square().mean((1, 2)) - 5)
    shifted, mse = (run_trainer(algorithm="amp", distance=name, denoising=10).history[-1] for name in ("l1", "mse"))
    assert shifted["val_psnr_db"] == pytest.approx(mse["val_psnr_db"], abs=0.01)

import numpy as np
import pytest
import torch

from core.inference import tiled_inference
from core.measurement.noise import Noise


def test_tiled_reconstruction_of_a_large_image_has_no_seams(make_network, monkeypatch):
    network = make_network(blocks=2, projector="resnet", normalise=True)
    truth = tiled_inference.ReferenceImage(np.random.default_rng(0).random((1, 150, 131)), 0, 1)
    shape = network.operator.image_shape
    y = tiled_inference.measure_blocks(truth, network.operator, Noise(), torch.device("cpu"))
    untiled = network(y[None])[:, :150, :131].clamp(0, 1)
    monkeypatch.setattr(tiled_inference, "JOINT_WINDOW_SIZE", 32)
    monkeypatch.setattr(tiled_inference, "JOINT_MARGIN", 24)
    windows = []
    image, mse = tiled_inference.reconstruct_image(network.reconstruct_blocks, y, shape, truth, True, windows.append)
    assert len(windows) == 25
    torch.testing.assert_close(image, untiled, atol=1e-3, rtol=0)
    assert mse[-1] == pytest.approx(float((image - truth.to_unit_range()).square().mean()), rel=1e-4)
    per_block, _ = tiled_inference.reconstruct_image(lambda y, _: network.compute_iterates(y), y, shape, truth, False)
    assert (per_block - untiled).abs().max() > 0.02

"""`init`: starting a network from a weights file."""

import pytest
import safetensors.torch
import torch

from core.utils.errors import InputError


@pytest.fixture
def save_weights(make_trainer, tmp_path):
    """A function that saves a network with random weights, and returns the file's path and the weights."""

    def save(name="weights.safetensors", **keys):
        network = make_trainer(**keys).network
        for parameter in network.parameters():
            parameter.data.normal_()
        weights = {key: value.contiguous().clone() for key, value in network.state_dict().items()}
        (torch.save if name.endswith(".pt") else safetensors.torch.save_file)(weights, tmp_path / name)
        return str(tmp_path / name), weights

    return save


@pytest.mark.parametrize(
    ("name", "keys"),
    [("a.safetensors", {"matrix": "dct", "rate": 0.25, "start": "linear"}), ("a.pt", {"blocks": 2, "size": 4})],
)
def test_network_starts_from_the_file_without_pretraining_on_another_problem(make_trainer, save_weights, name, keys):
    path, weights = save_weights(name, start="linear")
    trainer = make_trainer(init=path, denoising=5, **keys)
    assert not list(trainer.run_pretraining())
    trained = dict(trainer.network.named_parameters())
    assert {"algorithm.beta", "projectors.1.0.weight"} <= trained.keys()
    torch.testing.assert_close(trained, {key: weights[key] for key in trained}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"channels": 5}, r"its projectors\.0\.0\.bias has shape \(4,\), and this network's \(5,\)"),
        ({"algorithm": "pgd"}, "it has no algorithm.mu"),
        ({"algorithm": "amp"}, "it has algorithm.alpha, which this network lacks"),
        ({"shared": True}, "differ, and this network shares them"),
    ],
)
def test_weights_of_another_network_are_rejected(make_trainer, save_weights, keys, message):
    with pytest.raises(InputError, match=message):
        make_trainer(init=save_weights()[0], **keys)


def test_pickled_module_is_rejected(make_trainer, tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "module.pt")
    with pytest.raises(InputError, match="a saved state_dict"):
        make_trainer(init=str(tmp_path / "module.pt"))

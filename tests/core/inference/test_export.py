"""`export_network` on untrained networks."""

import io

import pytest
import torch
from torch import nn

from core.config.settings import Settings
from core.inference.export import export_network
from core.measurement.factory import build_operator
from core.models.factory import build_network
from core.utils.errors import InputError

pytestmark = pytest.mark.slow


def build_tiny_network(**keys):
    settings = Settings(algorithm="pgd", size=8, rate=0.5, steps=1, layers=0, channels=2, **keys)
    return build_network(settings, build_operator(settings)).eval()


def test_real_fourier_network_accepts_any_batch_size():
    network = build_tiny_network(matrix="fourier")
    program = torch.export.load(io.BytesIO(export_network(network)[0])).module()
    y = network.operator(torch.rand(7, 64))
    torch.testing.assert_close(program(y), network(y))


class UsesLen(nn.Module):
    def forward(self, image):
        return image.reshape(len(image), 1, 8, 8)


def test_plugin_that_fixes_the_batch_size_is_rejected_with_the_remedy():
    network = build_tiny_network()
    network.projectors[0] = UsesLen()
    with pytest.raises(InputError, match=r"x\.shape\[0\] instead of len\(x\)"):
        export_network(network)

"""Building a plugin operator validates it, and supplies its adjoint and its gradients."""

import sys

import pytest
import torch

from core.config.settings import Settings
from core.measurement.factory import build_operator
from core.utils.errors import InputError

OPERATORS_SOURCE = """
import torch
from core.operators import Operator

class Derived(Operator):
    def __init__(self, size, rate):
        super().__init__(size, rate)
        self.kernels = {"blur": [torch.tensor([[0, 0, 0], [0, 0.5, 0.3], [0, 0.2, 0]]).view(1, 1, 3, 3)]}
    def blur(self, x, kernel):
        return torch.nn.functional.conv2d(x.view(-1, 1, self.size, self.size), kernel, padding=1).flatten(1)
    def forward(self, x):
        return self.blur(x, self.kernels["blur"][0])

class Correct(Derived):
    def adjoint(self, v):
        return self.blur(v, self.kernels["blur"][0].flip(2, 3))

class Detached(Correct):
    def forward(self, x):
        return super().forward(torch.from_numpy(x.detach().numpy()))

class Scaled(Correct):
    def adjoint(self, v):
        return super().adjoint(v) / self.size**2

class Unflipped(Correct):
    def adjoint(self, v):
        return self(v)

class Biased(Derived):
    def forward(self, x):
        return super().forward(x) + 0.1

class Noisy(Derived):
    def forward(self, x):
        return super().forward(x) + 0.1 * torch.randn_like(x)

class Overwrites(Derived):
    def forward(self, x):
        return x.mul_(2)

class Complex(Derived):
    def forward(self, x):
        return torch.fft.fft(x)
"""


@pytest.fixture(autouse=True)
def _operators_module(tmp_path, monkeypatch):
    (tmp_path / "blur_operators.py").write_text(OPERATORS_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("blur_operators", None)


def build_plugin(name):
    return build_operator(Settings(matrix=f"blur_operators:{name}", size=8))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Scaled", r"adjoint is wrong.* by 98\.4%, as it is 0\.0156\d times"),
        ("Unflipped", r"adjoint is wrong.* by \d+\.\d%\."),
        ("Biased", r"not linear.* by \d+\.\d%"),
        ("Noisy", "two calls of forward differ"),
        ("Overwrites", "overwrites its input"),
        ("Complex", "must give real numbers"),
    ],
)
def test_an_invalid_operator_is_rejected_with_its_relative_error(name, message):
    with pytest.raises(InputError, match=message):
        build_plugin(name)


@pytest.mark.parametrize("name", ["Derived", "Detached"])
def test_adjoint_and_gradients_need_only_an_adjoint_or_a_differentiable_forward(name):
    outputs, x = [], torch.randn(3, 64, requires_grad=True)
    for operator in (build_plugin("Correct"), build_plugin(name)):
        backprojection = operator.adjoint(operator(x))
        outputs.append([backprojection, *torch.autograd.grad(backprojection.square().sum(), x)])
    torch.testing.assert_close(*outputs)


def test_unregistered_tensors_move_to_the_device():
    operator = build_plugin("Correct").to("meta")
    assert operator.adjoint(operator(torch.ones(2, 64, device="meta"))).is_meta

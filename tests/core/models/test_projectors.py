import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from core.models import convolutions
from core.models.adapters import instantiate_projector
from core.models.fused_dncnn import build_fused_passes
from core.models.projectors import DnCNN, GatedBlock, GatedResNet, ResNet, UNet


def test_dncnn_matches_the_papers_architecture():
    dncnn = DnCNN(layers=2, channels=4)
    hidden = (module for layer in (dncnn[2], dncnn[3]) for module in (layer.conv, layer.norm, nn.ReLU()))
    reference = nn.Sequential(dncnn[0], nn.ReLU(), *hidden, dncnn[4])
    assert [m.bias is not None for m in dncnn.modules() if isinstance(m, nn.Conv2d)] == [True, False, False, False]
    assert (dncnn[2].norm.eps, dncnn[2].norm.momentum) == (1e-4, 0.95)
    for parameter in dncnn.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    x = torch.randn(5, 1, 7, 7)
    for is_training in (True, False):
        assert torch.allclose(dncnn.train(is_training)(x), reference(x), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("min_element_count", [0, 2**18], ids=["matmul", "conv2d"])
@given(st.integers(0, 2), st.integers(1, 5), st.integers(1, 3), st.integers(1, 6), st.integers(2, 6), st.booleans())
def test_fused_passes_match_the_modules(min_element_count, layers, channels, steps, height, width, is_training):
    torch.manual_seed(0)
    projectors = nn.ModuleList(DnCNN(layers, channels) for _ in range(steps)).double().train(is_training)
    for tensor in projectors.state_dict().values():
        tensor += (torch.rand(tensor.shape) / 3).to(tensor.dtype)
    image, cotangent = torch.randn(2, 3, 1, height, width, dtype=torch.float64)
    results = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(convolutions, "MIN_ELEMENT_COUNT", min_element_count)
        for passes in (projectors, build_fused_passes(projectors, bf16=False)):
            x = leaf = image.clone().requires_grad_()
            for apply in passes:
                x = x + apply(x)
            results.append([x, *torch.autograd.grad(x, [leaf, *projectors.parameters()], cotangent)])
    torch.testing.assert_close(*results)


@given(
    st.sampled_from([ResNet, GatedResNet, UNet]),
    st.integers(0, 5),
    st.integers(4, 19),
    st.integers(4, 19),
    st.integers(1, 3),
)
def test_projectors_preserve_any_shape(projector_class, layers, height, width, channels):
    images = torch.rand(2, channels, height, width)
    assert projector_class(layers, 4, image_channels=channels)(images).shape == images.shape


def test_gated_block_matches_its_equation():
    block, h = GatedBlock(3), 0.1 * torch.randn(2, 3, 5, 4)
    a = block.analyse(h)
    logits = torch.einsum("oi,bihw->bohw", block.gate.weight[:, :, 0, 0], a.abs()) + block.gate.bias.view(3, 1, 1)
    torch.testing.assert_close(block(h), h + block.synthesise(a * torch.sigmoid(20 * logits)))


@pytest.mark.parametrize("projector_class", [ResNet, UNet])
@pytest.mark.parametrize("seed", range(3))
def test_no_relu_is_saturated_at_initialization_on_a_low_contrast_image(projector_class, seed):
    torch.manual_seed(seed)
    projector, active_fractions = projector_class(4, 16), []
    for module in projector.modules():
        if isinstance(module, nn.ReLU):
            module.register_forward_hook(lambda _, __, out: active_fractions.append((out > 0).float().mean((0, 2, 3))))
    projector(0.02 * torch.randn(8, 1, 32, 32))
    assert torch.cat(active_fractions).sub(0.5).abs().max() < 0.45


def test_projector_with_an_optional_sigma_is_not_wrapped_as_a_denoiser():
    class OptionalSigma(ResNet):
        def forward(self, x, sigma=None):
            return super().forward(x)

    assert type(instantiate_projector(OptionalSigma, 2, 4, 1, True, {})) is OptionalSigma

"""Check that a plugin operator is linear, that its adjoint is right, and that its parameters can train."""

import copy

import torch
from torch import Tensor

from core.measurement.operators.plugin import PluginOperator, draw_probes
from core.utils.errors import InputError
from core.utils.rng import use_seed

TOLERANCE = 1e-3  # on relative errors; fp32 rounds at 1e-7


def validate_operator(operator: PluginOperator) -> None:
    """Raise InputError unless the operator is valid, and stays so when its own parameters change."""
    _check_linear_map(operator)
    if not operator.trainable_names:
        return
    (changed := copy.deepcopy(operator)).unfreeze_parameters()
    parameters = [changed.given.get_parameter(name) for name in changed.trainable_names]
    hint = "To keep a parameter fixed, make it a buffer or set requires_grad=False"
    try:
        with torch.enable_grad():
            x = draw_probes(operator.image_shape.n).requires_grad_()
            loss = changed.adjoint(changed(x)).square().sum()
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
    except RuntimeError as error:
        raise InputError(f'"{operator.name}" has parameters, but is not differentiable ({error}). {hint}') from None
    for name in (name for name, gradient in zip(changed.trainable_names, gradients, strict=True) if gradient is None):
        raise InputError(f'"{operator.name}": its parameter {name} receives no gradient, so it cannot train. {hint}')
    with torch.no_grad(), use_seed(0, torch.device("cpu")):
        for parameter in parameters:
            parameter.add_(0.1 * torch.randn_like(parameter) * parameter.abs().mean().clamp(min=1e-2))
    try:
        _check_linear_map(changed)
    except InputError as error:
        raise InputError(f"{error}. This happens once training changes its parameters. {hint}") from None


def _check_linear_map(operator: PluginOperator) -> None:
    """Raise InputError unless `forward` is deterministic, linear and per-image, and `adjoint` is its transpose."""

    def reject(reason: str) -> None:
        raise InputError(f'"{operator.name}" at size = {operator.size}: {reason}')

    def call_checked(method: str, rows: Tensor, length: int | None = None) -> Tensor:
        output = getattr(operator.given, method)(argument := rows.clone())
        if not isinstance(output, Tensor) or output.shape != (len(rows), length or output.shape[-1]):
            expected, actual = f"(batch, {length or 'm'})", tuple(getattr(output, "shape", ()))
            reject(f"{method} must give a tensor of shape {expected}; got {actual} for batch = {len(rows)}")
        if output.is_complex():
            reject(f"{method} must give real numbers, not {output.dtype}; concatenate the real and imaginary parts")
        if not (output.isfinite().all() and output.any()):
            reject(f"{method} returns NaN, infinite values or only zeros")
        if not torch.equal(argument, rows):
            reject(f"{method} overwrites its input")
        return output.detach().double()

    def compute_error(actual: Tensor, expected: Tensor) -> float:
        return float((actual - expected).norm() / expected.norm())

    n = operator.image_shape.n
    x, z = draw_probes(n), draw_probes(n, seed=1)
    y = call_checked("forward", x)
    if (error := compute_error(call_checked("forward", x), y)) > TOLERANCE:
        reject(f"two calls of forward differ by {error:.1%}. Draw random values once, in __init__")
    if (error := compute_error(call_checked("forward", x[-1:]), y[-1:])) > TOLERANCE:
        reject(f"forward mixes the images of a batch: the result for a batch of one differs by {error:.1%}")
    error = compute_error(call_checked("forward", 2 * x - 3 * z), 2 * y - 3 * call_checked("forward", z))
    if error > TOLERANCE:
        reject(f"forward is not linear: A(2x − 3z) differs from 2Ax − 3Az by {error:.1%}")
    v = draw_probes(y.shape[1], seed=2)
    expected, actual = y @ v.double().T, x.double() @ call_checked("adjoint", v, n).T
    if (error := compute_error(actual, expected)) > TOLERANCE:
        factor = float((actual * expected).sum() / expected.square().sum())
        hint = f", as it is {factor:.4g} times Aᵀ" if compute_error(factor * expected, actual) < TOLERANCE else ""
        reject(f"adjoint is wrong: ⟨x, Aᵀv⟩ differs from ⟨Ax, v⟩ by {error:.1%}{hint}. Omit it to use autograd")

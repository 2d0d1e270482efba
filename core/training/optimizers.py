"""Adam and Muon for CUDA graphs: all state is preallocated, and each learning rate is a tensor on the device.

Muon (Jordan et al., 2024) is momentum SGD whose update is orthogonalized before it is applied.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


class ParameterGroup(NamedTuple):
    parameters: Sequence[Tensor]
    lr: Tensor


class Stateful:
    """Unlike torch's optimizers, it loads its state in place, at the addresses that a captured graph uses."""

    state: dict[int, dict[str, Tensor]]  # by parameter index, as in torch's optimizers

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.state}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for index, tensors in saved["state"].items():
            for name, value in tensors.items():
                self.state[index][name].copy_(value)


class Adam(Stateful):
    def __init__(self, groups: Sequence[ParameterGroup], betas: tuple[float, float] = (0.9, 0.999)) -> None:
        self.groups, self.betas = groups, betas
        self.state = {
            index: {
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
                "step": torch.zeros((), device=parameter.device),
            }
            for index, parameter in enumerate(parameter for group in groups for parameter in group.parameters)
        }

    @torch.no_grad()
    def step(self) -> None:
        states = iter(self.state.values())
        for group in self.groups:
            rows = [(p, p.grad, *state.values()) for p, state in zip(group.parameters, states, strict=False)]
            if rows := [row for row in rows if row[1] is not None]:
                parameters, gradients, exp_avgs, exp_avg_sqs, steps = map(list, zip(*rows, strict=True))
                adam(
                    parameters, gradients, exp_avgs, exp_avg_sqs, [], steps, fused=True, capturable=True, lr=group.lr,
                    beta1=self.betas[0], beta2=self.betas[1], eps=1e-8, weight_decay=0, amsgrad=False, maximize=False,
                )  # fmt: skip


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of `matrices` (batch, rows, columns) near 1, in five Newton–Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(Stateful):
    """Nesterov momentum without weight decay. Unlike torch's Muon, it takes convolutions, batched by shape."""

    def __init__(self, group: ParameterGroup, momentum: float, bf16: bool = False) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for weight in group.parameters:
            by_shape.setdefault(weight.shape, []).append(weight)
        self.groups = [ParameterGroup(weights, group.lr) for weights in by_shape.values()]
        self.momentum, self.dtype = momentum, torch.bfloat16 if bf16 else torch.float32
        self.state, index = {}, 0
        for weights in by_shape.values():
            self.state[index] = {"velocity": torch.zeros_like(torch.cat(weights)).unflatten(0, (len(weights), -1))}
            index += len(weights)

    @torch.no_grad()
    def step(self) -> None:
        for (weights, lr), state in zip(self.groups, self.state.values(), strict=True):
            velocity = state["velocity"]
            gradients = torch.cat([torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
            gradients = gradients.view_as(velocity)
            lookahead = gradients.add(velocity.mul_(self.momentum).add_(gradients), alpha=self.momentum)
            # Orthogonalization commutes with column order. With channels last, the updates get the weights' strides.
            rows = lookahead.movedim(2, -1)
            updates = orthogonalize(rows.flatten(2).to(self.dtype)).to(rows.dtype).reshape(rows.shape) * lr
            torch._foreach_sub_(list(weights), updates.movedim(-1, 2).unbind())

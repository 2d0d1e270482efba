"""Recovery from loss spikes, without host synchronization."""

from collections.abc import Sequence

import torch
from torch import Tensor

from core.training.optimizers import Stateful

SPIKE_FACTOR = 10  # times the moving average of the MSE loss
LR_BACKOFF, LR_RECOVERY = 0.7, 1.03  # multiply `lr_scale` after a spike, and after any other update
PARAMETER_EMA_RATE, LOSS_EMA_RATE = 0.1, 0.03


class DivergenceGuard(Stateful):
    """On a spike, zeroes the gradients, resets the parameters to their moving average and lowers the learning rates."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters, self.parameter_emas = list(parameters), list(map(torch.zeros_like, parameters))
        self.loss_emas, self.lr_scale = parameters[0].new_zeros(2), parameters[0].new_ones(())
        self.state = {index: {"recent": ema} for index, ema in enumerate(self.parameter_emas)}
        self.state[len(parameters)] = {"usual": self.loss_emas, "rate": self.lr_scale}

    @torch.no_grad()
    def check_loss(self, loss: Tensor, mse_loss: Tensor) -> Tensor:
        """Return the loss to record, which after a spike is its moving average. Call it before the optimizers step."""
        is_first = self.loss_emas[1] == 0
        is_spike = ~(is_first | (mse_loss < SPIKE_FACTOR * self.loss_emas[1]))
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad.masked_fill_(is_spike, 0)
        _lerp_tensors(self.parameters, self.parameter_emas, is_spike.float())
        _lerp_tensors(self.parameter_emas, self.parameters, torch.where(is_first, 1, PARAMETER_EMA_RATE))
        losses = torch.where(is_spike, self.loss_emas, torch.stack([loss, mse_loss]))
        self.loss_emas.lerp_(losses, torch.where(is_first, 1, LOSS_EMA_RATE))
        self.lr_scale.mul_(torch.where(is_spike, LR_BACKOFF, LR_RECOVERY)).clamp_(max=1)
        return losses[0]


def _lerp_tensors(tensors: list[Tensor], targets: list[Tensor], fraction: Tensor) -> None:
    differences = torch._foreach_sub(targets, tensors)
    torch._foreach_mul_(differences, fraction)
    torch._foreach_add_(tensors, differences)

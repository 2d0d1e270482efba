"""The speed baseline: the paper's networks in an eager fp32 loop, with a dense matrix and PyTorch's defaults."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from core.config.settings import Settings
from core.measurement.problem import Problem
from core.training.cuda_graphs import Workload
from core.utils.hardware import set_cudnn_autotuning


def get_batch_and_matrix(settings: Settings, problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    x, y = (values[: settings.resolved().batch_size] for values in problem.train)
    return x, y, problem.operator(torch.eye(settings.size**2, device=x.device)).T.contiguous()


def build_eager_dncnn(settings: Settings) -> nn.Module:
    width = settings.channels
    layers: list[nn.Module] = [nn.Conv2d(1, width, 3, padding=1), nn.ReLU(inplace=True)]
    for _ in range(settings.layers):
        layers += [nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width, 1e-4, 0.95), nn.ReLU(True)]
    return nn.Sequential(*layers, nn.Conv2d(width, 1, 3, padding=1, bias=False))


def build_adam_update(model: nn.Module, compute_loss: Callable[[], Tensor]) -> Workload:
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def run_update() -> float:
        optimizer.zero_grad()
        (loss := compute_loss()).backward()
        optimizer.step()
        return loss.item()

    return run_update


def build_eager_update(settings: Settings, problem: Problem) -> Workload:
    set_cudnn_autotuning(False)
    x, y, a = get_batch_and_matrix(settings, problem)
    projectors = nn.ModuleList(build_eager_dncnn(settings) for _ in range(settings.steps))
    mixers = nn.ModuleList(nn.Conv2d(i + 2, 1, 1) for i in range(settings.steps))
    mu = nn.ParameterList(torch.ones(()) for _ in range(settings.steps))
    shape, algorithm = (-1, 1, settings.size, settings.size), settings.algorithm

    def compute_loss() -> Tensor:
        estimate = v = torch.zeros_like(x)
        z, t, gradients, loss = y, 1.0, [], x.new_zeros(())
        for i, projector in enumerate(projectors):
            if algorithm == "demun":
                gradients.append(((y - estimate @ a.T) @ a).view(shape))
                updated = mixers[i](torch.cat([estimate.view(shape), *gradients], 1)).flatten(1)
            else:
                updated = estimate + z @ a if algorithm == "amp" else v + mu[i] * (y - v @ a.T) @ a
            estimate, previous = updated + projector(updated.view(shape)).flatten(1), estimate
            t, t_previous = (1 + math.sqrt(1 + 4 * t * t)) / 2, t
            v = estimate + (t_previous - 1) / t * (estimate - previous) if algorithm == "nesterov" else estimate
            if algorithm == "amp":
                perturbed = updated + 0.03 * (probe := torch.randn_like(x))
                difference = perturbed + projector(perturbed.view(shape)).flatten(1) - estimate
                z = y - estimate @ a.T + z * (probe * difference).sum(1, keepdim=True) / 0.03 / len(a)
            loss = loss + nn.functional.mse_loss(estimate, x)
        return loss

    return build_adam_update(nn.ModuleList([projectors, mixers, mu]).to(x.device), compute_loss)

"""Recipes: the optimizers, parameter groups and learning-rate schedule. A recipe never changes the loss."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from core.measurement.problem import Pairs
from core.models.backends import ExecutionOptions
from core.models.unrolled import Unrolled
from core.training.divergence_guard import DivergenceGuard
from core.training.initialization import classify_algorithm_layers, classify_projector
from core.training.optimizers import Adam, Muon, ParameterGroup, Stateful


class Paper:
    """The paper's recipe: Adam at a constant learning rate, without gradient clipping."""

    FREEZES_BATCH_NORM = False

    def __init__(self, network: Unrolled, pairs: Pairs, options: ExecutionOptions) -> None:
        self.network, self.options, self.device = network, options, pairs.x.device
        self._parameters_by_name = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.parameters = list(self._parameters_by_name.values())
        self.optimizers = self._build_optimizers(network.settings.lr)
        self.stateful_components: list[Stateful] = [*self.optimizers]

    def _build_optimizers(self, lr: float) -> list[Adam | Muon]:
        return [Adam([ParameterGroup(self.parameters, torch.tensor(lr, device=self.device))])]

    def prepare_update(self, update_index: int, total_updates: int) -> None:
        """Set everything that varies between updates. This runs before each one, outside the CUDA graph."""

    def step(self, loss: Tensor, mse_loss: Tensor) -> Tensor:
        """Apply and clear the gradients of `loss`, and return the loss to record."""
        for optimizer in self.optimizers:
            optimizer.step()
        for parameter in self.parameters:
            parameter.grad = None
        return loss

    def state_dict(self) -> list[dict[str, Any]]:
        return [component.state_dict() for component in self.stateful_components]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for component, state in zip(self.stateful_components, states, strict=True):
            component.load_state_dict(state)


class Fast(Paper):
    """Muon for the hidden convolutions and Adam for the rest, with warm-up, decay, clipping and frozen BatchNorm."""

    FREEZES_BATCH_NORM = True
    HIDDEN_LR_FACTOR, VECTOR_LR_FACTOR = 25, 2  # times lr / depth, since the layers' updates accumulate
    ALGORITHM_LR_FACTOR, OPERATOR_LR_FACTOR = 25, 1  # times lr
    MOMENTUM = 0.85
    WARMUP_FRACTION, DECAY_FRACTION = 0.1, 0.5

    def __init__(self, network: Unrolled, pairs: Pairs, options: ExecutionOptions) -> None:
        self.batch_norms = [module for module in network.modules() if isinstance(module, _BatchNorm)]
        network.eval()
        x, y = (rows[: math.prod(network.block_grid)] for rows in pairs)
        image = network.to_images(x, network.block_grid)
        self.roles = {
            "projectors": classify_projector(network.projectors[0], image, network.record_contexts(y)),
            "algorithm": classify_algorithm_layers(network, y),
        }
        # AMP feeds the projector's divergence div into z. That is unstable when div > m, and trains best close to it.
        self.needs_divergence_guard = network.has_repeated_projections(pairs.y[:2])
        network.train()
        super().__init__(network, pairs, options)
        self.guard = DivergenceGuard(self.parameters) if self.needs_divergence_guard else None
        self.stateful_components += filter(None, [self.guard])

    def _get_group(self, parameter_name: str) -> tuple[str, str]:
        """Return the group of any parameter of the network: the key in `roles` that gives its depth, and its kind."""
        submodule, _, path = parameter_name.partition(".")
        path = path.partition(".")[2] if submodule == "projectors" else path
        if submodule in self.roles and (role := self.roles[submodule].by_name.get(path)):
            return (submodule, role) if role in ("vector", "last", "hidden") else ("projectors", "other")
        kinds = {"algorithm": "coefficient", "wiener": "coefficient", "gains": "vector", "operator": "operator"}
        return "projectors", (kinds | {"fbp": "coefficient"}).get(submodule, "other")

    def _compute_lr_factor(self, submodule: str, kind: str, parameters: list[Tensor]) -> float:
        if kind == "last":
            return min([1, *(32 / weight.shape[1] for weight in parameters)])
        depth = max(self.roles[submodule].depth, 2)
        factors = {"vector": self.VECTOR_LR_FACTOR / depth, "hidden": self.HIDDEN_LR_FACTOR / depth}
        return (factors | {"coefficient": self.ALGORITHM_LR_FACTOR, "operator": self.OPERATOR_LR_FACTOR}).get(kind, 1)

    def _build_optimizers(self, lr: float) -> list[Adam | Muon]:
        lr *= min(1, 5 / self.network.settings.steps) ** 0.5  # the steps' updates accumulate too
        # Checkpoints store the optimizers' state in this order.
        groups: dict[tuple[str, str], list[Tensor]] = defaultdict(
            list, {("projectors", kind): [] for kind in ("vector", "last", "other", "coefficient")}
        )
        for name, parameter in self._parameters_by_name.items():
            groups[self._get_group(name)].append(parameter)
        peak_lrs = [self._compute_lr_factor(*key, parameters) * lr for key, parameters in groups.items()]
        self.peak_lrs = torch.tensor(peak_lrs, device=self.device)
        self.lrs = self.peak_lrs.clone()
        kinds = list(zip((kind for _, kind in groups), map(ParameterGroup, groups.values(), self.lrs), strict=True))
        adam = Adam([group for kind, group in kinds if kind != "hidden"], betas=(self.MOMENTUM, 0.99))
        return [adam, *(Muon(group, self.MOMENTUM, self.options.bf16) for kind, group in kinds if kind == "hidden")]

    def prepare_update(self, update_index: int, total_updates: int) -> None:
        warmup = (update_index + 1) / (self.WARMUP_FRACTION * total_updates)
        # A quadratic decay ends at such low rates that weight averaging would add nothing.
        decay = ((1 - update_index / total_updates) / self.DECAY_FRACTION) ** 2
        torch.mul(self.peak_lrs, min(warmup, decay, 1.0), out=self.lrs)
        if self.guard:
            self.lrs *= self.guard.lr_scale
        for norm in self.batch_norms:  # the statistics of a small batch add noise and remove the patches' brightness
            if norm.training:
                norm.eval()

    def step(self, loss: Tensor, mse_loss: Tensor) -> Tensor:
        loss = self.guard.check_loss(loss, mse_loss) if self.guard else loss
        nn.utils.clip_grad_norm_(self.parameters, 1.0)
        return super().step(loss, mse_loss)

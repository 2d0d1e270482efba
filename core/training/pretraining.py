"""The `fast` recipe's pretraining: the first projector is trained as a denoiser, then copied to every step."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.config.keys import KEYS, Role, get_parent_key
from core.measurement.operators import Operator
from core.measurement.problem import Pairs
from core.models.algorithms import Algorithm, DataFidelity, Projection
from core.models.backends import Backend
from core.models.parameter_kinds import explain_no_pretraining, find_loaded_parameters
from core.models.unrolled import Unrolled
from core.training.cuda_graphs import CudaGraphRunner
from core.training.initialization import initialize_projector
from core.training.recipes import Fast
from core.training.sampling import Sampler
from core.training.step import TrainingStep
from core.utils.cache import CacheEntry, make_key
from core.utils.hardware import describe_platform
from core.utils.rng import get_default_rng_state, set_default_rng_state

# Pretraining trains a single projector, so it cannot depend on these keys. The cache key includes all others.
UNROLLING_KEYS = {
    *("algorithm", "steps", "backprojection", "start", "shared", "pass_features"),
    *("distance", "loss", "omega", "skip", "updates", "epochs", "flop_budget", "learn_matrix", "augment", "rate_mix"),
}
_DENOISER_SETTINGS = {"steps": 1, "pass_features": False, "distance": "mse", "arguments": {}}
_DENOISER_SETTINGS |= {"start": "zero", "backprojection": "adjoint"}


class _SingleProjection(Algorithm):
    def forward(self, x: Tensor, data: DataFidelity, projections: Sequence[Projection]) -> Iterator[Tensor]:
        yield projections[0](data.y)


class _DenoisingStep(TrainingStep):
    MIN_SIGMA, MAX_SIGMA = 0.03, 0.5

    def __init__(self, recipe: Fast, pairs: Pairs, operator: Operator) -> None:
        super().__init__(recipe, pairs)
        self.operator = operator  # the run's measurement operator, which the denoiser network lacks

    def denoise(self, x: Tensor) -> Tensor:
        return self.network.compute_iterates(x, options=self.options)[0]

    def compute_losses(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Draw a log-uniform σ per patch, and divide its squared error by σ so that low noise levels contribute."""
        sigma = self.MIN_SIGMA * (math.log(self.MAX_SIGMA / self.MIN_SIGMA) * torch.rand_like(x[:, :1])).exp()
        loss = (self.compute_squared_errors(x, y, sigma) / sigma).mean()
        return loss, loss

    def compute_squared_errors(self, x: Tensor, y: Tensor, sigma: Tensor) -> Tensor:
        return (self.denoise(x + sigma * torch.randn_like(x)) - x).square()


class _RegularizedDenoisingStep(_DenoisingStep):
    """Penalizes the projector's Jacobian, for algorithms such as AMP that are unstable unless it is small."""

    MIN_SIGMA, MAX_SIGMA = 0.05, 2.0  # the wide range teaches it to damp iterates that begin to diverge
    PENALTY_SIGMA = 0.02  # divided by m/n, the largest mean Jacobian diagonal at which AMP is stable
    PROBE_EPSILON = 0.03

    @torch.no_grad()  # a learned operator must get no gradient from pretraining
    def _draw_noise(self, x: Tensor, operator: Operator) -> Tensor:
        """Draw white noise or, for half the patches, noise in the range of Aᵀ, along which the iterates diverge."""
        white = torch.randn_like(x)
        in_range = operator.adjoint(operator(white))  # smooth under the DCT
        in_range = in_range / in_range.square().mean(1, keepdim=True).sqrt()
        return torch.where(torch.rand_like(x[:, :1]) < 0.5, in_range, white)

    def compute_squared_errors(self, x: Tensor, y: Tensor, sigma: Tensor) -> Tensor:
        """Add the error that extra noise of `penalty_sigma` would cause, estimated by a finite difference."""
        operator, y = self.operator.unpack_measurements(y)
        noisy = x + sigma * self._draw_noise(x, operator)
        output, perturbed = self.denoise(torch.cat([noisy, noisy + self.PROBE_EPSILON * torch.randn_like(x)])).chunk(2)
        penalty_sigma = self.PENALTY_SIGMA / (y.shape[1] / x.shape[1])
        return (output - x).square() + (penalty_sigma / self.PROBE_EPSILON * (perturbed - output)).square()


class Pretrainer:
    """Trains the first projector of `run_recipe.network` in place. The run's RNG state must be active.

    The parameters that `loaded_names` names keep their values.
    """

    def __init__(self, run_recipe: Fast, pairs: Pairs, sampler: Sampler, loaded_names: set[str]) -> None:
        network, options = run_recipe.network, run_recipe.options._replace(recompute=False)
        self.settings, self.projectors, self.device = network.settings, network.projectors, pairs.x.device
        self._sampler, self._is_regularized = sampler, run_recipe.needs_divergence_guard
        if options.backends.training == Backend.COMPILED:  # it is compiled only for the run's batch size
            options = options._replace(backends=options.backends._replace(training=Backend.TORCH))
        settings, operator = self.settings.model_copy(update=_DENOISER_SETTINGS), Operator(network.operator.image_shape)
        denoiser = Unrolled(settings, operator, _SingleProjection(1), [self.projectors[0]])
        self._loaded = [
            p for name, p in self.projectors[0].named_parameters() if name in loaded_names and p.requires_grad
        ]
        with self._freeze_loaded_parameters():
            self.recipe = Fast(denoiser, pairs, options)
        step_class = _RegularizedDenoisingStep if self._is_regularized else _DenoisingStep
        self.graph_runner = CudaGraphRunner(step := step_class(self.recipe, pairs, network.operator))
        self.update_count, self.total_updates = 0, self.settings.count_pretraining_updates(len(pairs.x))
        denoiser.eval()
        if _is_already_trained(step, pairs.x[: self.settings.pretraining_batch_size]):
            self.total_updates = 0
        else:
            roles, image = self.recipe.roles["projectors"].by_name, denoiser.to_images(pairs.x[:1])
            initialize_projector(self.projectors[0], roles, image, **denoiser.record_contexts(pairs.x[:1])[0])
        denoiser.train()

    @contextmanager
    def _freeze_loaded_parameters(self) -> Iterator[None]:
        for parameter in self._loaded:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in self._loaded:
                parameter.requires_grad_(True)

    @property
    def is_finished(self) -> bool:
        return self.update_count >= self.total_updates

    @cached_property
    def _batches(self) -> Tensor:
        indices = self._sampler.sample_patches(self.total_updates, self.settings.pretraining_batch_size)
        return torch.from_numpy(indices).to(self.device)

    def run_update(self) -> None:
        self.recipe.prepare_update(self.update_count, self.total_updates)
        with self._freeze_loaded_parameters():
            self.graph_runner(self._batches[self.update_count])
        self.update_count += 1

    def copy_to_every_step(self) -> None:
        for projector in self.projectors[1:]:
            projector.load_state_dict(self.projectors[0].state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.update_count, "optimisers": self.recipe.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.update_count = state["done"]
        self.recipe.load_state_dict(state["optimisers"])

    def compute_cache_key(self, inputs_id: str) -> str:
        """Hash all inputs of pretraining, before its first update. `inputs_id` covers the patches and plugin files."""
        values = {
            name: value
            for name, value in self.settings.resolve_values().items()
            if get_parent_key(name) not in UNROLLING_KEYS
            and (self._is_regularized or KEYS[name].role is not Role.PROBLEM)
        }
        platform = describe_platform(self.device), self.recipe.options.bf16, self.recipe.options.backends
        state = hashlib.sha256()
        # A plugin algorithm may have drawn random numbers, which changes both the initial weights and the RNG state.
        for tensor in (*self.projectors[0].parameters(), *get_default_rng_state(self.device).values()):
            if tensor is not None:
                state.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        inputs = inputs_id, values, self.total_updates, self._is_regularized, platform, state.digest()
        return make_key("denoiser", *inputs)

    def export_denoiser(self) -> CacheEntry:
        weights = {name: value.to("cpu", copy=True) for name, value in self.projectors[0].state_dict().items()}
        return {"weights": weights, "generators": get_default_rng_state(self.device)}

    def import_denoiser(self, entry: CacheEntry) -> None:
        """Set the weights and the RNG state to what pretraining would have left."""
        self.projectors[0].load_state_dict(entry["weights"])
        set_default_rng_state(entry["generators"], self.device)
        self.update_count = self.total_updates


def build_pretrainer(run_recipe: Fast, pairs: Pairs, sampler: Sampler) -> tuple[Pretrainer | None, list[str]]:
    """Return the run's pretrainer if it has one, and notes for the log if its projector restricts pretraining."""
    network = run_recipe.network
    if not network.settings.count_pretraining_updates(len(pairs.x)):
        return None, []
    loaded_names = find_loaded_parameters(network)
    if reason := explain_no_pretraining(network, loaded_names):
        return None, [f"no pre-training: {reason}"]
    notes = [f"pre-training keeps the loaded weights {', '.join(sorted(loaded_names))}"] if loaded_names else []
    return Pretrainer(run_recipe, pairs, sampler, loaded_names), notes


@torch.no_grad()
def _is_already_trained(step: _DenoisingStep, x: Tensor) -> bool:
    """Return True if the output MSE is below 0.7 · min(noise variance, image variance).

    On dark images even a zero output has an MSE below the noise variance, but not below the image variance.
    """
    noise = 0.1 * torch.from_numpy(np.random.default_rng(0).normal(size=x.shape)).to(x)
    return bool((step.denoise(x + noise) - x).square().mean() < 0.7 * x.var().clamp(max=0.1**2))

"""Locate the first non-finite update of a run that diverged, by replaying its last updates with a check after each.

Training itself reads nothing back from the device within an epoch, so it cannot tell which update went wrong.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from core.training.trainer import EpochRecord, Trainer
from core.utils.interleaving import wait_for_device

MAX_LISTED_NORMS = 6
MIN_SNAPSHOT_INTERVAL = 200  # in updates, so that copying the state does not slow a run with short epochs


class Divergence(NamedTuple):
    description: str
    last_finite_weights: dict[str, Tensor]


def _copy_state(state: dict[str, Any]) -> dict[str, Any]:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), state)


class DivergenceMonitor:
    """Runs a trainer's updates, and keeps a recent finite copy of its state. `checkpoint` is restored if given."""

    def __init__(self, trainer: Trainer, checkpoint: dict[str, Any] | None = None) -> None:
        self.trainer = trainer
        self.divergence: Divergence | None = None
        if checkpoint:
            trainer.load_state_dict(checkpoint)
        self._snapshot = (checkpoint or {}).get("last_finite_state") or _copy_state(trainer.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """Return the trainer's checkpoint. If that is not finite, it also holds the state from which to replay."""
        is_finite = self.is_state_finite() and not self.trainer.has_diverged
        return self.trainer.state_dict() | ({} if is_finite else {"last_finite_state": self._snapshot})

    def is_state_finite(self) -> bool:
        """Return False if a weight or the current epoch's loss is not finite. This waits for the device."""
        wait_for_device(self.trainer.device)
        tensors = [self.trainer.state_dict()["loss_sum"], *(p.detach() for p in self.trainer.recipe.parameters)]
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())

    def run_updates(self) -> Iterator[EpochRecord | None]:
        """Yield as `Trainer.run_updates` does. After a divergence, also yield None for each replayed update."""
        trainer = self.trainer
        for record in trainer.run_updates():
            is_due = record and trainer.update_count >= self._snapshot["update"] + MIN_SNAPSHOT_INTERVAL
            if is_due and not trainer.has_diverged and self.is_state_finite():
                self._snapshot = _copy_state(trainer.state_dict())
            yield record
        if trainer.has_diverged or not self.is_state_finite():
            final_state = _copy_state(trainer.state_dict())
            trainer.load_state_dict(self._snapshot)
            yield from self._replay(final_state["update"])
            trainer.load_state_dict(final_state)

    def _replay(self, final_update_count: int) -> Iterator[None]:
        trainer, network = self.trainer, self.trainer.network
        trainer.graph_runner.capturer = None  # hooks do not run in a CUDA graph
        start_count, initial_weights = trainer.update_count, self._snapshot["network"]
        yield from trainer.run_pretraining()
        if not self.is_state_finite():
            self.divergence = Divergence("pre-training made the weights non-finite", initial_weights)
            return
        if trainer.pretrainer and not start_count:
            trainer.pretrainer.copy_to_every_step()
        weights, previous_norms = _copy_state(network.state_dict()), None
        with ExitStack() as stack:
            recorder = _UpdateRecorder(trainer, stack)
            for record in trainer.run_updates():
                if not self.is_state_finite() or (record and trainer.has_diverged):
                    self.divergence = Divergence(recorder.describe(previous_norms), weights)
                    return
                if trainer.update_count >= final_update_count:
                    break
                weights, previous_norms = _copy_state(network.state_dict()), recorder.get_gradient_norms()
                recorder.clear()
                yield
        description = f"one of updates {start_count + 1} to {final_update_count} was non-finite, but not in a replay"
        self.divergence = Divergence(description, initial_weights)


class _UpdateRecorder:
    """Records the iterates and the unclipped gradients of an update, until `stack` exits."""

    def __init__(self, trainer: Trainer, stack: ExitStack) -> None:
        self.trainer, network = trainer, trainer.network
        self.bad_step: int | None = None
        self.norms: dict[str, list[Tensor]] = {}  # by submodule
        network.iterate_hook = self._record_iterates
        stack.callback(setattr, network, "iterate_hook", None)
        for name, parameter in network.named_parameters():
            if parameter.requires_grad:
                submodule = ".".join(name.split(".")[: 2 if name.startswith("projectors.") else 1])
                stack.enter_context(parameter.register_post_accumulate_grad_hook(partial(self._record_norm, submodule)))

    def clear(self) -> None:
        self.bad_step, self.norms = None, {}

    def _record_iterates(self, iterates: list[Tensor]) -> None:
        if self.trainer.network.training:
            self.bad_step = next((step for step, x in enumerate(iterates, 1) if not x.isfinite().all()), None)

    def _record_norm(self, submodule: str, parameter: Any) -> None:
        self.norms.setdefault(submodule, []).append(parameter.grad.abs().double().norm())

    def get_gradient_norms(self) -> dict[str, float]:
        return {name: float(torch.stack(norms).norm()) for name, norms in self.norms.items()}

    def describe(self, previous_norms: dict[str, float] | None) -> str:
        norms, step_count = self.get_gradient_norms(), self.trainer.settings.steps
        if self.bad_step:
            cause = f"the estimate of step {self.bad_step} of {step_count} is not finite"
        elif all(map(math.isfinite, norms.values())):
            cause = "every estimate and gradient is finite, but the loss or the updated weights are not"
        else:
            cause = "every step's estimate is finite, but the gradients are not"
        text = f"first bad update {self.trainer.update_count}: {cause}. Gradient norms: {_format_norms(norms)}"
        return f"{text}; one update earlier: {_format_norms(previous_norms)}" if previous_norms else text


def _format_norms(norms: dict[str, float]) -> str:
    """List the largest norms, starting with those that are not finite."""
    ranked = sorted(norms.items(), key=lambda item: (-item[1] if math.isfinite(item[1]) else -math.inf, item[0]))
    listed = [f"{name} {norm:.3g}" for name, norm in ranked[:MAX_LISTED_NORMS]]
    return ", ".join(listed) + (f" and {len(ranked) - len(listed)} more" if len(ranked) > len(listed) else "")

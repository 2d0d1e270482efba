"""The training loop, which can be checkpointed after any update and resumed exactly."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from core.config.registry import RECIPES
from core.config.settings import Settings
from core.evaluation import training_cost
from core.evaluation.scoring import compute_final_mse
from core.measurement.problem import Problem
from core.measurement.scan_problem import ScanPairs
from core.models.backends import Backend, ExecutionOptions
from core.models.factory import build_network
from core.models.unrolled import Unrolled
from core.training.backend_selection import select_options
from core.training.batches import BatchSource
from core.training.budget import resolve_budget
from core.training.cuda_graphs import CudaGraphRunner
from core.training.initial_weights import load_initial_weights
from core.training.interim_validation import InterimValidation
from core.training.pretraining import Pretrainer, build_pretrainer
from core.training.sampling import Sampler
from core.training.scan_step import ScanTrainingStep
from core.training.step import TrainingStep
from core.utils import hardware
from core.utils.cache import Cache
from core.utils.interleaving import Pacer, release_turn, wait_for_device
from core.utils.psnr import convert_mse_to_psnr
from core.utils.rng import RngState, get_default_rng_state, set_default_rng_state

CHUNK_SECONDS = 0.15  # GPU time of the updates that a run queues in one turn
LOCK_POLL_SECONDS = 0.1


class EpochRecord(TypedDict):
    epoch: int
    updates: int
    train_loss: float
    val_mse: float
    val_psnr_db: float
    seconds: float


class Trainer:
    """Owns a network, its optimizers, its best weights and its RNG state, which is active only during its own calls.

    Trainers with the same `cache` share probe results and pretrained denoisers; `inputs_id` must then identify the
    patches and the plugin files. `options` overrides the automatic choice of precision, backends and recomputation.
    """

    def __init__(
        self,
        settings: Settings,
        problem: Problem,
        memory_bytes: int | None = None,
        cache: Cache | None = None,
        inputs_id: str = "",
        options: ExecutionOptions | None = None,
        cost: training_cost.NetworkCost | None = None,
    ) -> None:
        (settings, cost), pairs = resolve_budget(settings.resolved(), problem, cost), problem.train
        self.settings, self.problem, self.device = settings, problem, problem.device
        self._cache, self._inputs_id = cache, inputs_id
        self.total_updates = settings.count_updates(len(pairs.x))
        self.updates_per_epoch = math.ceil(len(pairs.x) / settings.batch_size)
        hardware.prepare_device(self.device)
        hardware.set_cudnn_autotuning(False)

        self._rng = RngState(settings.seed, self.device)
        with self._rng.activate(), hardware.disable_tf32():
            self.source = source = BatchSource(settings, problem)
            self.network = network = build_network(settings, source.operator, source.initial_estimate).to(self.device)
            network.set_learning(True)
            self.notes = load_initial_weights(network, Path(settings.init)) if settings.init else []  # for the log
            self.backend_failures: dict[Backend, str] = {}
            if options is None:
                options, self.backend_failures = select_options(network, cost, pairs, memory_bytes, cache, inputs_id)
            self.recipe = RECIPES.load(settings.recipe)(network, pairs, options)
            self.sampler = Sampler(settings, pairs.x)
            self.pretrainer, notes = build_pretrainer(self.recipe, pairs, self.sampler)
            self.notes += notes
            self._step = (
                ScanTrainingStep(self.recipe, pairs)
                if isinstance(pairs, ScanPairs)
                else TrainingStep(self.recipe, pairs, source if source.is_needed else None)
            )
        hardware.set_cudnn_autotuning(options.backends.training != Backend.TRITON)
        self.graph_runner = CudaGraphRunner(self._step)
        update_seconds = training_cost.estimate_gpu_update_seconds(settings, cost)
        self._pacer = Pacer(self.device, math.ceil(CHUNK_SECONDS / update_seconds))

        self.options, self.test_options = options, options._replace(bf16=False)
        self.precision = "bf16" if options.bf16 else "fp32"
        self.precisions = [self.precision]  # a run may resume on another kind of device
        self.update_count, self.seconds = 0, 0.0
        self.pretraining_seconds = 0.0  # the part of `seconds` that precedes the first update
        self.history: list[EpochRecord] = []
        self.interim = InterimValidation(settings, self.total_updates, self.updates_per_epoch, len(problem.patches.val))
        self.best_epoch: EpochRecord | None = None
        self.best_weights: dict[str, Tensor] = {}

    @property
    def has_diverged(self) -> bool:
        """Whether the last epoch's training loss is not finite. The validation error may spike and recover."""
        return bool(self.history) and not math.isfinite(self.history[-1]["train_loss"])

    def run_pretraining(self) -> Iterator[None]:
        """Load the cached denoiser, or yield after each remaining pretraining update. `update_count` omits these."""
        if not (pretrainer := self.pretrainer) or pretrainer.is_finished:
            return
        if not (cache := self._cache) or pretrainer.update_count:  # the key hashes the initial state
            yield from self._run_pretraining_updates(pretrainer)
            return
        with self._rng.activate():
            key = pretrainer.compute_cache_key(self._inputs_id)
        with ExitStack() as stack:
            while not cache.try_lock(key, stack):  # another run is training this denoiser
                with release_turn():
                    time.sleep(LOCK_POLL_SECONDS)
                yield
            if entry := cache.get(key):
                with self._rng.activate():
                    pretrainer.import_denoiser(entry)
                self.seconds += entry["seconds"]  # a run's reported cost must not depend on the order of the runs
            for _ in self._run_pretraining_updates(pretrainer):
                if pretrainer.is_finished:
                    with self._rng.activate():
                        cache.put(key, pretrainer.export_denoiser() | {"seconds": self.seconds})
                yield

    def _run_pretraining_updates(self, pretrainer: Pretrainer) -> Iterator[None]:
        while not pretrainer.is_finished:
            start_time = time.perf_counter()
            with self._rng.activate(), hardware.disable_tf32():
                pretrainer.run_update()
            self._pacer.count_update()
            if pretrainer.is_finished:
                wait_for_device(self.device)
            self.seconds += time.perf_counter() - start_time
            yield

    def run_updates(self) -> Iterator[EpochRecord | None]:
        """Run the remaining updates, and yield after each: the epoch's record after its last, and otherwise None."""
        yield from self.run_pretraining()
        if self.pretrainer and not self.update_count:
            self.pretrainer.copy_to_every_step()
            self.pretraining_seconds = self.seconds
        batches: tuple[Tensor, ...] = ()
        while self.update_count < self.total_updates and not self.has_diverged:
            start_time = time.perf_counter()
            epoch, batch_index = divmod(self.update_count, self.updates_per_epoch)
            if not batches or batch_index == 0:
                indices = torch.from_numpy(self.sampler.sample_epoch(epoch))
                batches = indices.to(self.device).split(self.settings.batch_size)
                self._step.start_epoch(epoch, indices.numpy(), batch_index * self.settings.batch_size)
                self.network.train()
            with self._rng.activate(), hardware.disable_tf32():
                self.recipe.prepare_update(self.update_count, self.total_updates)
                self.source.select_rate(self.update_count)
                self.graph_runner(batches[batch_index])
                self.update_count += 1
                ends_epoch = batch_index + 1 == self.updates_per_epoch or self.update_count == self.total_updates
                record = self._validate_epoch(epoch + 1, batch_index + 1) if ends_epoch else None
                if self.interim.is_due(self.update_count):
                    self._validate_interim()
            self._pacer.count_update()
            self.seconds += time.perf_counter() - start_time
            if record:
                record["seconds"] = self.seconds
            yield record

    def follow_operator(self) -> Problem:
        """Return the problem under the network's current operator, to which its linear estimate is refitted."""
        with hardware.disable_tf32():
            return self.source.follow_operator(self.network)

    def _validate_interim(self) -> None:
        pairs = self.follow_operator().load_subset("val", self.interim.indices)
        mse = compute_final_mse(self.network, pairs, self.options)
        self.interim.add_point(self.update_count, self._step.loss_sum, mse, self.seconds)
        self.network.train()

    def _validate_epoch(self, epoch: int, batch_count: int) -> EpochRecord:
        self.follow_operator()
        mse = compute_final_mse(self.network, self.problem.val, self.options)
        wait_for_device(self.device)
        self.interim.finish_epoch(epoch, self.update_count, mse)
        record = EpochRecord(
            epoch=epoch,
            updates=self.update_count,
            train_loss=float(self._step.loss_sum) / batch_count,
            val_mse=float(mse.mean()),
            val_psnr_db=float(convert_mse_to_psnr(mse).mean()),
            seconds=self.seconds,
        )
        self._step.loss_sum.zero_()
        self.history.append(record)
        if not self.has_diverged and record["val_mse"] < (self.best_epoch["val_mse"] if self.best_epoch else math.inf):
            self.best_epoch = record
            self.best_weights = {name: value.clone() for name, value in self.network.state_dict().items()}
        return record

    def load_best_network(self) -> Unrolled:
        """Return the network in evaluation mode with the best validation epoch's weights. Score with `test_options`."""
        if self.best_epoch is None:
            raise FloatingPointError("training diverged before any epoch had a finite validation error")
        self.network.load_state_dict(self.best_weights)
        self.network.set_learning(False)
        return self.network.eval()

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint. The learning rates and the batch order follow from `update_count`."""
        with self._rng.activate():
            return get_default_rng_state(self.device) | {
                "update": self.update_count,
                "seconds": self.seconds,
                "pretraining_seconds": self.pretraining_seconds,
                "history": self.history,
                "interim": self.interim.state_dict(),
                "best": self.best_epoch,
                "best_weights": self.best_weights,
                "precisions": self.precisions,
                "loss_sum": self._step.loss_sum,
                "network": self.network.state_dict(),
                "optimisers": self.recipe.state_dict(),
                "start": self.pretrainer and self.pretrainer.state_dict(),
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.update_count, self.seconds, self.history = state["update"], state["seconds"], list(state["history"])
        self.best_epoch, self.best_weights = state["best"], state["best_weights"]
        self.pretraining_seconds = state.get("pretraining_seconds", 0.0)
        if "interim" in state:
            self.interim.load_state_dict(state["interim"])
        self.precisions = sorted({*state.get("precisions", ()), self.precision})
        self._step.loss_sum.copy_(state["loss_sum"])
        self.network.load_state_dict(state["network"])
        self.recipe.load_state_dict(state["optimisers"])
        if self.pretrainer:
            self.pretrainer.load_state_dict(state["start"])
        with self._rng.activate():
            set_default_rng_state(state, self.device)


def train(settings: Settings, problem: Problem) -> Unrolled:
    """Train to the end, and return the network at its best validation epoch."""
    trainer = Trainer(settings, problem)
    for _ in trainer.run_updates():
        pass
    network = trainer.load_best_network()
    network.repeatable = True
    return network

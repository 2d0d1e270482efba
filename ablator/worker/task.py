"""One attempt at one task. A run resumes from its checkpoint, and trains until it finishes or is interrupted."""

import math
import os
import platform
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch

from ablator.execution.protocol import AttemptUpdate, Slot, TaskRequest
from ablator.plugins.revisions import list_revisions
from ablator.schema.cost_estimates import get_counted_cost, get_network_cost
from ablator.schema.hashing import compute_digest
from ablator.schema.labels import format_device_share
from ablator.schema.records import ExitReason, Kind, Progress, Spec, State
from ablator.schema.task_ids import check_versions
from ablator.storage.atomic_files import write_json
from ablator.storage.workspace import Workspace, require_cached_input
from ablator.worker.checkpoints import CheckpointStore, save_weights
from ablator.worker.evaluation import evaluate_problem, evaluate_run
from ablator.worker.frozen_inputs import get_frozen_settings, load_problem, plugin_context
from ablator.worker.results import serialize_history, write_result
from ablator.worker.run_log import write_log_line
from ablator.worker.setup_cache import SetupCache
from core.training import Trainer
from core.training.divergence_report import DivergenceMonitor
from core.utils.errors import InputError
from core.utils.hardware import get_device_name

CHECKPOINT_SECONDS = float(os.environ.get("ABLATOR_CHECKPOINT_SECONDS", 300))
POLL_SECONDS = 2  # between progress reports, and between checks of the assignment
MIN_FLOP_PER_THREAD = 1e9  # in one forward pass; below it, threads cost more than they save
PRETRAINING_INPUTS = ("data_id", "sources", "classes", "reads", "built_at")  # spec fields in its cache key
VERSIONS = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}


class Task:
    def __init__(
        self, workspace: Workspace, request: TaskRequest, slot: Slot,
        send: Callable[[AttemptUpdate], None], is_stopped: Callable[[], bool],
    ) -> None:  # fmt: skip
        self.workspace, self.request, self.slot = workspace, request, slot
        self.send, self.is_stopped = send, is_stopped
        self.directory, self.device = workspace.get_run(request.task_id), torch.device(slot.device)
        self.device_name = format_device_share(get_device_name(self.device), slot.workers_per_gpu)
        self.checkpoints = CheckpointStore(*self.directory.checkpoint_files)
        self.saved_update: int | None = None  # None until there is a checkpoint
        self.reported_epoch_count: int | None = None

    def run(self) -> ExitReason:
        """Return "finished", "stopped" after a signal, or "withdrawn" if the task was cancelled or reassigned."""
        if not self.directory.lease.acquire(should_abort=lambda: self._get_interruption() is not None):
            return self._get_interruption() or "stopped"
        try:
            if self.directory.is_finished():
                return "finished"
            if interruption := self._get_interruption():
                return interruption
            if (spec := self.directory.read_spec()) is None:
                raise InputError(f"{self.directory.spec_file} is missing or damaged")
            check_versions(spec)
            if spec["kind"] == Kind.EVALUATE:
                return self._evaluate(spec)
            # This changes the working directory only for a run with plugins, and those never share a process.
            with plugin_context(self.workspace, spec):
                monitor = self._load_trainer(spec)
                return self._train(monitor) or self._write_result(spec, monitor)
        finally:
            self.directory.lease.release()

    def _get_interruption(self) -> ExitReason | None:
        if not self.directory.is_assigned_to(self.request.submission):
            return "withdrawn"
        return "stopped" if self.is_stopped() else None

    def _evaluate(self, spec: Spec) -> ExitReason:
        self.send(AttemptUpdate(self.device_name, VERSIONS))
        torch.set_num_threads(self.slot.thread_count)
        result = (evaluate_run if "method" in spec else evaluate_problem)(self.workspace, spec, self.device)
        self.directory.lease.renew()
        self.directory.write_result(result)
        write_log_line(f"{result['state']}: {result['scores']}")
        return "finished"

    def _load_trainer(self, spec: Spec) -> DivergenceMonitor:
        """Build the trainer, and restore its last checkpoint if there is one."""
        settings, state = get_frozen_settings(self.workspace, spec), self.checkpoints.load()
        if settings.init:
            weights_file = require_cached_input(self.workspace.get_source_path(spec["sources"]["init"]))
            settings = settings.model_copy(update={"init": str(weights_file)})
        flop = get_network_cost(spec).forward_flops * settings.batch_size
        thread_count = min(self.slot.thread_count, max(1, int(flop / MIN_FLOP_PER_THREAD)))
        # The thread count determines the order of summation, so a resumed run keeps its original count.
        torch.set_num_threads(state["threads"] if state else thread_count)
        problem = load_problem(self.workspace, spec, settings, self.device)
        inputs_id = compute_digest([spec.get(name) for name in PRETRAINING_INPUTS])
        trainer = Trainer(
            settings,
            problem,
            self.slot.memory_bytes,
            SetupCache(self.workspace),
            inputs_id,
            cost=get_counted_cost(spec),
        )
        if (
            "classes" in spec
            and "cost" not in spec
            and "revisions" not in spec["sources"]
            and list_revisions(trainer.network)
        ):
            raise InputError(
                f"the release that planned run {spec['id']} trained its plugins differently; plan the grid again"
            )
        for note in trainer.notes:
            write_log_line(note)
        for backend, error in trainer.backend_failures.items():
            write_log_line(f"not using the {backend} backend: {error}")
        monitor = DivergenceMonitor(trainer, state)
        if state:
            self.saved_update = trainer.update_count
        verb = f"resumed from update {trainer.update_count} of" if state else "started, to make"
        hardware = f"{platform.node()}, {self.device_name}, {trainer.precision}, {trainer.options.backends.training}"
        write_log_line(f"{verb} {trainer.total_updates} updates on {hardware} backend")
        self.send(AttemptUpdate(self.device_name, VERSIONS, from_update=trainer.update_count))
        return monitor

    def _train(self, monitor: DivergenceMonitor) -> ExitReason | None:
        """Return None once training is complete, or the interruption after a checkpoint has been saved."""
        self._write_progress(trainer := monitor.trainer)
        saved_at = polled_at = time.monotonic()
        eager_reason = None
        for epoch in monitor.run_updates():
            if eager_reason != trainer.graph_runner.eager_reason:
                eager_reason = trainer.graph_runner.eager_reason
                self.send(AttemptUpdate(eager_because=eager_reason))
                write_log_line(f"training without a CUDA graph: {eager_reason}")
            if epoch:
                scores = f"loss {epoch['train_loss']:.4g}, validation {epoch['val_psnr_db']:.2f} dB"
                write_log_line(f"epoch {epoch['epoch']}: update {epoch['updates']}, {scores}")
            if self.is_stopped() or time.monotonic() - polled_at > POLL_SECONDS:
                if interruption := self._get_interruption():
                    self._save_checkpoint(monitor)
                    write_log_line(f"{interruption} at update {trainer.update_count}")
                    return interruption
                self._write_progress(trainer)
                polled_at = time.monotonic()
            if time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                self._try_save_checkpoint(monitor)
                saved_at = time.monotonic()
        if time.monotonic() - saved_at > 10:  # scoring cannot be interrupted, so a kill would lose unsaved training
            self._try_save_checkpoint(monitor)
        return None

    def _save_checkpoint(self, monitor: DivergenceMonitor) -> None:
        self.directory.lease.renew()
        self.checkpoints.save(monitor.state_dict() | {"threads": torch.get_num_threads()})
        self.saved_update = monitor.trainer.update_count
        self._write_progress(monitor.trainer)

    def _try_save_checkpoint(self, monitor: DivergenceMonitor) -> None:
        try:
            self._save_checkpoint(monitor)
        except OSError as error:
            write_log_line(f"could not write a checkpoint ({error}); training continues")

    def _write_progress(self, trainer: Trainer) -> None:
        epoch_count = math.ceil(trainer.total_updates / trainer.updates_per_epoch)
        psnr_db = trainer.history[-1]["val_psnr_db"] if trainer.history else math.nan
        progress: Progress = {
            "update": trainer.update_count,
            "total": trainer.total_updates,
            "saved": self.saved_update or 0,
            "epoch": min(len(trainer.history) + 1, epoch_count),
            "epochs": epoch_count,
            "val_psnr_db": psnr_db if math.isfinite(psnr_db) else None,
            "seconds": trainer.seconds,
            "pretraining_seconds": trainer.pretraining_seconds,
            "has_checkpoint": self.saved_update is not None,
        }
        with suppress(OSError):
            if self.reported_epoch_count != len(trainer.history):
                write_json(self.directory.history_file, serialize_history(trainer), durable=False)
                self.reported_epoch_count = len(trainer.history)
            write_json(self.directory.progress_file, progress, durable=False)

    def _write_result(self, spec: Spec, monitor: DivergenceMonitor) -> ExitReason:
        if divergence := monitor.divergence:
            save_weights(divergence.last_finite_weights, self.directory.last_finite_weights_file)
        is_shared, cause = self.slot.workers_per_gpu > 1, divergence and divergence.description
        result = write_result(self.directory, spec, monitor.trainer, self.device_name, is_shared, cause)
        for path in (*self.directory.checkpoint_files, self.directory.progress_file, self.directory.history_file):
            path.unlink(missing_ok=True)
        score = f"test {result['scores']['psnr_db']:.2f} dB" if result["state"] == State.DONE else None
        write_log_line(f"{result['state']}: {'; '.join(filter(None, [score, result['note']]))}")
        return "finished"

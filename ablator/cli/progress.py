"""Terminal progress display for local training."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from typer import Exit

from ablator.execution.local import LocalActivity, TaskCompletion
from ablator.schema import labels
from ablator.schema.records import Kind, Spec, State
from core.config.registry import BASELINES

INTERRUPTED_EXIT_CODE = 130

log = logging.getLogger("ablator")


class ProgressDisplay(Progress):
    """Prints a line for each completed task and, on a terminal, a progress bar for each active one."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = BarColumn(20), TextColumn("{task.description}", markup=False)
        super().__init__(*columns, console=console, transient=True, disable=not console.is_terminal)
        self.has_failure = False
        self.activity: LocalActivity | None = None

    def show_activity(self, activity: LocalActivity) -> None:
        if activity is not self.activity:
            self._start_activity(activity)
        task_count = len(self.names)
        for completion in activity.completions[self.printed_count :]:
            self.printed_count += 1
            self.has_failure |= bool(completion.error)
            name = f"{completion.run_id[:8]} {self.names[completion.run_id]}"
            line = f"[{self.printed_count}/{task_count}] {name}: {_format_completion(completion)}"
            self.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
        description = f"{self.printed_count} of {task_count} runs"
        self.update(self.overall_bar, completed=self.printed_count, description=description)
        for run_id in self.bars.keys() - activity.active.keys():
            self.remove_task(self.bars.pop(run_id))
        for run_id, progress in activity.active.items():
            if run_id not in self.bars:
                self.bars[run_id] = self.add_task("")
            completed, total = (progress["update"], progress["total"]) if progress else (None, None)
            description = f"{run_id[:8]} {labels.format_progress(progress)}"
            self.update(self.bars[run_id], completed=completed, total=total, description=description)

    def _start_activity(self, activity: LocalActivity) -> None:
        runs, evaluations = ([spec for spec in activity.specs.values() if spec["kind"] == kind] for kind in Kind)
        tasks = labels.format_task_counts(len(runs), len(evaluations))
        workers = labels.format_count(len(activity.slots), "worker")
        log.info("%s %s with %s on %s", "Training" if runs else "Computing", tasks, workers, activity.slots[0].device)
        for bar in self.task_ids:
            self.remove_task(bar)
        self.activity = activity
        self.names: dict[str, str] = _name_tasks(runs, "algorithm") | _name_tasks(evaluations, "sigma")
        self.printed_count: int = 0
        self.bars: dict[str, TaskID] = {}
        self.overall_bar: TaskID = self.add_task("", total=len(self.names))
        self.start()  # not earlier, or the bars would overwrite warnings printed during set-up


@contextmanager
def show_progress() -> Iterator[ProgressDisplay]:
    """Yield a display, and turn Ctrl-C into a message and exit code 130."""
    display = ProgressDisplay()
    try:
        try:
            yield display
        finally:
            display.stop()
    except KeyboardInterrupt:
        log.warning("Interrupted. Finished runs and checkpoints are kept, and the same command resumes training")
        raise Exit(INTERRUPTED_EXIT_CODE) from None


def _name_tasks(specs: list[Spec], fallback_key: str) -> dict[str, str]:
    """Name each task by the settings that differ between `specs`, or by `fallback_key` if none does."""
    keys = labels.find_varying_keys([spec["settings"] for spec in specs]) or [fallback_key]
    names = {}
    for spec in specs:
        settings = labels.describe_settings({key: spec["settings"].get(key) for key in keys})
        names[spec["id"]] = f"{_format_method(spec)}, {settings}" if "method" in spec else settings
    return names


def _format_method(spec: Spec) -> str:
    method = spec["method"]
    name = f"run {method['run'][:8]}" if "run" in method else BASELINES[method["name"]]
    noun = "whole image" if "images" in spec["sources"] else "test patch"
    noun = "volume" if "test_slice_count" in spec else noun
    return f"{name} on {'one image' if 'only' in method else labels.format_count(spec['n_test'], noun)}"


def _format_completion(completion: TaskCompletion) -> str:
    if completion.error:
        return f"failed: {completion.error}"
    if (result := completion.result) and completion.state == State.DONE:
        scores = result["scores"]
        if result["spec"]["kind"] == Kind.TRAIN:
            return f"{scores['psnr_db']:.2f} dB in {labels.format_duration(scores['train_seconds'])}"
        if "method" in result["spec"]:
            return f"{scores['psnr_db']:.2f} dB"
    return completion.state

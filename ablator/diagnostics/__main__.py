"""The child process of `ablator check`: print each `CheckResult` as a line of JSON, and store the device's timings."""

import json
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from ablator.diagnostics.device_checks import UNRELIABLE_DEVICE_REMEDY, DeviceCheckError, iter_device_checks
from ablator.schema.records import CheckResult, Kind, Spec, Timing
from ablator.storage.workspace import Workspace
from core.config.settings import Settings
from core.training import timing
from core.training.eager_baseline import build_eager_update
from core.utils import hardware

SMALL_NETWORK = Settings(steps=5, layers=2, channels=16, size=32, rate=0.4, batch_size=8)
PAPER_STEP_COUNTS = {"cuda": 15, "cpu": 3}  # 15 steps would take a CPU about a minute, at the same time per step
NOMINAL_UPDATE_COUNT = 10**6  # of a stored timing: so many that estimates attribute no time to pretraining
MIN_SPEEDUP = 0.6  # over the eager loop. A CPU without bf16 reaches about 1


def run_checks(workspace: Workspace, device: torch.device) -> Iterator[CheckResult]:
    precision = "bf16" if hardware.has_native_bf16(device) else "fp32"
    yield CheckResult("device", f"{hardware.get_device_name(device)}; torch {torch.__version__} trains in {precision}")
    timings: list[Timing] = []
    cases = {"a small network": SMALL_NETWORK, "the paper's size": Settings(steps=PAPER_STEP_COUNTS[device.type])}
    for name, settings in cases.items():
        yield _run_check(f"speed at {name}", partial(_check_speed, settings, device, timings))
    if timings:
        workspace.write_timings(timings)
    yield from (_run_check(name, check) for name, check in iter_device_checks(device))


def _run_check(name: str, check: Callable[[], str]) -> CheckResult:
    try:
        return CheckResult(name, check())
    except DeviceCheckError as error:
        return CheckResult(name, str(error), error.remedy)
    except torch.OutOfMemoryError:
        return CheckResult(name, "out of memory", "Use a GPU with 6 GB free; nvidia-smi lists the processes on it")
    except Exception as error:
        traceback.print_exc()
        return CheckResult(name, traceback.format_exception_only(error)[0].splitlines()[0], UNRELIABLE_DEVICE_REMEDY)


def _check_speed(settings: Settings, device: torch.device, timings: list[Timing]) -> str:
    """Time one update against an eager PyTorch loop, and append the measurement to `timings`."""
    problem, device_name = timing.build_random_problem(settings, device), hardware.get_device_name(device)
    eager_seconds = timing.measure_call_seconds(build_eager_update(settings, problem), device)
    seconds = timing.measure_call_seconds(timing.build_trainer_update(settings, problem), device)
    spec = Spec(
        id="", kind=Kind.TRAIN, settings=settings.resolve_values() | {"updates": NOMINAL_UPDATE_COUNT}, data_id="",
        sources={}, versions={}, n_train=settings.resolved().batch_size, n_val=0, n_test=0,
    )  # fmt: skip
    train_seconds = NOMINAL_UPDATE_COUNT * seconds
    timings.append(Timing(spec=spec, device=device_name, device_kind=device.type, train_seconds=train_seconds))
    detail = f"{1000 * seconds:,.1f} ms per update at T = {settings.steps}, {eager_seconds / seconds:.1f}× a plain loop"
    if eager_seconds / seconds < MIN_SPEEDUP:
        raise DeviceCheckError(detail, 'Check again on an idle machine; if it is still slow, try precision = "fp32"')
    return detail


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # exit without a traceback if the parent closes the pipe
    for result in run_checks(Workspace(Path(sys.argv[1])), torch.device(sys.argv[2])):
        print(json.dumps(result), flush=True)

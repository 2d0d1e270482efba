"""Plan what depends on a run's whole network: its counted cost, the updates of a `flop_budget`, and `init`."""

import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ablator.plugins.freezing import PluginFreezer, Stamps, get_stamps
from ablator.plugins.subprocess_rpc import SubprocessExitError
from ablator.schema.records import State, Values
from ablator.storage.atomic_files import is_intact
from ablator.storage.workspace import Workspace
from core.config.keys import KEYS, Role
from core.config.registry import is_plugin
from core.config.settings import ResolvedSettings
from core.evaluation import training_cost
from core.evaluation.training_cost import NetworkCost
from core.utils.errors import InputError

COUNT_VERSION = 1  # increment whenever `try_network` returns something else, to invalidate its cached results
UNKNOWN_REVISIONS = "unknown"
_OTHER_RELEVANT_KEYS = ("size", "width", "colour", "phase", "recipe")


class NetworkInputs(NamedTuple):
    sources: dict[str, str]  # "init" and "revisions", which count in the run id
    cost: NetworkCost | None  # None if the closed form applies, or must stand in


class NetworkPlanner:
    """Runs each distinct network with plugins or `init` once in the subprocess, and caches the outcome on disk.

    `prepare_trial` returns settings as the subprocess needs them, with absolute paths.
    """

    def __init__(self, workspace: Workspace, plugins: PluginFreezer, prepare_trial: Callable[[Values], Values]) -> None:
        self.workspace, self._plugins, self._prepare_trial = workspace, plugins, prepare_trial
        self._outcomes: dict[tuple[tuple[str, Any], ...], dict[str, Any]] = {}
        self._warn_once = cache(logging.getLogger("ablator").warning)
        self.find_run = cache(self._find_run)
        self._get_frozen_weights = cache(self._freeze_weights)

    def _find_run(self, id_prefix: str) -> str:
        """Return the full id of the finished run that `init` names."""
        task_ids = self.workspace.scan_task_ids() if self.workspace.jobs.is_dir() else ()
        matches = sorted(task_id for task_id in task_ids if task_id.startswith(id_prefix.lower()))
        if len(matches) != 1:
            found = f"{len(matches)} run ids begin with it" if matches else "no run that was trained here has that id"
            raise InputError(f"init = {id_prefix}: {found}. For an imported run, `ablator retry` trains its weights")
        directory = self.workspace.get_run(matches[0])
        if not (result := directory.read_result()) or "recipe" not in result["spec"]["settings"]:
            raise InputError(f"init = {id_prefix}: that is not a finished run")
        if result["state"] != State.DONE:
            raise InputError(
                f"init = {id_prefix}: that run diverged; give {directory.last_finite_weights_file} instead"
            )
        if not is_intact(directory.weights_file):
            raise InputError(
                f"init = {id_prefix}: its weights are missing or damaged; `ablator retry {id_prefix}` trains them"
            )
        return matches[0]

    def _get_weights_path(self, init: str) -> Path:
        return self.workspace.root / init if KEYS["init"].is_path(init) else self.workspace.get_run(init).weights_file

    def _freeze_weights(self, init: str) -> str:
        if not (path := self._get_weights_path(init)).is_file():
            raise InputError(f"init = {init}: there is no such file, and it is not a run id")

        def freeze() -> tuple[str, Stamps]:
            stamps, arguments = get_stamps([str(path)]), (str(path), str(self.workspace.db), self._plugins.dry_run)
            try:
                name = self._plugins.client("plugins.trial_runs:freeze_weights", *arguments)
            except InputError as error:
                raise InputError(f"init = {init}: {error}") from None
            return name, stamps | get_stamps([str(self.workspace.get_source_path(name))])

        return self._plugins.read_or_compute(["weights", str(path)], freeze)

    def get_inputs(self, settings: Values) -> NetworkInputs:
        """Return the inputs of the run with `settings`, which omit the arguments that have their default."""
        sources = {"init": self._get_frozen_weights(init)} if (init := settings["init"]) else {}
        has_plugin = is_plugin(settings["algorithm"]) or is_plugin(settings["projector"])
        if not (has_plugin or init):
            return NetworkInputs({}, None)
        outcome = self._get_outcome(settings, sources.get("init"))
        if not has_plugin:
            return NetworkInputs(sources, None)
        if "error" in outcome:
            if settings["flop_budget"]:
                raise InputError(f"flop_budget needs the network's FLOP count, but {outcome['error']}")
            self._warn_once("`plan` cannot run this network, and prices it as a DnCNN: %s", outcome["error"])
            return NetworkInputs(sources | {"revisions": UNKNOWN_REVISIONS}, None)
        sources |= {"revisions": "+".join(outcome["revisions"])} if outcome["revisions"] else {}
        return NetworkInputs(sources, NetworkCost(**outcome["cost"]))

    def _get_outcome(self, settings: Values, weights_name: str | None) -> dict[str, Any]:
        relevant = {
            key: value
            for key, value in settings.items()
            if key in _OTHER_RELEVANT_KEYS or (KEYS[key].role in (Role.NETWORK, Role.PROBLEM) and key != "sigma")
        }
        relevant |= {"init": weights_name, "denoising": settings["denoising"] == 0}
        if (key := tuple(relevant.items())) not in self._outcomes:
            names = [name for name in ("projector", "algorithm") if is_plugin(settings[name])]
            hashes = [self._plugins.freeze_plugin(name, settings).name for name in names]
            plugins = [settings[name] for name in (*names, "matrix") if is_plugin(settings[name])]

            def run_trial() -> tuple[dict[str, Any], Stamps]:
                values = self._prepare_trial(settings)
                values["init"] = (init := settings["init"]) and str(self._get_weights_path(init))
                try:
                    return self._plugins.call_trial("try_network", plugins, values, init), {}
                except SubprocessExitError as error:  # a crash recurs in the run, which reports it
                    if init:
                        raise
                    return {"error": str(error)}, {}

            self._outcomes[key] = self._plugins.read_or_compute(["network", COUNT_VERSION, hashes, relevant], run_trial)
        return self._outcomes[key]

    def count_budget_updates(self, settings: Values) -> int:
        resolved = ResolvedSettings.from_values(settings)
        cost = self.get_inputs(settings).cost or training_cost.estimate_network_cost(resolved)
        return training_cost.count_budget_updates(resolved, cost)

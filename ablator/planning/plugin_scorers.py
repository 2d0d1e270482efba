"""Freeze and try the metrics and baselines that a grid gives as "module:function"."""

from functools import cache
from typing import Any

from ablator.planning.inputs import InputResolver
from ablator.plugins.freezing import FrozenPlugin
from ablator.schema.cost_estimates import resolve_spec_settings
from ablator.schema.records import Spec
from core.config.registry import is_plugin
from core.utils.shape import Shape


class PluginScorers:
    """Tries each function once for each shape or problem, in the subprocess, and caches the outcome on disk."""

    def __init__(self, inputs: InputResolver) -> None:
        self._inputs, self._plugins = inputs, inputs.plugins
        self._tried_baselines: set[tuple[str, str]] = set()
        self.infer_direction = cache(self._infer_direction)

    def freeze_function(self, key: str, name: str, problem: Spec) -> FrozenPlugin:
        """Freeze the plugin `name`, where `key` is "metric" or "baseline". A baseline is also tried on `problem`."""
        frozen = self._plugins.freeze_plugin(key, problem["settings"] | {key: name})
        if key == "baseline" and (name, problem["id"]) not in self._tried_baselines:
            matrix, values = problem["settings"]["matrix"], self._inputs.prepare_trial(problem["settings"])
            plugins = [name, matrix] if is_plugin(matrix) else [name]
            self._run_trial([frozen.name, problem["id"]], "try_baseline", plugins, values)
            self._tried_baselines.add((name, problem["id"]))
        return frozen

    def _infer_direction(self, frozen_name: str, name: str, shape: Shape) -> bool | None:
        """Try the metric `name` on images of `shape`. Return whether lower is better, or None if that is unknown."""
        return self._run_trial([frozen_name, shape], "try_metric", [name], shape)

    def _run_trial(self, cache_key: list[Any], function: str, plugins: list[str], argument: Any) -> Any:
        return self._plugins.read_or_compute(
            [function, *cache_key], lambda: (self._plugins.call_trial(function, plugins, argument), {})
        )


def get_scored_shape(problem: Spec, image_sides: tuple[int, ...] | None) -> Shape:
    """Return the shape of a test patch of `problem`, or of a whole image with `image_sides`."""
    shape = resolve_spec_settings(problem).shape
    return Shape(shape.channels, *image_sides) if image_sides else shape

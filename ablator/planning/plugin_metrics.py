"""Plan an evaluation for each task that a table, figure or claim scores with a "module:function" metric."""

from collections.abc import Iterator

from ablator.planning.evaluations import EvaluationPlanner
from ablator.schema.studies import Claim, Layout, PluginMetric, TestDefinition, expand_candidates, iter_cells
from core.config.registry import is_plugin
from core.utils.errors import InputError


def plan_plugin_metrics(
    evaluations: EvaluationPlanner, layouts: list[Layout], claims: list[Claim], tests: list[TestDefinition]
) -> dict[str, PluginMetric]:
    """Score every run under each test on which the metric is shown or judged, and the baselines beside it."""
    scored_by_test = {"": evaluations.run_ids} | {test["name"]: list(test["ids"].values()) for test in tests}
    scored_by_metric: dict[str, list[str]] = {}
    for name, test_names, baseline_ids in _iter_uses(layouts, claims):
        scored_ids = scored_by_metric.setdefault(name, [])
        scored_ids += [*(task_id for test in sorted(test_names) for task_id in scored_by_test[test]), *baseline_ids]
    metrics = {name: evaluations.add_metric(name, dict.fromkeys(ids)) for name, ids in scored_by_metric.items() if ids}
    for claim in claims:
        if (name := claim.get("metric", "")) in metrics and metrics[name]["lower_is_better"] is None:
            raise InputError(
                f'claim {claim["name"]}: noise and blur do not both raise or both lower "{name}", so its direction is '
                f"unknown; set {name.partition(':')[2]}.higher_is_better to True or False in its module"
            )
    return metrics


def _iter_uses(layouts: list[Layout], claims: list[Claim]) -> Iterator[tuple[str, set[str], list[str]]]:
    """Yield a metric, the names of its tests ("" for the runs' own test patches), and the ids of its baselines."""
    for layout in layouts:
        for name in filter(is_plugin, (layout["metric"], *layout.get("more_metrics", ()))):
            cells = [variant for cell in layout["cells"] for variant in expand_candidates(cell)]
            baseline_ids = [task_id for cell in cells for task_id in cell.get("baselines", {}).values()]
            yield name, {cell.get("test", "") for cell in cells}, baseline_ids
    for claim in claims:
        if is_plugin(name := claim.get("metric", "")):
            # Without a `test`, a claim is judged on the test that its tables show, if there is one.
            numbers = claim["tables"] or [layout["number"] for layout in layouts]
            tables = [layout for layout in layouts if layout["kind"] == "table" and layout["number"] in numbers]
            yield name, set(claim.get("tests") or ["", *(cell.get("test", "") for cell in iter_cells(tables))]), []

"""Attach the values of "module:function" metrics, which have evaluations of their own, to the tasks that they score."""

import json
import statistics
from collections.abc import Iterable
from typing import Any

from ablator.schema.studies import StudyDefinition


def list_metric_task_ids(study: StudyDefinition, scored_ids: Iterable[str]) -> list[str]:
    metrics = study.get("metrics", {}).values()
    return [metric["ids"][task_id] for task_id in scored_ids for metric in metrics if task_id in metric["ids"]]


def attach_plugin_scores(study: StudyDefinition, task_rows: dict[str, Any], test_groups: dict[str, str]) -> None:
    """Add each metric's mean to the scored task's row, and its means by subject to that task's test groups."""
    for name, metric in study.get("metrics", {}).items():
        for scored_id, task_id in metric["ids"].items():
            if scored_id in task_rows and task_id in test_groups:
                groups = json.loads(test_groups[task_id])
                task_rows[scored_id][name] = statistics.fmean(groups["plugin_metric"], groups["sizes"])
                if scored_id in test_groups:
                    test_groups[scored_id] = json.dumps(
                        json.loads(test_groups[scored_id]) | {name: groups["plugin_metric"]}
                    )


def get_image_score(
    study: StudyDefinition, image_scores: dict[str, list[list[Any]]], metric: str, scored_id: str, image_index: int
) -> float | None:
    rows = image_scores.get(study["metrics"][metric]["ids"].get(scored_id, ""))
    return rows[image_index][-1] if rows else None

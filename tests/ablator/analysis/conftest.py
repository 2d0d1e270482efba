"""Studies with simulated results, built without planning or training."""

import numpy as np
import pytest

from ablator.analysis.study_results import StudyResults
from ablator.schema.labels import build_label
from core.config.settings import Settings

DEFAULT_SETTINGS = Settings().resolve_values()
TEST_OFFSET_DB = -3  # of the test "held", which also doubles each run's distance from 25 dB


class StudyBuilder:
    """Collects layouts and results. A row is a dict of settings, and optionally `label`, `seeds` and `tuned`."""

    def __init__(self, get_psnr, seed_count=3, **definition):
        self.get_psnr, self.seed_count, self.results = get_psnr, seed_count, {}
        self.study = {"tables": [], "figures": [], "claims": [], **definition}

    def add_layout(self, rows, kind="table", test=None):
        layouts = self.study["tables" if kind == "table" else "figures"]
        cells = [self._build_cell(dict(row), test) for row in rows]
        layout = {"kind": kind, "number": len(layouts) + 1, "title": "", "metric": "psnr_db", "declared": True}
        layouts.append(layout | {"cells": cells})
        return self

    def add_claim(self, this, that, **options):
        claim = {"name": f"C{len(self.study['claims']) + 1}", "text": "", "tables": [], "where": {}}
        this, that = ({key: [value] for key, value in side.items()} for side in (this, that))
        self.study["claims"].append(claim | {"this": [this], "that": that, "expect": "better", "margin": 0.2} | options)
        return self

    def build(self):
        return StudyResults.from_results(self.study, self.results.values())

    def _build_cell(self, row, test):
        label, seeds, tuned = row.pop("label", None), [*range(row.pop("seeds", self.seed_count))], row.pop("tuned", [])
        settings = DEFAULT_SETTINGS | row
        ids = [f"{sorted(row.items())}/{seed}".replace(" ", "") for seed in seeds]
        entries = [label] if label else build_label({key: value for key, value in row.items() if key not in tuned})
        cell = {"panel": [], "row": entries, "column": [], "settings": settings, "seeds": seeds, "ids": ids}
        for seed, run_id in zip(seeds, ids, strict=True):
            if run_id not in self.results:
                self._add_result(run_id, settings | {"seed": seed}, self.get_psnr(settings | {"seed": seed}))
        if test:
            self._add_evaluations(test, ids)
            cell |= {"test": test, "tested_on": str(settings["rate"]), "baselines": {}}
        return cell | {"n_test": 2 if test else 100} | ({"tuned": tuned} if tuned else {})

    def _add_evaluations(self, name, run_ids):
        definition = {"name": name, "group": name, "changes": {}, "data": "held", "images": ["a", "b"], "ids": {}}
        (test,) = self.study.setdefault("tests", [definition])
        for run_id in run_ids:
            test["ids"][run_id] = f"{name}:{run_id}"
            self._add_result(
                f"{name}:{run_id}", {}, 2 * self.results[run_id]["scores"]["psnr_db"] - 25 + TEST_OFFSET_DB
            )

    def _add_result(self, task_id, settings, psnr):
        """`psnr` is in dB, "diverged", or None for a task without a result."""
        if psnr is not None:
            spec = {"id": task_id, "kind": "train" if settings else "evaluate", "settings": settings, "data_id": "data"}
            result = {"spec": spec, "state": "diverged", "note": None, "scores": {}}
            if psnr != "diverged":
                scores = {"psnr_db": psnr, "val_psnr_db": psnr, "mse": 10 ** (-psnr / 10), "ssim": psnr / 40}
                result |= {"state": "done", "scores": scores}
            self.results[task_id] = result


@pytest.fixture
def create_builder():
    return StudyBuilder


@pytest.fixture
def rng():
    return np.random.default_rng(0)

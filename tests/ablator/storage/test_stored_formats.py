"""Studies of every released format open, and the database, jobs/ and an export each hold all their results."""

import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import REPOSITORY

import ablator
from ablator.schema.formats import FORMAT
from ablator.storage.workspace import Workspace
from core.data.patches import Patches
from core.evaluation.scoring import score
from core.measurement.problem import Problem

FIXTURE_NAMES = sorted(path.name for path in (REPOSITORY / "tests/fixtures").glob("format-*"))
RUN_ATTEMPTS = "attempts where run_id in (select run_id from results)"
VIEWS = ("results", "curves", "study_runs", "measurements", "history", RUN_ATTEMPTS, "evaluations")
for_each_fixture = pytest.mark.parametrize("stored_study", FIXTURE_NAMES, indirect=True)


def read_views(study, views=VIEWS):
    return {view: sorted(map(repr, study.query_rows(f"select * from {view}"))) for view in views}


def take_snapshot(study):
    study("sync")
    return read_views(study), study("report")


def assert_report_has_stored_numbers(study):
    """Compare the tables' numbers in order, and those of the captions and findings, which are reworded, as a set."""
    stored, current = Path("report.txt").read_text(), study("report")
    assert list_table_rows(stored) == list_table_rows(current) != []
    if "[[test]]" in Path("grid.toml").read_text():  # its stored findings are on test patches, and today's on that test
        runs = ablator.results()
        current += " " + " ".join(
            f"{value:.2f}" for value in (*runs.psnr_db, *runs.linear_psnr_db, np.ptp(runs.psnr_db))
        )
    assert set(re.findall(r"\d+\.\d+", stored)) <= set(re.findall(r"\d+\.\d+", current))


def list_table_rows(report):
    """Return the numbers in each line from a table's first rule to the next empty line."""
    bodies = re.findall(r"^-+\n(.*?)\n\n", re.split("Which choices|Best run", report)[0], re.M | re.S)
    return [numbers for line in "\n".join(bodies).splitlines() if (numbers := re.findall(r"-?\d+\.\d+", line))]


def assert_export_equals_stored_export(study):
    """Compare with the fixture's export, apart from format numbers, null fields, and private ones."""
    study("export", "again.jsonl")
    expected_text = re.sub(r'"format": \d+', f'"format": {FORMAT}', Path("export.jsonl").read_text())
    expected = list(map(json.loads, expected_text.splitlines()))
    for record in expected:
        if result := record.get("result"):
            for fields in (result["scores"], *result["curve"], *record["attempts"]):
                for name in [name for name, value in fields.items() if value is None or name in ("host", "job_id")]:
                    del fields[name]
    assert list(map(json.loads, Path("again.jsonl").read_text().splitlines())) == expected


@pytest.mark.slow
@for_each_fixture
def test_stored_networks_reproduce_their_scores(stored_study):
    assert_report_has_stored_numbers(stored_study)
    workspace = stored_study.workspace
    for run in ablator.results().itertuples():
        network, patches = ablator.load(run.run_id), Patches.load(workspace.get_patches_file(run.data_id))
        test, stored = Problem(network.settings, patches).test, np.load(workspace.get_run(run.run_id).scores_file)
        images = network(test.y[:1])
        magnitudes = images.norm(dim=1) if images.ndim == 4 else images
        np.testing.assert_allclose(magnitudes, stored["estimate"][:1], atol=1e-5)
        np.testing.assert_allclose(score(network, test).psnr_db, stored["psnr_db"], atol=1e-3)


@pytest.mark.slow
@for_each_fixture
def test_database_jobs_and_export_each_hold_all_results(stored_study):
    study, expected = stored_study, take_snapshot(stored_study)
    empty_views = [view for view, rows in expected[0].items() if not rows]
    assert empty_views == ["measurements" if "[[test]]" in Path("grid.toml").read_text() else "evaluations"]
    study.workspace.db.unlink()
    assert take_snapshot(study) == expected
    shutil.rmtree(study.workspace.jobs)
    assert take_snapshot(study) == expected
    assert_export_equals_stored_export(study)
    study.workspace.db.unlink()
    assert "Imported 2 results" in study("import", "export.jsonl")
    assert "Imported 0 results; 2 already here" in study("import", "again.jsonl")
    if "host" not in Path("export.jsonl").read_text():  # from format 5 on, an export omits it
        expected[0][RUN_ATTEMPTS] = [re.sub("'host': '.*?'", "'host': None", row) for row in expected[0][RUN_ATTEMPTS]]
    assert take_snapshot(study) == expected


def test_old_database_migrates_without_jobs_directory(stored_study):
    shutil.rmtree(stored_study.workspace.jobs)
    expected = read_views(stored_study, VIEWS[1:5])
    stored_study("sync")
    assert read_views(stored_study, VIEWS[1:5]) == expected
    assert_export_equals_stored_export(stored_study)


def test_old_read_only_database_reports_without_migration(stored_study, monkeypatch):
    def raise_permission_error(workspace):
        raise PermissionError("read-only")

    monkeypatch.setattr(Workspace, "lock", raise_permission_error)
    original = stored_study.workspace.db.read_bytes()
    assert_report_has_stored_numbers(stored_study)
    assert stored_study.workspace.db.read_bytes() == original


@pytest.mark.slow
def test_killed_sync_is_completed_by_the_next(stored_study):
    expected = take_snapshot(stored_study)
    stored_study.workspace.db.unlink()
    program = (
        "import os, ablator.cli, ablator.storage.database.store as store\n"
        "store.Store.put_attempts = lambda *_: os.kill(os.getpid(), 9)\n"
        "ablator.cli.app(['sync'])"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert take_snapshot(stored_study) == expected

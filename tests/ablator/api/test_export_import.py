"""Importing an export: merging, conflicts and validation."""

import re
from pathlib import Path

import pytest
from helpers import REPOSITORY, StudyDriver

import ablator

EXPORT_FILE = REPOSITORY / "tests/fixtures/format-1/export.jsonl"


@pytest.mark.slow
def test_import_merges_two_workspaces_and_reports_a_conflict(study, tmp_path):
    (other := StudyDriver(tmp_path / "other", study.image_directory)).directory.mkdir()
    for driver, psnr_by_steps in ((study, {1: 21.0, 2: 22.0}), (other, {2: 92.0, 3: 23.0})):
        driver("plan", driver.write_grid(steps=[1, 2, 3]))
        driver.store_results(lambda settings, psnr_by_steps=psnr_by_steps: psnr_by_steps.get(settings["steps"]))
    other("export", export_file := tmp_path / "other.jsonl")
    assert re.search("22.0000 dB.* 92.0000 dB", study("import", export_file, exit_code=1))
    assert sorted(ablator.results().psnr_db) == [21, 22, 23]

    other("plan", other.write_grid(steps=[3, 4]))
    other("export", export_file, "--study", "grid")
    assert re.search(r"\bgrid-[0-9a-f]{6}\b", study("import", export_file))  # renamed, as its runs differ
    assert sorted(ablator.results().steps) == [1, 2, 3]


@pytest.mark.slow
def test_new_plan_becomes_current_after_an_import_with_a_future_timestamp(study):
    Path("future.jsonl").write_text(re.sub(r'"planned_at": "\d{4}', '"planned_at": "2999', EXPORT_FILE.read_text()))
    assert "ablator report --study stored" in study("import", "future.jsonl")
    study("plan", study.write_grid())
    assert study.get_status()["study"] == "grid"


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:-50], "is damaged"),
        (lambda text: "\n".join(text.splitlines()[:-1]), "cut short"),
        (lambda text: text.replace('"format": 1', '"format": 99'), "format 99"),
        (lambda text: text.replace('"id": "', '"id": "../'), "invalid id"),
        (lambda text: text.replace('"psnr_db": ', '"psnr_db": "x", "was": '), "is damaged"),
        (lambda text: "a,b\n1,2", "not a file written by"),
    ],
)
def test_invalid_export_imports_nothing(study, corrupt, message):
    Path("invalid.jsonl").write_text(corrupt(EXPORT_FILE.read_text()))
    assert message in study("import", "invalid.jsonl", exit_code=2)
    assert not study.workspace.jobs.exists()

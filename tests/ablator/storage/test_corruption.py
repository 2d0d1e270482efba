"""Recovery from corrupt caches, weights and databases."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

import ablator

pytestmark = pytest.mark.slow


def test_plan_repairs_corrupt_patches_and_frozen_code(study):
    study("plan", study.write_grid())
    (patches_file,) = study.workspace.get_cache_path("patches", "").glob("?" * 16 + ".npz")
    (source_file,) = study.workspace.get_cache_path("code", "").glob("*/core/training/losses.py")
    patches, source = patches_file.read_bytes(), source_file.read_bytes()
    for corrupt_patches in (patches[:999], patches[:999] + bytes(99) + patches[1098:]):
        patches_file.write_bytes(corrupt_patches)
        source_file.write_text("")
        study("plan", "grid.toml")
        assert (len(patches_file.read_bytes()), source_file.read_bytes()) == (len(patches), source)
        assert patches_file.read_bytes()[999:1098] == patches[999:1098]
    patches_file.write_bytes(b"")
    assert f"{patches_file.name} is damaged" in study("run", exit_code=2)


def test_retry_restores_the_weights_of_an_imported_or_corrupt_run(study):
    study("run", study.write_grid(algorithm="amp"))
    (row,) = study.query_rows()
    run_id, directory, y = row["run_id"], study.workspace.get_run(row["run_id"]), torch.rand(3, 32)
    expected = (network := ablator.load(run_id))(y)
    assert torch.equal(network(y), expected)

    directory.scores_file.write_bytes(b"")
    study("report", "--all")
    assert "scores.npz is damaged" in study.stderr
    directory.weights_file.write_bytes(b"")
    with pytest.raises(ablator.InputError, match=f"damaged.*`ablator retry {run_id[:8]}`"):
        ablator.load(run_id)

    study("export", export_file := Path("all.jsonl"))
    export_file.write_text(export_file.read_text().replace(repr(row["psnr_db"]), "33.25"))
    shutil.rmtree("jobs")
    study.workspace.db.unlink()
    study("import", export_file)
    assert "is missing; `ablator plan`" in study("retry", run_id, exit_code=2)
    study("plan", "grid.toml")
    study("retry")
    assert not directory.weights_file.exists()  # only a run that is named is retrained
    study("retry", run_id)
    assert torch.equal(ablator.load(run_id)(y), expected)
    assert directory.read_result()["scores"]["psnr_db"] == study.query_rows()[0]["psnr_db"] == 33.25
    attempts = directory.read_attempts()
    study("retry", run_id)
    assert directory.read_attempts() == attempts


def corrupt_table(db_file, table):
    with closing(sqlite3.connect(db_file)) as db:
        (page,) = db.execute("select rootpage from sqlite_master where name = ?", (table,)).fetchone()
    with db_file.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)


def test_corrupt_database_is_rebuilt_and_backed_up(study):
    study("plan", study.write_grid())
    study.store_results(lambda settings: 20.0)
    expected_figure, expected_report = study("report", "--figure", "1"), study("report")
    corrupt_table(study.workspace.db, "runs")
    assert study("report") == expected_report
    (backup,) = study.directory.glob("results.db.damaged-*")
    assert backup.name in study.stderr
    corrupt_table(study.workspace.db, "steps")  # which only the figure's query reads
    assert "Run the command again" in study("report", "--figure", "1", exit_code=2)
    assert study("report", "--figure", "1") == expected_figure
    shutil.rmtree("jobs")
    corrupt_table(study.workspace.db, "runs")
    assert "no jobs/" in study("report", exit_code=2)

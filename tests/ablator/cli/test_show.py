"""`ablator show` and `ablator.show`, against the database's views."""

import json
import re

import pytest
from helpers import StudyDriver, write_images
from hypothesis import given
from hypothesis import strategies as st

import ablator
from ablator.analysis.run_records import load_run_records
from ablator.report.html_tables import HtmlTable
from ablator.report.page_data import PageData
from ablator.report.run_details import list_sections
from ablator.report.tables import format_table
from ablator.storage.database.connection import create_sqlite_engine
from ablator.storage.database.store import Store

GRID = """
[[test]]
name = "large"
data = "large"
[[table]]
number = 3
test = "large"
rows = "image"
baselines = "adjoint"
[[table]]
number = 4
metric = ["ssim", "parameters"]
"""


@pytest.fixture(scope="module")
def trained_study(tmp_path_factory, image_directory):
    study = StudyDriver(tmp_path_factory.mktemp("show"), image_directory)
    write_images(study.directory / "large", 2, (16, 24), first_seed=50)
    study("run", study.write_grid(GRID, seed=[0, 1], denoising=0))
    return study


@pytest.fixture(scope="module")
def planned_study(tmp_path_factory, image_directory):
    study = StudyDriver(tmp_path_factory.mktemp("planned"), image_directory)
    study("plan", study.write_grid(seed=[0, 1]))
    return study


def query_runs(study):
    return study.query_rows("select * from results order by seed")


@pytest.mark.slow
def test_record_agrees_with_the_views_and_the_tables(trained_study):
    run, other_run = query_runs(trained_study)
    record, where = json.loads(trained_study("show", run["run_id"][:6], "--json")), f"where run_id = '{run['run_id']}'"
    assert record == ablator.show(run["run_id"], db=trained_study.workspace.db)
    assert record["scores"].keys() >= {"psnr_db", "ssim", "val_psnr_db", "parameters", "linear_psnr_db"}
    pixel_range = dict(zip(("low", "peak"), record["data"]["range"], strict=True))
    assert (record["scores"] | record["settings"] | pixel_range).items() <= run.items()
    assert (record["device"], record["data"]["data_id"]) == (run["device"], run["data_id"])
    for field, source in (("curve", "curves"), ("history", "history"), ("attempts", "attempts")):
        assert len(record[field]) == len(trained_study.query_rows(f"select * from {source} {where}")) > 0
    assert record["curve"][-1]["psnr_db"] == run["psnr_db"]
    assert record["code"]["revisions"] == [trained_study.query_rows(f"select * from attempts {where}")[0]["revision"]]

    (test,) = record["tests"]
    images = trained_study.query_rows(f"select image, psnr_db from evaluations {where} order by image")
    assert [{"image": row["image"], "psnr_db": row["psnr_db"]} for row in test["images"]] == images
    tested_cell, ssim_cell, _ = record["cells"]
    mean_row = next(r for r in trained_study.read_csv("report", "--table", 3) if r["n"] == "2" and not r["image"])
    assert (tested_cell["location"], tested_cell["mean"]) == ("Table 3", float(mean_row["value"]))
    assert tested_cell["seeds"][0]["value"] == test["scores"]["psnr_db"] != run["psnr_db"]
    assert [(s["run_id"], s["value"]) for s in ssim_cell["seeds"]] == [
        (r["run_id"], r["ssim"]) for r in (run, other_run)
    ]


@pytest.mark.slow
def test_text_names_each_test_set_and_the_other_seed(trained_study):
    run, other_run = query_runs(trained_study)
    text = " ".join(trained_study("show", run["run_id"]).split())
    (test,) = ablator.show(run["run_id"], db=trained_study.workspace.db)["tests"]
    assert text.startswith(f"Run {run['run_id']}, seed 0: done")
    assert f"Scores on large (2 whole images) PSNR (dB) {test['scores']['psnr_db']:.2f}" in text
    assert f"Scores on {run['n_test']} test patches PSNR (dB) {run['psnr_db']:.2f}" in text
    assert f"seed 1, run {other_run['run_id']} {other_run['ssim']:.4f}" in text
    evaluation = trained_study("show", test["evaluation_id"])
    assert evaluation.startswith(f"Evaluation {test['evaluation_id']} of run {run['run_id']}: done")


@pytest.mark.slow
def test_page_data_has_each_seed_of_every_linked_cell(trained_study):
    results = ablator.Study(db=trained_study.workspace.db)._load_results(None)[0]
    page_data = PageData(results)
    tables = [HtmlTable(format_table(results, layout), page_data) for layout in results.study["tables"]]
    rows = [row for table in tables for panel in table.panels for group in panel.row_groups for row in group]
    cells, links = page_data.serialize()["cells"], [cell for row in rows for cell in row if cell.href]
    linked_cells = [cells[int(link.href.removeprefix("#cell-"))] for link in links]
    assert [cell["mean"] for cell in linked_cells] == [link.text for link in links]
    test_sets = ["050 of large", "051 of large", "large (2 whole images)"]
    expected = [(f"PSNR (dB) on {test_set}", seed_count) for test_set in test_sets for seed_count in (2, 1)]
    expected += [("SSIM on 16 test patches", 2), ("Parameters", 2)]  # each network is followed by its baseline
    assert [(cell["subject"], len(cell["seeds"])) for cell in linked_cells] == expected


def test_unfinished_runs_have_no_scores(planned_study):
    run_id = query_runs(planned_study)[1]["run_id"]
    text = planned_study("show", run_id)
    assert re.findall(r"^\w.*", text, re.M) == [f"Run {run_id}, seed 1: planned", "Settings", "Data", "Code", "Cells"]
    assert re.search(r"seed 1, this run +planned", text)
    assert 'no run id begins with "xyz"' in planned_study("show", "xyz", exit_code=2)


def test_revisions_are_those_of_the_attempts_that_trained(study):
    study("plan", study.write_grid())
    (directory := study.workspace.get_run(run_id := study.get_run_ids()[0])).path.mkdir(exist_ok=True)
    attempts = [{"revision": "a", "error": "\x1b[2Jno GPU"}, *({"revision": r, "device": "cpu"} for r in "bbc")]
    for hour, attempt in enumerate(attempts):
        directory.write_attempt({"started_at": f"2026-01-01T0{hour}:00:00+00:00", **attempt})
    study.store_results(lambda settings: "diverged")
    text = study("show", run_id)
    assert re.search(r"code version +b and c\n", text)
    assert "no GPU" in text
    assert "\x1b" not in text


@given(epoch_count=st.integers(1, 400), max_epoch_count=st.integers(1, 50), data=st.data())
def test_subsampled_history_keeps_the_first_best_and_last_epoch(planned_study, epoch_count, max_epoch_count, data):
    run_id, best_epoch = query_runs(planned_study)[0]["run_id"], data.draw(st.integers(1, epoch_count))
    with create_sqlite_engine(planned_study.workspace.db).connect() as connection:  # rolled back on exit
        (store := Store(connection)).put_history(run_id, [{"epoch": i + 1} for i in range(epoch_count)])
        connection.exec_driver_sql("update runs set best_epoch = ?", (best_epoch,))
        record = load_run_records(store, [run_id], [], max_epoch_count)[run_id]
    epochs = [entry["epoch"] for entry in record["history"]]
    assert epochs == sorted({*epochs, 1, best_epoch, epoch_count})
    assert min(epoch_count, max_epoch_count / 2) <= len(epochs) <= max_epoch_count + 3
    (title,) = (section.title for section in list_sections(record) if section.series == "history")
    assert (f"({len(epochs)} of {epoch_count} epochs)" in title) == (len(epochs) < epoch_count)

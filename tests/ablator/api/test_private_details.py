"""An export holds no private detail, and no output replaces an input."""

import json
import shutil

import numpy as np
import pytest
from helpers import StudyDriver, write_images

from ablator.api.output_paths import check_overwritable
from ablator.api.redaction import redact_records
from core.utils.errors import InputError

TABLES = "".join(f"[[table]]\nnumber = {steps}\nset = {{ steps = {steps} }}\n" for steps in (1, 2))


def create_driver(directory, image_directory):
    directory.mkdir()
    return StudyDriver(directory, image_directory)


@pytest.mark.slow
def test_export_of_external_inputs_is_anonymous_and_reports_alike(study, tmp_path):
    home = tmp_path / "alice smith"
    first, second, held_out = (write_images(home / f"{seed}/scans", first_seed=seed) for seed in (0, 20, 40))
    np.save(home / "phi.npy", np.random.default_rng(0).normal(size=(32, 64)))
    test = f'[[test]]\nname = "held-out"\ndata = "{held_out}"\n'
    grid = study.write_grid(test, data=[str(first), str(second)], rate=None)
    study("plan", grid, "--set", f"matrix={home / 'phi.npy'}")
    study.store_results(lambda settings: 20 + (settings["data"] == str(second)))
    attempt = {"started_at": "2020", "host": "node7.example", "job_id": "4711_0", "revision": "0", "error": str(home)}
    study.workspace.get_run(study.get_run_ids()[0]).write_attempt(attempt)
    study.workspace.db.unlink()  # the rebuilt database has the attempt
    study("export", export_file := tmp_path / "export.jsonl")
    text = export_file.read_text()
    assert '"started_at": "2020"' in text
    assert not [word for word in ("alice", tmp_path.name, "node7", "4711_0") if word in text]

    other = create_driver(tmp_path / "other", None)
    other("import", export_file)
    assert {(row["data"], row["matrix"], row["psnr_db"]) for row in other.query_rows()} == {
        ("scans", "phi.npy", 20),
        ("2/scans", "phi.npy", 21),
    }
    expected = study("report", "--table", 1, "--format", "csv")
    expected = expected.replace(str(first), "scans").replace(str(second), "2/scans").replace(f"{home}/", "")
    assert other("report", "--table", 1, "--format", "csv") == expected


@pytest.mark.slow
def test_merged_tables_share_the_local_path_of_their_data(study, tmp_path):
    other = create_driver(tmp_path / "other", study.image_directory)
    for driver, table in ((study, 1), (other, 2)):
        driver("plan", driver.write_grid(TABLES), "--table", table)
        driver.store_results(lambda settings: 20 + settings["steps"])
    other("export", export_file := tmp_path / "export.jsonl")
    study("import", export_file)
    assert [row["data"] for row in study.query_rows()] == [str(study.image_directory)] * 2


def test_paths_are_shortened_wherever_they_occur_and_other_text_is_kept():
    settings = {"data": "../bob/ct", "mask": "/bob/m.h5#a/b", "projector.weights": "/bob/w.pt", "subject": "/(p.)/"}
    spec = {"settings": settings | {"coils": "ct"}, "reads": {"/bob/table.csv": "0"}}
    note = "NaN on node7 at 1/2; see /bob/my runs/last.safetensors"
    study = {"title": "a /b/c, https://doi.org/1/2", "row": ["data=../bob/ct"]}
    records = [{"study": study}, {"result": {"spec": spec, "note": note}, "attempts": [{"host": "node7"}]}]
    redacted_study, redacted = redact_records(records)
    assert "bob" not in json.dumps(redacted)
    assert redacted_study["study"] == study | {"row": ["data=2/ct"]}
    assert list(redacted["result"]["spec"]["settings"].values()) == ["2/ct", "m.h5#a/b", "w.pt", "/(p.)/", "ct"]
    assert redacted["result"]["note"] == "NaN on a host at 1/2; see last.safetensors"


@pytest.mark.slow
def test_no_output_replaces_an_input_or_joins_the_data(study):
    shutil.copytree(study.image_directory, photos := study.directory / "photos")
    write_images(study.directory / "held-out", 2, first_seed=50)
    write_images(study.directory / "unplanned", 1)
    np.save(study.directory / "phi.npy", np.random.default_rng(0).normal(size=(32, 64)))
    test = '[[test]]\nname = "t"\ndata = "held-out/*.png"\n'
    study("plan", study.write_grid(test, data="photos", matrix="phi.npy", rate=None))
    study.store_results(lambda _: 20)
    original = (photos / "000.png").read_bytes()
    assert "data = photos" in study("report", "--figure", 1, "--out", "photos/000.png", exit_code=2)
    assert (photos / "000.png").read_bytes() == original
    for name, message in {
        "photos/new/figure.png": "among the images",
        "held-out/new.png": "among the images",
        "phi.npy": "matrix = phi.npy",
        "unplanned/000.png": "did not write",
    }.items():
        with pytest.raises(InputError, match=message):
            check_overwritable(study.workspace, study.directory / name)
    check_overwritable(study.workspace, photos / "table.tex")
    for _ in range(2):  # a figure may replace an earlier one
        study("report", "--figure", 1, "--out", "figure.png")

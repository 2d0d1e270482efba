"""The runs of one study share their test patches, and one version of their data and plugins."""

import numpy as np
import pytest
from helpers import write_images

import ablator
from core.data.patches import Patches

pytestmark = pytest.mark.slow


def test_sweeping_patches_changes_only_the_training_set(study):
    study("plan", study.write_grid("[[table]]\nnumber = [1, 2]\neach = {patches = [60, 180]}"), "--table", "1")
    first_run_ids = study.get_run_ids()
    study("plan", "grid.toml")
    rows = study.query_rows("select * from results order by patches")
    assert [rows[0]["run_id"]] == first_run_ids
    small, large = (Patches.load(study.workspace.get_patches_file(row["data_id"])) for row in rows)
    for split in ("val", "test"):
        np.testing.assert_array_equal(small.pixels[getattr(small, split)], large.pixels[getattr(large, split)])
    assert len(small.train) == 43
    assert {p.tobytes() for p in small.pixels[small.train]} < {p.tobytes() for p in large.pixels[large.train]}
    study.store_results(lambda settings: settings["patches"] / 10)
    assert ablator.Study().effects().difference_db.tolist() == [12]


@pytest.mark.parametrize("edited_input", ["the data (images)", "the plugin:Custom projector"])
def test_study_never_mixes_two_versions_of_an_input(study, edited_input):
    image_directory, source_file = write_images(study.directory / "images"), study.directory / "plugin.py"
    source_file.write_text("class Custom: ...")
    tables = "[[table]]\nnumber = [1, 2]\neach = {steps = [1, 2]}"
    study("plan", study.write_grid(tables, data="images", projector="plugin:Custom"))
    if "data" in edited_input:
        write_images(image_directory, count=1, first_seed=99)
    else:
        source_file.write_text("class Custom: width = 2")
    assert edited_input in study("plan", "grid.toml", "--table", "2", exit_code=2)
    assert "2 runs added" in study("plan", "grid.toml")

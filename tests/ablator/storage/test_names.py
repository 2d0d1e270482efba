"""Long study names, file names that are not UTF-8, and locales that are not."""

import os
import subprocess
from pathlib import Path
from urllib.parse import quote

import pytest
from helpers import ABLATOR_EXECUTABLE, StudyDriver, write_images
from hypothesis import given
from hypothesis import strategies as st

from ablator.storage.workspace import Workspace

LATIN_1_NAME = os.fsdecode(b"caf\xe9")
LONG_NAME = "исследование" * 5
SECTIONS = f"""
[[test]]
name = "photos"
data = "test"
[[table]]
number = 1
title = "{LONG_NAME}"
test = "photos"
rows = "image"
baselines = []
"""


@given(st.text("a+%/ я研😀", min_size=1, max_size=64))
def test_study_file_names_fit_differ_and_equal_those_of_earlier_releases(name):
    workspace = Workspace(Path("results.db"))
    assert len(workspace.get_continuation_file(name).name) <= 255
    assert workspace.get_study_file(name * 99) != workspace.get_study_file(name * 99 + ".1")
    if len(f".{quote(name, safe='')}.json.12345678.tmp") <= 255:  # what they could write
        assert workspace.get_study_file(name).name == f"{quote(name, safe='')}.json"


@pytest.fixture(scope="module")
def named_study(tmp_path_factory):
    """Return a trained study with a long Cyrillic name, whose directory and test image have Latin-1 names."""
    directory = tmp_path_factory.mktemp("names") / LATIN_1_NAME
    study = StudyDriver(directory, write_images(directory / "photos"))
    (write_images(directory / "test", 1, first_seed=50) / "050.png").rename(directory / "test" / f"{LATIN_1_NAME}.png")
    grid = directory / study.write_grid(SECTIONS, data="photos", updates=1)
    grid.write_text(f'name = "{LONG_NAME}"\n{grid.read_text()}')
    study("run", grid)
    return study


@pytest.mark.slow
def test_names_reach_the_database_and_the_report(named_study):
    assert [row["image"] for row in named_study.query_rows("select * from evaluations")] == [r"caf\xe9"]
    assert named_study.query_rows()[0]["state"] == "done"
    named_study.workspace.db.unlink()
    named_study("report", "--study", LONG_NAME, "--all")
    assert r"caf\xe9" in (named_study.directory / "report/index.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("command", [["report"], ["plan", "grid.toml"]])
def test_commands_print_in_an_ascii_locale(named_study, command):
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    output = subprocess.check_output([ABLATOR_EXECUTABLE, *command], cwd=named_study.directory, env=env, text=True)
    assert (r"caf\xe9" if command == ["report"] else LONG_NAME) in output

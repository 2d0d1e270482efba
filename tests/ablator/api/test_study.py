"""`ablator.Study` and the other Python entry points."""

import numpy as np
import pytest
from helpers import TINY_SETTINGS

import ablator

pytestmark = pytest.mark.slow


def test_dict_and_grid_file_plan_the_same_runs(study):
    study("plan", study.write_grid(rate=[0.25, 0.5], seed=[0, 1]))
    keys = TINY_SETTINGS | {"data": study.image_directory, "rate": np.array([0.25, 0.5]), "seed": range(2)}
    for grid in ({"name": "same", "grid": keys}, keys | {"name": "same"}):
        assert list(ablator.Study.plan(grid).results().run_id) == study.get_run_ids()
    assert ablator.Study.preview(keys, set={"sigma": (0, 0.1)}).counts["planned"] == 8
    assert list(ablator.studies().study) == ["grid", "same"]
    with pytest.raises(ablator.InputError, match=r'stpes.*"steps"'):
        ablator.Study.plan({"stpes": 3})
    with pytest.raises(ablator.InputError, match=r'sane.*"same"'):
        ablator.Study("sane")


def test_dataframes_and_figures_match_stored_results(study):
    sections = "[[claim]]\nname = 'C'\nthis = {algorithm = 'pgd'}\nthat = {algorithm = 'demun'}"
    sections += "\n[[table]]\nnumber = 1\nrows = 'rate'\ncolumns = 'algorithm'"
    grid = study.write_grid(sections, algorithm=["demun", "pgd"], rate=[0.25, 0.5], layers=[1, 2])
    planned = ablator.Study.plan(grid)
    study.store_results(lambda s: None if s["layers"] == 2 else 20 + 4 * s["rate"] + (s["algorithm"] == "pgd"))
    ablator.Study.plan(study.write_grid(name="later.toml"))
    table = planned.table(1)
    assert table.index.names == ["panel", "rate"]
    assert table.loc["L=1"].to_dict("index") == {
        0.25: {"DeMUN": 21, "PGD": 22, "linear": 5},
        0.5: {"DeMUN": 22, "PGD": 23, "linear": 5},
    }
    assert table.loc["L=2"].isna().all(axis=None)
    assert planned.claims()[["difference_db", "pairs"]].values.tolist() == [[1, 2]]
    assert planned.effects().set_index("this").difference_db["rate=0.5"] == 1
    assert planned.status().state.value_counts().to_dict() == {"done": 4, "planned": 4}
    assert (len(planned.curves()), len(planned.history()), len(planned.cells())) == (8, 12, 8)
    assert planned.figure(1).axes[0].lines[1].get_ydata().tolist() == [21, 22]
    assert f"{planned.report()}\n" == study("report", "--study", "grid")
    assert ablator.Published().table(7).loc[0.4].iloc[0] == 32.52
    assert ablator.results(all_studies=True).study.value_counts().to_dict() == {"grid": 7, "grid, later": 1}
    study("plan", "grid.toml")
    assert len(study.get_status()["runs"]) == 8


def test_failed_evaluation_is_reported_and_retried(study, monkeypatch):
    (study.directory / "plugin.py").write_text(
        "import os\nfrom core.measurement.operators import Inpainting\nclass Mask(Inpainting):\n"
        "    def __init__(self, *sizes):\n        os.environ['REQUIRED_VARIABLE']\n        super().__init__(*sizes)"
    )
    monkeypatch.setenv("REQUIRED_VARIABLE", "1")
    study("plan", study.write_grid("[[table]]\nnumber = 1\nmetric = 'input_snr_db'", matrix="plugin:Mask", sigma=0.1))
    monkeypatch.delenv("REQUIRED_VARIABLE")
    study("run", exit_code=1)
    assert "KeyError: 'REQUIRED_VARIABLE'" in study("status")
    monkeypatch.setenv("REQUIRED_VARIABLE", "1")
    study("retry")
    assert 10 < study.query_rows("select value from measurements")[0]["value"] < 20
    assert ablator.results().empty

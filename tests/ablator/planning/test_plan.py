import csv
import inspect
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import REPOSITORY, make_smooth_image, write_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ablator
from ablator.analysis.cells import TABLE_KEYS
from ablator.planning.declarations import Grid
from ablator.planning.expansion import build_default_table, expand_declarations
from ablator.schema import task_ids
from ablator.schema.records import expand_sweep
from ablator.schema.task_ids import compute_run_id
from core.config.keys import KEYS
from core.config.registry import ALGORITHMS, DISTANCES, METRICS, OPERATORS, PROJECTORS, RECIPES
from core.config.settings import Settings


def read_report_rows(study, *arguments):
    return list(csv.DictReader(study("report", "--format", "csv", *arguments).splitlines()))


@pytest.mark.parametrize("registry", [ALGORITHMS, PROJECTORS, DISTANCES, OPERATORS, RECIPES, METRICS])
def test_registry_entries_load_and_list_the_constructor_defaults(registry):
    for name, metadata in registry.items():
        if getattr(metadata, "is_recorded", False):
            continue
        component = registry.load(name)
        parameters = inspect.signature(component).parameters.values() if isinstance(component, type) else ()
        defaults = {
            parameter.name: parameter.default
            for parameter in parameters
            if isinstance(parameter.default, int | float)
            and parameter.kind is not parameter.KEYWORD_ONLY
            and parameter.name != "rate"
        }
        assert {key: value for key, value in metadata.argument_defaults.items() if value is not None} == defaults


@pytest.mark.slow
def test_the_paper_expands_to_its_published_cells_and_runs(study):
    summary = study("plan", "paper", "--set", f"data={study.image_directory}")
    assert "696 runs, 968 cells, 32 tables and 13 figures" in summary
    with (REPOSITORY / "ablator/analysis/paper/tables.csv").open() as file:
        published = list(csv.DictReader(file))
    columns = ["table", "panel", "column", *TABLE_KEYS, "metric"]
    actual, expected = (
        sorted([row[name] for name in columns] for row in rows) for rows in (read_report_rows(study), published)
    )
    assert actual == expected
    assert len({tuple(row[key] for key in TABLE_KEYS) for row in published if row["metric"] == "psnr_db"}) == 696
    fixed = "recipe, epochs, batch_size, lr, crop, split, patches, channels"
    (row,) = study.query_rows(f"select {fixed}, count(*) from results group by {fixed}")
    assert list(row.values()) == ["paper", 300, 32, 1e-4, "centre", "patch", 25_000, 64, 696]


@pytest.mark.slow
def test_a_dry_run_needs_no_data_and_writes_nothing(study):
    assert "275 EFLOP" in study("plan", "paper", "--dry-run")
    assert "696 runs" in study("plan", "paper-fast", "--dry-run")
    assert "image-net.org" in study("plan", "paper", exit_code=2)
    assert not list(study.directory.iterdir())


def use_recipe_version(monkeypatch, version):
    monkeypatch.setitem(RECIPES, "fast", replace(RECIPES["fast"], version=version))
    monkeypatch.setattr(task_ids, "_get_cached_versions", task_ids.get_current_versions)


@pytest.mark.slow
def test_ids_match_those_of_earlier_releases(study, monkeypatch):
    use_recipe_version(monkeypatch, 1)
    assert compute_run_id(Settings(batch_size=32).resolve_values(), "0123456789abcdef", {}) == "fb3dbc7431ede104"
    np.save("stack.npy", np.random.RandomState(0).randint(0, 256, (5, 16, 16)).astype(np.uint8))
    study("plan", study.write_grid(data="stack.npy", channels=2, recipe="paper"))
    assert study.get_run_ids() == ["b41d8cc78f62bb75"]


@pytest.mark.slow
def test_runs_of_two_recipe_versions_never_share_a_study(study, monkeypatch):
    grid = study.write_grid("[[table]]\nnumber = [1, 2]\neach = { steps = [1, 2] }")
    with monkeypatch.context() as patch:
        use_recipe_version(patch, 1)
        study("plan", grid, "--table", 1)
        study.store_results(lambda settings: 21.0)
        study("export", "earlier.jsonl")
    assert "another version of the fast recipe" in study("plan", grid, "--table", 2, exit_code=2)
    assert "21.00" in study("report")
    assert "The dropped runs used another version of the fast recipe" in study("plan", grid)
    assert study.query_rows("select psnr_db from results where recipe_version = 1") == [{"psnr_db": 21.0}]

    study("plan", grid, "--table", 2, "--db", "other/results.db")
    assert "the file's is study grid-" in study("import", "earlier.jsonl", "--db", "other/results.db")


@pytest.mark.slow
def test_spelling_paths_and_cluster_settings_do_not_change_ids(study):
    study("plan", study.write_grid(algorithm=["demun", "pgd"], sigma=0))
    original_ids = study.get_run_ids()
    shutil.copytree(study.image_directory, "my photos")
    text = '[slurm]\npartition = "x"\n[grid]\nomega = 1\nskip = [2, 3]\nalgorithm = ["PGD", " DeMUN", "pgd"]\n'
    text += 'sigma = -0.0\ndata = "my photos/"\nsize = 8.0\nsteps = "2"\nlayers = 1\nchannels = 4\nrate = 5e-1\n'
    text += "updates = 20\nbatch_size = 8\n"
    (study.directory / "grid.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert "no run added or dropped" in study("plan", "grid.toml")
    assert study.get_run_ids() == original_ids


@pytest.mark.slow
def test_adding_a_value_adds_only_its_runs_and_dropping_one_keeps_its_result(study):
    study("plan", study.write_grid(rate=[0.25, 0.5]))
    study.store_results(lambda settings: 20.0)
    summary = study("plan", study.write_grid(rate=[0.5, 0.75]))
    assert "1 planned, 1 done" in summary
    assert "1 run added, 1 dropped" in summary
    assert "on one a GPU" in summary
    study("plan", "grid.toml", "--set", "rate=0.5")
    assert "Dropped: --set rate=0.5" in study("plan", study.write_grid(rate=0.5))
    assert [row["state"] for row in study.query_rows()] == ["done", "done"]


@pytest.mark.slow
def test_editing_an_image_plans_new_runs(study):
    image_file = write_images(study.directory / "mine") / "003.png"
    study("plan", study.write_grid(data="mine"))
    before = image_file.stat()
    Image.open(image_file).rotate(90).save(image_file)
    os.utime(image_file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "1 run added, 1 dropped" in study("plan", "grid.toml")


@pytest.mark.parametrize(
    ("keys", "extra", "expected"),
    [
        ({"algorithm": "nestrov"}, "", 'unknown algorithm "nestrov"; did you mean "nesterov"'),
        ({"stpes": 3}, "", 'unknown key "stpes"; did you mean "steps"'),
        ({"rate": [0.1, 10]}, "", "rate = 10: must lie in (0, 1]"),
        ({"rate": 0}, "", "rate = 0: must lie in (0, 1]"),
        ({"rate": []}, "", "rate is an empty list"),
        ({"steps": True}, "", "steps = True: expected a number"),
        ({"steps": [[1, 2]]}, "", "steps = [1, 2]"),
        ({}, "sigma = nan", "sigma = nan"),
        ({"epochs": 2}, "", "updates or epochs, not both"),
        ({"size": 2000}, "", "size = 2000"),
        ({"size": 512}, "", "fit in memory"),
        ({"size": 40}, "", "smaller than size = 40"),
        ({"size": 256, "matrix": "dct", "start": "linear"}, "", "channels × height × width ≤ 16384"),
        ({"data": "nowhere"}, "", "nowhere"),
        ({"data": "."}, "", "no images"),
        ({"patches": 2}, "", "too few subjects to split"),
        ({"projector": "mine:Net"}, "", "there is no mine.py"),
        ({"seed": [*range(1000)], "steps": [*range(1, 1000)], "layers": [*range(999)]}, "", "the limit is 100,000"),
        ({}, "rate = ", "not valid TOML"),
        ({}, "[slurm]\npartiton = 'x'", 'did you mean "partition"'),
        ({}, "[slurm]\ntime = 'soon'", "time: expected minutes"),
        ({}, '[slurm]\naccount = "a\\nb"', "single line"),
        ({}, "[[table]]\nnumber = 1\nrows = 'rat'", 'did you mean "rate"'),
        ({}, "[[table]]\nnumber = 1\nrows = 'rate'\ncolumns = 'rate'", "swept in two places"),
        ({}, "[[table]]\nnumber = [1, 2]", "1 setting(s) for 2 number(s)"),
        ({}, "[[table]]\nnumber = 1\n[[table]]\nnumber = 1", "declared twice"),
        ({}, "[[claim]]\nname = 'c'\ntables = 4\nthis = {steps = 1}\nthat = {steps = 2}", "no table 4"),
    ],
)
def test_an_invalid_grid_is_rejected_before_anything_is_recorded(study, keys, extra, expected):
    message = study("plan", study.write_grid(extra, **keys), exit_code=2)
    assert expected in message
    assert "grid.toml" in message
    assert message.count("\n") == 1
    assert not study.workspace.db.exists()


@given(
    st.fixed_dictionaries(
        {},
        optional={
            key: st.lists(st.sampled_from(values), min_size=1, unique=True)
            for key, values in {
                "algorithm": ["demun", "admm"],
                "backprojection": ["adjoint", "pinv"],
                "loss": ["last", "skip", "intermediate"],
                "omega": [0.5, 1.0],
                "skip": [1, 2],
                "rate": [0.1, 0.2],
                "sigma": [0.0, 0.1],
            }.items()
        },
    )
)
def test_the_default_table_has_one_cell_for_each_distinct_run(sweep):
    grid = Grid(sweep=sweep)
    (table,) = expand_declarations(
        grid, [build_default_table(grid)], lambda values: Settings(**values).resolve_values()
    )
    expected = (Settings(**values).resolved() for values in expand_sweep(sweep))
    assert {tuple(cell["settings"].values()) for cell in table["cells"]} == {
        tuple(settings.model_dump(include=KEYS.keys() - {"seed"}).values()) for settings in expected
    }
    positions = [repr([cell[axis] for axis in ("panel", "row", "column")]) for cell in table["cells"]]
    assert len(set(positions)) == len(positions)


@pytest.mark.slow
def test_set_relabels_merges_and_adds_panels(study):
    data = "--set", f"data={study.image_directory}", "--set", "size=8"
    study("plan", "paper", "--table", "7", *data, "--set", "omega=0.3", "--set", "skip=2", "--set", "layers=[1,2]")
    rows = read_report_rows(study)
    assert list(dict.fromkeys(row["column"] for row in rows)) == ["omega=0.3", "skip=2", "last"]
    assert list(dict.fromkeys(row["panel"] for row in rows)) == ["L=1", "L=2"]
    study(
        "plan", "paper", "--table", "7", *data, "--set", "loss=skip", "--set", "algorithm=[pgd]", "--set", "updates=5"
    )
    assert {(row["column"], row["algorithm"], row["epochs"]) for row in read_report_rows(study)} == {
        ("skip loss", "pgd", "")
    }


@pytest.mark.slow
def test_table_and_figure_add_to_the_study(study):
    def count_runs(**selection):
        return len(ablator.Study.plan("paper", {"data": study.image_directory}, **selection).results())

    assert [count_runs(tables=[7]), count_runs(tables=[10]), count_runs(figures=[4]), count_runs()] == [40, 52, 60, 696]


@pytest.mark.slow
def test_a_grid_that_extends_another_replaces_keys_everywhere(study):
    grid = f'[grid]\ndata = "{study.image_directory}"\nsteps = 3'
    (study.directory / "mine.toml").write_text(f'extends = "paper"\nkeep_tables = [4, 5]\nkeep_figures = []\n{grid}')
    assert "Study mine: 16 runs, 32 cells, 2 tables\n" in study("plan", "mine.toml")
    assert {row["steps"] for row in study.query_rows()} == {3}


@pytest.mark.parametrize("name", [(), ("paper",), ("paper-fast",), ("beyond",)])
@pytest.mark.slow
def test_init_writes_a_grid_that_plans_and_never_overwrites(study, name):
    study("init", *name)
    assert "Left to train" in study("plan", "grid.toml", "--dry-run")
    (study.directory / "grid.toml").write_text("mine")
    assert "exists" in study("init", exit_code=2)
    assert (study.directory / "grid.toml").read_text() == "mine"


@pytest.mark.slow
def test_time_is_predicted_from_the_most_similar_finished_run(study):
    study("plan", study.write_grid(channels=[2, 64], recipe="paper", updates=None, epochs=1))
    study.store_results(lambda settings: 20.0)  # each in 9 s
    assert "about 54 s on one a GPU" in study(
        "plan", study.write_grid(channels=64, steps=4, recipe="paper", updates=None, epochs=3)
    )


@pytest.mark.slow
def test_plan_summarizes_the_data_and_results_show_the_value_range(study):
    stack = np.stack([np.clip(1.4 * make_smooth_image(i, (8, 8)) - 0.2, 0, 1) * 2000 - 1000 for i in range(50)])
    stack[:20, 0, :3] = -3024
    np.save("ct.npy", np.concatenate([stack, np.zeros((2, 8, 8))]))
    output = study("plan", study.write_grid(data="ct.npy", crop="whole", subject=r"\[(\d)"))
    assert "52 images in 1 .npy, the first 8×8; range -1000 to 1000; left out 2 blank" in output
    assert "padding of -3024 in 20 images is set to the darkest real value" in output
    assert "30 / 10 / 10 images and 3 / 1 / 1 subjects (told apart by `subject`)" in output
    assert "Gaussian on 8×8 pixels: 32 × 64 (rate 0.5)" in output
    assert np.asarray(Image.open("jobs/_studies/grid.png")).std() > 20
    assert [(row["low"], row["peak"]) for row in study.query_rows()] == [(-1000, 1000)]
    assert "low=-1000, peak=1000" in " ".join(study("report").split())
    study("plan", "grid.toml", "--set", "low=-1024", "--set", "peak=3071", "--set", "subject=[0-9][0-9]")
    assert "low=-1024, peak=3071" in " ".join(study("report").split())

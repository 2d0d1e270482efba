"""Studies with a user's projector, metric and baseline, a `flop_budget` and `init`, through the command line."""

import re
import shlex
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import REPOSITORY, TINY_SETTINGS, read_documented_source, write_images

import ablator
from ablator.plugins.subprocess_rpc import SubprocessClient
from ablator.schema.cost_estimates import estimate_demand
from ablator.schema.task_ids import compute_run_id

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_subprocess")]

SOURCE = """
import torch
from torch import nn
from core.algorithms import PGD
from core.projectors import DnCNN

class Small(nn.Sequential):
    def __init__(self, layers, channels):
        super().__init__(nn.Conv2d(1, 12, 3, padding=1, bias=False), nn.Conv2d(12, 1, 3, padding=1, bias=False))

class OneStep(DnCNN):
    def forward(self, x, step):
        return [super().forward(x)][step]

class NeedsMemory(DnCNN):
    def forward(self, x, memory):
        return super().forward(x + memory)

class FailsAtSecondStep(DnCNN):
    def forward(self, x, step):
        return super().forward(x) / (1 - step)

class Loaded(nn.Conv2d):
    def __init__(self, layers, channels):
        super().__init__(1, 1, 3, padding=1, bias=False)
        self.load_state_dict(torch.load("kernel.pt"))

class WithLayer(PGD):
    def __init__(self, steps):
        super().__init__(steps)
        self.layer = nn.Conv2d(1, 1, 3)

def squared_error(estimate, truth):
    return (estimate - truth).square().mean((1, 2, 3))

def contrast(estimate, truth):
    return estimate.std((1, 2, 3))

def backprojection(y, operator):
    return operator.adjoint(y)
"""


@pytest.fixture(autouse=True)
def _write_source(study):
    Path("own.py").write_text(SOURCE)
    torch.save({"weight": torch.arange(9.0).view(1, 1, 3, 3)}, "kernel.pt")


def read_specs(study):
    ((_, specs),) = study.workspace.read_studies()
    return specs


def test_the_documented_study_goes_from_plan_to_latex(study):
    section = (REPOSITORY / "docs/how-to/plugins.md").read_text().split("## A complete study")[1].split("\n## ")[0]
    Path("mine.py").write_text(read_documented_source("mine.py"))
    Path("sampling.toml").write_text(re.search(r"```toml\n(.*?)```", section, re.S)[1])
    write_images(Path("photos"), shape=(33, 33))
    write_images(Path("set11"), 2, (40, 50), first_seed=20)
    overrides = [f"--set={text}" for text in ("steps=2", "layers=1", "channels=2", "flop_budget=1e8")]
    for command in map(shlex.split, re.findall(r"^    ablator (.*)", section, re.M)):
        study(*command, *(overrides if command[0] == "plan" else []))
    latex, cells = Path("sampling.tex").read_text(), ablator.Study().cells()
    errors = cells.query("metric == 'mine:max_error' and source == 'measured'").value
    assert len(errors) == 2
    assert all(text in latex for text in ("StepAware", r"max\_error", "COAST", "28.69", *(f"{e:#.4g}" for e in errors)))
    networks = [ablator.load(run_id) for run_id in ablator.results().sort_values("projector").run_id]
    assert not torch.equal(*(network.operator(torch.ones(1, 33 * 33)) for network in networks))
    assert (networks[1].projectors[0].gains != 1).flatten(1).any(1).tolist() == [True] * 2 + [False] * 14


def test_metric_and_baseline_score_finished_runs_and_edits_are_reported(study, caplog):
    keys = {"projector": ["own:Small", "dncnn"], "updates": 2, "seed": [0, 1], "sigma": 0.05}
    study("run", study.write_grid(**keys))
    write_images(Path("set"), 2, (9, 20), first_seed=20)
    table = (
        'columns = "projector"\nmetric = ["mse", "own:squared_error"]\nbaselines = ["adjoint", "own:backprojection"]'
    )
    claim = 'this = { projector = "dncnn" }\nthat = { projector = "own:Small" }\ntables = 1'
    sections = f"""
        [[test]]\nname = "set"\ndata = "set"
        [[table]]\nnumber = 1\n{table}
        [[table]]\nnumber = 2\ntest = "set"\nrows = "image"\n{table}
        [[claim]]\nname = "built-in"\nmetric = "mse"\n{claim}
        [[claim]]\nname = "own"\nmetric = "own:squared_error"\n{claim}
    """
    assert "Runs: 4 done" in study("plan", study.write_grid(sections, **keys))
    study("run")
    cells = ablator.Study().cells()
    built_in, own = (cells[cells.metric == name].value.tolist() for name in ("mse", "own:squared_error"))
    assert len(own) == 4 * 4  # two designs and two baselines, on the patches, two images and their mean
    assert own == pytest.approx(built_in, rel=1e-5)
    adjoint, backprojection = (cells[cells.column == name].value.tolist() for name in ("Aᵀy", "backprojection"))
    assert backprojection == pytest.approx(adjoint)
    expected, actual = ablator.Study().claims().difference
    assert actual == pytest.approx(expected, rel=1e-4)

    Path("own.py").write_text(f"# a comment\n{SOURCE}")
    assert "edited" not in study("status")
    Path("own.py").write_text(SOURCE.replace(".square()", ".abs()").replace("12", "13"))
    assert re.findall(r"(\S+) was edited", study("status")) == ["own:Small", "own:squared_error"]
    study("report")
    assert "own:Small was edited" in caplog.text + study.stderr
    Path("own.py").write_text(SOURCE.replace(".square()", ".abs()"))
    assert "Runs: 4 done" in study("plan", "grid.toml")
    assert ablator.Study().cells().query("metric == 'own:squared_error'").value.isna().all()
    assert "edited" not in study("status")


def test_edit_of_a_data_file_is_reported(study):
    study("plan", study.write_grid(projector="own:Loaded"))
    Path("kernel.pt").write_bytes(Path("kernel.pt").read_bytes())
    assert "edited" not in study("status")
    torch.save({"weight": torch.ones(1, 1, 3, 3)}, "kernel.pt")
    assert "kernel.pt changed" in study("status")


def test_budget_and_sharing_follow_the_counted_cost(study):
    keys = {"updates": None, "flop_budget": 1e11, "denoising": 0, "layers": 5, "channels": 64, "batch_size": 512}
    claim = '[[claim]]\nname = "c"\nthis = { projector = "own:Small" }\nthat = { projector = "dncnn" }'
    study("plan", study.write_grid(claim, projector=["own:Small", "dncnn"], **keys))
    weight_counts = 216, 5 * 9 * 64**2 + 2 * 9 * 64
    specs = read_specs(study)
    assert [spec["settings"]["updates"] for spec in specs] == [
        1e11 // (3 * 2 * 2 * 64 * 512 * n) for n in weight_counts
    ]
    small, large = (estimate_demand([spec]) for spec in specs)
    assert (small.is_small, large.is_small) == (True, False)
    assert small.device_bytes < large.device_bytes / 10
    study.store_results(lambda settings: 20 + (settings["projector"] == "dncnn"))
    assert ablator.Study().claims().difference_db.tolist() == [-1]


def test_budget_of_built_in_designs_needs_no_subprocess(study, monkeypatch):
    call = SubprocessClient.__call__

    def call_except_plugins(client, function, *arguments):
        assert not function.startswith("plugins.")
        return call(client, function, *arguments)

    monkeypatch.setattr(SubprocessClient, "__call__", call_except_plugins)
    study("plan", study.write_grid(algorithm=["pgd", "amp"], updates=None, flop_budget=1e10))
    assert [spec["settings"]["updates"] for spec in read_specs(study)] == [7285, 3517]


@pytest.mark.parametrize(
    ("keys", "is_revised"),
    [
        ({"projector": "own:Small"}, False),
        ({"projector": "own:FailsAtSecondStep"}, True),
        ({"projector": "own:Loaded"}, True),
        ({"projector": "own:Loaded", "recipe": "paper"}, False),
        ({"algorithm": "own:WithLayer"}, True),
    ],
    ids=str,
)
def test_only_plugins_that_earlier_releases_trained_differently_have_new_ids(study, keys, is_revised):
    study("plan", study.write_grid(**keys))
    (spec,) = read_specs(study)
    earlier_sources = {key: spec["sources"][key] for key in keys if key != "recipe"}
    assert (spec["id"] != compute_run_id(spec["settings"], spec["data_id"], earlier_sources)) == is_revised


@pytest.mark.parametrize(
    ("keys", "sections", "message"),
    [
        ({"projector": "own:OneStep"}, "", r"own.py, line 13\): IndexError"),
        ({"projector": "own:NeedsMemory"}, "", 'requires "memory", which DeMUN does not pass'),
        ({"init": "kernel.pt"}, "", "init = kernel.pt: it has no algorithm.alpha"),
        ({"init": "own.py"}, "", "init = own.py: it is not a .safetensors file"),
        ({"init": "abcdef"}, "", "no run that was trained here"),
        ({}, '[[table]]\nnumber = 1\nbaselines = "own:squared_error"', r"own.py, line \d+\): TypeError"),
        ({}, '[[table]]\nnumber = 1\nmetric = "own:contras"', 'did you mean "contrast"'),
        (
            {"steps": [1, 2]},
            '[[claim]]\nname = "c"\nmetric = "own:contrast"\nthis.steps = 1\nthat.steps = 2',
            "contrast.higher_is_better",
        ),
    ],
)
def test_plan_rejects(study, keys, sections, message):
    assert re.search(message, study("plan", study.write_grid(sections, **keys), exit_code=2))


def test_init_continues_a_run_and_a_diverged_run_keeps_its_last_finite_weights(study):
    keys = {"learn_matrix": True, "start": "linear"}
    study("run", study.write_grid(projector=["dncnn", "own:FailsAtSecondStep"], updates=4, denoising=0, **keys))
    done, diverged = sorted(study.query_rows(), key=lambda row: row["projector"])
    assert "first bad update 1: the estimate of step 2 of 2 is not finite" in study("status")
    last_finite = safetensors.torch.load_file(study.workspace.get_run(diverged["run_id"]).last_finite_weights_file)
    assert last_finite["algorithm.alpha"].tolist() == [1] * TINY_SETTINGS["steps"]

    study("run", study.write_grid(name="tuned.toml", init=done["run_id"][:8], updates=1, lr=1e-9, **keys))
    (tuned,) = study.query_rows("select * from results where init is not null")
    assert (tuned["init"], tuned["psnr_db"]) == (done["run_id"], pytest.approx(done["psnr_db"], abs=1e-3))
    torch.save(weights := safetensors.torch.load_file(study.workspace.get_run(done["run_id"]).weights_file), "copy.pt")
    assert "0 runs added" in study("plan", "tuned.toml", "--set=init=copy.pt")
    torch.save(weights | {"algorithm.alpha": torch.zeros(2)}, "copy.pt")
    assert "1 run added" in study("plan", "tuned.toml", "--set=init=copy.pt")
    assert "diverged" in study("plan", "tuned.toml", f"--set=init={diverged['run_id']}", exit_code=2)


def test_run_that_an_earlier_release_planned_without_its_step_is_not_trained_with_it(study):
    study("plan", study.write_grid(projector="own:FailsAtSecondStep"))
    (spec,) = read_specs(study)
    del spec["cost"], spec["sources"]["revisions"]
    study.workspace.get_run(spec["id"]).create(spec)
    study("run", exit_code=1)
    assert "trained its plugins differently" in study("status")

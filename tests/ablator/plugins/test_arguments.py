"""Constructor arguments as grid keys."""

import re

import pytest
from helpers import REPOSITORY, read_documented_source

import ablator

PLUGINS_SOURCE = """
import torch
from torch import nn
from core.algorithms import PGD
from core.operators import Operator

class Net(nn.Sequential):
    def __init__(self, layers, channels, kernel=3, act="ReLU"):
        super().__init__(nn.Conv2d(1, channels, kernel, padding="same"), getattr(nn, act)(), nn.Conv2d(channels, 1, 1))

class Single(nn.Conv2d):
    def __init__(self, layers, channels, kernel):
        super().__init__(1, 1, kernel, padding="same")

class Slow(PGD):
    def __init__(self, steps, length=1.0):
        super().__init__(steps)
        self.mu.data *= length

class Skip(Operator):
    def __init__(self, size, rate, stride=2):
        super().__init__(size)
        self.stride = stride

    def forward(self, x):
        return x[:, :: self.stride]

def power(estimate, truth, exponent=2.0):
    return ((estimate - truth).abs() + 1e-6) ** exponent

Huber = nn.HuberLoss
"""


@pytest.fixture
def plan_grid(study, shared_subprocess):
    (study.directory / "parts.py").write_text(PLUGINS_SOURCE)

    def run_command(lines, *flags, command="plan", exit_code=0, **keys):
        return study(command, study.write_grid(lines, **keys), *flags, exit_code=exit_code)

    return run_command


@pytest.mark.slow
@pytest.mark.usefixtures("shared_subprocess")
def test_the_documented_sweep_estimates_an_effect_for_each_key(study):
    manual = "".join(path.read_text() for path in REPOSITORY.glob("docs/**/*.md"))
    (study.directory / "nets.py").write_text(read_documented_source("nets.py"))
    (study.directory / "idea.toml").write_text(re.search(r"```toml\n(# idea.toml\n.*?)```", manual, re.S)[1])
    overrides = {"data": study.image_directory, "size": 8, "steps": 2, "channels": 4, "updates": 4, "seed": [0, 1]}
    (planned_study := ablator.Study.plan("idea.toml", overrides)).run()
    effects = planned_study.effects()
    assert sorted(effects.key) == ["distance", "projector", "projector.depth", "shared"]
    assert effects.ci_low.notna().all()
    results = planned_study.results()
    assert results["projector.depth"].value_counts(dropna=False).tolist() == [8, 8, 8]
    means = results.groupby("projector.depth").psnr_db.mean()
    (depth,) = effects.query("key == 'projector.depth'").itertuples()
    assert depth.difference_db == pytest.approx(means[2] - means[1])
    assert results.groupby("projector.depth").parameters.max().is_monotonic_increasing


@pytest.mark.slow
def test_each_kind_of_plugin_receives_its_arguments(plan_grid, study):
    lines = """
    algorithm = { name = "parts:Slow", length = 0.5 }
    projector = { name = "parts:Net", act = "GELU" }
    matrix = { name = "parts:Skip", stride = [2, 4] }
    distance = [{ name = "parts:power", exponent = [1, 3] }, { name = "parts:Huber", delta = 0.01 }]
    """
    output = plan_grid(lines, command="run", rate=None, updates=4)
    results = ablator.results()
    assert results.groupby("matrix.stride").rate.first().to_dict() == {2: 0.5, 4: 0.25}
    assert results.psnr_db.nunique() == 6
    assert "distance.exponent=3" in output
    assert re.search(r" matrix.stride .*\n-+\nparts:Skip  2 .*\nparts:Skip  4 ", output, re.M)
    network = ablator.load(results.query("`matrix.stride` == 4").run_id.iloc[0])
    assert (type(network.projectors[0][1]).__name__, network.operator.raw.given.stride) == ("GELU", 4)
    study("export", "all.jsonl")
    study("import", "all.jsonl", "--db", "other/results.db")
    assert study("report", "--db", "other/results.db") == study("report")


@pytest.mark.slow
def test_an_explicit_default_keeps_the_run_id(plan_grid, study):
    plan_grid("", projector=["parts:Net", "unet"])
    lines = 'projector = [{ name = "parts:Net", kernel = [3.0, 5] }, { name = "unet", growth = 1.5 }]'
    assert "1 run added, 0 dropped" in plan_grid(lines)
    assert sorted(ablator.results()["projector.kernel"].dropna()) == [3, 5]


@pytest.mark.slow
def test_an_inline_argument_applies_only_to_its_class_and_set_overrides_it(plan_grid):
    lines = 'projector = ["dncnn", { name = "parts:Net", kernel = 5 }, { name = "parts:Single", kernel = [1, 7] }]'
    assert "4 runs" in plan_grid(lines)
    assert "3 runs" in plan_grid(lines, "--set", "projector.kernel=9")
    assert ablator.results()["projector.kernel"].dropna().tolist() == [9, 9]


@pytest.mark.slow
def test_tables_and_claims_accept_argument_keys(plan_grid, study):
    plan_grid("""
    projector = { name = "unet", depth = [1, 2, 3] }
    seed = [0, 1]
    [[table]]
    number = 1
    rows = "projector.depth"
    columns = { algorithm = ["demun", "pgd"] }
    [[claim]]
    name = "deep"
    this = { projector.depth = [2, 3] }
    that = { projector = { name = "unet", depth = 1 } }
    """)
    study.store_results(
        lambda settings: 20 + settings["projector.depth"] ** 2 + (settings["algorithm"] == "pgd") + settings["seed"]
    )
    assert ablator.Study().table(1).PGD.to_dict() == {1: 22.5, 2: 25.5, 3: 30.5}
    assert ablator.Study().claims().difference_db.tolist() == [3, 8]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('projector = { name = "parts:Net", kernal = 3 }', 'did you mean "kernel"'),
        ('projector = { name = "parts:Net", kernel = "big" }', "like its default, 3"),
        ('projector = { name = "parts:Net", act = "Relu" }', "has no attribute 'Relu'"),
        ('projector = { name = "parts:Net", channels = 3 }', 'unknown argument "channels"'),
        ('projector = ["parts:Single", { name = "parts:Net", kernel = 1 }]', "needs a value for projector.kernel"),
        ('projector = "parts:Single"\n"projector.kernel" = 3\npass_features = true', "pass_features"),
        ('projector = { name = "unet", depth = 20 }', "depth"),
        ('projector = { name = "unet", depth = 1.5 }', "depth"),
        ('projector = { name = "unet", depth = [[1, 2]] }', "a number, a string, true or false"),
        ("projector.depth = 2", 'takes no argument "depth"'),
        ("projector = [{ depth = 2 }]", "needs one `name`"),
        ('"sigma.depth" = 2', "unknown key"),
    ],
)
@pytest.mark.slow
def test_plan_rejects_an_invalid_argument(plan_grid, lines, message):
    assert message in plan_grid(lines, exit_code=2)

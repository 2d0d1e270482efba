"""Cost estimates for plugin components, linear fits and baselines."""

import pytest
from helpers import TINY_SETTINGS

import ablator
from ablator.schema.cost_estimates import FP64_SPEEDS, TimingModel, get_network_cost, resolve_spec_settings
from core.measurement.sizes import estimate_linear_fit_flops


@pytest.mark.slow
def test_subclass_of_amp_has_the_cost_of_amp(study):
    (study.directory / "plugin.py").write_text(
        "from core.models.algorithms import AMP as Base\nclass Parent(Base): ...\nclass Child(Parent): ..."
    )
    amp, subclass, pgd = (
        ablator.Study.preview(TINY_SETTINGS | {"algorithm": name}) for name in ("amp", "plugin:Child", "pgd")
    )
    assert subclass.flop == amp.flop
    assert subclass.peak_bytes == pytest.approx(amp.peak_bytes, rel=1e-3)
    assert subclass.flop == 2 * pgd.flop
    ablator.Study.plan(study.write_grid(algorithm="plugin:Child"))
    _, (spec,) = study.workspace.read_study(study.workspace.get_study_file("grid"))
    assert get_network_cost(spec).passes == 2


def test_total_time_has_one_linear_fit_for_each_problem_and_the_baselines(study):
    table = '[[table]]\nnumber = 1\nbaselines = ["adjoint", "tv"]'
    ablator.Study.plan(study.write_grid(table, seed=[0, 1], rate=[0.25, 0.5]))
    _, specs = study.workspace.read_study(study.workspace.get_study_file("grid"))
    runs = [spec for spec in specs if "method" not in spec]
    model = TimingModel([{"spec": runs[0], "device": "a CPU", "device_kind": "cpu", "train_seconds": 1.0}])
    fit_flops = {estimate_linear_fit_flops(resolve_spec_settings(run), run["n_train"]) for run in runs}
    expected = sum(model.predict_seconds(run, "a CPU") for run in runs) + sum(fit_flops) / FP64_SPEEDS["cpu"]
    assert model.predict_total_seconds(runs, "a CPU") == pytest.approx(expected, rel=1e-9)
    assert 8 < model.predict_total_seconds(specs, "a CPU") - expected < 80  # TV is tuned for each rate

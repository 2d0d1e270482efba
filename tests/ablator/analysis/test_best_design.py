"""The report names the cheapest design whose validation PSNR is close to the best."""

import json

import pytest


@pytest.mark.slow
def test_report_names_the_cheapest_design_once_costs_are_known(study):
    study("plan", study.write_grid(channels=[4, 8, 16, 32]))
    study.store_results(lambda settings: {4: 70.3, 8: 70.08, 16: 70.03, 32: 70.0}[settings["channels"]])
    assert "cheapest" not in study("report")
    for path in study.directory.glob("jobs/*/result.json"):
        result = json.loads(path.read_text())
        result["scores"]["flop"] = result["spec"]["settings"]["channels"] * 1e6
        path.write_text(json.dumps(result))
    study.workspace.db.unlink()
    expected = (
        "The cheapest design within 0.1 dB of it is channels=8: 0.08 dB lower on validation, for 25% of the FLOP."
    )
    assert expected in " ".join(study("report").split())

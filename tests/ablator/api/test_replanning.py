"""Planning a changed grid under the same name archives the finished tables."""

import pytest


@pytest.mark.slow
def test_replanning_archives_finished_tables_once(study):
    def plan_and_list_studies(**keys):
        study("plan", study.write_grid(**keys))
        return [row["name"] for row in study.query_rows("select name from studies order by name")]

    study("plan", study.write_grid())
    study.store_results(lambda settings: 20.0)
    assert plan_and_list_studies(seed=[0, 1]) == ["grid"]
    assert plan_and_list_studies(steps=3) == ["grid", "grid.1"]
    assert "ablator report --study grid.1" in study.stdout
    assert "20.00" in study("report", "--study", "grid.1")
    assert study.get_status()["study"] == "grid"
    assert plan_and_list_studies(seed=[0, 1]) == ["grid", "grid.1"]
    assert plan_and_list_studies(steps=4) == ["grid", "grid.1"]
    assert "study grid.1" in study.stdout

"""`remove` and `clean` delete only what nothing else uses."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest

import ablator

pytestmark = pytest.mark.slow


def test_remove_keeps_shared_runs_and_survives_a_database_rebuild(study, monkeypatch):
    study("plan", study.write_grid(name="a.toml", steps=[1, 2]))
    study("plan", study.write_grid(name="b.toml", steps=[2, 3, 4]))
    study.store_results(lambda settings: 20.0 + settings["steps"] if settings["steps"] < 4 else None)
    first, second, _ = study("studies").splitlines()
    assert first.startswith("  a") and first.endswith("2 runs: 2 done")
    assert second.startswith("* b") and second.endswith("3 runs: 1 planned, 2 done")
    expected_report = study("report", "--study", "a")

    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    assert "Delete study b and 2 runs (1 result" in study("remove", "b", exit_code=1)
    assert '"c"' in study("remove", "c", "--yes", exit_code=2)
    assert len(study.get_run_ids()) == 4
    assert "keeping 1 run" in study("remove", "b", "--yes")
    for _ in ("original database", "rebuilt database"):
        assert study("report") == expected_report
        assert sorted(study.workspace.scan_task_ids()) == study.get_run_ids()
        assert {row["run_id"] for row in study.query_rows("select * from curves")} == set(study.get_run_ids())
        assert sorted(ablator.results(all_studies=True).steps) == [1, 2]
        study.workspace.db.unlink()
    study("remove", "a", "--yes")
    assert "no study" in study("studies")


def test_remove_is_refused_between_the_planning_and_the_start_of_run(study, monkeypatch):
    def try_removal(_plan):
        with pytest.raises(ablator.InputError, match="in use by `ablator run`"):
            ablator.Study().remove()
        return ["refused"]

    study("plan", study.write_grid())
    study.store_results(lambda _: 20.0)
    monkeypatch.setattr("ablator.cli.run.format_plan", try_removal)
    assert "20.00" in study("run", "grid.toml")
    assert "refused" in study.stderr
    study("remove", "grid", "--yes")


def test_clean_deletes_unused_files_and_keeps_runs_usable(study, monkeypatch):
    study("run", study.write_grid())
    (trained_id,) = study.get_run_ids()
    study("plan", study.write_grid(name="dropped.toml", size=4))
    study("cancel")
    (dropped_id,) = set(study.get_run_ids()) - {trained_id}
    study.workspace.get_run(dropped_id).checkpoint_files[0].write_bytes(bytes(1000))
    assert ablator.clean() == (0, 0, 0)

    study("plan", study.write_grid(name="dropped.toml", size=16, updates=2))
    monkeypatch.setattr("ablator.api.cleanup.read_current_code", lambda: ("a later release", {}))
    (unused_package := study.workspace.get_code_directory("older") / "ablator").mkdir(parents=True)
    (unused_package / "__init__.py").write_text("unused = True")
    predicted = ablator.clean(dry_run=True)
    assert ablator.clean() == predicted
    assert (predicted.inputs > 0, predicted.code > 0, predicted.checkpoints) == (True, True, 1000)
    assert ablator.clean() == (0, 0, 0)
    assert ablator.reconstruct(trained_id, study.image_directory / "000.png").psnr_db["step 2"] > 10
    with ThreadPoolExecutor() as executor:  # `run` must also work where it cannot install signal handlers
        assert executor.submit(ablator.Study().run).result().counts["done"] == 1

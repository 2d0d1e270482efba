"""Using the API while another process trains the study. The checks share one training run, to save time."""

import pytest
from helpers import get_training_run_ids, plan_throttled_grid, wait_until

import ablator


def assert_partial_history_is_reported(study, run_id):
    """Return the validation PSNRs that have been recorded so far."""
    history = wait_until(lambda: ablator.Study().history().val_psnr_db.tolist())
    assert ablator.Study().status().set_index("run_id").state[run_id] == "running"
    assert ablator.Study().figure(2).axes[0].lines[0].get_ydata()[0] == history[0]
    assert "Includes 1 unfinished run" in study("report", "--figure", "2")
    return history


def assert_cleanup_deletes_nothing_in_use(study, run_id, monkeypatch):
    wait_until(study.workspace.get_run(run_id).checkpoint_files[1].exists)
    assert "2 runs in flight" in study("remove", "grid", "--yes", exit_code=2)
    study("plan", study.write_grid(size=4))  # now neither run belongs to a study
    monkeypatch.setattr("ablator.api.cleanup.read_current_code", lambda: ("a later release", {}))
    assert study("clean") == "Freed nothing\n"
    assert "in use by `ablator run`" in study("remove", "grid", "--yes", exit_code=2)


@pytest.mark.slow
def test_active_run_is_reported_and_unaffected_by_cleanup(study, monkeypatch, uninterrupted_results):
    throttle_file = plan_throttled_grid(study, monkeypatch)
    process = study.start_command("run", ABLATOR_CHECKPOINT_SECONDS="0.2", LOKY_MAX_CPU_COUNT="1")
    try:
        (run_id,) = wait_until(lambda: get_training_run_ids(study))
        partial_history = assert_partial_history_is_reported(study, run_id)
        assert_cleanup_deletes_nothing_in_use(study, run_id, monkeypatch)
    finally:
        throttle_file.unlink()
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, output

    plan_throttled_grid(study, monkeypatch)
    assert study.get_state_counts() == {"done": 1, "planned": 1}  # the second run was dropped before it started
    history = ablator.Study().history().val_psnr_db.tolist()
    assert history[: len(partial_history)] == partial_history
    assert len(history) > len(partial_history)
    for actual, expected in zip(study.get_deterministic_results(), uninterrupted_results, strict=True):
        assert [r for r in actual if r["run_id"] == run_id] == [r for r in expected if r["run_id"] == run_id]
    assert study.read_log(run_id).count("done: test") == 1

"""Runs that share a worker process, and set-up work that workers share. The CPU substitutes for a GPU."""

import os
import signal
import threading

import pytest
from helpers import StudyDriver, get_worker_pid, wait_until

from ablator.execution import gpu_discovery, local
from ablator.execution.protocol import Slot

pytestmark = pytest.mark.slow
# AMP and pre-training draw random numbers.
KEYS = {"algorithm": ["demun", "amp"], "seed": [0, 1], "updates": 60, "denoising": 30}


@pytest.fixture(scope="module")
def unshared_results(tmp_path_factory, image_directory):
    study = StudyDriver(tmp_path_factory.mktemp("unshared"), image_directory)
    study("run", study.write_grid(**KEYS))
    return study.get_deterministic_results()


@pytest.fixture
def shared_study(study, monkeypatch):
    monkeypatch.setattr(local, "allocate_slots", lambda *_: [Slot("cpu", 1, 2**33, "0", 4, process_index=0)] * 4)
    monkeypatch.setattr(gpu_discovery, "probe_gpu", gpu_discovery.Gpu)
    study("plan", study.write_grid(**KEYS))
    return study


def test_interleaved_runs_keep_their_results_and_logs(unshared_results, shared_study):
    shared_study("run")
    assert shared_study.get_deterministic_results() == unshared_results
    attempts = shared_study.query_rows("select started_at, ended_at from attempts")
    assert max(row["started_at"] for row in attempts) < min(row["ended_at"] for row in attempts)
    for row in shared_study.query_rows():
        log = shared_study.read_log(row["run_id"])
        assert (log.count("started"), log.count("done:")) == (1, 1)
        assert f"done: test {row['psnr_db']:.2f} dB" in log
        assert row["flop"] > 0
        assert row["inference_ms"] is None


def test_crash_of_a_shared_process_reaches_each_log_and_fails_no_run(unshared_results, shared_study):
    def crash_worker():
        wait_until(lambda: all("started" in shared_study.read_log(run_id) for run_id in run_ids))
        pids.update(get_worker_pid(shared_study, run_id) for run_id in run_ids)
        os.kill(min(pids), signal.SIGABRT)

    run_ids, pids = shared_study.get_run_ids(), set()
    (thread := threading.Thread(target=crash_worker)).start()
    shared_study("run")
    thread.join()
    assert len(pids) == 1
    assert len(shared_study.query_rows("select * from attempts where error like '%SIGABRT%'")) == 4
    assert all(shared_study.read_log(run_id).count("Fatal Python error: Aborted") == 1 for run_id in run_ids)
    assert shared_study.get_deterministic_results() == unshared_results


def test_workers_reuse_cached_setup_and_replace_a_corrupt_entry(study):
    def get_entry_mtimes():
        return {path: path.stat().st_mtime_ns for path in study.workspace.setup_cache.glob("*/*.pt")}

    query = "select psnr_db, linear_psnr_db from results where algorithm = 'pgd'"
    study("run", study.write_grid(denoising=30))
    mtimes = get_entry_mtimes()
    assert sorted(path.name.partition("-")[0] for path in mtimes) == ["denoiser", "linear"]
    study("run", study.write_grid(denoising=30, algorithm="pgd"))
    assert get_entry_mtimes() == mtimes
    expected = study.query_rows(query)
    study("remove", "grid", "--yes")
    for path in mtimes:
        path.write_bytes(path.read_bytes()[:-100])
    study("run", "grid.toml")
    assert study.query_rows(query) == expected
    assert all(mtime != mtimes[path] for path, mtime in get_entry_mtimes().items())
    study("clean")
    assert not get_entry_mtimes()

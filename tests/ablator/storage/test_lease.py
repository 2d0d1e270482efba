"""The file lock: mutual exclusion, expiry and the warning while waiting."""

import os
import threading
import time

import pytest

from ablator.storage import lease
from ablator.storage.lease import Lease, LeaseLostError


def test_lease_excludes_others_until_it_expires(tmp_path):
    first, second = Lease(tmp_path / "lock"), Lease(tmp_path / "lock")
    assert first.acquire()
    assert not second.acquire(should_abort=lambda: True)
    os.utime(first.path, (0, 0))  # as if its holder had been suspended
    assert second.acquire()
    with pytest.raises(LeaseLostError):
        first.renew()
    first.release()
    second.renew()
    second.release()
    assert not list(tmp_path.iterdir())


def test_lease_is_alive_during_the_repeated_hour_after_daylight_saving_time(tmp_path, monkeypatch):
    end = time.gmtime(time.time() - 1800)  # daylight saving time ended half an hour ago
    monkeypatch.setenv("TZ", f"AAA0BBB,{(end.tm_yday + 180) % 365}/0,{end.tm_yday - 1}/{end.tm_hour + 1}:{end.tm_min}")
    time.tzset()
    try:
        with Lease(tmp_path / "lock") as lock:
            assert lock.is_alive()
            assert lock.path.stat().st_mtime == pytest.approx(time.time() + 120, abs=20)
    finally:
        monkeypatch.undo()
        time.tzset()


def test_expired_lease_has_one_holder_among_concurrent_waiters(tmp_path):
    path, holders, holder_counts = tmp_path / "lock", [], []

    def acquire_repeatedly():
        for _ in range(5):
            with Lease(path):
                holders.append(threading.get_ident())
                time.sleep(0.002)
                holder_counts.append(len(holders))
                holders.pop()

    path.write_text("held by^^elsewhere^^1^^0")
    os.utime(path, (0, 0))
    threads = [threading.Thread(target=acquire_repeatedly) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert holder_counts == [1] * 40


def test_waiting_command_logs_the_holder_and_then_continues(stored_study, monkeypatch):
    monkeypatch.setattr(lease, "WARNING_DELAY_SECONDS", 0)
    (lock := stored_study.workspace.lock()).acquire()
    expected = f"{lock.path.owner()} holds in process {os.getpid()} on "

    def release_on_warning(record):
        lock.release()
        return True

    monkeypatch.setattr(lease.log, "filters", [release_on_warning])
    assert stored_study.get_state_counts() == {"done": 2}
    assert expected in stored_study.stderr

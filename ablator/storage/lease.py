"""A file lock that its holder renews in the background, and that expires if the holder dies.

It needs only exclusive file creation, which NFS, Lustre and file systems without hard links all support. The file's
content identifies the holder, and its mtime is the expiry time. Jobs on older frozen code use the same two conventions.
"""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from ablator.storage.atomic_files import retry_on_stale_handle
from core.utils.errors import name_file_in_write_errors

LIFETIME_SECONDS = 120  # long, to tolerate clock skew between a cluster's nodes
RENEWAL_SECONDS = 10
GRACE_SECONDS = 10  # a new lock file may lack its token and expiry time for this long
WARNING_DELAY_SECONDS = 2  # wait this long before logging who holds the lock
SEPARATOR = "^^"

log = logging.getLogger("ablator")

_get_hostname = cache(socket.getfqdn)  # the DNS lookup can be slow


class LeaseLostError(RuntimeError):
    """The holder was suspended until its lease expired, and another process acquired it."""


class Lease:
    def __init__(self, path: Path) -> None:
        self.path = path

    @retry_on_stale_handle
    def _read_holder(self) -> tuple[str, float] | None:
        """Return (token, expiry time). Opening the file, unlike stat, makes NFS refresh its cached attributes."""
        try:
            with self.path.open(errors="surrogateescape") as file:
                return file.read(), os.fstat(file.fileno()).st_mtime
        except FileNotFoundError:
            return None

    def is_alive(self) -> bool:
        """Return whether a live process holds the lease. On the holder's host, its death is detected at once."""
        return (holder := self._read_holder()) is not None and _is_holder_alive(*holder)

    def acquire(self, should_abort: Callable[[], bool] = lambda: False) -> bool:
        """Block until the lease is acquired and return True, or return False once `should_abort()` is true."""
        self._token = SEPARATOR.join(["held by", _get_hostname(), str(os.getpid()), secrets.token_hex(8)])
        warn_at = time.monotonic() + WARNING_DELAY_SECONDS
        while not self._try_create():
            self._remove_if_dead()
            if should_abort():
                return False
            if time.monotonic() > warn_at:
                warn_at = float("inf")
                self._log_holder()
            time.sleep(0.05)
        self._released = threading.Event()
        threading.Thread(target=self._renew_periodically, daemon=True).start()
        return True

    @retry_on_stale_handle
    def _try_create(self) -> bool:
        try:
            file = self.path.open("x")
        except FileExistsError:
            return False
        try:
            with name_file_in_write_errors(self.path), file:
                file.write(self._token)
            self._extend_expiry()
        except OSError:
            self.path.unlink(missing_ok=True)
            raise
        return True

    def _extend_expiry(self) -> None:
        os.utime(self.path, (time.time() + LIFETIME_SECONDS,) * 2)

    def _log_holder(self) -> None:
        with suppress(OSError, ValueError):
            _, host, pid, _ = self.path.read_text().rsplit(SEPARATOR, 3)
            user = f"user {self.path.stat().st_uid}"
            with suppress(KeyError):
                user = self.path.owner()
            log.warning("Waiting for %s, which %s holds in process %s on %s", self.path, user, pid, host)

    def _remove_if_dead(self) -> None:
        """Remove a dead holder's file. A guard file serializes waiters, so that none removes a new holder's lock."""
        if (holder := self._read_holder()) is None or _is_holder_alive(*holder):
            return
        guard_file = self.path.with_name(f".{self.path.name}.clearing")
        try:
            guard_file.touch(exist_ok=False)
        except FileExistsError:
            with suppress(FileNotFoundError):
                if guard_file.stat().st_mtime < time.time() - GRACE_SECONDS:
                    guard_file.unlink()
            return
        try:
            if self._read_holder() == holder:
                self.path.unlink(missing_ok=True)
        finally:
            guard_file.unlink(missing_ok=True)

    def _is_held(self) -> bool:
        return (holder := self._read_holder()) is not None and holder[0] == self._token

    def _renew_periodically(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with suppress(OSError, LeaseLostError):
                self.renew()

    @retry_on_stale_handle
    def renew(self) -> None:
        """Extend the lease or raise LeaseLostError. Call before any write that only the holder may make."""
        if not self._is_held():
            raise LeaseLostError(f"the lease {self.path} expired, and another process took over")
        self._extend_expiry()

    @retry_on_stale_handle
    def release(self) -> None:
        self._released.set()
        if self._is_held():
            self.path.unlink(missing_ok=True)

    def __enter__(self) -> "Lease":
        self.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def _is_holder_alive(token: str, expires_at: float) -> bool:
    if expires_at + GRACE_SECONDS < time.time():
        return False
    try:
        _, host, pid, _ = token.rsplit(SEPARATOR, 3)
        if host == _get_hostname():
            os.kill(int(pid), 0)  # unlike /proc with hidepid, this sees other users' processes
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except ProcessLookupError:
        return False
    except (ValueError, PermissionError, psutil.Error):
        pass
    return True

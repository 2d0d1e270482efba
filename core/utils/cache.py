"""A cache for setup results that several runs share: probe results, linear estimates and pretrained denoisers."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

CacheEntry = dict[str, Any]  # CPU tensors and plain values


def make_key(kind: str, *inputs: object) -> str:
    """Return a file name for the entry that is computed from `inputs`, each of which has a stable `repr`."""
    return f"{kind}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"


class Cache:
    """An in-memory cache, with keys from `make_key`."""

    def __init__(self) -> None:
        self._entries: dict[str, CacheEntry] = {}

    def get(self, key: str) -> CacheEntry | None:
        return self._entries.get(key)

    def put(self, key: str, entry: CacheEntry) -> None:
        self._entries[key] = entry

    def lock(self, key: str) -> AbstractContextManager[object]:
        """Return a context in which no other process computes that entry."""
        return nullcontext()

    def try_lock(self, key: str, stack: ExitStack) -> bool:
        """Hold the entry's lock until `stack` closes and return True, or return False if another run holds it."""
        return True

    def get_or_compute(self, key: str, compute: Callable[[], CacheEntry]) -> CacheEntry:
        """Return the entry. `compute` runs under the lock, so calling `interleaving.wait_for_device` could deadlock."""
        if (entry := self.get(key)) is None:
            with self.lock(key):
                if (entry := self.get(key)) is None:
                    self.put(key, entry := compute())
        return entry

"""The on-disk cache of set-up work, shared by all workers of a workspace."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ablator.storage.atomic_files import open_atomic
from ablator.storage.lease import Lease
from ablator.storage.workspace import Workspace
from ablator.worker.checkpoints import CORRUPTION_ERRORS, load_verified, serialize_state
from core.utils.cache import Cache, CacheEntry

REVISION = Path(__file__).parents[2].name  # a worker runs in the frozen copy of that name


class SetupCache(Cache):
    """One file for each entry. An entry that cannot be read or written is computed again, and fails no run."""

    def __init__(self, workspace: Workspace) -> None:
        self.directory = workspace.setup_cache / REVISION

    def get(self, key: str) -> CacheEntry | None:
        with suppress(OSError, *CORRUPTION_ERRORS):
            return load_verified(self.directory / f"{key}.pt")
        return None

    def put(self, key: str, entry: CacheEntry) -> None:
        with suppress(OSError):
            self._create_directory()
            with open_atomic(self.directory / f"{key}.pt", durable=False) as file:
                file.write(serialize_state(entry))

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        with ExitStack() as stack:
            with suppress(OSError):
                self._create_directory()
                stack.enter_context(Lease(self.directory / f"{key}.lock"))
            yield

    def try_lock(self, key: str, stack: ExitStack) -> bool:
        with suppress(OSError):
            self._create_directory()
            if not (lease := Lease(self.directory / f"{key}.lock")).acquire(should_abort=lambda: True):
                return False
            stack.callback(lease.release)
        return True

    def _create_directory(self) -> None:
        """Create no parent beyond the cache's own: a job whose workspace was moved must not recreate it."""
        self.directory.parent.mkdir(exist_ok=True)
        self.directory.mkdir(exist_ok=True)

"""A run's weights files, and its last two checkpoints. The older one is the fallback if the newer is corrupt."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ablator.storage.atomic_files import open_atomic, retry_on_stale_handle
from ablator.worker.run_log import write_log_line
from core.utils.interleaving import release_turn

CORRUPTION_ERRORS = (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, RuntimeError)


def serialize_state(state: dict[str, Any]) -> memoryview:
    torch.save(state, content := io.BytesIO())  # given a file, torch would report a full disk as a RuntimeError
    return content.getbuffer()


@retry_on_stale_handle
def save_weights(state: dict[str, torch.Tensor], path: Path) -> None:
    # Cloned, because safetensors rejects the tied weights that a plugin projector may have.
    weights = {name: value.cpu().contiguous().clone() for name, value in state.items()}
    with release_turn(), open_atomic(path) as file:
        file.write(safetensors.torch.save(weights))


def load_verified(path: Path) -> dict[str, Any]:
    """Load the output of `serialize_state` onto the CPU. Raise one of CORRUPTION_ERRORS if the file is corrupt."""
    with zipfile.ZipFile(path) as archive:
        if member := archive.testzip():
            raise zipfile.BadZipFile(f"bad checksum of {member}")
    return torch.load(path, map_location="cpu", weights_only=True)


class CheckpointStore:
    def __init__(self, newer: Path, older: Path) -> None:
        self.newer, self.older = newer, older

    @retry_on_stale_handle
    def save(self, state: dict[str, Any]) -> None:
        with open_atomic(self.newer) as file:
            file.write(serialize_state(state))
            file.flush()
            if self.newer.exists():
                self.newer.replace(self.older)

    @retry_on_stale_handle
    def load(self) -> dict[str, Any] | None:
        """Return the newest intact checkpoint. Delete corrupt ones, and the temporary files of interrupted saves."""
        for path in self.newer.parent.glob(".checkpoint*.tmp"):
            path.unlink()
        for path in filter(Path.exists, (self.newer, self.older)):
            try:
                return load_verified(path)
            except CORRUPTION_ERRORS as error:
                write_log_line(f"{path.name} is damaged ({error})")
                path.unlink()
        return None

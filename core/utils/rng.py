"""Private random state for code that draws from torch's default generators, as initializers and Dropout do."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch


class RngState:
    """The state of a CPU generator and, if `device` is a GPU, of a CUDA generator. Both start from `seed`."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._cpu_state = torch.Generator().manual_seed(seed).get_state()
        self._cuda_generator = None
        if device.type == "cuda":
            torch.cuda.init()
            self._gpu_index = torch.cuda.current_device() if device.index is None else device.index
            self._cuda_generator = torch.Generator(f"cuda:{self._gpu_index}").manual_seed(seed)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Swap this state with that of the default generators until the context exits.

        A nested call on the same object swaps them back, which suspends the outer call.
        """
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        cpu_state, self._cpu_state = self._cpu_state, torch.get_rng_state()
        torch.set_rng_state(cpu_state)
        if (generator := self._cuda_generator) is not None:
            # Swapped by reference: a CUDA graph keeps advancing the state object that was active at its capture.
            default = torch.cuda.default_generators[self._gpu_index]
            self._cuda_generator = default.graphsafe_get_state()
            default.graphsafe_set_state(generator)


def use_seed(seed: int, device: torch.device) -> AbstractContextManager[None]:
    """Return a context whose random numbers depend only on `seed`, and which preserves the caller's RNG state."""
    return RngState(seed, device).activate()


def get_default_rng_state(device: torch.device) -> dict[str, Any]:
    cuda_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {"cpu_generator": torch.get_rng_state(), "cuda_generator": cuda_state}


def set_default_rng_state(state: dict[str, Any], device: torch.device) -> None:
    """Copy `state` into the default generators in place, so that captured CUDA graphs see it."""
    torch.set_rng_state(state["cpu_generator"])
    if device.type == "cuda" and state["cuda_generator"] is not None:
        torch.cuda.set_rng_state(state["cuda_generator"], device)

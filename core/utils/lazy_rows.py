"""A lazily loaded substitute for a 2-D tensor that is too large for memory."""

from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor


class LazyRows:
    """The subset of the Tensor interface that training and scoring use. `load` maps patch indices to rows."""

    def __init__(self, load: Callable[[np.ndarray], Tensor], indices: np.ndarray) -> None:
        self._load, self._indices = load, indices
        first_row = load(indices[:1])
        self.device, self.shape = first_row.device, (len(indices), first_row.shape[1])

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: slice | np.ndarray) -> Tensor:
        return self._load(self._indices[index])

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return self[index.cpu().numpy()]

    def split(self, chunk_size: int) -> Iterator[Tensor]:
        return (self[start : start + chunk_size] for start in range(0, len(self), chunk_size))

"""Store what identifies a dataset's images by content, and find the images of a test set among the training images."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from core.data.copies import find_copies_between


class Fingerprints(NamedTuple):
    """Parallel arrays with one entry per image. The field names are the member names of the stored .npz file."""

    names: np.ndarray
    digests: np.ndarray  # of the gray pixels, in hexadecimal
    thumbnails: np.ndarray

    @classmethod
    def from_rows(cls, rows: Iterable[tuple[str, bytes, np.ndarray]]) -> "Fingerprints":
        names, digests, thumbnails = zip(*rows, strict=True)
        return cls(np.array(names), np.array([digest.hex() for digest in digests], "S"), np.stack(thumbnails))

    def save(self, file: IO[bytes]) -> None:
        np.savez(file, **self._asdict())

    @classmethod
    def load(cls, path: Path) -> "Fingerprints":
        with np.load(path) as arrays:
            return cls(**arrays)


def find_leaked_images(test: Fingerprints, training: Fingerprints, is_exact: bool = False) -> dict[str, str]:
    """Return the name of a copy in `training`, by name in `test`. If `is_exact`, only equal pixels make a copy."""
    indices = {digest: index for index, digest in enumerate(training.digests.tolist())}
    matches = {i: indices[digest] for i, digest in enumerate(test.digests.tolist()) if digest in indices}
    if not is_exact:  # reversed, so that each image keeps its best candidate
        matches = dict(find_copies_between(test.thumbnails, training.thumbnails)[::-1].tolist()) | matches
    return {str(test.names[i]): str(training.names[matches[i]]) for i in sorted(matches)}

"""Read BART's arrays: complex64 values in column-major order in NAME.cfl, and their dimensions in NAME.hdr."""

import math
from pathlib import Path

import numpy as np

SPATIAL_AXES, COIL_AXIS, MAP_SET_AXIS = (0, 1, 2), 3, 4  # BART gives each dimension a fixed meaning


def is_bart_file(path: Path) -> bool:
    return path.suffix.lower() == ".cfl"


def load_cfl(path: Path) -> np.ndarray:
    """Memory-map the array, without its trailing singleton axes."""
    if not (header := path.with_suffix(".hdr")).is_file():
        raise ValueError(f"its header {header.name} is missing")
    lines = [line.strip() for line in header.read_text("utf-8-sig", "replace").splitlines() if line.strip()]
    if "# Dimensions" not in lines[:-1]:
        raise ValueError(f'{header.name} has no line "# Dimensions" followed by the lengths of the axes')
    shape = [int(length) for length in lines[lines.index("# Dimensions") + 1].split()]
    while len(shape) > 1 and shape[-1] == 1:
        shape.pop()
    if (size := path.stat().st_size) != (expected_size := 8 * math.prod(shape)):
        raise ValueError(f"it has {size:,} bytes, but the shape {tuple(shape)} in {header.name} has {expected_size:,}")
    return np.memmap(path, "<c8", "r", shape=tuple(shape), order="F")

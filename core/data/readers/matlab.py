"""Read MATLAB's arrays with the class and shape that the file declares."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np


def load_legacy_arrays(path: Path) -> dict[str, Any]:
    """Load a file older than v7.3. The arrays in structs and cells are named "parent/field" and "parent/1"."""
    from scipy.io import loadmat

    arrays = dict(_flatten_value("", loadmat(path, struct_as_record=False)))
    # MATLAB stores integer-valued doubles in the narrowest integer type, and uint8 would imply the range 0 to 255.
    # `mat_dtype=True` restores the class, but discards imaginary parts, so only 8-bit arrays are taken from it.
    if names := [name for name, array in arrays.items() if array.dtype == np.uint8]:
        warnings.filterwarnings("ignore", category=np.exceptions.ComplexWarning, module="scipy.io")
        declared = dict(_flatten_value("", loadmat(path, struct_as_record=False, mat_dtype=True)))
        arrays |= {name: declared[name] for name in names}
    return arrays


def _flatten_value(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(value, "_fieldnames"):
        value = {field: getattr(value, field) for field in value._fieldnames}
    elif isinstance(value, np.ndarray) and value.dtype == object:
        if value.size == 1:
            yield from _flatten_value(name, value.item())
            return
        value = dict(enumerate(value.ravel("F"), start=1))
    if isinstance(value, dict):
        for field, child in value.items():
            yield from _flatten_value(f"{name}/{field}".lstrip("/"), child)
    elif hasattr(value, "dtype") and not name.startswith("__"):
        yield name, value

"""List the datasets of an HDF5 file, including MATLAB v7.3, as arrays that are read on demand."""

from collections.abc import Iterator
from typing import Any

import numpy as np

COMPLEX_FIELDS = ("real", "imag")  # how MATLAB and ISMRMRD store complex numbers


def iter_datasets(group: Any, is_matlab: bool) -> Iterator[tuple[str, Any]]:
    for item in group.values():
        if item is None or item.name.startswith("/#"):  # a broken link, or a group internal to MATLAB
            continue
        if "MATLAB_sparse" in item.attrs:
            from scipy import sparse

            values, shape = Dataset(item["data"], True)[...], (int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1)
            yield item.name[1:], sparse.csc_array((values, item["ir"][:], item["jc"][:]), shape)
        elif hasattr(item, "values"):
            yield from iter_datasets(item, is_matlab)
        elif getattr(item, "shape", None) and _get_matlab_class(item) != "char":
            yield item.name[1:], Dataset(item, is_matlab)


def _get_matlab_class(dataset: Any) -> str:
    name = dataset.attrs.get("MATLAB_class", "")
    return name.decode() if isinstance(name, bytes) else str(name)


class Dataset:
    """An h5py dataset with NumPy's complex and boolean types. MATLAB stores its axes in reverse order."""

    def __init__(self, dataset: Any, is_column_major: bool) -> None:
        self.dataset, self.size, self.is_column_major = dataset, dataset.size, is_column_major
        self.shape = dataset.shape[::-1] if is_column_major else dataset.shape
        self.dtype = np.dtype(bool) if _get_matlab_class(dataset) == "logical" else dataset.dtype
        if dataset.dtype.names == COMPLEX_FIELDS:
            self.dtype = np.result_type(dataset.dtype["real"], np.complex64)

    def __getitem__(self, index: Any) -> np.ndarray:
        if self.is_column_major:
            stored = self.dataset[index[::-1] if isinstance(index, tuple) else index].T
        else:
            stored = self.dataset[index]
        return np.asarray(stored["real"] + 1j * stored["imag"] if stored.dtype.names else stored, self.dtype)

"""Records in which a field has a shape, or fields of its own. Zarr has no array for such a field.

Other records are split, with one array for each field. These stay NumPy's structured arrays in a
task, and the work directory holds their bytes.
"""

from typing import Any

import numpy as np

from torchcubed.devices.dtypes import bfloat16


def is_packed(dtype: np.dtype[Any]) -> bool:
    return any(dtype[name].shape or dtype[name].names for name in dtype.names or ())


def is_kept_as_bytes(dtype: np.dtype[Any]) -> bool:
    """Zarr has no bfloat16 either."""
    return is_packed(dtype) or dtype == bfloat16


def is_split(dtype: np.dtype[Any]) -> bool:
    """Whether a chunk of this dtype may be a dict of its fields."""
    return bool(dtype.names) and not is_packed(dtype)


def bytes_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype((np.void, dtype.itemsize))


def to_bytes(records: np.ndarray) -> np.ndarray:
    return records.view(bytes_dtype(records.dtype))


def from_bytes(stored: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    return stored.view(dtype)

"""Cubed's stored arrays, opened once for a computation and read and written by region."""

from contextlib import suppress
from typing import Any

import numpy as np
import zarr
from cubed.storage.store import get_storage_name
from cubed.storage.zarr import LazyZarrArray, open_if_lazy_zarr_array
from zarr.errors import ContainsArrayError

from torchcubed.chunks.encoding import Allocate
from torchcubed.chunks.stored import StoredArray
from torchcubed.compat.stores import is_local
from torchcubed.devices.buffers import host_array
from torchcubed.plan.grid import Region


class Storage:
    """A structured array is a group with an array for each field, and its chunks are dicts."""

    def __init__(self, target: Any) -> None:
        self.array = open_if_lazy_zarr_array(target)
        self.is_group = isinstance(self.array, dict)
        arrays = dict(self.array.items()) if self.is_group else {None: self.array}
        self.fields: dict[Any, Any] = {
            field: StoredArray(array) if isinstance(array, zarr.Array) else _Foreign(array)
            for field, array in arrays.items()
        }
        self.direct = all(each.direct for each in self.fields.values())
        self.compressed = any(each.compressed for each in self.fields.values())

    def read(self, region: Region, allocate: Allocate = host_array) -> Any:
        parts = {field: each.read(region, allocate) for field, each in self.fields.items()}
        return parts if self.is_group else parts[None]

    def write(self, region: Region, data: Any) -> None:
        if self.is_group:
            for field, each in self.fields.items():
                each.write(region, data[field])
            return
        if isinstance(data, dict):
            records = np.empty([part.stop - part.start for part in region], self.array.dtype)
            for field, part in data.items():
                records[field] = part
            data = records
        self.fields[None].write(region, data)


class _Foreign:
    """An array of another of Cubed's storage libraries, such as TensorStore."""

    direct, compressed = False, True

    def __init__(self, array: Any) -> None:
        self._array = array

    def read(self, region: Region, allocate: Allocate) -> np.ndarray:
        return np.asarray(self._array[region])

    def write(self, region: Region, data: np.ndarray) -> None:
        self._array[region] = data


def create(target: LazyZarrArray, *, scratch: bool) -> None:
    """Create an array unless it is there.

    A `scratch` array is read once or twice and thrown away. On a local disk, compressing it would
    cost more than it saves, so that is done only if the Spec names a compressor.
    """
    compressor = target.kwargs.get("compressors", target.kwargs.get("compressor"))
    is_plain = scratch and is_local(target) and get_storage_name() == "zarr-python-v3"
    # The array may be there from an earlier computation, or from an earlier try of this task.
    if not (is_plain and compressor in ("auto", "default", None)):
        with suppress(ContainsArrayError):
            target.create(mode="a")
        return
    for field, (dtype, *_) in (target.dtype.fields or {"": (target.dtype,)}).items():
        with suppress(ContainsArrayError):
            zarr.create_array(
                target.store,
                name=f"{target.path}/{field}",
                shape=target.shape,
                dtype=dtype,
                chunks=target.chunks,
                compressors=None,
            )

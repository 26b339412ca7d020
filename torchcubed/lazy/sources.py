"""Lazy arrays that read another library's array: one in memory, a masked one, or a file's."""

import importlib
import math
import operator
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import zarr

from torchcubed.chunks.netcdf.arrays import FileArray
from torchcubed.chunks.netcdf.libraries import H5pyDataset
from torchcubed.chunks.netcdf.unpacking import UnpackedVariable, with_nan
from torchcubed.compat.internals import (
    CoreArray,
    Spec,
    cubed_from_array,
    cubed_from_zarr,
    normalize_chunks,
    to_chunksize,
)
from torchcubed.compat.stores import as_store
from torchcubed.lazy.build import Lazy, Shape, fitted_chunks
from torchcubed.lazy.chunking import consolidated, rechunked
from torchcubed.lazy.dask.recognising import adopted, is_dasks
from torchcubed.lazy.dispatch.results import lazies_in
from torchcubed.lazy.fitting import CHUNKS_IN_A_TASK
from torchcubed.lazy.grids import cut_as_asked, is_listed
from torchcubed.lazy.guarded_reads import GuardedArray
from torchcubed.lazy.lazy_array import MaskedLazyArray
from torchcubed.lazy.operands import default_chunks, host_values, unchosen_spec
from torchcubed.lazy.source_copies import kept

__all__ = ["from_array", "from_delayed", "from_zarr"]

# An error about a group names at most so many of its arrays.
_MOST_LISTED = 20


def from_array(
    x: Any,
    chunks: Any = "auto",
    asarray: bool | None = None,
    spec: Spec | None = None,
    *,
    lock: Any = False,
    getitem: Callable[[Any, Any], Any] | None = None,
    name: Any = None,
    fancy: bool = True,
    meta: Any = None,
    inline_array: bool = False,
) -> Lazy:
    """A lazy array of the values that an array in memory has now, or of an array on disk.

    >>> rain = np.ma.masked_equal([2, -999, 4], -999)
    >>> float(torchcubed.lazy.from_array(rain, chunks=2, spec=spec).mean())
    3.0

    What a masked array or a netCDF4 variable masks becomes NaN, which reductions leave out.

    The keywords are Dask's. `lock` is True or a lock, for an array that only one thread may read at
    a time. NumPy's, Zarr's, h5py's and netCDF4's need none, and are read without it. `getitem(x,
    slices)` reads a chunk. The others describe Dask's graph, and have no effect.
    """
    spec, x, masked = spec or unchosen_spec(), host_values(x), False
    if is_dasks(x):
        result = adopted(x, spec)
        return result if isinstance(chunks, str) and chunks == "auto" else result.rechunk(chunks)
    if not hasattr(x, "shape") or isinstance(x, memoryview):
        if isinstance(x, str | os.PathLike):
            raise TypeError(f"from_array takes an array, not the path {x!r}: use from_zarr")
        if next(lazies_in(x), None) is not None:
            raise TypeError("from_array takes values in memory: join lazy arrays with stack")
        x = np.asarray(x)
    if getitem is not None:
        x = GuardedArray(kept(x, spec) if type(x) is np.ndarray else x, lock, getitem)
    elif isinstance(x, np.ma.MaskedArray):
        masked = np.ma.is_masked(x)
        x = with_nan(x) if masked else x.data
    elif hasattr(x, "set_auto_maskandscale"):
        x = UnpackedVariable(x)
        masked = x.is_masked
    elif type(x).__module__ == "h5py._hl.dataset" and type(x).__name__ == "Dataset":
        x = FileArray(H5pyDataset(x))
    elif lock and not isinstance(x, np.ndarray | zarr.Array | CoreArray):
        x = GuardedArray(x, lock, None)
    if isinstance(x, np.ndarray):
        x = kept(x, spec)
    if isinstance(chunks, str) and chunks == "auto" and np.dtype(x.dtype).hasobject:
        chunks = getattr(x, "chunks", None) or default_chunks(x.shape, x.dtype, spec)
    if is_listed(chunks) or isinstance(chunks, Mapping):
        chunks = normalize_chunks(chunks, x.shape, dtype=x.dtype)
    longest = tuple(max(*each, 1) for each in chunks) if is_listed(chunks) else chunks
    if isinstance(x, FileArray | UnpackedVariable):
        result = from_file(x, _automatic(x, spec) if longest == "auto" else longest, spec)
    else:
        result = cubed_from_array(x, longest, asarray, spec)
    result = cut_as_asked(result, chunks)
    if masked:
        result.__class__ = MaskedLazyArray
    return result


def from_zarr(
    store: Any,
    path: str | None = None,
    spec: Spec | None = None,
    *,
    component: str | None = None,
    chunks: Any = None,
) -> Lazy:
    """A lazy array that reads a Zarr array. `component` is Dask's name for `path`.

    >>> cubed.to_zarr(cubed.arange(4, chunks=2, spec=spec), "image.zarr", path="0")
    >>> torchcubed.lazy.from_zarr("image.zarr", "0", spec=spec).tolist()
    [0, 1, 2, 3]
    """
    if path is not None and component is not None:
        raise ValueError("path and component mean the same: give one of them")
    store, spec, path = as_store(store), spec or unchosen_spec(), component or path
    if isinstance(store, zarr.Group):
        store = store[path] if path else store
    if isinstance(store, zarr.Group):
        raise _is_no_array(store)
    if isinstance(store, zarr.Array):
        x = cubed_from_array(store, spec=spec)
    else:
        try:
            x = cubed_from_zarr(store, path, spec)
        except (AttributeError, TypeError, ValueError) as error:  # how Cubed fails on a group
            try:
                group = zarr.open_group(store, path=path, mode="r")
            except Exception:
                raise error from None
            raise _is_no_array(group) from None
    return x if chunks is None else x.rechunk(chunks)


def from_delayed(
    value: Any,
    shape: Shape,
    dtype: Any = None,
    meta: Any = None,
    name: str | None = None,
    *,
    spec: Spec | None = None,
) -> Lazy:
    """An array of one chunk, which Dask computes from a `Delayed`.

    >>> import dask
    >>> torchcubed.lazy.from_delayed(dask.delayed(np.ones)(2), (2,), float, spec=spec).tolist()
    [1.0, 1.0]
    """
    on_dask = importlib.import_module("dask.array").from_delayed(value, shape, dtype, meta, name)
    return from_array(on_dask, spec=spec)


def _is_no_array(group: zarr.Group) -> ValueError:
    members = group.members(max_depth=None) if group.store.supports_listing else ()
    arrays = sorted((each.path, each.shape) for _, each in members if isinstance(each, zarr.Array))
    listed = ", ".join(f"{path!r} of shape {shape}" for path, shape in arrays[:_MOST_LISTED])
    more = f" and {len(arrays) - _MOST_LISTED} more" if len(arrays) > _MOST_LISTED else ""
    return ValueError(
        f"{group.store_path} is a Zarr group, not an array. Name one of its arrays with path=, or "
        f"open a dataset with xarray.open_zarr. Its arrays: {listed or 'none were found'}{more}"
    )


def from_file(x: FileArray | UnpackedVariable, chunks: Any, spec: Spec) -> Lazy:
    """Chunks that cut the stored ones are made from those, which are then decoded just once."""
    lengths = to_chunksize(normalize_chunks(chunks, x.shape, dtype=x.dtype))
    stored = fitted_chunks(x.chunks or lengths, x.shape)
    if not all(x.shape) or all(map(operator.ge, lengths, stored)):
        return cubed_from_array(x, lengths, spec=spec)
    return rechunked(cubed_from_array(x, stored, spec=spec), lengths)


def _automatic(x: FileArray | UnpackedVariable, spec: Spec) -> Shape:
    """As many whole stored chunks as suit a task, or else a part of one."""
    if not (x.chunks and all(x.shape)):
        return default_chunks(x.shape, x.dtype, spec)
    stored = fitted_chunks(x.chunks, x.shape)
    if CHUNKS_IN_A_TASK * math.prod(stored) * x.dtype.itemsize > spec.allowed_mem:
        return default_chunks(stored, x.dtype, spec)
    room = math.prod(default_chunks(x.shape, x.dtype, spec))
    return consolidated(stored, x.shape, room, range(x.ndim))

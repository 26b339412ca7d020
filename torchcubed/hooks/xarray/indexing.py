"""xarray's outer and vectorised indexing, and assignment, in terms of NumPy's."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import xarray as xr
from xarray.core.indexing import (
    ArrayApiIndexingAdapter,
    OuterIndexer,
    VectorizedIndexer,
    _outer_to_numpy_indexer,
)
from xarray.core.nputils import _advanced_indexer_subspaces
from xarray.namedarray import pycompat

from torchcubed import lazy
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.manager import Manager
from torchcubed.hooks.xarray.recognising import is_ours, spec_in
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.operands import as_lazy

Original = Callable[..., Any]


@hook("xarray.core.indexing:apply_indexer", "indexable, indexer")
def get(original: Original, indexable: Any, indexer: Any) -> Any:
    x, key = _lazy_array_of(indexable), indexer.tuple
    if x is None and any(map(is_ours, key)):  # a coordinate, say, at the indices of an argmax
        x = as_lazy(np.asarray(indexable), spec_in(key))
    if x is None:
        return original(indexable, indexer)
    if isinstance(indexer, VectorizedIndexer):
        in_numpy, in_xarray = map(tuple, _advanced_indexer_subspaces(key))
        return x[key] if in_numpy == in_xarray else lazy.moveaxis(x[key], in_numpy, in_xarray)
    return _outer(x, key) if isinstance(indexer, OuterIndexer) else x[(*key, ...)]


def _outer(x: Lazy, key: tuple[Any, ...]) -> Lazy:
    """Integers and slices go first, so that the index arrays work on as little as they can."""
    x = x[tuple(part if isinstance(part, int | slice) else slice(None) for part in key)]
    remaining = [part for part in key if not isinstance(part, int)]
    for axis, part in reversed(list(enumerate(remaining))):
        if not isinstance(part, slice):
            x = x[(*[slice(None)] * axis, part)]
    return x


@hook("xarray.core.indexing:set_with_indexer", "indexable, indexer, value")
def assign(original: Original, indexable: Any, indexer: Any, value: Any) -> None:
    x, key = _lazy_array_of(indexable), indexer.tuple
    if x is None:
        original(indexable, indexer, value)
    elif isinstance(indexer, VectorizedIndexer):
        in_numpy, in_xarray = map(tuple, _advanced_indexer_subspaces(key))
        x[key] = value if in_numpy == in_xarray else np.moveaxis(value, in_xarray, in_numpy)
    else:
        x[
            _outer_to_numpy_indexer(indexer, x.shape) if isinstance(indexer, OuterIndexer) else key
        ] = value


def _lazy_array_of(indexable: Any) -> Lazy | None:
    is_lazy = isinstance(indexable, ArrayApiIndexingAdapter) and is_ours(indexable.array)
    return indexable.array if is_lazy else None


@hook("xarray.core.indexing:create_mask", "indexer, shape, data")
def gaps(original: Original, indexer: Any, shape: Any, data: Any = None) -> Any:
    """A mask of where `reindex` found no label, which spans only the reindexed axes."""
    key = indexer.tuple
    is_outer = isinstance(indexer, OuterIndexer)
    if not (is_ours(data) and is_outer and all(isinstance(k, slice | np.ndarray) for k in key)):
        return original(indexer, shape, data)
    masks = [
        as_lazy((part == -1).reshape(-1, *[1] * len(key[axis + 1 :])), data.spec)
        for axis, part in enumerate(key)
        if isinstance(part, np.ndarray)
    ]
    return reduce(operator.or_, masks) if masks else original(indexer, shape, data)


@hook("xarray.core.variable:IndexVariable._finalize_indexing_result", "self, dims, data")
def selected_labels(original: Original, labels: xr.Variable, dims: Any, data: Any) -> xr.Variable:
    """Labels at lazy indices along another dimension are no index, so they need not be loaded."""
    if is_ours(data) and tuple(dims) != labels.dims:
        return xr.Variable(dims, data, labels.attrs, labels.encoding)
    return original(labels, dims, data)


def is_lazy_scalar(original: Original, x: Any) -> bool:
    """An index of which this is true removes its dimension."""
    return x.ndim == 0 if is_ours(x) else original(x)


if hasattr(pycompat, "is_0d_dask_array"):  # xarray 2026.12 asks that of any array itself
    hook("xarray.namedarray.pycompat:is_0d_dask_array", "x")(is_lazy_scalar)


@hook("xarray.core.dataset:Dataset._isel_fancy", "self, indexers, ...")
def select(original: Original, dataset: xr.Dataset, /, indexers: Any, **options: Any) -> xr.Dataset:
    """Masks along a dimension decide the result's shape, so they are computed, just once."""
    masks = {dim: each for dim, each in indexers.items() if _is_lazy_mask(each)}
    if masks:
        arrays = [each if is_ours(each) else each.data for each in masks.values()]
        computed = Manager(spec_in(arrays)).compute(*arrays)
        indexers = dict(indexers) | {
            dim: values if is_ours(each) else each.copy(deep=False, data=values)
            for (dim, each), values in zip(masks.items(), computed, strict=True)
        }
    return original(dataset, indexers, **options)


def _is_lazy_mask(index: Any) -> bool:
    data: Any = index.variable._data if isinstance(index, xr.DataArray) else index
    data = data._data if isinstance(data, xr.Variable) else data
    return is_ours(data) and data.dtype == bool and data.ndim == 1

"""Quantiles, ranks and positions, for which xarray needs Dask, bottleneck or a loop in Python."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.core.options import _get_keep_attrs
from xarray.core.utils import is_scalar

from torchcubed import lazy
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.recognising import holds_ours, is_ours, spec_in
from torchcubed.lazy.blockwise import blockwise
from torchcubed.lazy.chunking import whole_axes_chunks
from torchcubed.lazy.operands import as_lazy

Original = Callable[..., Any]
# For each element: its value, and indices and float64 temporaries.
_RANKING_BYTES, _WEIGHTING_BYTES = 120, 120


@hook("xarray.core.variable:Variable.quantile", "self, q, dim, method, keep_attrs, skipna, ...")
def quantile(original: Original, variable: xr.Variable, *args: Any, **options: Any) -> Any:
    if is_ours(variable._data):
        return _quantile(variable, *args, **options)
    return original(variable, *args, **options)


def _quantile(
    variable: xr.Variable,
    q: Any,
    dim: Any = None,
    method: str = "linear",
    keep_attrs: bool | None = None,
    skipna: bool | None = None,
    interpolation: str | None = None,
) -> xr.Variable:
    dims = _listed(dim, variable.dims)
    skips = skipna or (skipna is None and variable.dtype.kind in "cfO")
    data = (lazy.nanquantile if skips else lazy.quantile)(
        variable.data,
        np.atleast_1d(np.asarray(q, np.float64)),
        axis=variable.get_axis_num(dims),
        method=interpolation or method,
    )
    keeps = _get_keep_attrs(default=True) if keep_attrs is None else keep_attrs
    kept = [each for each in variable.dims if each not in dims]
    result = xr.Variable(["quantile", *kept], data, variable.attrs if keeps else None)
    return result.squeeze("quantile") if is_scalar(q) else result


def _listed(dim: Any, every: Any) -> list[Any]:
    return list(every) if dim is None or dim is ... else [dim] if is_scalar(dim) else list(dim)


@hook(
    "xarray.core.variable:Variable._unravel_argminmax",
    "self, argminmax, dim, axis, keep_attrs, skipna",
)
def positions(
    original: Original,
    variable: xr.Variable,
    argminmax: str,
    dim: Any,
    axis: Any,
    keep_attrs: bool | None,
    skipna: bool | None,
) -> Any:
    """Over several dimensions, xarray would give the flat indices to `np.unravel_index`."""
    has_several = axis is None and (dim is ... or isinstance(dim, list | tuple))
    if not (has_several and is_ours(variable._data)):
        return original(variable, argminmax, dim, axis, keep_attrs, skipna)
    dims, flat = _listed(dim, variable.dims), object()
    index = original(variable.stack({flat: dims}), argminmax, flat, None, keep_attrs, skipna)
    strides = np.cumprod([1, *(variable.sizes[each] for each in dims[:0:-1])])[::-1].tolist()
    return {
        each: index.copy(deep=False, data=index.data // stride % variable.sizes[each])
        for each, stride in zip(dims, strides, strict=True)
    }


@hook("xarray.core.dataset:Dataset.rank", "self, dim, pct, keep_attrs")
def rank_dataset(
    original: Original, dataset: xr.Dataset, dim: Any, *, pct: bool = False, keep_attrs: Any = None
) -> xr.Dataset:
    if not holds_ours(dataset) or dim not in dataset.dims:
        return original(dataset, dim, pct=pct, keep_attrs=keep_attrs)
    ranked = {
        name: each.variable.rank(dim, pct=pct)
        for name, each in dataset.data_vars.items()
        if dim in each.dims
    }
    keeps = _get_keep_attrs(default=True) if keep_attrs is None else keep_attrs
    return xr.Dataset(ranked, dataset.coords, dataset.attrs if keeps else None)


@hook("xarray.core.variable:Variable.rank", "self, dim, pct")
def rank(original: Original, variable: xr.Variable, dim: Any, pct: bool = False) -> xr.Variable:
    if not is_ours(variable._data):
        return original(variable, dim, pct)
    x, axis, names = variable.data, variable.get_axis_num(dim), range(variable.ndim)
    chunks = whole_axes_chunks("rank", x, [axis], _RANKING_BYTES)
    data = blockwise(
        "rank",
        partial(_ranks, axis=axis, as_fractions=pct),
        names,
        (x, names),
        dtype=np.float64,
        chunks=dict(enumerate(chunks)),
        extra_bytes=math.prod(chunks) * _RANKING_BYTES // 2,
    )
    return xr.Variable(variable.dims, data, variable.attrs)


def _ranks(chunk: Any, axis: int, as_fractions: bool) -> Any:
    """Equal values share the mean of their ranks, from one up. NaN, which sorts last, has none."""
    chunk = np.moveaxis(chunk, axis, -1)
    length = chunk.shape[-1]
    order = np.argsort(chunk, axis=-1)
    ordered = np.take_along_axis(chunk, order, -1)
    place = np.arange(length)
    differs = ordered != np.roll(ordered, 1, -1)
    first = np.maximum.accumulate(np.where(differs, place, 0), axis=-1)
    ends = np.flip(np.where(np.roll(differs, -1, -1), place, length - 1), -1)
    last = np.flip(np.minimum.accumulate(ends, axis=-1), -1)
    ranks = np.take_along_axis((first + last) / 2 + 1, np.argsort(order, axis=-1), -1)
    is_valid = chunk == chunk
    if as_fractions:
        ranks = ranks / np.sum(is_valid, axis=-1, keepdims=True)
    return np.moveaxis(np.where(is_valid, ranks, np.nan), -1, axis)


@hook("xarray.computation.weighted:Weighted._weighted_quantile", "self, da, q, dim, skipna")
def weighted_quantile(
    original: Original, weighted: Any, da: xr.DataArray, q: Any, dim: Any = None, skipna: Any = None
) -> xr.DataArray:
    levels = np.atleast_1d(np.asarray(q, np.float64))
    is_valid = levels.ndim == 1 and ((levels >= 0) & (levels <= 1)).all()
    if not (is_valid and holds_ours(da.variable, weighted.weights.variable)):
        return original(weighted, da, q, dim=dim, skipna=skipna)
    dims = _listed(dim, da.dims)
    skips = bool(skipna or (skipna is None and da.dtype.kind in "cfO"))
    result = xr.apply_ufunc(
        partial(_lazy_weighted_quantiles, levels=levels, count=len(dims), skips=skips),
        *xr.broadcast(*xr.align(da, weighted.weights, join="inner")),
        input_core_dims=[dims, dims],
        output_core_dims=[["quantile"]],
        dask="allowed",
    )
    return result.transpose("quantile", ...).assign_coords(quantile=levels).squeeze()


def _lazy_weighted_quantiles(x: Any, weights: Any, levels: Any, count: int, skips: bool) -> Any:
    x, names = as_lazy(x, spec_in(x, weights)), range(x.ndim)
    kept = names[: x.ndim - count]
    chunks = whole_axes_chunks("quantile", x, names[len(kept) :], _WEIGHTING_BYTES)
    return blockwise(
        "quantile",
        partial(_weighted_quantiles, levels=tuple(levels.tolist()), kept=len(kept), skips=skips),
        [*kept, "quantile"],
        (x, names),
        (weights, names),
        dtype=np.float64,
        new_axes={"quantile": len(levels)},
        chunks=dict(enumerate(chunks)),
        extra_bytes=math.prod(chunks) * _WEIGHTING_BYTES // 2,
    )


def _weighted_quantiles(
    values: Any, weights: Any, levels: tuple[float, ...], kept: int, skips: bool
) -> Any:
    """Akinshin's weighted form of the linear quantile, with Kish's effective sample size.

    Each value counts by how much of its share of the weight lies in a window about the level.
    """
    shape = (*values.shape[:kept], math.prod(values.shape[kept:]))
    values, weights = np.reshape(values, shape), np.reshape(weights, shape).astype(np.float64)
    is_missing = values != values
    order = np.argsort(values, axis=-1)
    weights = np.take_along_axis(np.where(is_missing, 0.0, weights), order, -1)
    values = np.where(weights != 0, np.take_along_axis(values, order, -1), 0)
    total = np.sum(weights, axis=-1, keepdims=True)
    size = total * total / np.sum(weights * weights, axis=-1, keepdims=True)
    stops = np.cumsum(weights, axis=-1) / total * size
    starts = stops - weights / total * size
    results = []
    for level in levels:
        low = (size - 1) * level
        shares = np.clip(stops - low, 0, 1) - np.clip(starts - low, 0, 1)
        results.append(np.sum(values * shares, axis=-1))
    result = np.stack(results, axis=-1)
    return result if skips else np.where(np.any(is_missing, axis=-1, keepdims=True), np.nan, result)

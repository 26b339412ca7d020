"""Quantiles, ranks and positions, for which xarray needs Dask, bottleneck or a loop in Python."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.core.options import _get_keep_attrs
from xarray.core.utils import is_scalar

from torchcubed import lazy
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.recognising import holds_ours, is_ours
from torchcubed.lazy.reductions import ranks
from torchcubed.lazy.reductions.along import reduce_by

Original = Callable[..., Any]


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


@hook("xarray.computation.computation:_calc_idxminmax", "array, func, dim, skipna, fill_value, ...")
def labels_of_extremes(
    original: Original, *, array: Any, func: Any, skipna: Any, fill_value: Any, **options: Any
) -> Any:
    """xarray looks for the lanes that are all NaN first, which would read the array twice."""
    if skipna is False or not (is_ours(array.variable._data) and array.dtype.kind == "f"):
        return original(array=array, func=func, skipna=skipna, fill_value=fill_value, **options)
    name = "nanargmax" if func(xr.DataArray([0, 1], dims="x"), dim="x").item() else "nanargmin"
    find, found = partial(reduce_by, name, keepdims=False, split_every=None, empty=-1), []

    def search(array: Any, dim: Any, keep_attrs: Any, **_: Any) -> Any:
        found.append(
            index := array.reduce(find, axis=array.get_axis_num(dim), keep_attrs=keep_attrs)
        )
        return index.copy(deep=False, data=lazy.maximum(index.data, 0))

    labels = original(array=array, func=search, skipna=False, **options)
    return labels.where(found[0] >= 0, fill_value).assign_attrs(labels.attrs)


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
    data = ranks.rank(variable.data, variable.get_axis_num(dim), pct)
    return xr.Variable(variable.dims, data, variable.attrs)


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
        partial(ranks.weighted_quantile, levels=levels, count=len(dims), skips=skips),
        *xr.broadcast(*xr.align(da, weighted.weights, join="inner")),
        input_core_dims=[dims, dims],
        output_core_dims=[["quantile"]],
        dask="allowed",
    )
    return result.transpose("quantile", ...).assign_coords(quantile=levels).squeeze()

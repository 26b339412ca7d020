"""xarray's fills and interpolation, on lazy scans and indexing."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.core import duck_array_ops, missing
from xarray.core.utils import is_duck_dask_array, is_scalar

from torchcubed import lazy
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.recognising import arrays_in, holds_ours
from torchcubed.hooks.xarray.windows import holding, is_ours_of
from torchcubed.lazy.algebra.interpolation import on_grid
from torchcubed.lazy.windows.fills import interpolate_gaps

Original = Callable[..., Any]
# Recent releases of xarray cast SciPy's result back, so that float32 stays float32.
_KEEPS_FLOATS = "dtype" in inspect.signature(getattr(missing, "_interpnd", lambda: None)).parameters


def _fill(backward: bool, original: Original, arr: Any, dim: Any = None, limit: Any = None) -> Any:
    if not holds_ours(getattr(arr, "variable", arr)):
        return original(arr, dim, limit)
    filled = lazy.push(arr.data, limit, arr.get_axis_num(dim), backward=backward)
    return arr.copy(deep=False, data=filled)


hook("xarray.core.missing:ffill", "arr, dim, limit")(partial(_fill, False))
hook("xarray.core.missing:bfill", "arr, dim, limit")(partial(_fill, True))


@hook(
    "xarray.core.missing:interp_na",
    "self, dim, use_coordinate, method, limit, max_gap, keep_attrs, **kwargs",
)
def fill_gaps(
    original: Original,
    da: Any,
    /,
    dim: Any = None,
    use_coordinate: Any = True,
    method: str = "linear",
    limit: int | None = None,
    max_gap: Any = None,
    keep_attrs: bool | None = None,
    **options: Any,
) -> Any:
    """Other methods run SciPy on whole axes, and xarray refuses a gap that it cannot measure."""
    is_measured = max_gap is None or (is_scalar(max_gap) and dim in da.coords)
    if method != "linear" or options or dim is None or not is_measured or not is_ours_of(da, "f"):
        return original(da, dim, use_coordinate, method, limit, max_gap, keep_attrs, **options)
    if max_gap is not None:
        is_time = isinstance(da.indexes.get(dim), pd.DatetimeIndex | xr.CFTimeIndex)
        if is_time and use_coordinate:
            max_gap = duck_array_ops.timedelta_to_numeric(max_gap)
        elif not isinstance(max_gap, int | float | np.number):
            raise TypeError(f"Expected integer or floating point max_gap. Received {max_gap!r}.")
    places = missing.get_clean_interp_index(da, dim, use_coordinate=use_coordinate)
    filled = interpolate_gaps(da.data, places, da.get_axis_num(dim), limit, max_gap)
    return holding(da, filled, keep_attrs)


@hook(
    "xarray.core.dataset:Dataset.interp",
    "self, coords, method, assume_sorted, kwargs, method_non_numeric, **coords_kwargs",
)
def interp_dataset(original: Original, dataset: xr.Dataset, /, *args: Any, **options: Any) -> Any:
    """xarray chunks the coordinates for the sake of Dask's arrays, which would import Dask."""
    if not holds_ours(dataset) or any(map(is_duck_dask_array, arrays_in(dataset))):
        return original(dataset, *args, **options)
    with xr.set_options(chunk_manager="cubed"):
        return original(dataset, *args, **options)


@hook("xarray.core.missing:interp", "var, indexes_coords, method, **kwargs")
def interp(
    original: Original, /, var: xr.Variable, indexes_coords: Any, method: str, **kw: Any
) -> Any:
    """Other methods, and lazy coordinates, run SciPy on whole axes."""
    fill = kw.get("fill_value", np.nan)
    asked = kw.keys() - {"fill_value"} - (set() if kw.get("bounds_error") else {"bounds_error"})
    is_plain = method in ("linear", "nearest") and not asked and is_scalar(fill)
    is_known = not any(each.chunks for pair in indexes_coords.values() for each in pair)
    if not (indexes_coords and is_plain and is_known and is_ours_of(var, "iufc")):
        return original(var, indexes_coords, method, **kw)
    for together in missing.decompose_interp(indexes_coords):
        olds, news = missing._floatize_x(*map(list, zip(*together.values(), strict=True)))
        pointed = dict(zip(together, news, strict=True))
        every = (
            new for dim in var.dims for new in (pointed[dim].dims if dim in pointed else [dim])
        )
        dims = list(dict.fromkeys(every))
        coordinates = [
            (old.values, new.set_dims(dims).values) for old, new in zip(olds, news, strict=True)
        ]
        data = on_grid(partial(_values_at, var, pointed, dims), var.data, coordinates, method, fill)
        if _KEEPS_FLOATS and var.dtype.kind in "fc":
            data = data.astype(var.dtype, copy=False)
        var = xr.Variable(dims, data, var.attrs)
    return var


def _values_at(var: xr.Variable, pointed: Any, dims: list[Any], indices: Sequence[Any]) -> Any:
    """Index each dimension of `pointed`. The indices and the result have the dimensions `dims`."""
    indexers = {
        dim: xr.Variable(dims, index).squeeze([each for each in dims if each not in new.dims])
        for (dim, new), index in zip(pointed.items(), indices, strict=True)
    }
    return var.isel(indexers).transpose(*dims).data

"""xarray's fills and interpolation, on lazy scans and indexing."""

import inspect
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.core import duck_array_ops, missing
from xarray.core.utils import is_duck_dask_array, is_scalar, module_available

from torchcubed import lazy
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.recognising import arrays_in, holds_ours
from torchcubed.hooks.xarray.windows import holding, is_ours_of
from torchcubed.lazy.windows.fills import interpolate_gaps
from torchcubed.lazy.windows.interpolation import interpolated_dtype, neighbours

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
    """xarray chunks the coordinates for the sake of Dask's arrays, even when Dask is absent."""
    if not holds_ours(dataset) or any(map(is_duck_dask_array, arrays_in(dataset))):
        return original(dataset, *args, **options)
    with xr.set_options(chunk_manager="dask" if module_available("dask") else "cubed"):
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
        dims = [
            new for dim in var.dims for new in (together[dim][1].dims if dim in together else [dim])
        ]
        coordinates = dict(zip(together, zip(olds, news, strict=True), strict=True))
        result = _interpolated(var, coordinates, method, fill).transpose(*dict.fromkeys(dims))
        if _KEEPS_FLOATS and var.dtype.kind in "fc":
            result = result.astype(var.dtype, copy=False)
        var = xr.Variable(result.dims, result.data, var.attrs)
    return var


def _interpolated(var: xr.Variable, coordinates: Any, method: str, fill: Any) -> xr.Variable:
    """The weighted sum of the corners of the cell around each new point."""
    is_one_axis = len(coordinates) == 1
    fill = np.nan if fill is None and is_one_axis else fill  # None extrapolates over several
    dtype = interpolated_dtype(
        var.dtype, method, *(c for pair in coordinates.values() for c in pair)
    )
    choices, is_outside = [], xr.Variable((), False)
    for old, new in coordinates.values():
        indices, share = neighbours(old.values, new.values, method)
        pairs = zip(indices, (1 - share, share), strict=False)
        choices.append([(xr.Variable(new.dims, i), xr.Variable(new.dims, w)) for i, w in pairs])
        is_outside = is_outside | (new < old.values[0]) | (new > old.values[-1])
    total: Any = None
    for corner in itertools.product(*choices):
        picks, weights = zip(*corner, strict=True)
        values = var.isel(dict(zip(coordinates, picks, strict=True)))
        term = values.astype(dtype) * math.prod(weights[1:], start=weights[0]).astype(dtype)
        total = term if total is None else total + term
    if is_one_axis and var.ndim == 1 and var.dtype in ("f8", "i8") and fill != "extrapolate":
        # Here SciPy calls `np.interp`, which gives a point's own value even beside a NaN.
        ((dim, (old, new)),) = coordinates.items()
        (nearest,), _ = neighbours(old.values, new.values, "nearest")
        exact = var.isel({dim: xr.Variable(new.dims, nearest)}).astype(dtype)
        total = total.where(new != old.values[nearest], exact)
    extrapolates = fill is None or fill == "extrapolate"
    return (
        total
        if extrapolates or not is_outside.any()
        else total.where(~is_outside, dtype.type(fill))
    )

"""xarray's rolling windows and coarsening, on lazy scans and windows.

`pad`, `differentiate` and `cumsum` need no hook: xarray finds them in the namespace.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import duck_array_ops
from xarray.core.dtypes import maybe_promote
from xarray.core.options import OPTIONS, _get_keep_attrs

from torchcubed import lazy
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.recognising import holds_ours, is_ours
from torchcubed.lazy.build import cuts_of
from torchcubed.lazy.chunking import recut
from torchcubed.lazy.windows.exponential import rolling_exp

Original = Callable[..., Any]
_ROLLING = "xarray.computation.rolling:DataArrayRolling"
_ROLLING_EXP = "xarray.computation.rolling_exp:RollingExp"


def is_ours_of(held: Any, kinds: str) -> bool:
    """Whether it holds one of torchcubed's arrays, with a dtype of these kinds."""
    data = getattr(held, "variable", held)._data
    return is_ours(data) and data.dtype.kind in kinds


def holding(da: xr.DataArray, data: Any, keep_attrs: bool | None) -> xr.DataArray:
    keeps = _get_keep_attrs(default=True) if keep_attrs is None else keep_attrs
    return da._replace(xr.Variable(da.dims, data, da.attrs if keeps else None))


@hook("xarray.core.variable:Variable._shift_one_dim", "self, dim, count, fill_value")
@hook("xarray.core.variable:Variable._roll_one_dim", "self, dim, count")
def in_its_own_chunks(original: Original, variable: xr.Variable, /, *args: Any, **kw: Any) -> Any:
    """xarray gives a shifted or rolled array its chunks back only if it is Dask's."""
    moved = original(variable, *args, **kw)
    if not is_ours(variable._data):
        return moved
    return moved._replace(data=recut(moved.data, cuts_of(variable.data)))


@hook(
    f"{_ROLLING}._array_reduce",
    "self, array_agg_func, bottleneck_move_func, numbagg_move_func, rolling_agg_func, keep_attrs, "
    "fillna, **kwargs",
)
def rolling_statistic(original: Original, rolling: Any, /, **given: Any) -> xr.DataArray:
    name = "mean" if given["rolling_agg_func"] else given["array_agg_func"].__name__
    asked = {key for key in given if not key.endswith("_func")}
    is_plain = asked <= {"keep_attrs", "fillna", "sliding_window_view_kwargs", "ddof", "skipna"}
    kinds = "biufc" if name in ("sum", "mean", "prod") else "biuf"
    if not is_plain or not is_ours_of(rolling.obj, kinds):
        return original(rolling, **given)
    min_count = rolling.min_periods
    if given.get("skipna") is False and name in ("std", "var", "median"):
        min_count = max(min_count, math.prod(rolling.window))
    fits = rolling.window[0] <= rolling.obj.sizes[rolling.dim[0]]
    uses_bottleneck = OPTIONS["use_bottleneck"] and given["bottleneck_move_func"] and fits
    if name.startswith("arg") and uses_bottleneck:
        name += "_last"  # bottleneck's rule for ties
    data = _rolled(rolling, rolling.obj.data, name, min_count, given.get("ddof", 0))
    if name in ("min", "max", "std", "var", "median") and rolling.obj.dtype.kind in "iu":
        data = data.astype(maybe_promote(rolling.obj.dtype)[0], copy=False)
    result = holding(rolling.obj, data, given["keep_attrs"])
    # xarray 2026.12 counts from a window's first element inside the array, not from its padding.
    if name.startswith("arg") and hasattr(rolling, "_unpad_window_index"):
        return rolling._unpad_window_index(result)
    return result


@hook(f"{_ROLLING}._counts", "self, keep_attrs")
def rolling_count(original: Original, rolling: Any, keep_attrs: bool | None) -> xr.DataArray:
    if not is_ours_of(rolling.obj, "biufc"):
        return original(rolling, keep_attrs)
    counts = _rolled(rolling, rolling.obj.data, "count", 0)
    return holding(rolling.obj, counts.astype("int64"), keep_attrs)


def _rolled(rolling: Any, data: Any, name: str, min_count: int, ddof: float = 0) -> Any:
    axes = rolling.obj.get_axis_num(rolling.dim)
    centres = list(map(bool, rolling.center))
    return lazy.rolling(data, name, rolling.window, axes, min_count, centres, ddof)


@hook("xarray.core.duck_array_ops:sliding_window_view", "array, window_shape, axis, **kwargs")
def windows(
    original: Original, /, array: Any, window_shape: Any, axis: Any = None, **kw: Any
) -> Any:
    if is_ours(array):
        return lazy.sliding_window_view(array, window_shape, axis)
    return original(array, window_shape, axis, **kw)


def _exponential(name: str, original: Original, rolling: Any, /, *args: Any, **given: Any) -> Any:
    others = [*args, *given.values()] if name in ("cov", "corr") else []
    if not holds_ours(rolling.obj, others):
        return original(rolling, *args, **given)
    keep_attrs = True if others else next(iter((*args, *given.values())), None)

    def along_last(*arrays: Any) -> Any:
        if not holds_ours(arrays):  # a variable that is in memory, beside lazy ones
            import numbagg

            return getattr(numbagg, f"move_exp_nan{name}")(*arrays, **rolling.kwargs)
        last = max(each.ndim for each in arrays) - 1
        options = {"alpha": rolling.alpha, "min_weight": rolling.min_weight}
        return rolling_exp(name, *arrays, axis=last, **options)

    return xr.apply_ufunc(
        along_last,
        rolling.obj,
        *others,
        input_core_dims=[[rolling.dim]] * (1 + len(others)),
        output_core_dims=[[rolling.dim]],
        keep_attrs=_get_keep_attrs(default=True) if keep_attrs is None else keep_attrs,
        on_missing_core_dim="copy",
        dask="allowed",
    ).transpose(*rolling.obj.dims)


for _names, _parameters in (("mean sum", ", keep_attrs"), ("std var", ""), ("cov corr", ", other")):
    for _name in _names.split():
        hook(f"{_ROLLING_EXP}.{_name}", f"self{_parameters}")(partial(_exponential, _name))


_COARSENED = {
    **{getattr(duck_array_ops, name): name for name in ("sum", "mean", "prod", "max", "min")},
    **{getattr(duck_array_ops, name): name for name in ("std", "var", "median")},
}


@hook(
    "xarray.core.variable:Variable.coarsen",
    "self, windows, func, boundary, side, keep_attrs, **kwargs",
)
def coarsen(
    original: Original,
    variable: xr.Variable,
    /,
    windows: Any,
    func: Any,
    boundary: Any = "exact",
    side: Any = "left",
    keep_attrs: bool | None = None,
    **options: Any,
) -> xr.Variable:
    """Any other reduction gets the array reshaped, as xarray arranges."""
    name = _COARSENED.get(getattr(duck_array_ops, func, None) if isinstance(func, str) else func)
    own = {dim: length for dim, length in windows.items() if dim in variable.dims}
    if not (name and own and options.keys() <= {"skipna", "ddof"} and is_ours_of(variable, "biuf")):
        return original(variable, windows, func, boundary, side, keep_attrs, **options)
    # xarray checks the windows, boundaries and sides, on a stand-in for each axis.
    for dim, length in own.items():
        axis = xr.Variable([dim], np.broadcast_to(False, variable.sizes[dim]))
        count = axis.coarsen_reshape({dim: length}, boundary, side)[0].size
        extra = count - variable.sizes[dim]
        is_left = (side if isinstance(side, str) else side[dim]) == "left"
        if extra > 0:
            variable = variable.pad({dim: (0, extra) if is_left else (extra, 0)}, keep_attrs=True)
        elif extra and not is_left:
            variable = variable.isel({dim: slice(-extra, None)})
    skips = options.pop("skipna", None) is not False and variable.dtype.kind == "f"
    axes = {variable.get_axis_num(dim): length for dim, length in own.items()}
    data = lazy.coarsen("nan" * skips + name, variable.data, axes, trim_excess=True, **options)
    keeps = _get_keep_attrs(default=True) if keep_attrs is None else keep_attrs
    return variable._replace(data=data, attrs=variable.attrs if keeps else None)

"""The places where xarray's elementwise code asks whether an array is Dask's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from cubed.core.array import CoreArray
from xarray.core.dtypes import result_type
from xarray.namedarray.core import NamedArray

from torchcubed import lazy
from torchcubed.array_api.array import Array
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.dask_arrays import without_dask
from torchcubed.hooks.xarray.recognising import holds_ours, is_ours, spec_in
from torchcubed.lazy.blockwise import pointwise
from torchcubed.plan.declared import PURE

Original = Callable[..., Any]


@hook("xarray.namedarray.core:from_array", "dims, data, attrs")
def named(original: Original, dims: Any, data: Any, attrs: Any = None) -> Any:
    """To check that it has an array, xarray gets `imag`, which would build an operation."""
    return NamedArray(dims, data, attrs) if is_ours(data) else original(dims, data, attrs)


@hook("xarray.core.duck_array_ops:where", "condition, x, y")
def where(original: Original, condition: Any, x: Any, y: Any) -> Any:
    """xarray would make a lazy array of each scalar, and an operation to cast each operand."""
    condition, x, y = operands = without_dask((condition, x, y), spec_in(condition, x, y))
    is_plain = all(
        isinstance(each, CoreArray | np.ndarray | np.generic | int | float) for each in operands
    )
    if not (is_plain and any(map(is_ours, operands))):
        return original(*operands)
    dtype = result_type(x, y, xp=np)
    choices = (
        each.astype(dtype, copy=False) if np.ndim(each) or is_ours(each) else _scalar(each, dtype)
        for each in (x, y)
    )
    return lazy.where(condition, *choices)


def _scalar(value: Any, dtype: np.dtype[Any]) -> Any:
    held = np.asarray(value).astype(dtype)
    return held if dtype.kind == "O" else held[()]


@hook("xarray.core.duck_array_ops:isnull", "data")
def is_missing(original: Original, data: Any) -> Any:
    """Among objects, xarray would find NaN but not None."""
    if not (is_ours(data) and data.dtype.kind == "O"):
        return original(data)
    return pointwise("isnull", pd.isnull, data, dtype=bool, traits=PURE)


@hook("xarray.core.duck_array_ops:cross", "*args, **kwargs")
def cross(original: Original, /, *chunks: Any, **options: Any) -> Any:
    """xarray's `cross` of chunks, by NumPy's: a chunk's namespace has it only in `linalg`."""
    is_in_task = any(isinstance(each, Array) for each in chunks)
    return (np.cross if is_in_task else original)(*chunks, **options)


@hook("xarray.groupers:BinGrouper._pandas_cut_wrapper", "self, data, **kwargs")
def bin_numbers(original: Original, grouper: Any, /, data: Any, **options: Any) -> Any:
    """The bin of each value in a chunk, or -1. xarray asks pandas, which needs it on the host."""
    edges = np.asarray(grouper.bins)
    is_plain = edges.ndim == 1 and edges.dtype.kind in "iuf" and (edges[:-1] < edges[1:]).all()
    if not (isinstance(data, Array) and is_plain and grouper.labels is None):
        return original(grouper, data, **options)
    places = np.searchsorted(edges, data, "left" if grouper.right else "right")
    if grouper.include_lowest:
        places = np.where(data == edges[0], 1, places)
    return np.where((places < len(edges)) & (data == data), places - 1, -1)


@hook("xarray.core.duck_array_ops:lazy_array_equiv", "arr1, arr2")
def surely_equal(original: Original, first: Any, second: Any) -> bool | None:
    """Copies of one lazy array, such as a coordinate that two variables share, have one name."""
    if is_ours(first) and is_ours(second) and first.name == second.name:
        return True
    return original(first, second)


@hook("xarray.core.accessor_str:_apply_str_ufunc", "func, obj, dtype, ...")
def apply_to_text(original: Original, *, obj: Any, dtype: Any = None, **options: Any) -> Any:
    """xarray declares text to be as wide as its input, which would cut a longer result short."""
    if np.dtype(obj.dtype if dtype is None else dtype).kind in "SU" and holds_ours(obj.variable):
        dtype = object
    return original(obj=obj, dtype=dtype, **options)


@hook("xarray.computation.apply_ufunc:apply_variable_ufunc", "func, *args, signature, ...")
def apply_ufunc(original: Original, func: Original, *args: Any, **options: Any) -> Any:
    """A core dimension may be in any chunks: the plan joins them, within the memory bound."""
    args = without_dask(args, spec_in(args))
    if options.get("dask") == "parallelized" and holds_ours(args):
        given = options.get("dask_gufunc_kwargs") or {}
        options["dask_gufunc_kwargs"] = given | {"allow_rechunk": True}
    return original(func, *args, **options)

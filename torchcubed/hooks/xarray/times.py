"""The `dt` accessor and arithmetic on times, which xarray keeps lazy only for Dask's arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from xarray.core import duck_array_ops
from xarray.core.accessor_dt import _get_date_field, _round_field, _strftime

from torchcubed import lazy
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.reading import holds_nat
from torchcubed.hooks.xarray.recognising import is_ours
from torchcubed.lazy.blockwise import blockwise
from torchcubed.lazy.build import Lazy, chunk_shape

Original = Callable[..., Any]
# Dates and their text, as Python objects.
_BYTES_OF_AN_OBJECT = 200


@hook("xarray.core.accessor_dt:_get_date_field", "values, name, dtype")
def field(original: Original, values: Any, name: str, dtype: Any) -> Any:
    """A field of the `dt` accessor. As in memory, integers become floats if a time is missing."""
    if not is_ours(values):
        return original(values, name, dtype)
    if name == "season":
        result = np.dtype("U3")
    elif np.dtype(dtype).kind in "iu" and values.dtype.kind in "mM" and holds_nat(values):
        result = np.dtype(np.float64)
    else:
        result = np.dtype(dtype)
    parts = {"part": 3} if name == "isocalendar" else {}
    return _mapped(name, partial(_get_date_field, name=name, dtype=dtype), values, result, parts)


@hook("xarray.core.accessor_dt:_round_field", "values, name, freq")
def rounded(original: Original, values: Any, name: str, freq: Any) -> Any:
    if not is_ours(values):
        return original(values, name, freq)
    return _mapped(name, partial(_round_field, name=name, freq=freq), values, values.dtype)


@hook("xarray.core.accessor_dt:_strftime", "values, date_format")
def formatted(original: Original, values: Any, date_format: str) -> Any:
    if not is_ours(values):
        return original(values, date_format)
    return _mapped("strftime", partial(_strftime, date_format=date_format), values, object)


@hook("xarray.core.duck_array_ops:py_timedelta_to_float", "array, datetime_unit")
def duration(original: Original, array: Any, datetime_unit: str) -> Any:
    if not is_ours(array):
        return original(array, datetime_unit)
    function = partial(duck_array_ops.py_timedelta_to_float, datetime_unit=datetime_unit)
    return _mapped("timedelta", function, array, np.float64)


@hook("xarray.core.duck_array_ops:_datetime_nanreduce", "array, func")
def extreme(original: Original, array: Any, func: Original) -> Any:
    """xarray would ask pandas which times are missing, and pandas would load them all."""
    if not is_ours(array):
        return original(array, func)
    numbers = lazy.where(duck_array_ops.isnull(array), np.nan, array.astype(float))
    return func(numbers, skipna=True).astype(array.dtype)


def _mapped(label: str, function: Original, x: Lazy, dtype: Any, new_axes: Any = ()) -> Lazy:
    """Chunks of times are NumPy's arrays, on which a hooked function is xarray's own."""
    return blockwise(
        label,
        function,
        [*new_axes, *range(x.ndim)],
        (x, range(x.ndim)),
        dtype=np.dtype(dtype),
        new_axes=dict(new_axes),
        extra_bytes=(_BYTES_OF_AN_OBJECT if object in (dtype, x.dtype) else 32)
        * int(np.prod(chunk_shape(x))),
    )

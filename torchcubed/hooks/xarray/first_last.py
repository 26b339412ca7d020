"""xarray's `first` and `last`, which skip whatever pandas takes for missing."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.recognising import is_ours
from torchcubed.lazy.reductions.custom import valid_end

Function = Callable[..., Any]


@hook("xarray.core.duck_array_ops:chunked_nanfirst", "darray, axis")
def first_valid(original: Function, darray: Any, axis: Any) -> Any:
    return (
        valid_end("first", darray, axis, _is_missing) if is_ours(darray) else original(darray, axis)
    )


@hook("xarray.core.duck_array_ops:chunked_nanlast", "darray, axis")
def last_valid(original: Function, darray: Any, axis: Any) -> Any:
    return (
        valid_end("last", darray, axis, _is_missing) if is_ours(darray) else original(darray, axis)
    )


def _is_missing(chunk: Any) -> Any:
    return pd.isnull(chunk) if chunk.dtype.kind == "O" else chunk != chunk

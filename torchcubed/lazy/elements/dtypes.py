"""Casting, and the functions on dtypes. The dtypes are NumPy's, and torch's stand for them."""

import copy as copying
from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api import data_types
from torchcubed.array_api.operands import any_dtype
from torchcubed.compat.internals import CoreArray, cubed_asarray
from torchcubed.devices.dtypes import native
from torchcubed.lazy.build import Lazy, chunk_shape
from torchcubed.lazy.dispatch.results import call_on_values
from torchcubed.lazy.elements.applying import held_values, mapped
from torchcubed.lazy.operands import as_lazy, on_host
from torchcubed.lazy.placement import placed
from torchcubed.lazy.protocol import ChunkArray

can_cast = data_types.can_cast
finfo = data_types.finfo
iinfo = data_types.iinfo
result_type = data_types.result_type


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether a dtype is of a kind, such as "integral", or of one in a tuple of kinds.

    >>> torchcubed.lazy.isdtype(torch.float32, "real floating")
    True
    """
    # NumPy's own test refuses its strings of variable length.
    if any_dtype(dtype).kind == "T":
        return dtype in (kind if isinstance(kind, tuple) else (kind,))
    return data_types.isdtype(dtype, kind)


def astype(
    x: Any,
    dtype: Any,
    /,
    order: str = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
    *,
    device: Any = None,
) -> Lazy:
    """The values as another dtype. An array in memory stays there, as NumPy's.

    >>> torchcubed.lazy.astype(cubed.arange(2, spec=spec), torch.float32).dtype
    dtype('float32')
    """
    dtype = any_dtype(dtype)
    if not isinstance(x, CoreArray):
        # xarray casts its operands in memory with this, and they must not dictate the chunks.
        in_memory: Any = np.asarray(on_host(x))
        return in_memory.astype(dtype, casting=casting, copy=copy)
    if _depends_on_values(x.dtype, dtype):
        cast = call_on_values(
            f"astype({dtype})", np.ndarray.astype, (x, dtype), {"casting": casting}
        )
        return placed(as_lazy(cast, x.spec, chunk_shape(x)), device)
    # NumPy finds the length of a string and the unit of a date, and checks `casting`.
    dtype = np.empty(0, x.dtype).astype(dtype, casting=casting).dtype
    dtype = dtype if dtype.fields else native(dtype)
    values = held_values(x)
    if dtype == x.dtype:
        result = copying.copy(x) if copy else x
    elif values is not None and values.size == 1:
        cast = _cast(values, dtype)
        result = cubed_asarray(cast, chunks=chunk_shape(x), spec=x.spec)
    else:
        result = mapped("astype", partial(_cast, dtype=dtype), [x], dtype)
    return placed(result, device)


def _depends_on_values(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Whether NumPy takes the length of a string, or the unit of a date, from the values."""
    if target.kind in "mM":
        return source.kind in "OSTU" and np.datetime_data(target)[0] == "generic"
    return source.kind in "OT" and target.kind in "SU" and not target.itemsize


def _cast(chunk: ChunkArray, dtype: np.dtype[Any]) -> Any:
    # NumPy has already warned of the imaginary part, while the operation was built.
    return (chunk.real if chunk.dtype.kind == "c" and dtype.kind in "iuf" else chunk).astype(dtype)

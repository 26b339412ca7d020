"""Lazy arrays from data and from one value.

With no `spec=` an array takes the Spec of the first array that it meets.
"""

import copy as copying
import math
import operator
from typing import Any

import numpy as np

from torchcubed import array_api, lazy
from torchcubed.array_api.operands import any_dtype
from torchcubed.compat.internals import (
    CoreArray,
    Spec,
    cubed_from_array,
    cubed_full,
    normalize_chunks,
)
from torchcubed.lazy.build import Lazy, Shape, chunk_shape, cuts_of, fitted_chunks
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.dask.recognising import is_dasks
from torchcubed.lazy.elements.applying import elementwise
from torchcubed.lazy.elements.dtypes import astype
from torchcubed.lazy.fitting import CHUNKS_IN_A_TASK
from torchcubed.lazy.grids import cut_as_asked
from torchcubed.lazy.operands import as_lazy, default_chunks, host_values, on_host, spec_of
from torchcubed.lazy.placement import placed


def chosen_chunks(chunks: Any, shape: Shape, dtype: Any, spec: Spec) -> Shape:
    """Chunk lengths for any of Cubed's spellings. "auto" is Cubed's choice, if it fits a task."""
    is_auto = chunks is None or (isinstance(chunks, str) and chunks == "auto")
    dtype = np.dtype(dtype)
    if is_auto and (dtype.hasobject or not dtype.itemsize or not math.prod(shape)):
        return default_chunks(shape, dtype, spec)
    lengths = list(map(max, normalize_chunks("auto" if is_auto else chunks, shape, dtype=dtype)))
    held = CHUNKS_IN_A_TASK * math.prod(lengths) * dtype.itemsize
    if is_auto and held > spec.allowed_mem - spec.reserved_mem:
        return default_chunks(shape, dtype, spec)
    return fitted_chunks(lengths, shape)


def asarray(
    obj: Any,
    /,
    dtype: Any = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    chunks: Any = "auto",
    spec: Spec | None = None,
) -> Lazy:
    """A lazy array of anything that NumPy takes, of a tensor, or of a list of lazy arrays.

    >>> torchcubed.lazy.asarray(torch.ones(4), chunks=2, spec=spec).chunks
    ((2, 2),)
    """
    dtype = None if dtype is None else any_dtype(dtype)
    if type(obj).__module__.partition(".")[0] == "xarray" and hasattr(obj, "data"):
        obj = obj.data
    if _holds_lazy(obj):
        obj = lazy.stack([asarray(each, spec=spec) for each in obj])
    is_array = isinstance(obj, CoreArray | np.ndarray | array_api.Array)
    if copy is False and not (is_array and (dtype is None or dtype == obj.dtype)):
        raise ValueError("Unable to avoid a copy while creating a lazy array as requested")
    if isinstance(obj, CoreArray):
        return astype(obj, obj.dtype if dtype is None else dtype, copy=bool(copy), device=device)
    spec = spec or spec_of()
    # An array in a store may be too large to load.
    if hasattr(obj, "dtype") and (hasattr(obj, "chunks") or hasattr(obj, "chunking")):
        return lazy.asarray(lazy.from_array(obj, chunks, spec=spec), dtype, device=device)
    values = np.asarray(host_values(obj), dtype)
    lengths = chosen_chunks(chunks, values.shape, values.dtype, spec)
    shares = copy is False
    x = cubed_from_array(values, lengths, spec=spec) if shares else as_lazy(values, spec, lengths)
    return placed(cut_as_asked(x, chunks), device)


def _holds_lazy(obj: Any) -> bool:
    return isinstance(obj, list | tuple) and any(
        isinstance(each, CoreArray) or is_dasks(each) or _holds_lazy(each) for each in obj
    )


def array(
    obj: Any,
    /,
    dtype: Any = None,
    *,
    device: Any = None,
    copy: bool | None = True,
    chunks: Any = "auto",
    spec: Spec | None = None,
) -> Lazy:
    """`asarray`, copying by default.

    >>> torchcubed.lazy.array([1, 2], "float32", spec=spec).tolist()
    [1.0, 2.0]
    """
    return asarray(obj, dtype, device=device, copy=copy, chunks=chunks, spec=spec)


def copy(a: Any) -> Lazy:
    """An array that assignments to `a` leave as it is. No data is copied.

    >>> torchcubed.lazy.copy(cubed.ones(2, spec=spec)).tolist()
    [1.0, 1.0]
    """
    return copying.copy(asarray(a))


def from_dlpack(
    x: Any,
    /,
    *,
    device: Any = None,
    copy: bool | None = None,
    chunks: Any = "auto",
    spec: Spec | None = None,
) -> Lazy:
    """A lazy array of a copy of any array that supports DLPack.

    >>> torchcubed.lazy.from_dlpack(torch.ones(2), spec=spec).tolist()
    [1.0, 1.0]
    """
    if not isinstance(x, CoreArray):
        if copy is False:
            raise BufferError("a lazy array cannot share memory: leave out copy=False")
        x = array_api.from_dlpack(x)
    return asarray(x, device=device, copy=copy, chunks=chunks, spec=spec)


def lengths_of(shape: Any) -> Shape:
    lengths = tuple(map(operator.index, shape if np.ndim(shape) else [shape]))
    if min(lengths, default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    return lengths


def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    *,
    device: Any = None,
    chunks: Any = "auto",
    spec: Spec | None = None,
) -> Lazy:
    """An array of one value, or of an array that broadcasts to the shape. It is never stored.

    >>> torchcubed.lazy.full(3, 7, "uint8", spec=spec).tolist()
    [7, 7, 7]
    """
    shape, spec = lengths_of(shape), spec or spec_of(fill_value)
    dtype = None if dtype is None else any_dtype(dtype)
    if isinstance(fill_value, CoreArray) or np.ndim(fill_value):
        values = asarray(fill_value, dtype, spec=spec)
        if np.broadcast_shapes(values.shape, shape) != shape:
            raise ValueError(f"could not broadcast from shape {values.shape} into shape {shape}")
        lengths = chosen_chunks(chunks, shape, values.dtype, spec)
        everywhere = full(shape, True, chunks=lengths, spec=spec)
        filled = elementwise("full", np.where, everywhere, values, np.zeros((), values.dtype))
        return placed(cut_as_asked(rechunked(filled, lengths), chunks), device)
    value = np.full((), on_host(fill_value), dtype)
    lengths = chosen_chunks(chunks, shape, value.dtype, spec)
    made = cubed_full(shape, value[()], dtype=value.dtype, chunks=lengths, spec=spec)
    return placed(cut_as_asked(made, chunks), device)


def full_like(
    x: Any,
    /,
    fill_value: Any,
    dtype: Any = None,
    *,
    shape: Any = None,
    device: Any = None,
    chunks: Any = None,
    spec: Spec | None = None,
) -> Lazy:
    """`full`, with the shape, dtype, chunks and Spec of `x` unless they are given.

    >>> torchcubed.lazy.full_like(cubed.ones(4, chunks=2, spec=spec), 7).chunks
    ((2, 2),)
    """
    if not isinstance(x, CoreArray):
        x = np.asarray(on_host(x))
    shape = x.shape if shape is None else lengths_of(shape)
    if chunks is None and isinstance(x, CoreArray) and len(shape) == x.ndim:
        chunks = cuts_of(x) if shape == x.shape else fitted_chunks(chunk_shape(x), shape)
    dtype, spec = x.dtype if dtype is None else dtype, spec or spec_of(x, fill_value)
    return full(shape, fill_value, dtype, device=device, chunks=chunks, spec=spec)


def _constant(name: str, make: Any) -> tuple[Any, Any]:
    def new(
        shape: Any,
        dtype: Any = None,
        *,
        device: Any = None,
        chunks: Any = "auto",
        spec: Spec | None = None,
    ) -> Lazy:
        value = make((), any_dtype(dtype))
        return full(shape, value, value.dtype, device=device, chunks=chunks, spec=spec)

    def like(
        x: Any,
        /,
        dtype: Any = None,
        *,
        shape: Any = None,
        device: Any = None,
        chunks: Any = None,
        spec: Spec | None = None,
    ) -> Lazy:
        x = x if isinstance(x, CoreArray) else np.asarray(on_host(x))
        value = make((), x.dtype if dtype is None else any_dtype(dtype))
        return full_like(
            x, value, value.dtype, shape=shape, device=device, chunks=chunks, spec=spec
        )

    for function, own in ((new, name), (like, f"{name}_like")):
        function.__name__ = function.__qualname__ = own
        arguments = "4, chunks=2, spec=spec" if function is new else "x"
        function.__doc__ = f"""`numpy.{own}` as a lazy array, which is never stored.

        >>> x = cubed.arange(4, chunks=2, spec=spec)
        >>> torchcubed.lazy.{own}({arguments}).chunks
        ((2, 2),)
        """
    return new, like


empty, empty_like = _constant("empty", np.zeros)
ones, ones_like = _constant("ones", np.ones)
zeros, zeros_like = _constant("zeros", np.zeros)

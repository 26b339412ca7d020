"""Reading what xarray opened: the array as it is stored, and CF's decoding as lazy operations.

xarray decodes on NumPy, inside wrappers that each copy the chunk. Taken out of those, a Zarr array
is read directly, its decoding fuses with what follows, and a device is sent the packed values.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import zarr
from cubed.spec import Spec
from xarray.backends import BackendArray
from xarray.backends.zarr import ZarrArrayWrapper
from xarray.coding.common import _ElementwiseFunctionArray
from xarray.coding.variables import (
    BoolTypeArray,
    NativeEndiannessArray,
    _apply_mask,
    _scale_offset_decoding,
)
from xarray.core.indexing import (
    CopyOnWriteArray,
    ImplicitToExplicitIndexingAdapter,
    LazilyIndexedArray,
    MemoryCachedArray,
    NumpyIndexingAdapter,
    OuterIndexer,
)

from torchcubed import array_api, lazy
from torchcubed.compat.internals import cubed_from_array
from torchcubed.devices.dtypes import native, torch_holds
from torchcubed.hooks.xarray.netcdf_reads import file_array, with_file_array
from torchcubed.lazy.blockwise import pointwise
from torchcubed.lazy.build import Cuts, Lazy, Shape, chunk_shape
from torchcubed.lazy.chunking import rechunked, recut
from torchcubed.lazy.recipes import snapshot, with_recipe
from torchcubed.lazy.sources import from_file

Decoder = Callable[[Lazy, Any], Lazy]
# Times up to this size are read at once to see whether any is missing.
_SMALL = 1 << 20
_DECODING = (NativeEndiannessArray, BoolTypeArray, _ElementwiseFunctionArray)
_SCALING = {"scale_factor", "add_offset", "dtype"}
_MASKING = {"encoded_fill_values", "decoded_fill_value", "dtype"}


def lazily(data: Any, cuts: Cuts, spec: Spec) -> Lazy:
    chunks = tuple(max(cut) if isinstance(cut, tuple) else cut for cut in cuts)
    if isinstance(data, ImplicitToExplicitIndexingAdapter) and data.size:
        x = _unwrapped(data.array, chunks, spec)
    else:
        x = lazy.from_array(data, chunks=chunks, spec=spec)
    x = recut(x, cuts)
    if x.dtype.kind in "mM" and isinstance(data, np.ndarray):
        vars(x)["_holds_nat"] = bool(np.isnat(data).any())
    elif x.dtype.kind in "mM" and x.nbytes <= _SMALL:
        vars(x)["_times_at_hand"] = data
    return x


def holds_nat(x: Lazy) -> bool:
    """Whether a time is missing. Unless the times are at hand, this computes them, once."""
    if not hasattr(x, "_holds_nat"):
        times = getattr(x, "_times_at_hand", None)
        vars(x)["_holds_nat"] = bool(np.isnat(x if times is None else np.asarray(times)).any())
    return vars(x)["_holds_nat"]


def decoder(function: Any) -> Decoder | None:
    """The lazy form of one of xarray's decoding functions, if it has one."""
    if not isinstance(function, partial) or function.args:
        return None
    given = function.keywords
    if "dtype" not in given or not torch_holds(native(np.dtype(given["dtype"]))):
        return None
    if function.func is np.asarray and given.keys() == {"dtype"}:
        return partial(_applied, "unsigned", _cast, {})
    if function.func is _scale_offset_decoding and given.keys() == _SCALING:
        scaling = {"scale": given["scale_factor"], "offset": given["add_offset"]}
        if all(each is None or _is_number(each) for each in scaling.values()):
            return partial(_applied, "unpack", _unpacked, scaling)
    if function.func is _apply_mask and given.keys() == _MASKING:
        fills, missing = tuple(given["encoded_fill_values"]), given["decoded_fill_value"]
        if all(map(_is_number, (*fills, missing))):
            return partial(_applied, "mask", _masked, {"fills": fills, "missing": missing})
    return None


def _unwrapped(array: Any, chunks: Shape, spec: Spec) -> Lazy:
    """Types are compared exactly, since a subclass may read in another way."""
    kind = type(array)
    inner: Any = getattr(array, "array", None)
    if kind in (CopyOnWriteArray, MemoryCachedArray):
        return _unwrapped(inner, chunks, spec)
    if kind is NumpyIndexingAdapter:
        return lazy.from_array(inner, chunks=chunks, spec=spec)
    if kind in _DECODING and torch_holds(native(inner.dtype)):
        if kind is NativeEndiannessArray:  # chunks are always read in native order
            return _unwrapped(inner, chunks, spec)
        if kind is BoolTypeArray:
            return _applied("astype", _cast, {}, _unwrapped(inner, chunks, spec), bool)
        if kind is _ElementwiseFunctionArray and (decode := decoder(array.func)):
            return decode(_unwrapped(inner, chunks, spec), array.dtype)
    if _selects_all(array) and not isinstance(inner, BackendArray):
        return _unwrapped(inner, chunks, spec)
    if _selects_all(array) and type(inner) is ZarrArrayWrapper and torch_holds(native(inner.dtype)):
        stored = inner.get_array()
        if isinstance(stored, zarr.Array) and stored.shape == array.shape:
            return rechunked(cubed_from_array(stored, chunks=stored.chunks, spec=spec), chunks)
    if _selects_all(array) and torch_holds(native(inner.dtype)) and (held := file_array(inner)):
        return from_file(held, chunks, spec)
    wrapped = ImplicitToExplicitIndexingAdapter(with_file_array(array), OuterIndexer)
    return cubed_from_array(wrapped, chunks=chunks, spec=spec)


def _selects_all(array: Any) -> bool:
    return type(array) is LazilyIndexedArray and all(
        isinstance(part, slice) and part.indices(length) == (0, length, 1)
        for part, length in zip(array.key.tuple, array.array.shape, strict=True)
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating)


def _applied(label: str, function: Any, parameters: dict[str, Any], x: Lazy, dtype: Any) -> Lazy:
    dtype, source = native(np.dtype(dtype)), snapshot(x)
    decoded = pointwise(label, partial(function, dtype=dtype, **parameters), x, dtype=dtype)

    def rebuild(chunks: Shape) -> Lazy | None:
        """A rechunk moves the values as they are stored, which may be a quarter of the bytes."""
        again = _applied(label, function, parameters, rechunked(source, chunks), dtype)
        return again if chunk_shape(again) == chunks else None

    return with_recipe(decoded, rebuild, source)


def _cast(chunk: Any, dtype: Any) -> Any:
    return array_api.astype(chunk, dtype, copy=False)


def _masked(chunk: Any, fills: tuple[Any, ...], missing: Any, dtype: Any) -> Any:
    masked = values = _cast(chunk, dtype)
    for fill in fills:
        masked = array_api.where(values == fill, dtype.type(missing), masked)
    return masked


def _unpacked(chunk: Any, scale: Any, offset: Any, dtype: Any) -> Any:
    """xarray works in place, so each step is rounded to `dtype`."""
    values = _cast(chunk, dtype)
    if scale is not None:
        values = _cast(values * scale, dtype)
    return values if offset is None else _cast(values + offset, dtype)

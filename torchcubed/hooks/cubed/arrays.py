"""What changes about a Cubed array that has a torchcubed Spec: its class, inputs and result."""

from collections.abc import Callable
from typing import Any

import numpy as np
from cubed import utils
from cubed.array_api import Array, creation_functions
from cubed.core import ops
from cubed.core.array import CoreArray, compute
from cubed.storage.virtual import VirtualArray

from torchcubed.array_api.result import result_of
from torchcubed.chunks import values
from torchcubed.devices.dtypes import native
from torchcubed.hooks.replacing import replace_function, replace_method
from torchcubed.lazy.dask.schedulers import in_cubeds_words
from torchcubed.lazy.lazy_array import LazyArray
from torchcubed.lazy.operands import on_host
from torchcubed.plan.options import options_of
from torchcubed.runtime import small_results
from torchcubed.runtime.task.storage import Storage


def install() -> None:
    replace_function(creation_functions.asarray, taking_tensors)
    replace_function(ops.from_array, taking_tensors)
    replace_method(CoreArray, "__init__", init)
    replace_function(utils.normalize_chunks, listed_chunks)
    replace_function(compute, returning_results)
    replace_method(CoreArray, "_read_stored", read_result)


def init(original: Callable[..., None], array: CoreArray, *args: Any, **kwargs: Any) -> None:
    original(array, *args, **kwargs)
    if options_of(array.spec) and type(array) is Array:
        array.__class__ = LazyArray
    # Chunks are read in native byte order, and Cubed does no arithmetic on any other.
    if options_of(array.spec) and isinstance(array.dtype, np.dtype) and not array.dtype.fields:
        array._dtype = native(array.dtype)


def listed_chunks(
    original: Callable[..., Any], chunks: Any, shape: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """`normalize_chunks`, which each operation calls twice, made quick for plain lengths."""
    is_plain = type(chunks) is type(shape) is tuple and len(chunks) == len(shape)
    if not (is_plain and all(type(n) is int and n > 0 for n in chunks + shape)):
        return original(chunks, shape, *args, **kwargs)
    return tuple(
        [
            (step,) * (n // step) + ((n % step,) if n % step else ())
            for step, n in zip(chunks, shape, strict=True)
        ]
    )


def taking_tensors(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`asarray` and `from_array`. Plans hold NumPy arrays, which any worker can unpickle."""
    if args:
        args = (on_host(args[0]), *args[1:])
    elif "x" in kwargs:
        kwargs["x"] = on_host(kwargs["x"])
    return original(*args, **kwargs)


def returning_results(original: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    if any(options_of(getattr(x, "spec", None)) for x in arrays):
        options = in_cubeds_words(options)
    with small_results.returning(in_memory=options.get("_return_in_memory_array", True)):
        return original(*arrays, **options)


def read_result(original: Callable[..., Any], array: CoreArray) -> Any:
    if options_of(array.spec) is None:
        return original(array)
    data = _read_whole(array) if array.size else np.empty(array.shape, array.dtype)
    return values.map_fields(result_of, data)


def _read_whole(array: CoreArray) -> Any:
    if (kept := small_results.kept_result(array.name)) is not None:
        return kept
    region = tuple(slice(0, length) for length in array.shape)
    if isinstance(array._zarray, VirtualArray):
        return np.array(array._zarray[region])
    return Storage(array._zarray).read(region, np.empty)

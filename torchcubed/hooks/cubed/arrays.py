"""What changes about a Cubed array that has a torchcubed Spec: its device, inputs and result."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from cubed.core.array import CoreArray
from cubed.core.ops import map_blocks
from cubed.storage.virtual import VirtualArray

from torchcubed.array_api.array import adopt
from torchcubed.chunks import values
from torchcubed.compat.functions import Move
from torchcubed.devices.dtypes import from_numpy, native, torch_holds
from torchcubed.devices.names import Device, parse_devices, resolve_devices
from torchcubed.lazy.operands import on_host
from torchcubed.plan.dataflow import array_devices
from torchcubed.plan.options import options_of
from torchcubed.runtime.task.storage import Storage


def init(original: Callable[..., None], array: CoreArray, *args: Any, **kwargs: Any) -> None:
    original(array, *args, **kwargs)
    # Chunks are read in native byte order, and Cubed does no arithmetic on any other.
    if options_of(array.spec) and isinstance(array.dtype, np.dtype) and not array.dtype.fields:
        array._dtype = native(array.dtype)


def device(original: Callable[..., Any], array: CoreArray) -> Any:
    options = options_of(array.spec)
    if options is None:
        return original(array)
    names = array_devices(array._plan.dag, options)[array.name]
    try:
        return Device(",".join(map(str, resolve_devices(names))))
    except ValueError:  # the workers may have it though this machine does not
        return Device(",".join(names))


def to_device(array: CoreArray, device: Any, /, *, stream: Any = None) -> CoreArray:
    """The same array, with its chunks computed on `device`. Nothing moves until it is computed."""
    if stream is not None:
        raise ValueError("to_device takes no stream: torchcubed chooses the streams of its tasks")
    return map_blocks(
        Move(parse_devices(device)),
        array,
        dtype=array.dtype,
        fusable_with_predecessors=False,
    )


def to_device_method(array: CoreArray) -> Callable[..., CoreArray]:
    if options_of(array.spec) is None:
        raise AttributeError(
            "'Array' object has no attribute 'to_device': it needs a Spec with "
            "array_namespace=torchcubed"
        )
    return to_device.__get__(array)


def taking_tensors(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`asarray` and `from_array`. Plans hold NumPy arrays, which any worker can unpickle."""
    if args:
        args = (on_host(args[0]), *args[1:])
    elif "x" in kwargs:
        kwargs["x"] = on_host(kwargs["x"])
    return original(*args, **kwargs)


def read_result(original: Callable[..., Any], array: CoreArray) -> Any:
    if options_of(array.spec) is None:
        return original(array)
    data = _read_whole(array) if array.size else np.empty(array.shape, array.dtype)
    if _is_called_by_xarray():
        return data
    return values.map_fields(_as_array, data)


def _as_array(part: np.ndarray) -> Any:
    return adopt(from_numpy(part), native(part.dtype)) if torch_holds(part.dtype) else part


def _read_whole(array: CoreArray) -> Any:
    region = tuple(slice(0, length) for length in array.shape)
    if isinstance(array._zarray, VirtualArray):
        return np.array(array._zarray[region])
    return Storage(array._zarray).read(region, np.empty)


def _is_called_by_xarray() -> bool:
    """xarray's chunk managers promise NumPy arrays, and pandas and its plots rely on that."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("torchcubed.", "cubed.core.")):
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith("cubed_xarray.")

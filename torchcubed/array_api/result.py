"""What `compute()` returns: NumPy's array and torchcubed's at once, over the same memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchcubed.array_api.array import Array, as_numpy, device_of
from torchcubed.array_api.interop.torch_calls import TENSOR_METHODS, call_torch
from torchcubed.array_api.memory import Memory
from torchcubed.array_api.operands import any_dtype, held_dtype
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import TORCH_DTYPES, bfloat16, from_numpy, native
from torchcubed.devices.names import Device
from torchcubed.devices.torch_internals import tree_map_only

_ALSO_TORCHS = (
    "all any argmax argmin argsort cumprod cumsum diagonal dot max mean min nonzero prod repeat "
    "round squeeze std sum take trace var"
)
_INDEXING = ("__getitem__", "__setitem__")


class Result(np.ndarray, Array):  # type: ignore[misc]
    """A NumPy array on the host, which NumPy computes on, with all that `Array` adds to one.

    >>> result = cubed.arange(3, chunks=2, spec=spec).compute()
    >>> isinstance(result, np.ndarray), result[1:].tensor
    (True, tensor([1, 2]))
    """

    # Array's state, derived afresh each time, because NumPy can change an array's layout in place.
    _steps, _is_scalar, _viewed = (), False, None
    _shape: Any = np.ndarray.shape
    _dtype: Any = property(lambda self: held_dtype(self.dtype))

    @property
    def _memory(self) -> Memory:  # type: ignore[override]
        dtype = self._dtype
        return Memory.of_buffer(from_numpy(np.asarray(self)), dtype, exposed=True)

    device: Any = property(lambda self: Device(CPU))
    to_device: Any = Array.to_device
    __array_namespace__: Any = Array.__array_namespace__
    __dlpack__: Any = Array.__dlpack__  # torch aborts on the negative strides that NumPy exports

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if isinstance(array, Result):  # given as `out=`
            return array
        return as_result(array[()] if return_scalar else array)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        plain = np.ndarray.__array_function__
        if any(kind is not Result and kind.__array_function__ is not plain for kind in types):
            return NotImplemented
        found = plain(self, function, types, args, kwargs)
        is_argument = any(found is each for each in (*args, *kwargs.values()))
        return found if is_argument else as_result(found)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in _INDEXING and isinstance(args[0], torch.Tensor):
            # A tensor that a result indexes stays a tensor, and keeps its gradient.
            return function(*tree_map_only(Result, lambda x: x.tensor, args))
        return call_torch(function, args, kwargs or {})

    def __getitem__(self, key: Any, /) -> Any:
        part = super().__getitem__(_numpy_key(key))
        return part if type(part) is Result else as_result(part)

    def __setitem__(self, key: Any, value: Any, /) -> None:
        super().__setitem__(_numpy_key(key), _from_tensor(value))

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        converted = super().astype(any_dtype(dtype), *args, **options)
        return converted if converted.dtype in TORCH_DTYPES else np.asarray(converted)

    def __int__(self) -> int:
        return int(self._item())

    def __float__(self) -> float:
        return float(self._item())

    def __repr__(self) -> str:
        values = np.array2string(np.asarray(self), separator=", ", prefix="Array(")
        shape = "" if self.size else f", shape={self.shape}"
        return f"Array({values}{shape}, dtype={self.dtype})"

    def __str__(self) -> str:
        return str(np.asarray(self))


Result.__name__ = "Array"  # as users know it. Pickle goes by `__qualname__`.


def _taking_dim(name: str) -> Callable[..., Any]:
    numpys, torchs = getattr(np.ndarray, name), getattr(torch.Tensor, name)

    def method(self: Result, *args: Any, **kwargs: Any) -> Any:
        if "dim" in kwargs or "keepdim" in kwargs:
            return call_torch(torchs, (self, *args), kwargs)
        if isinstance(kwargs.get("dtype"), torch.dtype):
            kwargs["dtype"] = any_dtype(kwargs["dtype"])
        found = numpys(self, *args, **kwargs)
        if isinstance(found, np.bool_):  # which could not have `.tensor`
            return as_result(np.array(found))
        return as_result(found) if isinstance(found, np.generic) else found

    method.__name__, method.__doc__ = name, numpys.__doc__
    return method


for _name in _ALSO_TORCHS.split():
    setattr(Result, _name, _taking_dim(_name))


def _scalar_class(dtype: np.dtype[Any]) -> type:
    """NumPy's scalar, with `.tensor` and torch's methods: an element of a result, or its sum."""

    def of_array(name: str) -> property:
        return property(lambda self: getattr(np.array(self, dtype).view(Result), name))

    added = {name: of_array(name) for name in ("tensor", "to_device", *TENSOR_METHODS.split())}
    return type(dtype.type.__name__, (dtype.type,), added | {"__slots__": ()})


# NumPy's two booleans are singletons, and ml_dtypes makes no instances of a subclass.
_SCALARS = {d.type: _scalar_class(d) for d in TORCH_DTYPES if d not in (np.dtype(bool), bfloat16)}


def as_result(value: Any) -> Any:
    """Arrays on the host as results over the same memory, and scalars with `.tensor`.

    Whatever torch cannot hold stays as it is.
    """
    kind = type(value)
    if kind in _SCALARS:
        return _SCALARS[kind](value)
    if kind is bfloat16.type:
        return as_result(np.array(value))
    if kind is Array and device_of(value) == CPU:
        return as_result(as_numpy(value))
    if kind is np.ndarray:
        return value.view(Result) if value.dtype in TORCH_DTYPES else value
    if kind is list or kind is tuple:
        return kind(map(as_result, value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind(*map(as_result, value))
    return value


def result_of(values: np.ndarray) -> Any:
    """Newly computed values as a result. They are copied only if a tensor cannot share them."""
    dtype = native(values.dtype)
    if dtype not in TORCH_DTYPES:
        return values
    return as_result(np.require(values, dtype, ["A", "W", "E"]))


def _from_tensor(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value


def _numpy_key(key: Any) -> Any:
    """NumPy would take a tensor with one element for an integer."""
    return tuple(map(_from_tensor, key)) if type(key) is tuple else _from_tensor(key)

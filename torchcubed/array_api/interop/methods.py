"""The methods and attributes of `numpy.ndarray`, and those of NumPy's scalars that people use."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import torchcubed.array_api as api
from torchcubed.array_api.array import Array, extend_array, node_of, overwrite, view, wrap
from torchcubed.array_api.interop.fallback import NOT_IMPLEMENTED, all_on_host, fall_back, on_host
from torchcubed.array_api.interop.functions import call_function
from torchcubed.array_api.interop.shapes import layout_of
from torchcubed.array_api.interop.torch_calls import call_torch
from torchcubed.array_api.operands import any_dtype, held_dtype
from torchcubed.array_api.rules.calls import METHODS_LIKE_FUNCTIONS, rearranging_methods
from torchcubed.array_api.views import Edit
from torchcubed.devices.dtypes import STORAGE_DTYPES, torch_holds
from torchcubed.kernels import record
from torchcubed.kernels.node import Node

_LEFT_TO_NUMPY = "argpartition byteswap choose dump dumps getfield partition put setfield tofile"


def _like_function(name: str) -> Callable[..., Any]:
    function = getattr(np, name)

    def method(self: Array, *args: Any, **kwargs: Any) -> Any:
        if "dim" in kwargs or "keepdim" in kwargs:
            return call_torch(getattr(torch.Tensor, name), (self, *args), kwargs)
        return call_function(function, (self, *args), kwargs)

    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`."
    return method


def _left_to_numpy(name: str) -> Callable[..., Any]:
    def call(x: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, name)(*args, **kwargs)

    return lambda *args, **kwargs: fall_back(f"ndarray.{name}", NOT_IMPLEMENTED, call, args, kwargs)


def _on_flat(access: Callable[..., Any], x: Array, *value: Any) -> Any:
    return fall_back("ndarray.flat", NOT_IMPLEMENTED, access, (x, "flat", *value), {})


def _part(name: str) -> property:
    def get(x: Array) -> Array:
        return getattr(api, name)(x)

    def set_(x: Array, value: Any) -> None:
        if name == "imag" and x.dtype.kind != "c":
            raise TypeError("array does not have imaginary part to set")
        get(x)[...] = value

    return property(get, set_)


class _Reinterpret(NamedTuple):
    """A step to a view of the same bits as another dtype of the same width."""

    dtype: np.dtype[Any]

    def read(self, node: Node) -> Node:
        tensor = record.tensor_of(node).view(STORAGE_DTYPES[self.dtype])
        return record.leaf(tensor, self.dtype, view_of=node)

    def edit(self, tensor: torch.Tensor, change: Edit) -> None:
        change(tensor.view(STORAGE_DTYPES[self.dtype]))

    def on_numpy(self, array: np.ndarray) -> np.ndarray:
        return array.view(self.dtype)


def _is_plain(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and torch_holds(dtype)


@extend_array
class _Methods:
    real, imag = _part("real"), _part("imag")
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.dtype.itemsize)
    flags = property(lambda self: layout_of(self).flags)
    strides = property(lambda self: layout_of(self).strides)
    flat = property(partial(_on_flat, getattr), partial(_on_flat, setattr))

    def astype(
        self: Any,
        dtype: Any,
        order: str = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Any:
        target = any_dtype(dtype)
        if not _is_plain(target) or order not in ("K", "C", "A", None) or casting == "same_value":
            return _left_to_numpy("astype")(self, target, order, casting, subok, copy)
        if not np.can_cast(self.dtype, target, casting):
            raise TypeError(f"Cannot cast from {self.dtype} to {target} by the rule {casting!r}")
        result = api.astype(self, target, copy=copy)
        return wrap(node_of(result)) if self._is_scalar else result

    def conjugate(self: Any) -> Array:
        return api.conj(self) if self.dtype.kind == "c" else self

    conj = conjugate

    def copy(self: Any, order: str = "C") -> Array:
        return self.__copy__() if self._is_scalar else call_function(np.copy, (self, order), {})

    def fill(self: Any, value: Any) -> None:
        if np.ndim(value):
            raise ValueError("setting an array element with a sequence.")
        self[...] = value

    def flatten(self: Any, order: str = "C") -> Array:
        return self.ravel(order).copy()

    def item(self: Any, *position: Any) -> Any:
        if position or self.size != 1:
            return on_host(self).item(*position)
        return self._item()

    def sort(self: Any, axis: int = -1, *args: Any, **options: Any) -> None:
        ordered = call_function(np.sort, (self, operator.index(axis), *args), options)
        overwrite(self, node_of(ordered))

    def tobytes(self: Any, order: Any = "C") -> bytes:
        return all_on_host("tobytes", self).tobytes(order)

    def tolist(self: Any) -> Any:
        return all_on_host("tolist", self).tolist()

    def view(self: Any, *args: Any, **kwargs: Any) -> Any:
        asked = args[0] if args else kwargs.get("dtype", self.dtype)
        is_class = isinstance(asked, type) and issubclass(asked, np.ndarray)
        if not is_class and len(args) < 2 and "type" not in kwargs:
            dtype = any_dtype(asked)
            if dtype == self.dtype:
                return view(self, (), self.shape)
            if _is_plain(dtype) and dtype.itemsize == self.itemsize and dtype.kind != "b":
                steps: Any = (_Reinterpret(held_dtype(dtype)),)
                return view(self, steps, self.shape, held_dtype(dtype))
        return _left_to_numpy("view")(self, *args, **kwargs)

    def __divmod__(self: Any, other: Any) -> Any:
        return np.divmod(self, other)

    def __rdivmod__(self: Any, other: Any) -> Any:
        return np.divmod(other, self)

    def __round__(self: Any, digits: int | None = None) -> Any:
        if self.ndim:
            raise TypeError("only an array with no dimensions has __round__: use numpy.round")
        return round(self._item()) if digits is None else self.round(digits)

    def __hash__(self: Any) -> int:
        """Where NumPy would have given a scalar, it can be a key, as in `for x in unique(a)`."""
        if not self._is_scalar:
            raise TypeError("unhashable type: 'torchcubed.Array'")
        return hash(self._item())


for _name in METHODS_LIKE_FUNCTIONS.split():
    setattr(Array, _name, _like_function(_name))
for _name, _method in rearranging_methods(call_function).items():
    setattr(Array, _name, _method)
for _name in _LEFT_TO_NUMPY.split():
    setattr(Array, _name, _left_to_numpy(_name))

"""The class of every array that has a torchcubed Spec."""

import operator
from collections.abc import Iterator
from html import escape
from types import ModuleType
from typing import Any

import numpy as np
import torch

from torchcubed import array_api, lazy
from torchcubed.array_api.array import API_VERSIONS
from torchcubed.array_api.size import Size
from torchcubed.compat.frames import unasked_converter
from torchcubed.compat.internals import CubedArray, memory_repr
from torchcubed.devices.names import Device
from torchcubed.lazy import placement
from torchcubed.lazy.build import Lazy, chunk_bytes, chunk_shape
from torchcubed.lazy.dask.collection import DaskCollection
from torchcubed.lazy.dask.methods import DaskMethods
from torchcubed.lazy.dispatch.binding import Call, Function
from torchcubed.lazy.dispatch.masked_calls import filled, mask_of, unmasked
from torchcubed.lazy.dispatch.methods import METHODS, all_plain, is_foreign
from torchcubed.lazy.dispatch.numpy_calls import call_function, is_plain
from torchcubed.lazy.dispatch.publishing import result_of
from torchcubed.lazy.dispatch.results import as_numpy, warn_if_large
from torchcubed.lazy.dispatch.tensor_methods import (
    SHARED,
    is_tensors,
    shared_method,
    tensor_attribute,
)
from torchcubed.lazy.dispatch.torch_calls import call_torch
from torchcubed.lazy.dispatch.ufunc_calls import call_ufunc
from torchcubed.lazy.dispatch.view_calls import is_written_back
from torchcubed.lazy.write_through import is_stale, refresh, snapshot, state_of, write

_SVG_SIZE = 120


class LazyArray(DaskCollection, DaskMethods, CubedArray):
    """A Cubed array that behaves like NumPy's, and stays lazy in NumPy's and torch's calls.

    >>> x = cubed.arange(4, chunks=2, spec=spec)
    >>> (np.sqrt(x * x) / 2 + torch.ones(4)).tolist()
    [1.0, 1.5, 2.0, 2.5]
    """

    __hash__ = None  # type: ignore[assignment]
    _is_torchcubed_lazy = True  # for `array_api`, which does not know Cubed

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"api_version={api_version!r} is not one of {API_VERSIONS}")
        return lazy

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        operands = (*args, *kwargs.get("out", ()))
        if any(map(is_foreign, operands)):
            return NotImplemented
        return call_ufunc(ufunc, method, args, kwargs, all_plain(operands))

    def __array_function__(
        self, function: Function, types: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if not all(is_plain(kind) or issubclass(kind, np.ndarray) for kind in types):
            return NotImplemented
        return call_function(function, args, kwargs, all(map(is_plain, types)))

    @classmethod
    def __torch_function__(
        cls, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return call_torch(function, args, kwargs or {})

    def __getitem__(self, key: Any, /) -> Lazy:
        return result_of(Call(lazy.shapes.get_item, (self, key), {}))

    def __setitem__(self, key: Any, value: Any, /) -> None:
        if is_written_back(self, key, value):
            return
        if isinstance(key, str):
            self[key][...] = value
        else:
            write(self, result_of(Call(lazy.shapes.set_item, (self, key, value), {})))

    def __getattr__(self, name: str) -> Any:
        """Find one of torch's methods, or a view's values, which a write to its base removes."""
        if is_stale(self):
            refresh(self)
        if is_tensors(name) and not (name in vars(self) or hasattr(type(self), name)):
            return tensor_attribute(self, name)
        return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return state_of(self)

    def __copy__(self) -> Lazy:
        return snapshot(self)

    def __deepcopy__(self, memo: Any) -> Lazy:
        return self.__copy__()  # nothing in a plan ever changes

    def to_device(self, device: Any, /, *, stream: Any = None) -> Lazy:
        """The same array, with its chunks computed on `device`."""
        return placement.to_device(self, device, stream=stream)

    @property
    def device(self) -> Device:
        return placement.device_of(self)

    @property
    def size(self) -> int:
        return Size.of(self.shape)

    @property
    def chunksize(self) -> tuple[int, ...]:
        return chunk_shape(self) if self.size else super().chunksize

    @property
    def T(self) -> Lazy:
        return lazy.transpose(self)

    @property
    def mT(self) -> Lazy:
        return lazy.matrix_transpose(self)

    @property
    def real(self) -> Lazy:
        return lazy.real(self)

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Lazy:
        return lazy.imag(self)

    @imag.setter
    def imag(self, value: Any) -> None:
        if self.dtype.kind != "c":
            raise TypeError("array does not have imaginary part to set")
        self.imag[...] = value

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Lazy]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return (self[i] for i in range(len(self)))

    # What follows computes the array.

    @property
    def tensor(self) -> torch.Tensor:
        return array_api.asarray(self.compute()).tensor

    @property
    def flat(self) -> Any:
        values = np.asarray(self)
        values.flags.writeable = False  # a write to the computed copy would be lost
        return values.flat

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(
                "a lazy array must be computed to become NumPy's: leave out copy=False"
            )
        if converter := unasked_converter():
            warn_if_large(converter, self)
        return np.asarray(as_numpy(self.compute()), dtype)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        warn_if_large("DLPack, which torch.as_tensor uses,", self)
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
        return self.tensor.__dlpack__(**options, copy=copy)

    def __dlpack_device__(self) -> tuple[Any, int]:
        return torch.empty(0).__dlpack_device__()

    def __contains__(self, value: Any) -> bool:
        return bool(lazy.any(self == value))

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"The truth value of an array with {self.size} elements is ambiguous. "
                "Use any() or all()"
            )
        return bool(self._scalar())

    def __int__(self) -> int:
        return int(self._scalar())

    def __float__(self) -> float:
        return float(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self._scalar())

    def __round__(self, digits: int | None = None) -> Any:
        if self.ndim:
            return lazy.round(self, digits or 0)
        value: Any = np.asarray(self)[()]
        return round(value, digits)

    def __format__(self, spec: str) -> str:
        if spec and self.ndim:
            raise TypeError("only an array with no dimensions takes a format such as " + repr(spec))
        return format(np.asarray(self)[()], spec) if spec else str(self)

    def _scalar(self) -> Any:
        if self.size != 1:
            raise TypeError("only arrays with one element can be converted to Python scalars")
        return np.asarray(self).item()

    # What follows computes nothing.

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, device={self.device}>"

    def _repr_html_(self) -> str:
        """A table for notebooks. Cubed's needs optional packages, and does not show the device."""
        rows = {
            "Bytes": (memory_repr(self.nbytes), memory_repr(chunk_bytes(self))),
            "Shape": (self.shape, self.chunksize),
            "Chunks": (self.npartitions, ""),
            "Type": (self.dtype, f"torchcubed.Array on {self.device}"),
        }
        table = "<tr><th></th><th>Array</th><th>Chunk</th></tr>" + "".join(
            f"<tr><th>{name}</th><td>{escape(str(whole))}</td><td>{escape(str(chunk))}</td></tr>"
            for name, (whole, chunk) in rows.items()
        )
        grid = self.to_svg(size=_SVG_SIZE) if self.ndim and self.size else ""
        return f"<table><tr><td><table>{table}</table></td><td>{grid}</td></tr></table>"


for _name, _method in METHODS.items():
    setattr(LazyArray, _name, _method)
for _name in SHARED:
    setattr(LazyArray, _name, shared_method(_name, getattr(LazyArray, _name)))


class MaskedLazyArray(LazyArray):
    """A lazy array of a masked source. What is masked is NaN, which reductions leave out."""

    skips_missing = True

    @property
    def mask(self) -> Lazy:
        return mask_of(self)

    def filled(self, fill_value: Any) -> Lazy:
        """A plain lazy array, with `fill_value` in place of what is masked."""
        return filled(self, fill_value)

    def count(self, axis: Any = None, keepdims: bool = False) -> Lazy:
        """How many values are not masked."""
        return lazy.sum(~self.mask, axis=axis, keepdims=keepdims)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return unmasked(self).__array__(dtype, copy)

    def _read_stored(self) -> Any:
        values = np.asarray(super()._read_stored())
        mask = np.asarray(self._mask) if hasattr(self, "_mask") else np.not_equal(values, values)
        return np.ma.masked_array(values, mask)

"""The operators of a lazy array, and the methods that it shares with `numpy.ndarray`."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from torchcubed import lazy
from torchcubed.array_api.rules.calls import METHODS_LIKE_FUNCTIONS, rearranging_methods
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.dispatch.binding import bound, lazy_function
from torchcubed.lazy.dispatch.masked_calls import with_nan
from torchcubed.lazy.dispatch.numpy_calls import call_function, is_plain
from torchcubed.lazy.dispatch.publishing import published
from torchcubed.lazy.dispatch.results import call_on_values
from torchcubed.lazy.dispatch.ufunc_calls import call_ufunc
from torchcubed.lazy.elements.applying import elementwise
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.write_through import view_of, write

Method = Callable[..., Any]

_UNARY = {"abs": np.absolute, "invert": np.invert, "neg": np.negative, "pos": np.positive}
_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "matmul": np.matmul},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
}
_LIKE_FUNCTIONS = (*METHODS_LIKE_FUNCTIONS.split(), "argpartition", "choose", "put")
# The methods that need the values in memory.
_ON_VALUES = "dump dumps getfield tobytes tofile"


def is_foreign(value: Any) -> bool:
    """Whether `value` is an array of a library such as xarray, which handles operators itself."""
    kind = type(value)
    is_known = is_plain(kind) or issubclass(kind, np.ndarray | int)
    return hasattr(kind, "__array_ufunc__") and not is_known


def all_plain(values: Any) -> bool:
    return all(is_plain(type(x)) for x in values if isinstance(x, np.ndarray))


def _unary(ufunc: np.ufunc) -> Method:
    return lambda self, /: call_ufunc(ufunc, "__call__", (self,), {})


def _binary(ufunc: np.ufunc, reflected: bool = False) -> Method:
    def method(self: Lazy, other: Any, /) -> Any:
        if is_foreign(other):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        return call_ufunc(ufunc, "__call__", operands, {}, all_plain(operands))

    return method


def _augmented(ufunc: np.ufunc) -> Method:
    """`x += y` writes to `x`. Where NumPy would refuse, the result is a new array, as in Cubed."""
    forward = _binary(ufunc)

    def method(self: Lazy, other: Any, /) -> Any:
        result = forward(self, with_nan(other, spec=self.spec))
        if result is NotImplemented:
            return result
        keeps_dtype = np.can_cast(result.dtype, self.dtype, "same_kind")
        if keeps_dtype:
            result = result.astype(self.dtype, copy=False)
        fits, view = keeps_dtype and result.shape == self.shape, view_of(self)
        if not fits and view is not None and view.put is not None:
            raise (ValueError if keeps_dtype else TypeError)(
                f"cannot write {result.dtype} of shape {result.shape} to a view with {self.dtype} "
                f"of shape {self.shape}: for a new array, write x = x + y and not x += y"
            )
        # An array with no dimensions stands for one of NumPy's scalars, which never change.
        if not fits or (not self.ndim and view is None):
            return result
        write(self, lazy.asarray(result, spec=self.spec))
        return self

    return method


def _equality(ufunc: np.ufunc) -> Method:
    compare = _binary(ufunc)

    def method(self: Lazy, other: Any, /) -> Any:
        is_unlike = isinstance(other, str | bytes | None) and self.dtype.kind in "biufc"
        if is_unlike:
            return lazy.full_like(self, ufunc is np.not_equal, dtype=bool)
        return compare(self, other)

    return method


def _like_function(name: str) -> Method:
    function = getattr(np, name)

    def method(self: Lazy, /, *args: Any, **kwargs: Any) -> Any:
        if bound(function, (self, *args), kwargs) is None:
            # NumPy lacks one of the arguments, such as Cubed's `split_every`.
            return (lazy_function(name) or function)(self, *args, **kwargs)
        return call_function(function, (self, *args), kwargs)

    method.__doc__ = f"As `numpy.ndarray.{name}`."
    return method


def _on_values(name: str) -> Method:
    def method(self: Lazy, /, *args: Any, **kwargs: Any) -> Any:
        return call_on_values(f"ndarray.{name}", getattr(np.ndarray, name), (self, *args), kwargs)

    method.__doc__ = f"Computes the array, and calls `numpy.ndarray.{name}`."
    return method


def _in_place(name: str) -> Method:
    def method(self: Lazy, /, *args: Any, **kwargs: Any) -> None:
        result = call_function(getattr(np, name), (self, *args), kwargs)
        write(self, lazy.asarray(result, spec=self.spec))

    method.__doc__ = f"As `numpy.ndarray.{name}`."
    return method


def _astype(self: Lazy, dtype: Any, *args: Any, **kwargs: Any) -> Lazy:
    return lazy.astype(self, dtype, *args, **kwargs)


def _conjugate(self: Lazy) -> Lazy:
    return lazy.conj(self) if self.dtype.kind == "c" else copy.copy(self)


def _copy(self: Lazy, order: str = "C") -> Lazy:
    return copy.copy(self)


def _fill(self: Lazy, value: Any) -> None:
    if np.ndim(value):
        raise ValueError("setting an array element with a sequence.")
    write(self, lazy.full_like(self, value))


def _flatten(self: Lazy, order: str = "C") -> Lazy:
    return copy.copy(lazy.ravel(self, order))


def _item(self: Lazy, *position: Any) -> Any:
    position = position[0] if position and isinstance(position[0], tuple) else position
    if len(position) == 1:
        position = np.unravel_index(range(self.size)[operator.index(position[0])], self.shape)
    chosen = self[tuple(map(int, position))] if position else self
    if chosen.size != 1:
        raise ValueError("can only convert an array of size 1 to a Python scalar")
    return np.asarray(chosen).item()


def _tolist(self: Lazy) -> Any:
    return np.asarray(self).tolist()


def _view(self: Lazy, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    is_class = isinstance(dtype, type) and issubclass(dtype, np.ndarray)
    if not (is_class or args or kwargs):
        wanted = self.dtype if dtype is None else lazy.result_type(dtype)
        if wanted == self.dtype:
            return self[...]
        if wanted.itemsize == self.dtype.itemsize and np.dtype(wanted).isnative:
            return published(reinterpreted)(self, wanted)
    given = args if dtype is None else (dtype, *args)
    values = call_on_values("ndarray.view", np.ndarray.view, (self, *given), kwargs)
    values.flags.writeable = False  # a write to the computed copy would be lost
    return values


def reinterpreted(x: Lazy, dtype: Any) -> Lazy:
    return elementwise("view", _viewed, x, dtype=dtype)


def _viewed(chunk: ChunkArray, dtype: np.dtype[Any]) -> Any:
    return chunk.view(dtype)


METHODS: dict[str, Method] = {
    **{f"__{name}__": _unary(ufunc) for name, ufunc in _UNARY.items()},
    **{f"__{name}__": _binary(ufunc) for name, ufunc in (_COMPARISONS | _ARITHMETIC).items()},
    **{f"__r{name}__": _binary(ufunc, reflected=True) for name, ufunc in _ARITHMETIC.items()},
    **{f"__i{name}__": _augmented(ufunc) for name, ufunc in _ARITHMETIC.items()},
    **{name: _like_function(name) for name in _LIKE_FUNCTIONS},
    **{name: _on_values(name) for name in _ON_VALUES.split()},
    **{name: _in_place(name) for name in ("partition", "sort")},
    **rearranging_methods(call_function),
    "__divmod__": _binary(np.divmod),
    "__rdivmod__": _binary(np.divmod, reflected=True),
    "__eq__": _equality(np.equal),
    "__ne__": _equality(np.not_equal),
    "astype": _astype,
    "conj": _conjugate,
    "conjugate": _conjugate,
    "copy": _copy,
    "fill": _fill,
    "flatten": _flatten,
    "item": _item,
    "tolist": _tolist,
    "view": _view,
}

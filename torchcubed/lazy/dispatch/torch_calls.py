"""torch's functions on lazy arrays, with torch's meanings and dtypes.

An operator is the exception: with a tensor on either side it promotes as NumPy's does.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from torchcubed import array_api, lazy
from torchcubed.array_api.array import Array
from torchcubed.array_api.operands import any_dtype
from torchcubed.compat.internals import CoreArray
from torchcubed.devices.dtypes import TORCH_DTYPES, native
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.dispatch.binding import Function, bound
from torchcubed.lazy.dispatch.results import computed, warn_if_large
from torchcubed.lazy.elements.applying import mapped
from torchcubed.lazy.operands import as_lazy, spec_of

_ARRAYS = (CoreArray, Array, torch.Tensor, np.ndarray)
# `Tensor`'s operators, by the names under which they reach `__torch_function__`.
_OPERATORS = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "truediv": "divide"},
    **{"floordiv": "floor_divide", "remainder": "remainder", "mod": "remainder", "pow": "pow"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"},
    **{"ge": "greater_equal", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lshift": "left_shift", "rshift": "right_shift", "matmul": "matmul"},
}
# Elementwise, although some versions of torch do not tag them so.
_UNTAGGED = """
    absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh celu clip divide elu fix
    floor_divide gelu greater greater_equal hardshrink hardsigmoid hardswish hardtanh heaviside
    isclose isfinite isreal leaky_relu less less_equal log_sigmoid mish multiply negative not_equal
    real imag relu6 selu silu softplus softshrink softsign special_erf special_erfc special_erfinv
    special_expit special_expm1 special_gammaln special_digamma special_log1p special_logit
    special_ndtr special_sinc special_xlogy subtract tanhshrink
"""
# Tagged as elementwise, but random or with one result for a whole tensor.
_MISTAGGED = ("equal", "rrelu", "max", "min")


def call_torch(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    is_method = getattr(torch.Tensor, name, None) is function
    module = getattr(function, "__module__", None) or ""
    if (is_method or module.partition(".")[0] == "torch") and kwargs.get("out") is None:
        # A model's `ReLU(inplace=True)` only means to save memory: its caller uses the result.
        kwargs = {key: each for key, each in kwargs.items() if key not in ("inplace", "out")}
        operator = name.removeprefix("__").removesuffix("__")
        if is_method and operator in _OPERATORS and len(args) == 2 and not kwargs:
            return getattr(lazy, _OPERATORS[operator])(*args)
        if _is_pointwise(name) and (name != "where" or len(args) + len(kwargs) == 3):
            return _pointwise(name, function, args, kwargs)
        if name in ("max", "min") and len(args) == 2 and isinstance(args[1], _ARRAYS):
            return _pointwise(name, function, args, kwargs)
        if call := bound(_FUNCTIONS.get(name), args, _in_torchs_words(kwargs)):
            return call()
    in_place = name.endswith("_") and not name.endswith("__")
    if isinstance(args[0] if in_place and args else kwargs.get("out"), CoreArray):
        raise TypeError(f"torch's {name} cannot write to a lazy array: use its result instead")
    warn_if_large(f"torch's {name}", (args, kwargs))
    args, kwargs = computed((args, kwargs))
    return function(*args, **kwargs)


def _in_torchs_words(kwargs: dict[str, Any]) -> dict[str, Any]:
    words = {"axis": "dim", "keepdims": "keepdim"}
    return {words.get(name, name): value for name, value in kwargs.items()}


@cache
def _is_pointwise(name: str) -> bool:
    if name in _UNTAGGED.split():
        return True
    if not name or name.endswith("_") or name in _MISTAGGED or not hasattr(torch.ops.aten, name):
        return False
    packet = getattr(torch.ops.aten, name)
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


def _pointwise(name: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Lazy:
    given = dict(enumerate(args)) | kwargs
    spec = spec_of(*given.values())
    arrays = {key: as_lazy(x, spec) for key, x in given.items() if isinstance(x, _ARRAYS)}
    others = tuple((key, x) for key, x in given.items() if key not in arrays)
    apply = partial(_with_arguments, function, tuple(arrays), others)
    example = apply(*map(_example, arrays.values()))
    several = isinstance(example, tuple)
    dtype = [any_dtype(each.dtype) for each in example] if several else any_dtype(example.dtype)
    result = mapped(name, apply, list(arrays.values()), dtype, temporaries=1)
    return type(example)(result) if several else result


def _with_arguments(function: Function, keys: tuple[Any, ...], others: Any, *chunks: Any) -> Any:
    chunks = tuple(array_api.asarray(x) if isinstance(x, np.ndarray) else x for x in chunks)
    given = dict(others) | dict(zip(keys, chunks, strict=True))
    positional = [given.pop(index) for index in range(len(given)) if index in given]
    if isinstance(chunks[0], torch.Tensor):
        return function(*positional, **given)
    # Directly, because a method of Tensor refuses anything else as its first argument.
    return Array.__torch_function__(function, (Array,), positional, given)  # type: ignore[attr-defined]


def _example(x: Lazy) -> torch.Tensor:
    """A tiny tensor, from which torch gives its dtypes and its errors."""
    if native(x.dtype) not in TORCH_DTYPES:
        raise TypeError(f"torch has no {x.dtype} dtype: use NumPy's function")
    return torch.ones([1] * x.ndim, dtype=TORCH_DTYPES[native(x.dtype)])


def _axes(dim: Any) -> Any:
    return (tuple(dim) or None) if isinstance(dim, list | tuple) else dim


def _totalled(x: Lazy, dtype: Any) -> Any:
    """The dtype of torch's sums and products: int64 for every integer."""
    return any_dtype(dtype) if dtype else np.int64 if x.dtype.kind in "biu" else x.dtype


def _total(name: str) -> Function:
    def total(input: Lazy, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Lazy:
        wanted = (dtype and any_dtype(dtype)) if "mean" in name else _totalled(input, dtype)
        return getattr(lazy, name)(input, axis=_axes(dim), keepdims=keepdim, dtype=wanted)

    return total


def _reduction(name: str) -> Function:
    def reduction(input: Lazy, dim: Any = None, keepdim: bool = False) -> Lazy:
        return getattr(lazy, name)(input, axis=_axes(dim), keepdims=keepdim)

    return reduction


def _moment(name: str) -> Function:
    def moment(
        input: Lazy,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Lazy:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        correction = int(unbiased) if correction is None else correction
        return getattr(lazy, name)(input, axis=_axes(dim), keepdims=keepdim, correction=correction)

    return moment


def _extreme(name: str) -> Function:
    def extreme(input: Lazy, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return getattr(lazy, name)(input)
        both = [_reduction(each)(input, dim, keepdim) for each in (name, f"arg{name}")]
        return getattr(torch.return_types, name)(both)

    return extreme


def _scan(name: str) -> Function:
    def scan(input: Lazy, dim: int, *, dtype: Any = None) -> Lazy:
        return getattr(lazy, name)(input, axis=dim, dtype=_totalled(input, dtype))

    return scan


def _logsumexp(input: Lazy, dim: Any, keepdim: bool = False) -> Lazy:
    largest = lazy.max(input, axis=_axes(dim), keepdims=True)
    shift = lazy.where(lazy.isfinite(largest), largest, 0)
    result = lazy.log(lazy.sum(lazy.exp(input - shift), axis=_axes(dim), keepdims=True)) + shift
    return result if keepdim else lazy.squeeze(result, axis=_axes(dim))


def _softmax(logarithm: bool) -> Function:
    def softmax(input: Lazy, dim: int, dtype: Any = None, *, _stacklevel: int = 0) -> Lazy:
        x = input if dtype is None else lazy.astype(input, dtype)
        shifted = x - lazy.max(x, axis=dim, keepdims=True)
        total = lazy.sum(lazy.exp(shifted), axis=dim, keepdims=True)
        return shifted - lazy.log(total) if logarithm else lazy.exp(shifted) / total

    return softmax


def _flatten(input: Lazy, start_dim: int = 0, end_dim: int = -1) -> Lazy:
    shape = input.shape or (1,)
    first, last = range(len(shape))[start_dim], range(len(shape))[end_dim] + 1
    return lazy.reshape(input, (*shape[:first], math.prod(shape[first:last]), *shape[last:]))


def _squeeze(input: Lazy, dim: Any = None) -> Lazy:
    axes = range(input.ndim) if dim is None else np.atleast_1d(dim).tolist()
    return lazy.squeeze(input, axis=tuple(axis for axis in axes if input.shape[axis] == 1))


def _einsum(equation: str, *operands: Any) -> Lazy:
    is_listed = len(operands) == 1 and isinstance(operands[0], list | tuple)
    return lazy.einsum(equation, *(operands[0] if is_listed else operands))


def _like(name: str) -> Callable[..., Lazy]:
    return lambda input, *fill, dtype=None: getattr(lazy, name)(input, *fill, dtype=dtype)


_FUNCTIONS: dict[str, Function] = {
    **{name: _total(name) for name in ("sum", "nansum", "prod", "mean", "nanmean")},
    **{name: _reduction(name) for name in ("all", "any", "argmax", "argmin", "count_nonzero")},
    **{f"a{name}": _reduction(name) for name in ("max", "min")},
    **{name: _extreme(name) for name in ("max", "min")},
    **{name: _moment(name) for name in ("std", "var")},
    **{name: _scan(name) for name in ("cumsum", "cumprod")},
    **{name: _like(name) for name in ("empty_like", "full_like", "ones_like", "zeros_like")},
    **dict.fromkeys(("cat", "concat"), lambda tensors, dim=0: lazy.concat(tensors, axis=dim)),
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), lambda a, b: lazy.matmul(a, b)),
    "einsum": _einsum,
    "flatten": _flatten,
    "flip": lambda input, dims: lazy.flip(input, axis=tuple(dims)).copy(),
    "log_softmax": _softmax(logarithm=True),
    "logsumexp": _logsumexp,
    "movedim": lambda input, source, destination: lazy.moveaxis(input, source, destination),
    "numel": lambda input: input.size,
    "permute": lambda input, dims: lazy.permute_dims(input, tuple(dims)),
    "reshape": lambda input, shape: lazy.reshape(input, tuple(shape)),
    "roll": lambda input, shifts, dims=None: lazy.roll(input, shifts, axis=_axes(dims)),
    "softmax": _softmax(logarithm=False),
    "squeeze": _squeeze,
    "stack": lambda tensors, dim=0: lazy.stack(tensors, axis=dim),
    "transpose": lambda input, dim0, dim1: np.swapaxes(input, dim0, dim1),
    "tril": lambda input, diagonal=0: lazy.tril(input, diagonal),
    "triu": lambda input, diagonal=0: lazy.triu(input, diagonal),
    "unsqueeze": lambda input, dim: lazy.expand_dims(input, axis=dim),
}

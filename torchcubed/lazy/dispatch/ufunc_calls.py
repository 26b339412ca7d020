"""Ufuncs and their methods on lazy arrays."""

from functools import partial
from typing import Any

import numpy as np

from torchcubed import lazy
from torchcubed.array_api.operands import any_dtype, axes_of
from torchcubed.lazy.blockwise import reduce
from torchcubed.lazy.build import Lazy, chunk_bytes
from torchcubed.lazy.dispatch.binding import Call, bound, lazy_function
from torchcubed.lazy.dispatch.publishing import result_of
from torchcubed.lazy.dispatch.results import call_on_values, delivered
from torchcubed.lazy.elements.applying import apply_ufunc, is_numpys
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.plan.reduction import Reduction

_REDUCTIONS = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_and: "all",
    np.logical_or: "any",
}
# NumPy lets these reduce several axes at once, because the order does not matter to them.
_REORDERABLE: set[np.ufunc] = {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.logical_xor}
_REORDERABLE |= {np.fmax, np.fmin, np.gcd, np.hypot, np.logaddexp, np.logaddexp2}


def call_ufunc(
    ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any], plain: bool = True
) -> Any:
    """`plain` is false if NumPy must see the other arguments for itself, as for masked arrays."""
    options = dict(kwargs)
    outs = options.pop("out", (None,) * ufunc.nout)
    is_pointwise = method in ("__call__", "outer") and ufunc.signature is None
    where = options.pop("where", True) if is_pointwise else True
    call = _lazy_call(ufunc, method, args, options) if plain else None
    if call is None:
        name = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
        written = args[0] if method == "at" else ()
        return call_on_values(name, getattr(ufunc, method), args, kwargs, written)
    result = result_of(call)
    casting = options.get("casting", "same_kind" if is_pointwise else "unsafe")
    if ufunc.nout == 1:
        return delivered(result, outs[0], where, casting)
    return tuple(delivered(*pair, where, casting) for pair in zip(result, outs, strict=True))


def _lazy_call(ufunc: np.ufunc, method: str, args: Any, options: dict[str, Any]) -> Call | None:
    if ufunc.signature is not None:
        if method == "__call__" and not is_numpys(ufunc):  # such as one of numba's
            is_served = (
                options.keys() <= {"axes", "axis", "keepdims"} and "?" not in ufunc.signature
            )
            return bound(
                lazy.apply_gufunc if is_served else None, (ufunc, ufunc.signature, *args), options
            )
        is_served = method == "__call__"
        return bound(lazy_function(ufunc.__name__) if is_served else None, args, options)
    if all(set(types) <= set("O->") for types in ufunc.types):  # a store holds no Python objects
        return None
    if method in ("__call__", "outer"):
        options = {name: each for name, each in options.items() if name not in ("order", "subok")}
        return Call(apply_ufunc if method == "__call__" else _outer, (ufunc, *args), options)
    options = {"axis": 0} | {k: v for k, v in options.items() if k != "dtype" or v is not None}
    if method == "reduce" and ufunc in _REORDERABLE and args[0].size and args[0].ndim:
        return bound(_reduce, (ufunc, *args), options)
    if method == "reduce" and ufunc in _REDUCTIONS:
        return bound(lazy_function(_REDUCTIONS[ufunc]), args, options)
    is_scan = method == "accumulate" and is_numpys(ufunc)
    return bound(lazy_function("accumulate") if is_scan else None, (ufunc, *args), options)


def _outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Lazy:
    a = a if hasattr(a, "ndim") else np.asarray(a)
    b = b if hasattr(b, "ndim") else np.asarray(b)
    return apply_ufunc(ufunc, a[(..., *[None] * b.ndim)], b, **options)


def _reduce(
    ufunc: np.ufunc, x: Lazy, axis: Any = 0, dtype: Any = None, keepdims: bool = False
) -> Lazy:
    asked = None if dtype is None else any_dtype(dtype)
    dtype = ufunc.reduce(np.zeros((2, 1), x.dtype), dtype=asked).dtype
    axes, names = axes_of(axis, x.ndim), range(x.ndim)
    x = lazy.astype(x, dtype)
    result = reduce(
        f"{ufunc.__name__}.reduce",
        Reduction(partial(_reduced_chunk, ufunc, axes), ufunc, ignores_chunking=True),
        [name for name in names if name not in axes],
        (x, names),
        state_dtype=dtype,
        extra_bytes=2 * chunk_bytes(x),
    )
    return result[tuple(None if n in axes else slice(None) for n in names)] if keepdims else result


def _reduced_chunk(ufunc: np.ufunc, axes: tuple[int, ...], chunk: ChunkArray) -> Any:
    return ufunc.reduce(chunk, axis=axes)

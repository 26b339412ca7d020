"""NumPy's functions that make, view, join and select from arrays."""

# mypy: disable-error-code="has-type"
# The table's lambdas look the namespace up when they are called, which mypy cannot follow.

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

import torchcubed.array_api as api
from torchcubed.array_api.array import Array, node_of, view, wrap
from torchcubed.array_api.interop.fallback import on_host
from torchcubed.array_api.operands import NeedsNumpy, as_array, held_dtype
from torchcubed.array_api.views import Windows, numpy_through

Function = Callable[..., Any]


def layout_of(x: Array) -> np.ndarray:
    """An untouched NumPy array with the strides and flags of `x`."""
    return numpy_through(x._steps, np.empty(x._memory.shape, x._memory.dtype))


def _reshape(a: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Array:
    a, shape = as_array(a), on_host(shape)
    if order == "A":
        order = "F" if layout_of(a).flags.fnc else "C"
    if order == "F":
        return api.reshape(a.T, tuple(np.atleast_1d(shape)[::-1]), copy=copy).T
    if order != "C":
        raise NeedsNumpy(f"order={order!r} depends on NumPy's layout")
    return api.reshape(a, shape, copy=copy)


def _ravel(a: Any, order: str = "C") -> Array:
    a = as_array(a)
    if order == "F":
        return _ravel(a.T)
    if not a._steps or (layout := layout_of(a)).flags.c_contiguous:
        return _reshape(a, -1, "C" if order == "K" else order)
    if order == "A":
        return _ravel(a.T if layout.flags.f_contiguous else a)
    if order == "K" and all(
        n == 1 or step for n, step in zip(a.shape, layout.strides, strict=True)
    ):
        return _ravel(api.permute_dims(a, np.argsort(-np.abs(layout.strides)).tolist()))
    return _reshape(a, -1, order, copy=True)


def _transpose(a: Any, axes: Sequence[int] | None = None) -> Array:
    return as_array(a).T if axes is None else api.permute_dims(a, axes)


def _swapaxes(a: Any, axis1: int, axis2: int) -> Array:
    axes = list(range(np.ndim(a)))
    first, second = (normalize_axis_index(axis, len(axes)) for axis in (axis1, axis2))
    axes[first], axes[second] = second, first
    return api.permute_dims(a, axes)


def _rot90(m: Any, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    m = as_array(m)
    first, second = normalize_axis_tuple(axes, m.ndim)
    for _ in range(k % 4):
        m = _swapaxes(api.flip(m, axis=second), first, second)
    return view(m, (), m.shape)


def _at_least(function: Function, *arrays: Any) -> Any:
    shapes = (function(np.broadcast_to(0, np.shape(x))).shape for x in arrays)
    results = tuple(map(api.reshape, map(as_array, arrays), shapes))
    return results[0] if len(results) == 1 else results


def _concatenate(arrays: Any, /, axis: int | None = 0, *, dtype: Any = None) -> Array:
    parts = [as_array(x) for x in arrays]
    if dtype is not None:
        parts = [x.astype(held_dtype(dtype), casting="same_kind") for x in parts]
    return api.concat(parts, axis=axis)


def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Array:
    return _concatenate([api.stack(list(arrays), axis=axis)], dtype=dtype)


def _joining(at_least: Function, axis: int) -> Function:
    def function(tup: Any, *, dtype: Any = None) -> Array:
        parts = [_at_least(at_least, x) for x in tup]
        return _concatenate(parts, min(axis, parts[0].ndim - 1), dtype=dtype)

    return function


def _column_stack(tup: Any) -> Array:
    return _concatenate([x if np.ndim(x) > 1 else api.reshape(x, (-1, 1)) for x in tup], 1)


def _pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Array:
    result, widths = as_array(array), np.asarray(on_host(pad_width))
    if widths.dtype.kind != "i" or (widths < 0).any():
        raise NeedsNumpy("the widths are not natural numbers")
    pairs = (result.ndim, 2)
    fills = on_host(options.pop("constant_values", 0)) if mode == "constant" else 0
    if options or mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise NeedsNumpy("torchcubed lacks this mode of padding")
    fills = np.broadcast_to(fills, pairs).tolist()
    for axis, pair in enumerate(np.broadcast_to(widths, pairs).tolist()):
        if not any(pair):
            continue
        if mode == "constant":
            before, after = (
                api.full_like(
                    result, fill, shape=(*result.shape[:axis], n, *result.shape[axis + 1 :])
                )
                for n, fill in zip(pair, fills[axis], strict=True)
            )
        else:
            sources = np.pad(np.arange(result.shape[axis]), pair, mode)
            before = api.take(result, sources[: pair[0]], axis=axis)
            after = api.take(result, sources[len(sources) - pair[1] :], axis=axis)
        result = api.concat([before, result, after], axis=axis)
    return wrap(node_of(result), scalar=False)


def _windows(x: Any, window_shape: Any, axis: Any = None) -> Array:
    x, lengths = as_array(x), np.atleast_1d(window_shape).tolist()
    # NumPy checks the arguments.
    layout = np.lib.stride_tricks.sliding_window_view(
        np.broadcast_to(0, x.shape), window_shape, axis
    )
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)

    steps = tuple(map(Windows, axes, lengths))
    return view(x, steps, layout.shape)


def _where(condition: Any, /, *choices: Any) -> Any:
    return api.where(condition, *choices) if choices else api.nonzero(condition)


def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Array:
    if not condlist or any(as_array(each).dtype != bool for each in condlist):
        raise NeedsNumpy("the conditions are not boolean")
    choices = [x if type(x) in (int, float, complex) else as_array(x) for x in choicelist]
    fill = default if type(default) in (int, float, complex) else as_array(default)
    result = api.asarray(fill, dtype=api.result_type(*choices, fill))
    for condition, choice in zip(condlist[::-1], choices[::-1], strict=True):
        result = api.where(condition, choice, result)
    return result


def _argwhere(a: Any) -> Array:
    return api.stack(api.nonzero(_at_least(np.atleast_1d, a)), axis=1)[:, : np.ndim(a)]


def _like(name: str) -> Function:
    return lambda a, dtype=None, *, shape=None: getattr(api, name)(a, dtype=dtype, shape=shape)


def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Array:
    # NumPy casts the value as it would an array, so NaN is no error for an integer dtype.
    fill = fill_value if type(fill_value) is int else as_array(fill_value)
    return api.full_like(a, fill, dtype=dtype, shape=shape)


def _copy(a: Any, order: str = "K") -> Array:
    return wrap(node_of(a.T), scalar=False).T if order == "F" else wrap(node_of(a), scalar=False)


def _with_dtypes(function: Function) -> Function:
    return lambda *args, **options: function(
        *(x.dtype if type(x) is Array else x for x in args), **options
    )


FUNCTIONS: dict[Function, Function] = {
    np.append: lambda arr, values, axis=None: _concatenate([arr, values], axis),
    np.argwhere: _argwhere,
    np.astype: lambda x, dtype, /, *, copy=True: api.astype(x, dtype, copy=copy),
    np.atleast_1d: partial(_at_least, np.atleast_1d),
    np.atleast_2d: partial(_at_least, np.atleast_2d),
    np.atleast_3d: partial(_at_least, np.atleast_3d),
    np.broadcast_arrays: lambda *args: api.broadcast_arrays(*args),
    np.broadcast_to: lambda array, shape: api.broadcast_to(array, shape),
    np.can_cast: _with_dtypes(np.can_cast),
    np.column_stack: _column_stack,
    np.compress: lambda condition, a, axis=None: api.take(a, *api.nonzero(condition), axis=axis),
    np.concatenate: _concatenate,
    np.copy: _copy,
    np.dstack: _joining(np.atleast_3d, 2),
    np.empty_like: _like("empty_like"),
    np.expand_dims: lambda a, axis: api.expand_dims(a, axis),
    np.flatnonzero: lambda a: api.nonzero(api.reshape(a, (-1,)))[0],
    np.flip: lambda m, axis=None: api.flip(m, axis=axis),
    np.fliplr: lambda m: api.flip(m, axis=1),
    np.flipud: lambda m: api.flip(m, axis=0),
    np.full_like: _full_like,
    np.hstack: _joining(np.atleast_1d, 1),
    np.lib.stride_tricks.sliding_window_view: _windows,
    np.matrix_transpose: lambda x, /: api.matrix_transpose(x),
    np.meshgrid: lambda *xi, indexing="xy": api.meshgrid(*xi, indexing=indexing),
    np.moveaxis: lambda a, source, destination: api.moveaxis(a, source, destination),
    np.nonzero: lambda a: api.nonzero(a),
    np.ones_like: _like("ones_like"),
    np.pad: _pad,
    np.ravel: _ravel,
    np.repeat: lambda a, repeats, axis=None: api.repeat(a, repeats, axis=axis),
    np.reshape: _reshape,
    np.result_type: _with_dtypes(np.result_type),
    np.roll: lambda a, shift, axis=None: api.roll(a, shift, axis=axis),
    np.rot90: _rot90,
    np.select: _select,
    np.squeeze: lambda a, axis=None: api.squeeze(a, axis),
    np.stack: _stack,
    np.swapaxes: _swapaxes,
    np.take: lambda a, indices, axis=None: api.take(a, indices, axis=axis),
    np.take_along_axis: lambda arr, indices, axis=-1: api.take_along_axis(arr, indices, axis=axis),
    np.tile: lambda A, reps: api.tile(A, reps),
    np.transpose: _transpose,
    np.tril: lambda m, k=0: api.tril(m, k=k),
    np.triu: lambda m, k=0: api.triu(m, k=k),
    np.unstack: lambda x, /, *, axis=0: api.unstack(x, axis=axis),
    np.vstack: _joining(np.atleast_2d, 0),
    np.where: _where,
    np.zeros_like: _like("zeros_like"),
    # Creation functions reach an Array through `like=`.
    np.arange: lambda *bounds, dtype=None: api.arange(*on_host(bounds), dtype=dtype),
    np.array: lambda object, dtype=None, *, copy=True: api.asarray(object, dtype=dtype, copy=copy),
    np.asarray: lambda a, dtype=None, *, copy=None: api.asarray(a, dtype=dtype, copy=copy),
    np.empty: lambda shape, dtype=None: api.empty(shape, dtype=dtype),
    np.full: lambda shape, fill_value, dtype=None: api.full(shape, fill_value, dtype=dtype),
    np.ones: lambda shape, dtype=None: api.ones(shape, dtype=dtype),
    np.zeros: lambda shape, dtype=None: api.zeros(shape, dtype=dtype),
}

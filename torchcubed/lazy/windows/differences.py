"""Finite differences."""

import operator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from torchcubed import lazy
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.operands import as_lazy, on_host, spec_of
from torchcubed.lazy.windows.boundaries import along, part
from torchcubed.lazy.windows.halos import Reach, filled_with, windowed


def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Lazy:
    """The `n`-th differences of neighbours along an axis.

    >>> torchcubed.lazy.diff(cubed.asarray([1, 4, 9], chunks=2, spec=spec)).compute().tolist()
    [3, 5]
    """
    spec, n = spec_of(a, prepend, append), operator.index(n)
    x = as_lazy(a, spec)
    if n == 0:
        return x
    np.diff(np.zeros((1,) * x.ndim, x.dtype), min(n, 1), axis)  # NumPy checks the arguments
    axis = normalize_axis_index(axis, x.ndim)
    if prepend is not None or append is not None:
        row = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        parts = [as_lazy(each, spec) for each in (prepend, x, append) if each is not None]
        x = lazy.concat([p if p.ndim else lazy.broadcast_to(p, row) for p in parts], axis=axis)
    dtype = np.diff(np.zeros(2, x.dtype)).dtype
    n = max(min(n, x.shape[axis]), 1)
    reach = Reach(max(x.shape[axis] - n, 0), 0, n, filled_with(0, 0, x.dtype))
    work_bytes = 2 * dtype.itemsize * (n > 1)
    return windowed(
        "diff", partial(_diff, n, axis), x, {axis: reach}, dtype=dtype, work_bytes=work_bytes
    )


def _diff(n: int, axis: int, block: Any) -> Any:
    for _ in range(n):
        later, earlier = part(block, axis, 1, None), part(block, axis, 0, -1)
        block = later != earlier if block.dtype == bool else later - earlier
    return block


def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Lazy:
    """The differences of neighbours in the flattened array.

    >>> x = cubed.asarray([1, 4, 9], chunks=2, spec=spec)
    >>> torchcubed.lazy.ediff1d(x, to_begin=0).compute().tolist()
    [0, 3, 5]
    """
    spec = spec_of(ary, to_end, to_begin)
    x = lazy.reshape(as_lazy(ary, spec), (-1,))
    np.ediff1d(np.zeros(2, x.dtype))  # NumPy refuses some dtypes
    parts = [diff(x)]
    for place, name, given in ((0, "to_begin", to_begin), (2, "to_end", to_end)):
        if given is not None:
            end = as_lazy(given, spec)
            if not np.can_cast(end.dtype, x.dtype, "same_kind"):
                raise TypeError(
                    f"dtype of `{name}` must be compatible with input `ary` under the "
                    "`same_kind` rule."
                )
            parts.insert(place, lazy.astype(lazy.reshape(end, (-1,)), x.dtype))
    return lazy.concat(parts) if len(parts) > 1 else parts[0]


def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """Central differences, for a spacing or for coordinates along each axis, as `np.gradient`.

    >>> x = cubed.asarray([1.0, 4.0, 9.0], chunks=2, spec=spec)
    >>> torchcubed.lazy.gradient(x, edge_order=2).compute().tolist()
    [2.0, 4.0, 6.0]
    """
    x = as_lazy(f, spec_of(f, *varargs))
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    spacings = [np.asarray(on_host(each)) for each in varargs or [1.0]]
    if len(spacings) == 1 and not spacings[0].ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError("invalid number of arguments: give one spacing, or one for each axis")
    slopes = tuple(_slope(x, *pair, edge_order) for pair in zip(axes, spacings, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _slope(x: Lazy, axis: int, spacing: np.ndarray, edge_order: int) -> Lazy:
    size = x.shape[axis]
    if spacing.ndim > 1:
        raise ValueError("distances must be either scalars or 1d")
    if spacing.ndim and len(spacing) != size:
        raise ValueError("when 1d, distances must match the length of the corresponding dimension")
    with np.errstate(all="ignore"):  # NumPy checks the rest, and names the dtype
        sample = np.zeros(min(size, 3), x.dtype), spacing[:3] if spacing.ndim else spacing[()]
        dtype = np.gradient(*sample, edge_order=edge_order).dtype  # type: ignore[call-overload]
    spacing = spacing.astype("f8") if spacing.dtype.kind in "biu" else spacing
    if spacing.ndim:
        spacing = np.diff(spacing)
        spacing = spacing[0] if (spacing == spacing[0]).all() else spacing
    # With a stand-in for each end's missing neighbour, one pointwise formula serves every element.
    reach = {axis: Reach(size, 1, 1, "edge" if edge_order == 1 else _third_from_the_end)}
    options: dict[str, Any] = {"dtype": dtype, "work_bytes": 2 * dtype.itemsize}
    if not spacing.ndim:
        even = partial(_even_slope, dtype, spacing[()], size, edge_order)
        return windowed("gradient", even, x, reach, placed=True, **options)
    precision = "f4" if dtype == np.float32 else "f8"  # singles stay so, as in NumPy
    weights = [along(each, axis, x.ndim) for each in _weights(spacing, edge_order, precision)]
    uneven = partial(_uneven_slope, dtype, axis)
    return windowed("gradient", uneven, x, reach, beside=weights, **options)


def _third_from_the_end(positions: np.ndarray, size: int) -> np.ndarray:
    return np.where(positions < 0, 2, np.where(positions >= size, size - 3, positions))


def _neighbours(block: Any, axis: int, dtype: Any) -> list[Any]:
    length = block.shape[axis] - 2
    return [part(block, axis, i, i + length).astype(dtype, copy=False) for i in range(3)]


def _even_slope(
    dtype: Any, spacing: Any, size: int, edge_order: int, block: Any, places: dict[int, range]
) -> Any:
    ((axis, place),) = places.items()
    before, here, after = _neighbours(block, axis, dtype)
    if dtype.itemsize <= 4 and 1e-30 < abs(spacing) < 1e30:
        spacing = np.float32(spacing)
    if place.start > 0 and place.stop < size:
        return (after - before) / (2 * spacing)
    positions = along(np.arange(place.start, place.stop), axis, block.ndim)
    is_first, is_last = positions == 0, positions == size - 1
    if edge_order == 1:
        return (after - before) / np.where(is_first | is_last, spacing, 2 * spacing)
    rise = np.where(is_first, 4 * (after - here) - (before - here), after - before)
    return np.where(is_last, (after - here) - 4 * (before - here), rise) / (2 * spacing)


def _weights(gaps: np.ndarray, edge_order: int, dtype: Any) -> np.ndarray:
    """The slope of the parabola through three points, as a weight for each of them."""
    weights = np.empty((3, len(gaps) + 1), np.promote_types(gaps.dtype, dtype))
    gaps = gaps.astype(weights.dtype)
    left, right = gaps[:-1], gaps[1:]
    with np.errstate(all="ignore"):
        weights[0, 1:-1] = -right / (left * (left + right))
        weights[1, 1:-1] = (right - left) / (left * right)
        weights[2, 1:-1] = left / (right * (left + right))
        for end, inwards in ((0, 1), (-1, -1)):
            near = inwards * gaps[end]
            if edge_order == 1:
                stand_in, own, neighbour = -0.5 / near, -0.5 / near, 1 / near
            else:
                far = near + inwards * gaps[end + inwards]
                stand_in, neighbour = -near / (far * (far - near)), far / (near * (far - near))
                own = -(near + far) / (near * far)
            weights[::inwards, end] = stand_in, own, neighbour
    return weights


def _uneven_slope(dtype: Any, axis: int, block: Any, *weights: Any) -> Any:
    terms = [w * each for w, each in zip(weights, _neighbours(block, axis, dtype), strict=True)]
    return terms[0] + terms[1] + terms[2]

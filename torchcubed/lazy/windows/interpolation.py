"""Linear and nearest interpolation."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from torchcubed import lazy
from torchcubed.compat.internals import CoreArray
from torchcubed.lazy.blockwise import blockwise, pointwise
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.fitting import fit, with_whole_axes
from torchcubed.lazy.operands import as_lazy, on_host, spec_of
from torchcubed.lazy.windows.boundaries import along
from torchcubed.lazy.windows.fills import on_line


def interpolate(
    x: Any, old: Any, new: Any, axis: int = -1, method: str = "linear", fill_value: Any = np.nan
) -> Lazy:
    """Values at the coordinates `new` along an axis whose own, `old`, increase.

    >>> x = cubed.asarray([0.0, 10.0, 30.0], chunks=2, spec=spec)
    >>> torchcubed.lazy.interpolate(x, [0, 1, 2], [0.5, 1.5, 3]).compute().tolist()
    [5.0, 20.0, nan]

    `method` is "linear" or "nearest". Outside `old` stands `fill_value`, which may be a pair or
    "extrapolate". As in SciPy's `interp1d`, a line that has NaN at either end is NaN throughout.
    """
    x = as_lazy(x, spec_of(x))
    axis = normalize_axis_index(axis, x.ndim)
    old, new = (np.asarray(on_host(each)) for each in (old, new))
    if old.shape != (x.shape[axis],) or new.ndim != 1 or not len(old) or (old[1:] < old[:-1]).any():
        raise ValueError(
            f"interpolate needs {x.shape[axis]} increasing coordinates for axis {axis}, and a "
            "vector of new ones"
        )
    if method not in ("linear", "nearest"):
        raise ValueError(f"interpolate has the methods 'linear' and 'nearest', not {method!r}")
    dtype = interpolated_dtype(x.dtype, method, old, new)
    indices, share = neighbours(old, new, method)
    ends = [lazy.take(x, each, axis=axis) for each in indices]
    fills = np.full(len(new), np.nan, dtype)
    is_outside = np.isnan(new) & (method == "linear")
    if not (isinstance(fill_value, str) and fill_value == "extrapolate"):
        fills[new < old[0]], fills[new > old[-1]] = np.broadcast_to(fill_value, 2)
        is_outside |= (new < old[0]) | (new > old[-1])
    vectors = (along(each, axis, x.ndim) for each in (share, is_outside, fills))
    return pointwise("interpolate", partial(_blended, dtype), *vectors, *ends, dtype=dtype)


def interpolated_dtype(dtype: np.dtype[Any], method: str, *coordinates: Any) -> np.dtype[Any]:
    inexact = dtype if dtype.kind in "fc" else np.dtype("f8")
    if method == "nearest":
        return inexact
    kinds = (each.dtype if each.dtype.kind == "f" else "f8" for each in coordinates)
    return np.result_type(inexact, *kinds)


def neighbours(old: np.ndarray, new: np.ndarray, method: str) -> tuple[list[Any], Any]:
    """The indices of the nearest element, or of the two around and how far from the first."""
    old, new = old.astype("f8"), new.astype("f8")
    if method == "nearest":
        return [np.searchsorted(old[:-1] / 2 + old[1:] / 2, new)], np.zeros(new.shape)
    high = np.minimum(np.maximum(np.searchsorted(old, new), 1), len(old) - 1)
    low = np.maximum(high - 1, 0)
    with np.errstate(all="ignore"):
        return [low, high], (new - old[low]) / (old[high] - old[low])


def _blended(dtype: Any, share: Any, is_outside: Any, fills: Any, *ends: Any) -> Any:
    low, *high = (each.astype(dtype, copy=False) for each in ends)
    return np.where(is_outside, fills, (1 - share) * low + share * high[0] if high else low)


def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: float | None = None
) -> Lazy:
    """The piecewise linear function through the points `(xp, fp)`, at `x`, as `np.interp`.

    >>> x = cubed.asarray([0.5, 1.5, 9.0], chunks=2, spec=spec)
    >>> torchcubed.lazy.interp(x, [0, 1, 2], [0, 10, 30]).compute().tolist()
    [5.0, 20.0, 30.0]

    If `x` or `xp` is lazy, the points must fit in memory.
    """
    spec = spec_of(x, xp, fp)
    x, xp = (each if isinstance(each, CoreArray) else np.asarray(on_host(each)) for each in (x, xp))
    fp = as_lazy(fp, spec)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError("fp and xp must be vectors of the same length, and not empty")
    samples: Any = [np.zeros(1, each.dtype) for each in (x, xp, fp)]
    dtype = np.interp(samples[0], samples[1], samples[2], period=period).dtype
    period = abs(period) if period else None
    ends = (None, None) if period else (left, right)
    if not period and isinstance(x, np.ndarray) and isinstance(xp, np.ndarray):
        flat, xp = x.ravel().astype("f8"), xp.astype("f8")
        low, high = _around(flat, xp)
        points = xp[low], xp[high], lazy.take(fp, low), lazy.take(fp, high)
        function = partial(_on_segments, dtype, ends, (xp[0], xp[-1]))
        return lazy.reshape(pointwise("interp", function, flat, *points, dtype=dtype), x.shape)
    xp, fp = (with_whole_axes("interp", as_lazy(each, spec), [0], 128) for each in (xp, fp))
    x, axes = as_lazy(x, spec), range(x.ndim)
    operands = (x, axes), (xp, ["points"]), (fp, ["points"])
    scratch, fixed = 56 + 2 * dtype.itemsize, 64 * xp.size
    steps = fit(
        "interp",
        operands,
        [(axes, dtype.itemsize)],
        work=[(axes, scratch)],
        fixed_bytes=fixed,
        whole=["points"],
    )
    return blockwise(
        "interp",
        partial(_interp, dtype, ends, period),
        axes,
        *operands,
        dtype=dtype,
        chunks=steps,
        extra_bytes=scratch * math.prod(steps[axis] for axis in axes) + fixed,
    )


def _around(x: Any, xp: Any) -> tuple[Any, Any]:
    after = np.searchsorted(xp, x, side="right")
    return np.maximum(after - 1, 0), np.minimum(after, len(xp) - 1)


def _interp(dtype: Any, ends: Any, period: float | None, x: Any, xp: Any, fp: Any) -> Any:
    x, xp = x.astype("f8"), xp.astype("f8")
    if period:
        x, order = x % period, np.argsort(xp % period)
        xp, fp = (xp % period)[order], fp[order]
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    low, high = _around(x, xp)
    return _on_segments(dtype, ends, (xp[0], xp[-1]), x, xp[low], xp[high], fp[low], fp[high])


def _on_segments(dtype: Any, ends: Any, bounds: Any, x: Any, x0: Any, x1: Any, *values: Any) -> Any:
    low, high = (each.astype(dtype) for each in values)
    result = np.where((x == x0) | (x0 == x1), low, on_line(low, high, (x - x0) / (x1 - x0)))
    for value, is_outside in zip(ends, (x < bounds[0], x > bounds[1]), strict=True):
        result = result if value is None else np.where(is_outside, value, result)
    return np.where(x != x, np.nan, result)

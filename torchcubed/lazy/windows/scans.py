"""Cumulative sums and products, and the scans of other ufuncs."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from torchcubed import lazy
from torchcubed.array_api.operands import any_dtype
from torchcubed.lazy.aggregations.folds import by_ufunc, product
from torchcubed.lazy.aggregations.statistics import Statistic
from torchcubed.lazy.blockwise import blockwise, pointwise
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.fitting import with_whole_axes
from torchcubed.lazy.operands import as_lazy, spec_of
from torchcubed.lazy.windows.carries import scan
from torchcubed.lazy.windows.differences import diff
from torchcubed.lazy.windows.padding import pad

_ASSOCIATIVE = (
    *(np.add, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin),
    *(np.logical_and, np.logical_or, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
    *(np.logaddexp, np.logaddexp2, np.hypot),
)


def accumulate(ufunc: str | np.ufunc, x: Any, axis: int = 0, dtype: Any = None) -> Lazy:
    """`ufunc.accumulate`. One that is not associative, such as "subtract", needs whole axes.

    >>> x = cubed.asarray([1, 3, 2, 5], chunks=2, spec=spec)
    >>> torchcubed.lazy.accumulate("maximum", x).compute().tolist()
    [1, 3, 3, 5]
    """
    function = getattr(np, ufunc) if isinstance(ufunc, str) else ufunc
    return _scanned(
        f"{function.__name__}.accumulate", function, as_lazy(x, spec_of(x)), axis, dtype
    )


def _scanned(
    label: str, ufunc: np.ufunc, x: Lazy, axis: Any, dtype: Any, skips: bool = False
) -> Lazy:
    asked = None if dtype is None else any_dtype(dtype)
    # NumPy checks the arguments, and names the dtype.
    dtype = ufunc.accumulate(np.ones((1,) * x.ndim, x.dtype), axis, asked).dtype
    axis = normalize_axis_index(axis or 0, x.ndim)
    if ufunc not in _ASSOCIATIVE:
        x, axes = with_whole_axes(label, x, [axis]), range(x.ndim)
        return blockwise(
            label, partial(ufunc.accumulate, axis=axis, dtype=asked), axes, (x, axes), dtype=dtype
        )
    total = np.dtype("f4") if dtype == "f2" else dtype
    statistic = Statistic(label, x.dtype, dtype, skips, total=total)
    fold = (
        product(statistic) if ufunc is np.multiply else by_ufunc(ufunc, ufunc.identity, statistic)
    )
    return scan(label, fold, x, axis=axis, dtype=dtype)


def _cumulative(
    label: str, ufunc: np.ufunc, a: Any, axis: int | None, dtype: Any, skips: bool = False
) -> Lazy:
    x = as_lazy(a, spec_of(a))
    if x.ndim != 1 and (axis is None or not x.ndim):
        x = lazy.reshape(x, (-1,))
    return _scanned(label, ufunc, x, axis or 0, dtype, skips)


def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Lazy:
    """The running sum along an axis, or of the flattened array.

    >>> torchcubed.lazy.cumsum(cubed.asarray([1, 2, 3], chunks=2, spec=spec)).compute().tolist()
    [1, 3, 6]
    """
    return _cumulative("cumsum", np.add, a, axis, dtype)


def cumprod(a: Any, axis: int | None = None, dtype: Any = None) -> Lazy:
    """The running product along an axis, or of the flattened array.

    >>> torchcubed.lazy.cumprod(cubed.asarray([2, 3, 4], chunks=2, spec=spec)).compute().tolist()
    [2, 6, 24]
    """
    return _cumulative("cumprod", np.multiply, a, axis, dtype)


def nancumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Lazy:
    """`cumsum`, with NaN counted as zero.

    >>> torchcubed.lazy.nancumsum(cubed.asarray([1, np.nan, 3], spec=spec)).compute().tolist()
    [1.0, 1.0, 4.0]
    """
    return _cumulative("nancumsum", np.add, a, axis, dtype, skips=True)


def nancumprod(a: Any, axis: int | None = None, dtype: Any = None) -> Lazy:
    """`cumprod`, with NaN counted as one.

    >>> torchcubed.lazy.nancumprod(cubed.asarray([2, np.nan, 3], spec=spec)).compute().tolist()
    [2.0, 2.0, 6.0]
    """
    return _cumulative("nancumprod", np.multiply, a, axis, dtype, skips=True)


def cumulative_sum(
    x: Any,
    /,
    *,
    axis: int | None = None,
    dtype: Any = None,
    include_initial: bool = False,
    device: Any = None,
) -> Lazy:
    """The standard's running sum, which may start with a zero.

    >>> x = cubed.asarray([1, 2, 3], chunks=2, spec=spec)
    >>> torchcubed.lazy.cumulative_sum(x, include_initial=True).compute().tolist()
    [0, 1, 3, 6]
    """
    return _standard("cumulative_sum", np.add, x, axis, dtype, include_initial, device)


def cumulative_prod(
    x: Any,
    /,
    *,
    axis: int | None = None,
    dtype: Any = None,
    include_initial: bool = False,
    device: Any = None,
) -> Lazy:
    """The standard's running product, which may start with a one.

    >>> x = cubed.asarray([2, 3, 4], chunks=2, spec=spec)
    >>> torchcubed.lazy.cumulative_prod(x, include_initial=True).compute().tolist()
    [1, 2, 6, 24]
    """
    return _standard("cumulative_prod", np.multiply, x, axis, dtype, include_initial, device)


def _standard(
    label: str, ufunc: np.ufunc, x: Any, axis: int | None, dtype: Any, initial: bool, device: Any
) -> Lazy:
    x = as_lazy(x, spec_of(x))
    if axis is None and x.ndim > 1:
        raise ValueError("For arrays which have more than one dimension `axis` is required.")
    x = _cumulative(label, ufunc, x if device is None else x.to_device(device), axis, dtype)
    if not initial:
        return x
    widths = [(int(each == (axis or 0) % x.ndim), 0) for each in range(x.ndim)]
    return pad(x, widths, constant_values=ufunc.identity)


def unwrap(
    p: Any, discont: float | None = None, axis: int = -1, *, period: float = 2 * math.pi
) -> Lazy:
    """Undo the jumps of a periodic signal by adding whole periods.

    >>> x = cubed.asarray([2, 3, 0, 1], chunks=2, spec=spec)
    >>> torchcubed.lazy.unwrap(x, period=4).compute().tolist()
    [2, 3, 4, 5]
    """
    x = as_lazy(p, spec_of(p))
    dtype = np.unwrap(np.zeros((2,) * x.ndim, x.dtype), discont, axis, period=period).dtype
    limit = period / 2 if discont is None else discont
    jumps = partial(_corrections, period, limit, dtype.kind in "iu")
    corrections = pointwise("unwrap", jumps, diff(x, axis=axis), dtype=dtype)
    shifts = cumulative_sum(corrections, axis=axis, include_initial=x.shape[axis] > 0)
    return pointwise("unwrap", np.add, x, shifts, dtype=dtype)


def _corrections(period: float, limit: float, is_whole: bool, steps: Any) -> Any:
    half = period // 2 if is_whole else period / 2
    shortest = (steps + half) % period - half
    if not is_whole or period % 2 == 0:  # a step of just half a period keeps its direction
        shortest = np.where((shortest == -half) & (steps > 0), half, shortest)
    return np.where(abs(steps) < limit, 0, shortest - steps)

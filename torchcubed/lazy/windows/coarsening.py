"""Reducing windows that do not overlap."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from torchcubed.devices.quiet import ignoring_warnings
from torchcubed.lazy.aggregations.folds import Fold
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.operands import as_lazy, spec_of
from torchcubed.lazy.windows.boundaries import part
from torchcubed.lazy.windows.halos import Reach, windowed
from torchcubed.lazy.windows.states import part_of, settled, window_fold

# Reductions that short windows do as pointwise work on strided views, which is much quicker than
# reducing short axes. Each has its statistic, and how many numbers it needs if it skips NaN.
_UNROLLED: dict[Any, tuple[str, int | None]] = {
    np.sum: ("sum", None),
    np.mean: ("mean", None),
    np.max: ("max", None),
    np.min: ("min", None),
    np.nansum: ("sum", 0),
    np.nanmean: ("mean", 1),
    np.nanmax: ("max", 0),  # which is NaN for a window of NaN alone, with no count
    np.nanmin: ("min", 0),
}
_LONGEST_UNROLLED = 12


def coarsen(
    reduction: Callable[..., Any] | str,
    x: Any,
    axes: Mapping[int, int],
    trim_excess: bool = False,
    **kwargs: Any,
) -> Lazy:
    """Reduce each window of the lengths in `axes` to one element, whatever the chunks are.

    >>> x = cubed.asarray([1, 2, 3, 4, 5], chunks=3, spec=spec)
    >>> torchcubed.lazy.coarsen(np.sum, x, {0: 2}, trim_excess=True).compute().tolist()
    [3, 7]

    `reduction` is NumPy's function or its name, or another pure function that takes `axis=`.
    """
    x = as_lazy(x, spec_of(x))
    function = getattr(np, reduction) if isinstance(reduction, str) else reduction
    windows = {normalize_axis_index(a, x.ndim): operator.index(n) for a, n in axes.items()}
    for axis, length in windows.items():
        if length < 1:
            raise ValueError(f"coarsen needs windows of 1 or more, not {length}")
        if x.shape[axis] % length and not trim_excess:
            raise ValueError(
                f"a window of {length} does not divide axis {axis}, of length {x.shape[axis]}: "
                "pad the array, or pass trim_excess=True"
            )
    with ignoring_warnings():  # a sample may have too few degrees of freedom
        dtype = function(np.zeros((1, 2), x.dtype), axis=(1,), **kwargs).dtype
    ordered = tuple(sorted(windows.items()))
    is_short = 0 < max(windows.values(), default=0) <= _LONGEST_UNROLLED
    if function in _UNROLLED and is_short and x.dtype.kind == "f" and not kwargs:
        name, min_count = _UNROLLED[function]
        fold = window_fold(name, x.dtype, math.prod(windows.values()), min_count)
        reduce, work_bytes = partial(_unrolled, fold, ordered), fold.dtype.itemsize
    else:
        reduce = partial(_reshaped, partial(function, **kwargs), ordered)
        work_bytes = 3 * max(dtype.itemsize, x.dtype.itemsize) + 16
    reaches = {axis: Reach(x.shape[axis] // n, stride=n) for axis, n in windows.items()}
    return windowed("coarsen", reduce, x, reaches, dtype=dtype, work_bytes=work_bytes)


def _unrolled(fold: Fold, windows: tuple[tuple[int, int], ...], block: Any) -> Any:
    # The outermost axis goes first, while the views' rows are still contiguous.
    (axis, length), *others = windows
    views = (fold.lift(part(block, axis, i, None, length)) for i in range(length))
    state = functools.reduce(fold.merge, views)
    for axis, length in others:
        state = settled(state)
        state = functools.reduce(
            fold.merge, [part_of(state, axis, i, None, length) for i in range(length)]
        )
    assert fold.finish is not None
    return fold.finish(state)


def _reshaped(function: Any, windows: tuple[tuple[int, int], ...], block: Any) -> Any:
    shape = list(block.shape)
    for axis, length in reversed(windows):
        shape[axis : axis + 1] = shape[axis] // length, length
    return function(block.reshape(shape), axis=tuple(a + i + 1 for i, (a, _) in enumerate(windows)))

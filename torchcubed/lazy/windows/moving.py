"""Rolling statistics, sliding windows and convolution."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view as windows_of

from torchcubed import lazy
from torchcubed.lazy.aggregations.folds import State
from torchcubed.lazy.blockwise import pointwise
from torchcubed.lazy.build import Chunk, Lazy
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.operands import as_lazy, spec_of
from torchcubed.lazy.windows import sliding
from torchcubed.lazy.windows.boundaries import part
from torchcubed.lazy.windows.carries import scan
from torchcubed.lazy.windows.halos import Reach, filled_with, windowed
from torchcubed.lazy.windows.states import STATISTICS, part_of, settled, shape_of, window_fold

# One pass over a block merges up to this many shifted views of it.
_MOST_VIEWS = 8
_SMALLEST_SLAB = 1 << 12
_TAKE_COMPLEX = ("sum", "mean", "prod", "count", "any", "all")
MergeAll = Callable[[list[State]], State]
Windows = tuple[tuple[int, int], ...]  # axes, and the window's length along each


def rolling(
    x: Any,
    func: str,
    window: int | Sequence[int],
    axis: int | Sequence[int] = -1,
    min_count: int | None = None,
    center: bool | Sequence[bool] = False,
    ddof: float = 0,
) -> Lazy:
    """A statistic of the window that ends at each element, or is centred on it, skipping NaN.

    >>> x = cubed.asarray([1.0, 2.0, np.nan, 4.0], chunks=2, spec=spec)
    >>> torchcubed.lazy.rolling(x, "mean", 2, min_count=1).compute().tolist()
    [1.0, 1.5, 2.0, 4.0]

    `func` is "sum", "mean", "var", "std", "min", "max", "count", "prod", "median", "any", "all",
    "argmin" or "argmax". A position counts from the window's start, and is the first of equals, or
    the last with "argmin_last" and "argmax_last". The result is floating, and NaN where a window
    has fewer than `min_count` numbers, which is by default all of them.
    """
    x = as_lazy(x, spec_of(x))
    axes = normalize_axis_tuple(axis, x.ndim)
    lengths = list(map(operator.index, np.broadcast_to(window, len(axes)).tolist()))
    min_count = math.prod(lengths) if min_count is None else operator.index(min_count)
    _check(x, func, lengths, min_count)
    label, is_position = f"rolling {func}", func.startswith("arg")
    inexact = x.dtype if x.dtype.kind in "fc" else np.dtype("f8")
    dtype = np.dtype("f8") if is_position or func in ("count", "any", "all") else inexact
    if x.dtype != inexact:  # so that NaN can stand beyond the ends
        x = pointwise(label, operator.methodcaller("astype", inexact), x, dtype=inexact)
    reaches, last = {}, 0
    for each, length, centred in zip(
        axes, lengths, np.broadcast_to(center, len(axes)), strict=True
    ):
        before, farthest = length // 2 if centred else length - 1, max(x.shape[each] - 1, 0)
        depths = min(before, farthest), min(length - 1 - before, farthest)
        reaches[each] = Reach(x.shape[each], *depths, filled_with(np.nan, np.nan, inexact))
        last = before + depths[1]
    windows = tuple((each, reach.before + 1 + reach.after) for each, reach in reaches.items())
    size = math.prod(length for _, length in windows)
    if func == "median":
        work_bytes = (4 * inexact.itemsize + 16) * (1 + size // windows[0][1])
        median = partial(_in_slabs, partial(_median, len(axes), min_count), windows)
        return windowed(
            label, median, x, reaches, dtype=dtype, work_bytes=work_bytes, by_windows=True
        )
    (first, reach), *others = reaches.items()
    if not others and not reach.after and reach.before == x.shape[first] - 1:
        fold = window_fold(func, inexact, size, min_count, ddof, last)
        return scan(label, fold, x, axis=first, dtype=dtype)
    # Where a window must be full, NaN spreads by itself and nothing need be counted.
    fold = window_fold(func, inexact, size, None if min_count == size else min_count, ddof, last)
    if not others and sliding.suits(x, first, reach):
        return sliding.slid(label, fold, x, first, reach, dtype, full=min_count == size)
    lift, merge_all = fold.pooling or (fold.lift, partial(functools.reduce, fold.merge))
    function = partial(_rolled, lift, merge_all, fold.finish, windows)
    work_bytes = fold.dtype.itemsize * (2 + _passes(max(lengths)))
    return windowed(label, function, x, reaches, dtype=dtype, work_bytes=work_bytes)


def _check(x: Lazy, func: str, lengths: list[int], min_count: int) -> None:
    if func not in (names := (*STATISTICS, "median")):
        raise ValueError(f"rolling has no statistic {func!r}: choose one of {', '.join(names)}")
    if min(lengths, default=0) < 1 or min_count < 0:
        raise ValueError(
            "rolling needs an axis, windows of 1 or more, and a min_count of 0 or more"
        )
    if func.startswith("arg") and len(lengths) > 1:
        raise ValueError(f"rolling {func} takes one axis, not {len(lengths)}")
    if x.dtype.kind not in ("biufc" if func in _TAKE_COMPLEX else "biuf"):
        raise TypeError(f"rolling {func} does not take {x.dtype}: convert it to floats first")


def _passes(length: int) -> int:
    return max(1, math.ceil(math.log(length, _MOST_VIEWS) - 1e-9))


def _rolled(lift: Any, merge_all: MergeAll, finish: Any, windows: Windows, block: Any) -> Any:
    state = lift(block)
    for axis, length in windows:
        state = _merged_windows(merge_all, state, axis, length)
    return finish(state)


def _merged_windows(merge_all: MergeAll, state: State, axis: int, length: int) -> State:
    """Each pass makes the states of longer spans, and a window is a few spans of each length.

    Nothing is subtracted, so a value affects only the windows that hold it.
    """
    radix = max(2, math.ceil(length ** (1 / _passes(length))))
    count = shape_of(state)[axis] - length + 1
    pieces, covered, span = [], 0, 1
    while True:
        state, is_top = settled(state), length // span <= radix
        for _ in range(length // span if is_top else length // span % radix):
            pieces.append(part_of(state, axis, covered, covered + count))
            covered += span
        if is_top:
            return merge_all(pieces)
        fewer = shape_of(state)[axis] - (radix - 1) * span
        views = [part_of(state, axis, i * span, i * span + fewer) for i in range(radix)]
        state, span = merge_all(views), span * radix


def _in_slabs(function: Callable[..., Any], windows: Windows, block: Any, *others: Any) -> Any:
    """Apply a function to the windows themselves, no more at a time than the block's own size."""
    (axis, length), (axes, lengths) = windows[0], zip(*windows, strict=True)
    count = block.shape[axis] - length + 1
    if not count or not block.size:
        return block[
            tuple(slice(n - dict(windows).get(a, 1) + 1) for a, n in enumerate(block.shape))
        ]
    rows = max(block.shape[axis], _SMALLEST_SLAB * block.shape[axis] // block.size) // length
    slabs = (part(block, axis, i, i + rows + length - 1) for i in range(0, count, rows))
    return np.concatenate([function(windows_of(s, lengths, axes), *others) for s in slabs], axis)


def _median(count: int, min_count: int, windows: Any) -> Any:
    ordered = np.sort(windows.reshape((*windows.shape[:-count], -1)), axis=-1)
    numbers = np.sum(ordered == ordered, axis=-1, keepdims=True)
    places = np.concatenate([np.maximum(numbers - 1, 0) // 2, numbers // 2], -1)
    middle = np.take_along_axis(ordered, places, -1)
    low, high = middle[..., 0], middle[..., 1]
    median = np.where(low == high, low, low / 2 + high / 2)
    return np.where(numbers[..., 0] >= min_count, median, np.nan)


def sliding_window_view(
    x: Any, window_shape: int | Sequence[int], axis: Any = None, *, subok: bool = False
) -> Lazy:
    """Every window of an array, along new last axes. Prefer `rolling` for their statistics.

    >>> x = cubed.asarray([1, 2, 3], chunks=2, spec=spec)
    >>> torchcubed.lazy.sliding_window_view(x, 2).compute().tolist()
    [[1, 2], [2, 3]]
    """
    x = as_lazy(x, spec_of(x))
    shape = windows_of(np.broadcast_to(False, x.shape), window_shape, axis).shape
    lengths = shape[x.ndim :]
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    if 0 in shape:
        return lazy.empty(shape, dtype=x.dtype, spec=x.spec)
    reaches = {each: Reach(shape[each], 0, x.shape[each] - shape[each]) for each in axes}
    function = partial(windows_of, window_shape=lengths, axis=axes)
    return windowed("sliding_window_view", function, x, reaches, dtype=x.dtype, new_axes=lengths)


def convolve(a: Any, v: Any, mode: str = "full") -> Lazy:
    """The convolution of two vectors, the shorter of which must fit in memory.

    >>> x = cubed.asarray([1, 2, 3], chunks=2, spec=spec)
    >>> torchcubed.lazy.convolve(x, [1, 10]).compute().tolist()
    [1, 12, 23, 30]
    """
    x, kernel = sorted(_vectors(a, v, mode), key=lambda each: -each.size)
    return _slid("convolve", x, kernel, mode, np.flip, kernel.size // 2)


def correlate(a: Any, v: Any, mode: str = "valid") -> Lazy:
    """The cross-correlation of two vectors, the shorter of which must fit in memory.

    >>> x = cubed.asarray([1, 2, 3], chunks=2, spec=spec)
    >>> torchcubed.lazy.correlate(x, [1, 10]).compute().tolist()
    [21, 32]
    """
    x, kernel = _vectors(a, v, mode)
    if x.size >= kernel.size:
        return _slid("correlate", x, kernel, mode, _conjugate, kernel.size // 2)
    swapped = _slid("correlate", kernel, x, mode, _conjugate, x.size // 2)
    return pointwise("correlate", _conjugate, lazy.flip(swapped), dtype=swapped.dtype)


def _conjugate(x: Any) -> Any:
    return np.conj(x) if x.dtype.kind == "c" else x


def _vectors(a: Any, v: Any, mode: str) -> list[Lazy]:
    vectors = [as_lazy(each, spec_of(a, v)) for each in (a, v)]
    vectors = [each if each.ndim else lazy.reshape(each, (1,)) for each in vectors]
    if any(each.ndim > 1 or not each.size for each in vectors):
        raise ValueError("both arrays must have one dimension, and cannot be empty")
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    return vectors


def _slid(label: str, x: Lazy, kernel: Lazy, mode: str, prepare: Any, centre: int) -> Lazy:
    halo, dtype = kernel.size - 1, np.result_type(x.dtype, kernel.dtype)
    growth, before = {"full": (halo, halo), "same": (0, centre), "valid": (-halo, 0)}[mode]
    return windowed(
        label,
        partial(_weighted_windows, prepare, dtype),
        x,
        {0: Reach(x.size + growth, before, halo - before, filled_with(0, 0, x.dtype))},
        dtype=dtype,
        beside=[Chunk(rechunked(kernel, kernel.shape), [None])],
        work_bytes=6 * dtype.itemsize,
    )


def _weighted_windows(prepare: Any, dtype: Any, block: Any, kernel: Any) -> Any:
    block, kernel = block.astype(dtype, copy=False), prepare(kernel.astype(dtype, copy=False))
    return _in_slabs(np.matmul, ((0, len(kernel)),), block, kernel)

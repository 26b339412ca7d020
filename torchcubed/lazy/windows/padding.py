"""`pad`, in all of NumPy's modes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from torchcubed import lazy
from torchcubed.compat.functions import unchanged
from torchcubed.lazy.blockwise import blockwise, pointwise
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.fitting import with_whole_axes
from torchcubed.lazy.operands import as_lazy, on_host, spec_of
from torchcubed.lazy.windows.boundaries import RULES, Boundary, along, part
from torchcubed.lazy.windows.halos import Reach, filled_with, windowed
from torchcubed.plan.declared import USERS

Places = dict[int, range]
_STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}


def pad(
    array: Any, pad_width: Any, mode: Any = "constant", chunks: Any = None, **options: Any
) -> Lazy:
    """Extend an array at its ends, with the modes and the options of `np.pad`.

    >>> x = cubed.asarray([1, 2, 3], chunks=2, spec=spec)
    >>> torchcubed.lazy.pad(x, (2, 1), "reflect").compute().tolist()
    [3, 2, 1, 2, 3, 2]
    """
    x = as_lazy(array, spec_of(array))
    widths = _widths(pad_width, x.ndim)
    if callable(mode):
        x = _by_function(x, widths, mode, options)
    else:
        options = {name: on_host(value) for name, value in options.items()}
        x = _by_mode(x, widths, mode or "constant", options)
    return x if chunks is None else x.rechunk(chunks)


def _widths(pad_width: Any, ndim: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        by_axis, pad_width = pad_width, np.zeros((ndim, 2), int)
        for axis, width in by_axis.items():
            pad_width[axis] = width
    widths = np.asarray(on_host(pad_width))
    if widths.dtype.kind not in "iu" and widths.size:
        raise TypeError("`pad_width` must be of integral type.")
    if (widths < 0).any():
        raise ValueError("`pad_width` can't contain negative values")
    return _pairs(widths, ndim).tolist()


def _pairs(values: Any, ndim: int) -> np.ndarray:
    return np.broadcast_to(values, (ndim, 2)) if ndim else np.empty((0, 2), int)


def _by_mode(x: Lazy, widths: list[list[int]], mode: str, options: dict[str, Any]) -> Lazy:
    if x.ndim:  # NumPy checks the mode, its options, and that an empty axis can be extended
        sample = np.zeros([min(n, 1) for n in x.shape], x.dtype)
        with np.errstate(all="ignore"):
            np.pad(sample, np.minimum(widths, 1), mode, **options)  # type: ignore[call-overload]
    padded = {axis: pair for axis, pair in enumerate(widths) if any(pair)}
    is_odd = options.get("reflect_type") == "odd"

    def reach(axis: int, boundary: Boundary) -> dict[int, Reach]:
        before, after = widths[axis]
        return {axis: Reach(before + x.shape[axis] + after, before, -before, boundary)}

    if mode in ("constant", "empty") or not x.size or (mode in RULES and not is_odd):
        fills = _pairs(options.get("constant_values", 0), x.ndim)
        reaches: dict[int, Reach] = {}
        for axis in padded:
            follows_rule = mode in RULES and x.size
            reaches |= reach(
                axis, mode if follows_rule else filled_with(fills[axis, 0], fills[axis, 1], x.dtype)
            )
        return windowed("pad", unchanged, x, reaches, dtype=x.dtype) if reaches else x
    # Each axis is padded from the result of the one before, as NumPy fills the corners.
    for axis, (before, after) in padded.items():
        size, beside, boundary = x.shape[axis], [], "edge"
        function: Callable[..., Any]
        if mode == "linear_ramp":
            ends = _pairs(options.get("end_values", 0), x.ndim)[axis].tolist()
            function = partial(_ramped, ends, after)
        elif is_odd:
            beside, boundary = [part(x, axis, 0, 1), part(x, axis, -1, None)], mode
            function = partial(_mirrored, 2 * size - 2 * (mode == "reflect" and size > 1))
        else:
            lengths = _pairs(options.get("stat_length"), x.ndim)[axis]
            first, last = (size if n is None else min(round(n), size) for n in lengths.tolist())
            beside = [_statistic(mode, part(x, axis, 0, first), axis)]
            is_same = first == last == size
            beside += (
                beside if is_same else [_statistic(mode, part(x, axis, size - last, None), axis)]
            )
            function = _flanked
        x = windowed(
            "pad",
            partial(_at_positions, function, before, size),
            x,
            reach(axis, boundary),
            dtype=x.dtype,
            beside=beside,
            placed=True,
            work_bytes=32,
        )
    return x


def _statistic(mode: str, x: Lazy, axis: int) -> Lazy:
    found = getattr(lazy, _STATISTICS[mode])(x, axis=axis, keepdims=True)
    rounds = x.dtype.kind in "iu" and found.dtype.kind == "f"
    return pointwise("pad", np.rint if rounds else unchanged, found, dtype=x.dtype)


def _at_positions(
    function: Callable[..., Any], before: int, size: int, block: Any, *beside: Any, places: Places
) -> Any:
    """Call `function` for a block that reaches outside, with its positions in the unpadded axis."""
    ((axis, place),) = places.items()
    if place.start >= before and place.stop <= before + size:
        return block
    positions = along(np.arange(place.start, place.stop) - before, axis, block.ndim)
    return function(block, positions, before, size, *beside)


def _flanked(block: Any, positions: Any, before: int, size: int, first: Any, last: Any) -> Any:
    return np.where(positions < 0, first, np.where(positions >= size, last, block))


def _ramped(ends: list[Any], after: int, block: Any, positions: Any, before: int, size: int) -> Any:
    edge = block.astype(np.promote_types(block.dtype, "f8"))
    sides = zip(
        ends, (before, after), (positions + before, size + after - 1 - positions), strict=True
    )
    ramps = [steps * ((edge - end) / max(width, 1)) + end for end, width, steps in sides]
    ramps = [np.floor(each) if block.dtype.kind in "iu" else each for each in ramps]
    return _flanked(block, positions, before, size, *(each.astype(block.dtype) for each in ramps))


def _mirrored(
    period: int, block: Any, positions: Any, before: int, size: int, first: Any, last: Any
) -> Any:
    """Odd reflection. Each period rises by twice the array's own rise, from `first` to `last`."""
    if size == 1:
        return block
    turns, phase = np.divmod(positions, period)
    is_mirrored = phase >= size
    work = block.dtype if block.dtype.kind in "fc" else np.dtype("int64")
    result = block.astype(work)
    result = np.where(is_mirrored, -result, result)
    for times, edge in ((-2 * turns, first), (2 * (turns + is_mirrored), last)):
        result = np.where(times == 0, result, result + times.astype(work) * edge.astype(work))
    return result.astype(block.dtype)


def _by_function(x: Lazy, widths: list[list[int]], function: Any, options: dict[str, Any]) -> Lazy:
    x, axes = _by_mode(x, widths, "constant", {}), range(x.ndim)
    for axis in axes:
        fill = partial(_fill_vectors, function, tuple(widths[axis]), axis, options)
        whole = with_whole_axes("pad", x, [axis])
        x = blockwise("pad", fill, axes, (whole, axes), dtype=x.dtype, traits=USERS)
    return x


def _fill_vectors(function: Any, widths: Any, axis: int, options: Any, block: Any) -> np.ndarray:
    block = np.array(block)  # the user's function writes to NumPy's vectors
    vectors = np.moveaxis(block, axis, -1)
    for index in np.ndindex(vectors.shape[:-1]):
        function(vectors[index], widths, axis, options)
    return block

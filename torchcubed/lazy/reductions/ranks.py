"""Ranks and weighted quantiles. Both sort whole lanes, so each lane must fit in a task."""

import math
from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.running import is_plain
from torchcubed.array_api.sorting import mean_ranks
from torchcubed.lazy.blockwise import blockwise
from torchcubed.lazy.build import Lazy, chunk_shape
from torchcubed.lazy.fitting import with_whole_axes
from torchcubed.lazy.operands import lazy_of

# For each element: its value, and indices and float64 temporaries.
_BYTES_PER_ELEMENT = 120


def rank(x: Lazy, axis: int, as_fractions: bool) -> Lazy:
    """The rank of each value in its lane, from one up, or that over the lane's number of values."""
    x = with_whole_axes("rank", x, [axis], _BYTES_PER_ELEMENT)
    names, chunks = range(x.ndim), chunk_shape(x)
    return blockwise(
        "rank",
        partial(_ranks, axis=axis, as_fractions=as_fractions),
        names,
        (x, names),
        dtype=np.float64,
        chunks=dict(enumerate(chunks)),
        extra_bytes=math.prod(chunks) * _BYTES_PER_ELEMENT // 2,
        selectable=[each for each in names if each != axis],
    )


def _ranks(chunk: Any, axis: int, as_fractions: bool) -> Any:
    chunk = np.moveaxis(chunk, axis, -1)
    ranks: Any = (mean_ranks if is_plain(chunk) and chunk.size else _mean_ranks_anywhere)(chunk)
    if as_fractions:
        ranks = ranks / np.sum(chunk == chunk, axis=-1, keepdims=True)
    return np.moveaxis(ranks, -1, axis)


def _mean_ranks_anywhere(chunk: Any) -> Any:
    """Equal values share the mean of their ranks, from one up. NaN, which sorts last, has none."""
    length = chunk.shape[-1]
    order = np.argsort(chunk, axis=-1)
    ordered = np.take_along_axis(chunk, order, -1)
    place = np.arange(length)
    differs = ordered != np.roll(ordered, 1, -1)
    first = np.maximum.accumulate(np.where(differs, place, 0), axis=-1)
    ends = np.flip(np.where(np.roll(differs, -1, -1), place, length - 1), -1)
    last = np.flip(np.minimum.accumulate(ends, axis=-1), -1)
    # Four bytes sort several times as fast as eight.
    inverse = np.argsort(order.astype(np.int32 if length < 1 << 31 else np.int64), axis=-1)
    ranks = np.take_along_axis((first + last) / 2 + 1, inverse, -1)
    return np.where(chunk == chunk, ranks, np.nan)


def weighted_quantile(x: Any, weights: Any, levels: np.ndarray, count: int, skips: bool) -> Lazy:
    """Quantiles over the last `count` axes, along a new last axis. `skips` leaves out NaN."""
    x, names = lazy_of(x, weights), range(x.ndim)
    kept = names[: x.ndim - count]
    x = with_whole_axes("quantile", x, names[len(kept) :], _BYTES_PER_ELEMENT)
    chunks = chunk_shape(x)
    return blockwise(
        "quantile",
        partial(_weighted_quantiles, levels=tuple(levels.tolist()), kept=len(kept), skips=skips),
        [*kept, "quantile"],
        (x, names),
        (weights, names),
        dtype=np.float64,
        new_axes={"quantile": len(levels)},
        chunks=dict(enumerate(chunks)),
        extra_bytes=math.prod(chunks) * _BYTES_PER_ELEMENT // 2,
        selectable=kept,
    )


def _weighted_quantiles(
    values: Any, weights: Any, levels: tuple[float, ...], kept: int, skips: bool
) -> Any:
    """Akinshin's weighted form of the linear quantile, with Kish's effective sample size.

    Each value counts by how much of its share of the weight lies in a window about the level.
    """
    shape = (*values.shape[:kept], math.prod(values.shape[kept:]))
    values, weights = np.reshape(values, shape), np.reshape(weights, shape).astype(np.float64)
    is_missing = values != values
    order = np.argsort(values, axis=-1)
    weights = np.take_along_axis(np.where(is_missing, 0.0, weights), order, -1)
    values = np.where(weights != 0, np.take_along_axis(values, order, -1), 0)
    total = np.sum(weights, axis=-1, keepdims=True)
    size = total * total / np.sum(weights * weights, axis=-1, keepdims=True)
    stops = np.cumsum(weights, axis=-1) / total * size
    starts = stops - weights / total * size
    results = []
    for level in levels:
        low = (size - 1) * level
        shares = np.clip(stops - low, 0, 1) - np.clip(starts - low, 0, 1)
        results.append(np.sum(values * shares, axis=-1))
    result = np.stack(results, axis=-1)
    return result if skips else np.where(np.any(is_missing, axis=-1, keepdims=True), np.nan, result)

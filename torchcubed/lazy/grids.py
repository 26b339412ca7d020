"""Where the chunks of an array begin and end, for those that are not regular."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from torchcubed.compat.functions import unchanged
from torchcubed.lazy.build import (
    Chunk,
    Cuts,
    Lazy,
    Picks,
    chunk_shape,
    cuts_of,
    grid_of,
    operation,
    reblocked,
)
from torchcubed.lazy.operands import as_lazy
from torchcubed.plan.declared import COPY
from torchcubed.plan.grid import Cut, Grid
from torchcubed.plan.reads import Table


def common_cut(cuts: Sequence[Cut], length: int, step: int) -> Cut:
    """The chunks in which operands meet along an axis: regular ones of `step`, if theirs all are.

    Otherwise every operand's boundaries are kept, as on Dask, so `(2, 4)` and `3` give `(2, 1, 3)`.
    A `step` that is the whole axis, or that no operand has, was chosen for a reason and holds.
    """
    cuts = [cut for cut in dict.fromkeys(cuts) if isinstance(cut, tuple) or cut < length]
    longest = [max(cut) if isinstance(cut, tuple) else cut for cut in cuts]
    if step not in longest or not any(isinstance(cut, tuple) for cut in cuts):
        return step
    if len(cuts) == 1:
        return cuts[0]
    # `x[1:] - x[:-1]` would have a sliver beside every chunk, and so twice as many tasks.
    if all(_is_shifted(cut, step) for cut in cuts):
        return step
    edges = np.unique(np.concatenate([Grid.of([cut], [length]).edges_along(0) for cut in cuts]))
    return cut_at(edges)


def _is_shifted(cut: Cut, step: int) -> bool:
    """Whether it is a stretch of regular chunks, as a slice leaves."""
    return cut == step if isinstance(cut, int) else max(cut) == step and set(cut[1:-1]) == {step}


def cut_at(edges: np.ndarray) -> Cut:
    """The chunks between rising edges, without those that would be empty."""
    lengths = np.diff(edges)
    lengths = lengths[lengths > 0]
    is_regular = (lengths[:-1] == lengths[0]).all() and lengths[-1] <= lengths[0]
    return int(lengths[0]) if is_regular else tuple(lengths.tolist())


def uneven_edges(x: Lazy, axis: int) -> tuple[int, ...]:
    """Where each chunk along an axis starts and the last ends, or nothing if they are regular."""
    return tuple(grid_of(x).edges[axis]) if isinstance(cuts_of(x)[axis], tuple) else ()


def blocks_at(x: Lazy, key: Any) -> Lazy:
    """`x.blocks[key]`: the chunks at these indices, laid end to end along each axis."""
    grid, items = grid_of(x), list(key) if isinstance(key, tuple) else [key]
    if any(item is None for item in items):
        raise ValueError("Slicing with xp.newaxis is not supported")
    if sum(map(is_listed, items)) > 1:
        raise NotImplementedError("Only one integer array index is allowed.")
    np.broadcast_to(False, grid.counts)[tuple(items)]  # NumPy refuses a key that is out of bounds
    gap = next((index for index, item in enumerate(items) if item is ...), len(items))
    before, after = items[:gap], items[gap + 1 :]
    items = [*before, *[slice(None)] * (x.ndim - len(before) - len(after)), *after]
    picks = [np.atleast_1d(np.arange(n)[item]) for n, item in zip(grid.counts, items, strict=True)]
    cuts = tuple(tuple(np.diff(grid.edges_along(a))[at].tolist()) for a, at in enumerate(picks))
    if 0 in (shape := tuple(map(sum, cuts))):
        return as_lazy(np.empty(shape, x.dtype), x.spec)
    return operation(
        "blocks",
        unchanged,
        Chunk(x, [Picks(axis, Table.of_ranges(at, at + 1)) for axis, at in enumerate(picks)]),
        shape=shape,
        chunks=cuts,
        dtype=x.dtype,
        traits=COPY,
        by_edges=True,
    )


def keeping(cuts: Sequence[Any], lengths: Sequence[int]) -> Cuts:
    """`lengths`, but for each axis on which `cuts` lists chunks of which that is the longest."""
    return tuple(
        tuple(map(int, cut)) if _is_uneven(cut) and max(cut, default=0) == length else length
        for cut, length in zip(cuts, lengths, strict=True)
    )


def _is_uneven(cut: Any) -> bool:
    return is_listed(cut) and not lists_regular_chunks(cut)


def lists_regular_chunks(cut: Any) -> bool:
    """Quick for a million chunks, as xarray lists them when it opens an hourly archive."""
    if type(cut) is not tuple or not cut or not 0 < cut[-1] <= cut[0]:
        return False
    return cut.count(cut[0]) >= len(cut) - (cut[-1] < cut[0])


def as_asked(chunks: Any, lengths: Sequence[int], present: Cuts | None = None) -> Cuts:
    """The boundaries that a user's `chunks` lists, given the longest chunk along each axis.

    An axis that it leaves open keeps its `present` ones.
    """
    entries = entries_of(chunks, len(lengths))
    pairs = zip(entries, present or lengths, strict=True)
    return keeping([own if entry is None else entry for entry, own in pairs], lengths)


def cut_as_asked(x: Lazy, chunks: Any) -> Lazy:
    """A new array in regular chunks, with the boundaries that `chunks` lists, if it lists any."""
    return reblocked(x, as_asked(chunks, chunk_shape(x))) if x.size else x


def entries_of(chunks: Any, ndim: int) -> list[Any]:
    """What any spelling of `chunks` says of each axis, with None for nothing."""
    if isinstance(chunks, Mapping):
        given = {normalize_axis_index(axis, ndim): entry for axis, entry in chunks.items()}
        return [given.get(axis) for axis in range(ndim)]
    if not is_listed(chunks) or not ndim:
        return [chunks] * ndim
    if ndim == 1 < len(chunks) and not any(map(is_listed, chunks)):
        return [chunks]
    if len(chunks) != ndim:
        raise ValueError(f"chunks={chunks!r} must have one entry for each of {ndim} axes")
    return list(chunks)


def is_listed(entry: Any) -> bool:
    return isinstance(entry, Sequence | np.ndarray) and not isinstance(entry, str)

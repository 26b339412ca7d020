"""Laying arrays end to end."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from torchcubed.array_api.rules.axes import joined_axis
from torchcubed.compat.internals import LazyZarrArray, storage_of
from torchcubed.lazy.build import (
    Block,
    Lazy,
    Picks,
    Shape,
    Spans,
    Stream,
    chunk_bytes,
    chunk_ranges,
    chunk_shape,
    cuts_of,
    fitted_chunks,
    fitted_grid,
    grid_of,
)
from torchcubed.lazy.chunking import recut
from torchcubed.lazy.grids import as_asked, common_cut
from torchcubed.lazy.operands import as_lazy, default_chunks, shrunk, spec_of
from torchcubed.lazy.recipes import snapshot
from torchcubed.lazy.shapes.moves import array_of, is_lazy, moved
from torchcubed.lazy.shapes.rechunking import chunk_lengths
from torchcubed.plan.declared import COPY
from torchcubed.plan.grid import Cut, replaced
from torchcubed.plan.options import options_of
from torchcubed.plan.reads import Table

# Each operand has a table with a row for each chunk of the result, and each task looks at every
# operand. So more parts than this are joined in a tree, whose levels only pass chunks on.
_MOST_PARTS = 16
# By the storage of a concatenation: its axis and its operands, which a longer one can take over.
_PARTS: WeakKeyDictionary[Any, tuple[int, list[Lazy]]] = WeakKeyDictionary()


class Part(NamedTuple):
    array: Lazy
    start: int  # where in the result its first element belongs, which may be before the beginning


def concatenated(
    label: str,
    arrays: Sequence[Any],
    axis: int,
    dtype: Any = None,
    casting: Any = "same_kind",
    chunks: Any = None,
) -> Lazy:
    """Arrays with any dtypes and chunks, lazy or not, joined along an axis that they have.

    Along that axis each keeps its chunks, as on Dask.
    """
    spec, arrays = spec_of(*arrays), list(map(array_of, arrays))
    axis = joined_axis([x.shape for x in arrays], axis)
    kinds = [np.empty(0, each) for each in dict.fromkeys(x.dtype for x in arrays)]
    dtype = np.concatenate(kinds, dtype=dtype, casting=casting).dtype
    shape = replaced(arrays[0].shape, axis, sum(x.shape[axis] for x in arrays))
    if 0 in shape:
        return as_lazy(np.empty(shape, dtype), spec)
    arrays = [x for x in arrays if x.size]
    model = max(arrays, key=lambda x: (is_lazy(x), x.size))
    lengths = chunk_shape(model) if is_lazy(model) else default_chunks(shape, dtype, spec)
    (room,) = default_chunks((1 << 60,), dtype, spec)
    room = max(room, math.prod(lengths) * model.dtype.itemsize // max(dtype.itemsize, 1))
    lengths = shrunk(lengths, room)
    owns = list(dict.fromkeys(cuts_of(x) for x in arrays if is_lazy(x)))
    cuts = [common_cut([own[a] for own in owns], n, lengths[a]) for a, n in enumerate(shape)]
    longest = max(1, room // math.prod(replaced(lengths, axis)))
    parts = [_part(x, spec, axis, cuts, longest) for x in arrays]
    if options_of(spec):
        parts = [each for x in parts for each in _operands_of(x, axis, dtype)]
        result = _tree(label, parts, axis, dtype)
    else:  # plain Cubed stores only regular chunks
        starts = itertools.accumulate((x.shape[axis] for x in parts), initial=0)
        result = joined(label, list(map(Part, parts, starts)), axis, shape, lengths, dtype)
    if chunks is None:
        return result
    lengths = chunk_lengths(chunks, shape, chunk_shape(result), dtype, spec)
    return recut(result, as_asked(chunks, lengths, cuts_of(result)))


def _part(x: Any, spec: Any, axis: int, cuts: Sequence[Cut], longest: int) -> Lazy:
    """`x` in the result's chunks. Along `axis` those are its own, unless they exceed `longest`."""
    own, length = (cuts_of(x)[axis], chunk_shape(x)[axis]) if is_lazy(x) else [x.shape[axis]] * 2
    wanted = replaced(cuts, axis, own if length <= longest else shrunk([length], longest)[0])
    return snapshot(recut(as_lazy(x, spec, fitted_grid(wanted, x.shape).largest), wanted))


def _operands_of(x: Lazy, axis: int, dtype: np.dtype[Any]) -> list[Lazy]:
    """Those of `x` if it was joined alike, so that a loop of concatenations makes no long chain."""
    is_planned = isinstance(storage_of(x), LazyZarrArray)  # Zarr's own arrays cannot be hashed
    along, parts = _PARTS.get(storage_of(x), (None, [])) if is_planned else (None, [])
    return parts if along == axis and x.dtype == dtype else [x]


def _tree(label: str, parts: list[Lazy], axis: int, dtype: np.dtype[Any]) -> Lazy:
    while len(parts) > 2 * _MOST_PARTS:
        groups = range(0, len(parts), _MOST_PARTS)
        parts = [_tree(label, parts[i : i + _MOST_PARTS], axis, dtype) for i in groups]
    while len(parts) > _MOST_PARTS:
        # Joining the neighbours with the fewest chunks keeps the tree shallow as it grows.
        counts, width = [grid_of(x).counts[axis] for x in parts], _MOST_PARTS // 2
        first = int(np.convolve(counts, np.ones(width), "valid").argmin())
        group = _tree(label, parts[first : first + width], axis, dtype)
        parts = list(replaced(parts, first, group, count=width))
    if len(parts) == 1 and parts[0].dtype == dtype:
        return snapshot(parts[0])
    lengths = [grid_of(x).lengths_along(axis) for x in parts]
    cut = tuple(itertools.chain(*lengths))
    operands, indices = [], np.arange(len(cut))
    for x, own in zip(parts, lengths, strict=True):
        is_its = (indices >= 0) & (indices < len(own))
        picks = Picks(axis, Table.of_ranges(indices * is_its, (indices + 1) * is_its))
        operands.append(Stream(x, replaced(range(x.ndim), axis, picks)))
        indices = indices - len(own)
    result = moved(
        label,
        partial(_only_chunk, dtype),
        *operands,
        shape=replaced(parts[0].shape, axis, sum(cut)),
        chunks=replaced(cuts_of(parts[0]), axis, cut),
        dtype=dtype,
        lanes=replaced(range(parts[0].ndim), axis),
        selectable=range(parts[0].ndim),
        operand_bytes=2 * max(map(chunk_bytes, parts)),
        by_edges=True,
        traits=COPY._replace(picks=all(x.dtype == dtype for x in parts)),
    )
    _PARTS[storage_of(result)] = axis, parts
    return result


def _only_chunk(dtype: np.dtype[Any], *streams: Iterator[Any]) -> Any:
    chunk = next(itertools.chain(*streams))
    return chunk if chunk.dtype == dtype else chunk.astype(dtype)


def joined(
    label: str, parts: list[Part], axis: int, shape: Shape, chunks: Shape, dtype: Any
) -> Lazy:
    """In regular chunks, from parts that cover the result and have those on the other axes."""
    chunks = fitted_chunks(chunks, shape)
    edges = np.stack(chunk_ranges(shape[axis], chunks[axis]))
    return moved(
        label,
        partial(_end_to_end, axis, np.dtype(dtype)),
        *(
            Block(
                x, replaced(range(x.ndim), axis, Spans(axis, *(edges - at).clip(0, x.shape[axis])))
            )
            for x, at in parts
        ),
        shape=shape,
        chunks=chunks,
        dtype=dtype,
        lanes=replaced(range(len(shape)), axis),
        operand_bytes=2 * max(chunk_bytes(x) for x, _ in parts)
        + math.prod(chunks) * max(x.dtype.itemsize for x, _ in parts),
    )


def _end_to_end(axis: int, dtype: np.dtype[Any], *blocks: Any) -> Any:
    used = [x if x.dtype == dtype else x.astype(dtype) for x in blocks if x.shape[axis]]
    return used[0] if len(used) == 1 else np.concatenate(used, axis)

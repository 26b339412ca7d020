"""Cutting chunks at the read, so that no piece is stored.

To have `f(x)` in pieces, each task decodes a chunk of x, takes its piece and applies f to that.
The cut goes up through every operation that is separable along the axes that are cut, so no task
computes or carries more than its own lanes. A piece that has tiles of its own is decoded alone.
"""

import math
from collections.abc import Sequence
from typing import Any

import zarr

from torchcubed.chunks.layout import read_lengths
from torchcubed.chunks.stored import StoredArray
from torchcubed.lazy.build import Lazy, Shape, chunk_shape, fitted_chunks
from torchcubed.lazy.chunking import can_cut, copies_before, in_blocks, rechunked, widened
from torchcubed.lazy.lineage import lanes_of, lineage_of, share_of
from torchcubed.lazy.separable import is_generated, is_large, load_of


def cut(x: Lazy, chunks: Sequence[int]) -> Lazy:
    """`x` in chunks of these lengths. Pieces are joined after the cut, where a length grows.

    It is a `rechunk` if that is cheaper than reading each stored chunk once for each of its pieces.
    """
    chunks = fitted_chunks(chunks, x.shape)
    share = share_of(chunks, chunk_shape(x))
    is_free = is_generated(x) and all(
        new >= old or axis in lanes_of(x)
        for axis, (new, old) in enumerate(zip(chunks, chunk_shape(x), strict=True))
    )
    if share == 1 or not (
        is_free or can_cut(x, load_of(x).rereads / share) or _is_read_in_tiles(x, chunks)
    ):
        return rechunked(x, chunks)
    made: dict[tuple[str, Shape], Lazy] = {}  # so that an operand of two operations is cut once

    def recut(x: Lazy, chunks: Sequence[int], exactly: bool = True) -> Lazy:
        """Without `exactly`, only the operations that make `x` are cut, and not their sources."""
        own, lineage = chunk_shape(x), lineage_of(x)
        chunks = fitted_chunks(chunks, x.shape)
        lanes = lineage.lanes if lineage else ()
        narrow = tuple(min(n, chunks[a]) if a in lanes else n for a, n in enumerate(own))
        if lineage and narrow != own:
            if (lineage.origin, narrow) not in made:
                made[lineage.origin, narrow] = lineage.rebuild(narrow, recut)
            x = made[lineage.origin, narrow]
        if not exactly or chunk_shape(x) == chunks:
            return x
        if (x.name, chunks) not in made:
            made[x.name, chunks] = in_blocks(x, chunks)
        return made[x.name, chunks]

    return recut(x, chunks)


def cut_to_transpose(x: Lazy, chunks: Shape) -> Lazy:
    """`x`, in narrower chunks if those are free to read and reach `chunks` with one copy, not two.

    A task that takes a strip of each map holds more maps, so its pieces of series are longer.
    """
    if not is_large(x):
        return x
    old = lengths = chunk_shape(x)
    least, copies = tuple(map(min, old, chunks)), [(copies_before(x, chunks), x)]
    while copies[-1][0] > 1 and lengths != least:
        lengths = widened(least, math.prod(lengths) / math.prod(least) / 2, old, x.shape)
        if not _is_read_in_tiles(x, lengths):
            break
        narrower = cut(x, lengths)
        copies.append((copies_before(narrower, chunks), narrower))
    return min(copies, key=lambda each: each[0])[1]


def _is_read_in_tiles(x: Lazy, chunks: Shape) -> bool:
    """Whether the planner can read each piece alone, so that any number of them costs one read."""
    piece, sources = tuple(map(min, chunks, chunk_shape(x))), load_of(x).sources.values()

    def has_tiles(source: Any) -> bool:
        if not (isinstance(source, zarr.Array) and source.ndim == x.ndim):
            return False
        # Equal lengths are the sign that the axes which are cut are the source's own.
        axes = zip(piece, read_lengths(source), source.shape, x.shape, strict=True)
        is_alike = all(type(own) is int and (n >= own or a == b) for n, own, a, b in axes)
        return is_alike and StoredArray(source).is_cheap_part(
            tuple(map(min, piece, read_lengths(source)))
        )

    return is_large(x) and bool(sources) and all(has_tiles(each.storage) for each in sources)

"""Stretching axes of length one."""

from functools import partial
from typing import Any

import numpy as np

from torchcubed.lazy.build import Chunk, Lazy, Shape, chunk_shape, fitted_chunks
from torchcubed.lazy.chunking import grown_room, rechunked
from torchcubed.lazy.operands import shrunk
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.recipes import snapshot, with_recipe
from torchcubed.lazy.shapes.moves import extent, lazy, moved, stand_in
from torchcubed.lazy.shapes.rechunking import chunk_lengths


def broadcast_to(array: Any, shape: Any, subok: bool = False, *, chunks: Any = None) -> Lazy:
    """Stretch an array to a shape.

    >>> np.broadcast_to(cubed.arange(2, spec=spec), (2, 2)).tolist()
    [[0, 1], [0, 1]]
    """
    x = snapshot(lazy(array))
    shape = np.broadcast_to(stand_in(x.shape), shape).shape
    added = len(shape) - x.ndim
    own = {added + a: n for a, n in enumerate(chunk_shape(x)) if x.shape[a] == shape[added + a]}
    lengths = shrunk([own.get(a, n) for a, n in enumerate(shape)], grown_room(x), keep=list(own))
    if chunks is not None:
        lengths = chunk_lengths(chunks, shape, lengths, x.dtype, x.spec)
    if shape == x.shape:
        return rechunked(x, lengths)
    return with_recipe(_stretched(x, shape, lengths), partial(_stretched, x, shape), x)


def _stretched(x: Lazy, shape: Shape, chunks: Shape) -> Lazy:
    chunks, added = fitted_chunks(chunks, shape), len(shape) - x.ndim
    return moved(
        "broadcast_to",
        partial(_stretched_chunk, shape, chunks),
        Chunk(rechunked(x, chunks[added:]), range(added, len(shape))),
        shape=shape,
        chunks=chunks,
        block_id=True,
    )


def _stretched_chunk(shape: Shape, chunks: Shape, chunk: ChunkArray, *, block_id: Shape) -> Any:
    return np.broadcast_to(chunk, tuple(map(len, map(extent, block_id, chunks, shape))))


def broadcast_shapes(*shapes: Any) -> Shape:
    """The shape that arrays of these shapes broadcast to.

    >>> torchcubed.lazy.broadcast_shapes((2, 1), (3,))
    (2, 3)
    """
    return np.broadcast_shapes(*shapes)


def broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[Lazy, ...]:
    """Stretch arrays to their common shape.

    >>> [x.shape for x in np.broadcast_arrays(cubed.ones((2, 1), spec=spec), np.ones(3))]
    [(2, 3), (2, 3)]
    """
    lazies = [lazy(x, *arrays) for x in arrays]
    shape = np.broadcast_shapes(*(x.shape for x in lazies))
    return tuple(broadcast_to(x, shape) for x in lazies)

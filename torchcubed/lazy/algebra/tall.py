"""QR and SVD of a matrix with too many rows for one task, by factorising the chunks' own factors.

The method is the direct TSQR of Benson, Gleich and Demmel (2013).
"""

from functools import partial
from typing import Any

import numpy as np

from torchcubed import array_api
from torchcubed.lazy.build import (
    Block,
    Chunk,
    Lazy,
    Picks,
    Spans,
    chunk_ranges,
    chunk_shape,
    evened,
    grid_of,
    operation,
)
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.fitting import ROOMY_RESULT, fit
from torchcubed.lazy.protocol import ChunkArray

# Each round shortens the stack of factors by this much if memory allows, and by half at least.
_FAN_IN = 16


def lapack_scratch(dtype: np.dtype[Any]) -> int:
    """Bytes for each element: a copy in double precision, LAPACK's own, and its workspace."""
    return 3 * np.promote_types(dtype, "float64").itemsize


def is_tall(x: Lazy) -> bool:
    return x.ndim == 2 and x.shape[0] > 2 * x.shape[1] > 0


def triangle_of(label: str, x: Lazy) -> Lazy:
    """A square matrix with the singular values of a tall one."""
    return _factorised(label, x, keeps_q=False)[1]


def factors_of(label: str, x: Lazy) -> tuple[list[Lazy], Lazy, Lazy]:
    """The rounds of Q's factors, the matrix that they multiply to give Q, and R.

    The signs are those that LAPACK gives the whole matrix, so they do not depend on the chunks.
    """
    rounds, r = _factorised(label, x, keeps_q=True)
    firsts = (Chunk(q, [Picks(None, [[0]]), 1]) for q in rounds)
    signs, r = operation(
        label,
        partial(_signed, len(rounds) > 1),
        Chunk(r, [0, 1]),
        *firsts,
        shape=[r.shape] * 2,
        chunks=[r.shape] * 2,
        dtype=[r.dtype] * 2,
        extra_bytes=r.size * lapack_scratch(r.dtype),
    )
    return rounds, signs, r


def multiplied_out(label: str, rounds: list[Lazy], right: Lazy) -> Lazy:
    for q in reversed(rounds):
        spans = Spans(0, *chunk_ranges(right.shape[0], q.shape[1]))
        right = operation(
            label,
            _times,
            Chunk(q, [0, 1]),
            Block(right, [spans, 1]),
            shape=q.shape,
            chunks=chunk_shape(q),
            dtype=q.dtype,
        )
    return right


def _factorised(label: str, x: Lazy, *, keeps_q: bool) -> tuple[list[Lazy], Lazy]:
    rounds, width, scratch = [], x.shape[1], lapack_scratch(x.dtype)
    rows = fit(
        label,
        [(x, "ij")],
        [("ij", x.dtype.itemsize)],
        whole="j",
        scratch=scratch,
        largest=ROOMY_RESULT,
    )["i"]
    while True:
        x = evened(rechunked(x, (max(rows, 2 * width), width)))
        rows, count = chunk_shape(x)[0], grid_of(x).counts[0]
        stacked = (count - 1) * width + min(x.shape[0] - (count - 1) * rows, width)
        *q, x = operation(
            label,
            partial(_qr_of_chunk, keeps_q),
            Chunk(x, [0, 1]),
            shape=[x.shape] * keeps_q + [(stacked, width)],
            chunks=[(rows, width)] * keeps_q + [(width, width)],
            dtype=[x.dtype] * (keeps_q + 1),
            extra_bytes=2 * scratch * rows * width,
        )
        rounds += q
        if count == 1:
            return rounds, x
        rows = min(rows // width, _FAN_IN) * width


def _qr_of_chunk(keeps_q: bool, chunk: ChunkArray) -> Any:
    q, r = array_api.linalg.qr(chunk)
    if lacking := chunk.shape[1] - q.shape[1]:  # a last chunk may be wider than it is long
        q = array_api.concat([q, array_api.zeros_like(q, shape=(len(q), lacking))], axis=1)
    return (q, r) if keeps_q else r


def _times(q: Any, right: Any) -> Any:
    return q[:, : len(right)] @ right


def _signed(has_rounds: bool, r: Any, *firsts: Any) -> tuple[Any, Any]:
    """Householder's method chooses each sign against the pivot of an elimination of Q's top."""
    width = len(r)
    signs = array_api.ones_like(r[0])
    if has_rounds:
        top = firsts[0][:width]
        for q in firsts[1:]:
            top = top @ q[:width]
        for index in range(width):
            signs[index] = np.where(top[0, 0].real < 0, 1, -1)
            top = top[1:, 1:] - top[1:, :1] * top[:1, 1:] / (top[0, 0] - signs[index])
    return np.diag(signs), signs[:, None] * r

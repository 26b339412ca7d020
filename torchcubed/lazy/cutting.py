"""Cutting chunks at the read, so that no piece is stored.

To have `f(x)` in pieces, each task decodes a chunk of x, takes its piece and applies f to that.
The cut goes up through every operation that is separable along the axes that are cut, so no task
computes or carries more than its own lanes.
"""

from collections.abc import Sequence

from torchcubed.lazy.build import Lazy, Shape, chunk_shape, fitted_chunks
from torchcubed.lazy.chunking import can_cut, in_blocks, rechunked
from torchcubed.lazy.lineage import lanes_of, lineage_of, share_of
from torchcubed.lazy.separable import is_generated, load_of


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
    if share == 1 or not (is_free or can_cut(x, load_of(x).rereads / share)):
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

"""Averaging the results of tiles where they overlap, within a chunk and across chunks.

A task adds up its own tiles, over its chunk and a margin around it. A second operation adds each
chunk's margins to its neighbours, so that no tile runs twice.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed.lazy.build import Block, Lazy, Shape, Spans, chunk_shape, operation
from torchcubed.lazy.windows.boundaries import part

BLENDS = (None, "linear", "gaussian")
# So that a pixel that only the rim of one tile covers still has a weight.
_LEAST_WEIGHT = 1e-3


class Cover(NamedTuple):
    """Along one axis: `count` tiles, `step` apart, each with a `margin` on both sides."""

    count: int  # type: ignore[assignment]
    step: int
    margin: int

    @property
    def width(self) -> int:
        return self.step + 2 * self.margin

    def weights(self, blend: str, index: int) -> np.ndarray:
        """Of one tile. At each position those of all the tiles add up to one."""
        to_rim = self.width / 2 - abs(np.arange(self.width) + 0.5 - self.width / 2)
        if blend == "linear":
            own = np.minimum(to_rim, max(2 * self.margin, 0.5))
        else:
            own = np.maximum(np.exp(-0.5 * (4 - 8 * to_rim / self.width) ** 2), _LEAST_WEIGHT)
        total, reach = np.zeros(self.width), (self.width - 1) // self.step
        for other in range(max(index - reach, 0), min(index + reach + 1, self.count)):
            shift = (other - index) * self.step
            start, stop = max(shift, 0), self.width + min(shift, 0)
            total[start:stop] += own[start - shift : stop - shift]
        return own / total


def folded(label: str, sums: Lazy, space: Shape, margins: Shape) -> Lazy:
    """From whole chunks with margins, the array whose last axes have the lengths `space`."""
    first, chunks = sums.ndim - len(space), list(chunk_shape(sums))
    reads: list[Any] = list(range(sums.ndim))
    for axis, margin in enumerate(margins, first):
        starts = np.arange(0, sums.shape[axis], chunks[axis])
        stops = np.minimum(starts + chunks[axis] + margin, sums.shape[axis])
        reads[axis] = Spans(axis, np.maximum(starts - margin, 0), stops)
        chunks[axis] -= 2 * margin
    return operation(
        label,
        partial(_fold, space, tuple(chunks[first:]), margins),
        Block(sums, reads),
        shape=(*sums.shape[:first], *space),
        chunks=tuple(chunks),
        dtype=sums.dtype,
        block_id=True,
        extra_bytes=2 * sums.chunkmem,
    )


def _fold(space: Shape, steps: Shape, margins: Shape, block: Any, *, block_id: Shape) -> Any:
    first = block.ndim - len(space)
    for axis, (length, step, margin) in enumerate(zip(space, steps, margins, strict=True), first):
        start = block_id[axis] * step
        own = margin + (margin if start else 0)
        core = part(block, axis, own, own + step).copy()
        before = (slice(None),) * axis
        if margin and start:
            core[(*before, slice(margin))] += part(block, axis, 0, margin)
        if margin and start + step < length:
            core[(*before, slice(step - margin, step))] += part(block, axis, -margin, None)
        block = part(core, axis, 0, min(step, length - start))
    return block

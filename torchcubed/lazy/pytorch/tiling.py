"""Where the tiles of `map_tiles` lie, and running them for one block of an image."""

import itertools
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcubed.devices.transfers import move
from torchcubed.lazy.build import Block, Lazy, Shape, Spans, chunk_shape, operation
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.windows.boundaries import part
from torchcubed.models import tensors
from torchcubed.models.batches import Batch, Batched, Caller


class Tiling(NamedTuple):
    """Along one spatial axis. Tiles are counted from its start, so chunks don't move them."""

    length: int  # of the axis
    halo: int
    width: int  # of what the function gets
    step: int  # from one tile to the next
    per_block: int = 1

    @property
    def count(self) -> int:  # type: ignore[override]
        return -(-self.length // self.step)

    @property
    def block(self) -> int:
        return self.per_block * self.step


class Cut(NamedTuple):
    """What is kept of one output for a tile."""

    channels: int | None  # None if it has no such axis
    starts: Shape  # of what is kept
    margins: Shape  # kept on each side of the tile, to be blended
    dtype: np.dtype[Any]


def on_tiles(
    batched: Batched,
    size: int,
    tilings: Sequence[Tiling],
    cuts: Sequence[Cut],
    blend: str | None,
    block: ChunkArray,
    *,
    block_id: Shape,
) -> Any:
    """Each output for the block, with an axis of channels. Blended ones keep their margins."""
    ndim = len(tilings)
    indices, has_images = block_id[-ndim:], block.ndim == ndim + 2
    firsts = [index * t.per_block for index, t in zip(indices, tilings, strict=True)]
    counts = [min(t.per_block, t.count - first) for first, t in zip(firsts, tilings, strict=True)]
    images = len(block) if has_images else 1
    places = list(itertools.product(range(images), *map(range, counts)))
    call = Caller(batched, [block], len(places) / size)
    source = tensors.shared_tensor(block, call.device)
    source = source.reshape(images, -1, *source.shape[-ndim:])

    outputs = []
    for cut in cuts:
        if any(cut.margins):
            space = [t.block + 2 * margin for t, margin in zip(tilings, cut.margins, strict=True)]
        else:
            space = [
                min(t.block, t.length - i * t.block) for i, t in zip(indices, tilings, strict=True)
            ]
        output = call.empty((images, cut.channels or 1, *space), cut.dtype)
        outputs.append(output.zero_() if any(cut.margins) else output)

    @cache
    def weights(axis: int, index: int, margin: int, dtype: torch.dtype) -> torch.Tensor:
        t = tilings[axis]
        values = Cover(t.count, t.step, margin).weights(str(blend), firsts[axis] + index)
        shaped = torch.from_numpy(values).to(dtype).reshape(-1, *[1] * (ndim - 1 - axis))
        return move(shaped, call.device)

    for start in range(0, len(places), size):
        some = places[start : start + size]
        parts = call(partial(_batch, source, tilings, some))
        for cut, output, piece in zip(cuts, outputs, parts, strict=True):
            widths = [t.step + 2 * margin for t, margin in zip(tilings, cut.margins, strict=True)]
            for result, (image, *place) in zip(piece, some, strict=True):
                target = _window(output[image], _corner(tilings, place), widths)
                kept = _window(result, cut.starts, target.shape[1:])
                if any(cut.margins):
                    for axis, (index, margin) in enumerate(zip(place, cut.margins, strict=True)):
                        kept = kept * weights(axis, index, margin, output.dtype)
                    target.add_(kept)
                else:
                    target.copy_(kept)
    return call.chunks([each if has_images else each[0] for each in outputs])


def _corner(tilings: Sequence[Tiling], place: Sequence[int]) -> list[int]:
    return [index * t.step for index, t in zip(place, tilings, strict=True)]


def _window(x: torch.Tensor, starts: Sequence[int], widths: Sequence[int]) -> torch.Tensor:
    index: Any = (..., *(slice(a, a + n) for a, n in zip(starts, widths, strict=True)))
    return x[index]


def _batch(source: torch.Tensor, tilings: Sequence[Tiling], places: Sequence[Shape]) -> Batch:
    widths = [t.width for t in tilings]
    batch = tensors.empty_like_rows(source, (len(places), source.shape[1], *widths))
    for row, (image, *place) in enumerate(places):
        batch[row] = _window(source[image], _corner(tilings, place), widths)
    return [batch]


# Averaging the results of tiles where they overlap, within a chunk and across chunks.
#
# A task adds up its own tiles, over its chunk and a margin around it. A second operation adds each
# chunk's margins to its neighbours, so that no tile runs twice.


BLENDS = (None, "linear", "gaussian")
# No blending weight is lower, so a pixel that only one tile's rim covers still has a value.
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
        """The blending weights of one tile. At each position, all tiles' weights add up to one."""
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
    """Add each chunk's margins to its neighbours, giving last axes of the lengths `space`."""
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


def _fold(space: Shape, steps: Shape, margins: Shape, block: ChunkArray, *, block_id: Shape) -> Any:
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

"""Where the tiles of `map_tiles` lie, and running them for one block of an image."""

import math
import operator
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcubed.devices.driver import CPU
from torchcubed.devices.transfers import move
from torchcubed.lazy.build import Block, Lazy, Shape, Spans, chunk_shape, operation
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.windows.boundaries import part
from torchcubed.models import tensors
from torchcubed.models.batches import Batch, Batched, Caller

# Operations that take their operands in any layout, by the beginnings of their names. A function
# that uses any other, such as `view`, may rely on the usual layout.
_TAKING_ANY_LAYOUT = re.compile(
    "convolution|native_batch_norm|_native_batch_norm|(max|avg)_pool2d|upsample_|pixel_|cat$|slice$"
    "|constant_pad_nd|(reflection|replication)_pad2d|empty$|_to_copy|clone|_softmax|argmax"
    "|(add|sub|mul|div|relu|leaky_relu|gelu|silu|elu|sigmoid|tanh|hardtanh|hardswish|clamp)_?$"
)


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
    """What is kept of one output for a tile, in that output's own pixels."""

    channels: int | None  # None if it has no such axis
    scales: tuple[Fraction, ...]  # its pixels for each pixel of the image
    space: Shape  # of the whole result
    starts: Shape  # of what is kept
    margins: Shape  # kept on each side of the tile, to be blended
    dtype: np.dtype[Any]
    fill: Any = None  # the value of a skipped tile, if there is a mask

    @property
    def is_blended(self) -> bool:
        return any(self.margins)

    @property
    def depth(self) -> int:
        """The channels that a task makes. Blending around skipped tiles adds one for weights."""
        return (self.channels or 1) + (self.is_blended and self.fill is not None)

    def scaled(self, lengths: Iterable[int]) -> Shape:
        return tuple(math.ceil(n * scale) for n, scale in zip(lengths, self.scales, strict=True))


def prefers_channels_last(operations: set[str], dtypes: Sequence[np.dtype[Any]]) -> bool:
    """Whether tiles on the CPU should have their channels last in memory, as oneDNN's kernels do.

    Each convolution then saves a copy of its input and one of its result. oneDNN has no doubles.
    """
    is_plain = all(map(_TAKING_ANY_LAYOUT.match, operations))
    return is_plain and "convolution" in operations and np.dtype("f8") not in dtypes


def on_tiles(
    batched: Batched,
    size: int,
    tilings: Sequence[Tiling],
    cuts: Sequence[Cut],
    blend: str | None,
    channels_last: bool,
    *blocks: ChunkArray,
    block_id: Shape,
) -> Any:
    """Each output for the blocks, with an axis of channels. Blended ones keep their margins.

    If the cuts have a fill value, the last block is the mask, which has no halo.
    """
    ndim, is_masked = len(tilings), cuts[0].fill is not None
    firsts = [index * t.per_block for index, t in zip(block_id[-ndim:], tilings, strict=True)]
    pairs = list(zip(firsts, tilings, strict=True))
    lead = np.broadcast_shapes(*(each.shape[: -ndim - 1] for each in blocks))
    wanted = np.ones((*lead, *(min(t.per_block, t.count - first) for first, t in pairs)), bool)
    if is_masked:
        wanted &= _any_in_each_tile(blocks[-1], tilings)
        blocks = blocks[:-1]
    places, skipped = (list(map(tuple, np.argwhere(each).tolist())) for each in (wanted, ~wanted))
    call = Caller(batched, blocks, len(places) / size)
    sources = [tensors.shared_tensor(each, call.device) for each in blocks]
    sources = [each.expand(*lead, -1 if each.ndim > ndim else 1, *[-1] * ndim) for each in sources]

    outputs = []
    for cut in cuts:
        if cut.is_blended:
            space = _widened(cut.scaled(t.block for t in tilings), cut.margins)
        else:
            space = cut.scaled(min(t.block, t.length - first * t.step) for first, t in pairs)
        output = call.empty((*lead, cut.depth, *space), cut.dtype)
        outputs.append(output.zero_() if cut.is_blended else output)

    @cache
    def weights(axis: int, index: int, step: int, margin: int, dtype: torch.dtype) -> torch.Tensor:
        values = Cover(tilings[axis].count, step, margin).weights(str(blend), firsts[axis] + index)
        shaped = torch.from_numpy(values).to(dtype).reshape(-1, *[1] * (ndim - 1 - axis))
        return move(shaped, call.device)

    stepss = [cut.scaled(t.step for t in tilings) for cut in cuts]
    for start in range(0, len(places), size):
        some = places[start : start + size]
        parts = call(partial(_batch, sources, tilings, some, channels_last and call.device == CPU))
        for cut, steps, output, part_of_output in zip(cuts, stepss, outputs, parts, strict=True):
            for result, place in zip(part_of_output, some, strict=True):
                target = _tile_of(output, place, steps, _widened(steps, cut.margins))
                kept = _window(result, cut.starts, target.shape[1:])
                if not cut.is_blended:
                    target.copy_(kept)
                    continue
                along = zip(range(ndim), place[-ndim:], steps, cut.margins, strict=True)
                weight = reduce(torch.mul, [weights(*each, output.dtype) for each in along])
                target[: cut.channels or 1].add_(kept * weight)
                if is_masked:
                    target[-1].add_(weight)
    for cut, steps, output in zip(cuts, stepss, outputs, strict=True):
        for place in skipped:
            target = _tile_of(output, place, steps, _widened(steps, cut.margins))
            if cut.is_blended:  # NaN outlasts the weights that neighbours add
                _window(target[-1], cut.margins, steps).fill_(math.nan)
            else:
                target.fill_(cut.fill)
    return call.chunks(outputs)


def _any_in_each_tile(mask: ChunkArray, tilings: Sequence[Tiling]) -> np.ndarray:
    """The host decides which tiles run, so it reads back one byte for each from a device."""
    found = tensors.shared_tensor(mask, tensors.home_of(mask)).any(-len(tilings) - 1)
    for axis, t in enumerate(tilings, -len(tilings)):
        found = torch.stack([each.any(axis) for each in found.split(t.step, axis)], axis)
    return tensors.as_numpy(found)


def _widened(lengths: Shape, margins: Shape) -> Shape:
    return tuple(n + 2 * margin for n, margin in zip(lengths, margins, strict=True))


def _tile_of(x: torch.Tensor, place: Shape, steps: Shape, widths: Shape) -> torch.Tensor:
    """`place` is the position along the leading axes, and then the tile's index along each axis."""
    image, indices = place[: -len(steps)], place[-len(steps) :]
    return _window(x[image], list(map(operator.mul, indices, steps)), widths)


def _window(x: torch.Tensor, starts: Sequence[int], widths: Sequence[int]) -> torch.Tensor:
    index: Any = (..., *(slice(a, a + n) for a, n in zip(starts, widths, strict=True)))
    return x[index]


def _batch(
    sources: Sequence[torch.Tensor],
    tilings: Sequence[Tiling],
    places: Sequence[Shape],
    channels_last: bool,
) -> Batch:
    steps, widths = tuple(t.step for t in tilings), tuple(t.width for t in tilings)
    batches = []
    for source in sources:
        shape = [len(places), *widths]
        shape.insert(len(shape) if channels_last else 1, source.shape[-len(tilings) - 1])
        batch = tensors.empty_like_rows(source, tuple(shape))
        batches.append(batch.movedim(-1, 1) if channels_last else batch)
        for row, place in enumerate(places):
            batches[-1][row] = _tile_of(source, place, steps, widths)
    return batches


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


def folded(label: str, sums: Lazy, space: Shape, margins: Shape, fill: Any) -> Lazy:
    """Add each chunk's margins to its neighbours, giving last axes of the lengths `space`.

    With a `fill`, the last channel holds the weights of the tiles that ran, and NaN for the rest.
    """
    first, chunks = sums.ndim - len(space), list(chunk_shape(sums))
    reads: list[Any] = list(range(sums.ndim))
    for axis, margin in enumerate(margins, first):
        starts = np.arange(0, sums.shape[axis], chunks[axis])
        stops = np.minimum(starts + chunks[axis] + margin, sums.shape[axis])
        reads[axis] = Spans(axis, np.maximum(starts - margin, 0), stops)
        chunks[axis] -= 2 * margin
    chunks[first - 1] -= fill is not None
    return operation(
        label,
        partial(_fold, space, tuple(chunks[first:]), margins, fill),
        Block(sums, reads),
        shape=(*sums.shape[: first - 1], chunks[first - 1], *space),
        chunks=tuple(chunks),
        dtype=sums.dtype,
        block_id=True,
        extra_bytes=2 * sums.chunkmem,
    )


def _fold(
    space: Shape, steps: Shape, margins: Shape, fill: Any, block: ChunkArray, *, block_id: Shape
) -> Any:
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
    if fill is None:
        return block
    sums, weights = part(block, first - 1, 0, -1), part(block, first - 1, -1, None)
    return np.where(np.isnan(weights), fill, sums / weights)

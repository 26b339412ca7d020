"""Where the tiles of `map_tiles` lie, and running them for one block of an image."""

import itertools
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcubed.devices.transfers import move
from torchcubed.lazy.build import Shape
from torchcubed.lazy.verbs.blending import Cover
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
    block: Any,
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
        for cut, output, part in zip(cuts, outputs, parts, strict=True):
            widths = [t.step + 2 * margin for t, margin in zip(tilings, cut.margins, strict=True)]
            for result, (image, *place) in zip(part, some, strict=True):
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

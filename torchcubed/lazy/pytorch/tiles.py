"""`map_tiles`: a model over an image of any size, a tile and its halo at a time."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from torchcubed.compat.internals import get_buffer_copies
from torchcubed.lazy.build import Chunk, Lazy, Shape, chunk_bytes, chunk_shape, operation
from torchcubed.lazy.chunking import can_read_in, rechunked
from torchcubed.lazy.pytorch.arguments import (
    batched_function,
    is_text,
    labelled,
    lazy_arrays,
    lengths,
)
from torchcubed.lazy.pytorch.batches import FEWEST_IN_A_BATCH
from torchcubed.lazy.pytorch.tiling import BLENDS, Cut, Tiling, folded, on_tiles
from torchcubed.lazy.pytorch.trials import Budget, Row, tried
from torchcubed.lazy.shapes.finer_forms import with_finer_form
from torchcubed.lazy.shapes.views import rearranged
from torchcubed.lazy.windows.boundaries import RULES, Boundary, Extent
from torchcubed.lazy.windows.halos import blocks_of, filled_with
from torchcubed.lazy.windows.padding import pad
from torchcubed.lazy.write_through import snapshot
from torchcubed.models.batches import Batched, Output
from torchcubed.models.results import nested, place
from torchcubed.plan.declared import USERS

_REMEDY = "Check that channels come before the spatial axes, and whether it needs multiple_of="
# How much longer the sides of a second trial tile are.
_LEAST_GROWTH = 16


def map_tiles(
    f: Callable[..., Any],
    x: Any,
    *,
    tile: Sequence[int],
    halo: int | Sequence[int] = 0,
    multiple_of: int | Sequence[int] = 1,
    pad_mode: Any = "reflect",
    blend: str | None = None,
    batch_size: int | None = None,
    autocast: Any = None,
) -> Any:
    """Apply a module, or a function of tensors, to an image of any size, tile by tile.

    >>> image = cubed.ones((3, 50, 70), dtype="float32", chunks=(3, 20, 20), spec=spec)
    >>> torchcubed.map_tiles(torch.nn.Conv2d(3, 5, 3), image, tile=(32, 32), halo=1).shape
    (5, 50, 70)

    The last `len(tile)` axes of `x` are spatial: it is `(*space)`, `(C, *space)` or
    `(N, C, *space)`. `f` always gets `(batch, C, *space)`: a tile and its halo, extended at its end
    to `multiple_of`. It may return the halo or not, any number of channels, and a tuple or a dict.
    With no blending and a halo as deep as it sees, the result is `f` of the whole padded image.

    Args:
        pad_mode: The mode of `np.pad` that fills in what lies beyond the image.
        blend: None cuts the halo off. "linear" and "gaussian" average where tiles overlap.
        batch_size: The most tiles in a call. By default it is chosen to fit `allowed_mem`.
        autocast: `torch.bfloat16` or `torch.float16`, for `torch.autocast`.
    """
    batched, batch_size = batched_function("map_tiles", f, batch_size, autocast)
    tile = lengths("tile", tile, 1)
    ndim, name = len(tile), batched.name
    halos, units = lengths("halo", halo, 0, ndim), lengths("multiple_of", multiple_of, 1, ndim)
    if blend not in BLENDS:
        raise ValueError(f"blend={blend!r} must be one of {BLENDS}")
    (image,) = map(snapshot, lazy_arrays(name, [x]))
    if not 0 <= image.ndim - ndim <= 2 or not image.size or is_text(image):
        raise ValueError(
            f"{name} with tile={tile} needs numbers of shape (*space), (C, *space) or "
            f"(N, C, *space), with {ndim} spatial axes and none empty. It was given "
            f"{image.dtype} of shape {image.shape}"
        )
    np.pad(np.ones(2), 1, pad_mode)  # NumPy knows which modes there are
    lead, space = image.shape[:-ndim], image.shape[-ndim:]
    tile = tuple(t if n <= t else max(t, u) for n, t, u in zip(space, tile, units, strict=True))
    widths = tuple(-(-(t + 2 * h) // u) * u for t, h, u in zip(tile, halos, units, strict=True))
    row, budget = Row((*(lead[-1:] or (1,)), *widths), image.dtype), Budget.of(batched, image)
    what = f"tiles of shape {row.shape}"
    budget.check(row.nbytes, what, "use a smaller tile")

    batched, nesting, activations = tried(batched, [row], batch_size or 2, budget, _REMEDY)
    _check_resolution(batched, row, units, budget)
    cuts = [_cut(name, each, row.shape, tile, halos, blend) for each in batched.outputs]
    tilings = list(map(_tiling, space, tile, halos, widths, units))
    blocks = _Blocks(image, tilings, cuts)
    tiles = math.prod(lead[:-1]) * math.prod(t.count for t in tilings)
    size = min(batch_size or budget.batch_size(activations, blocks.bytes_for(blocks.least)), tiles)
    remedy = "lower batch_size or tile, or allow more memory"
    needed = activations.bytes_for(size) + blocks.bytes_for(blocks.least)
    budget.check(needed, f"a batch of {size} {what}", remedy)
    fewest = size if batch_size else min(size, FEWEST_IN_A_BATCH)
    chosen = blocks.chosen(fewest, budget.room - activations.bytes_for(size))

    def in_blocks(images: int, *counts: int) -> list[Lazy]:
        grouped = [t._replace(per_block=count) for t, count in zip(tilings, counts, strict=True)]
        batch = min(size, images * math.prod(counts))
        source = _blocks(name, image, images, grouped, pad_mode)
        function = partial(on_tiles, batched, batch, grouped, cuts, blend)
        made = _mapped(batched, function, source, grouped, cuts, activations.bytes_for(batch))
        return [_finished(name, y, cut, lead, space) for y, cut in zip(made, cuts, strict=True)]

    # A small slice of a result takes it from blocks of the fewest tiles.
    finest = cache(partial(in_blocks, *blocks.least))
    results = {}
    for index, y in enumerate(in_blocks(*chosen)):
        y = with_finer_form(y, partial(_nth, finest, index))
        path, origins = batched.outputs[index].path, _origins(cuts[index], lead, image.ndim)
        results[path] = labelled(y, [x], origins, path, "channel")
    return nested(nesting, results.__getitem__)


def _nth(build: Callable[[], list[Lazy]], index: int) -> Lazy:
    return build()[index]


def _has_channels(cut: Cut, lead: Shape) -> bool:
    return not (cut.channels is None or (cut.channels == 1 and not lead))


def _finished(name: str, y: Lazy, cut: Cut, lead: Shape, space: Shape) -> Lazy:
    """One output, blended, and without an axis of channels that the user would not expect."""
    y = folded(name, y, space, cut.margins) if any(cut.margins) else y
    if _has_channels(cut, lead):
        return y
    return rearranged(name, y, [a for a in range(y.ndim) if a != y.ndim - len(space) - 1])


def _origins(cut: Cut, lead: Shape, ndim: int) -> list[int | None]:
    """For each axis of an output, the axis of the image that it stands for, if any."""
    if _has_channels(cut, lead) and lead[-1:] == (cut.channels,):
        return list(range(ndim))
    return [*range(len(lead) - 1), *[None] * _has_channels(cut, lead), *range(len(lead), ndim)]


def _tiling(length: int, tile: int, halo: int, width: int, unit: int) -> Tiling:
    # A model that pools sees the whole image's grid only in tiles that start at a multiple.
    return Tiling(length, halo, width, tile if length <= tile else tile // unit * unit)


def _check_resolution(batched: Batched, row: Row, units: Shape, budget: Budget) -> None:
    """A smaller result may be cropped or scaled. Only a cropped one grows as its input does."""
    ndim, widths = len(units), row.shape[1:]
    spaces = {each.path: each.shape[-ndim:] for each in batched.outputs if len(each.shape) >= ndim}
    growth = [0] * ndim
    for space in filter(all, spaces.values()):
        for axis, (width, made, unit) in enumerate(zip(widths, space, units, strict=True)):
            if made != width:
                least = max(_LEAST_GROWTH, 2 * width // made, growth[axis])
                growth[axis] = -(-least // unit) * unit
    if not any(growth):
        return
    larger = row._replace(shape=(row.shape[0], *map(operator.add, widths, growth)))
    try:
        outputs = tried(batched, [larger], 1, budget, _REMEDY)[0].outputs
    except ValueError:  # it takes only one size
        return
    for output in outputs:
        space = spaces.get(output.path, ())
        for made, then, more in zip(space, output.shape[-ndim:], growth, strict=False):
            # A function that cuts out the tile by fixed indices does not grow at all.
            if 0 < then - made < more or (more and then - made >= 2 * more):
                raise ValueError(
                    f"{batched.name} changes the resolution{place(output.path)}: it makes {space} "
                    f"of {widths}, and {output.shape[-ndim:]} of {larger.shape[1:]}. Resize the "
                    "result to its input's size in the function, as with "
                    "torch.nn.functional.interpolate"
                )


def _cut(name: str, output: Output, given: Shape, tile: Shape, halos: Shape, blend: Any) -> Cut:
    """A result is its input less an equal rim on each side, or else just the tile."""
    ndim, dtype = len(tile), output.dtype
    rims: list[float] = []
    if len(output.shape) - ndim in (0, 1) and all(output.shape):
        for width, made, t, h in zip(given[1:], output.shape[-ndim:], tile, halos, strict=True):
            rims.append(h if made == t else (width - made) / 2)
    if not rims or any(rim not in range(h + 1) for rim, h in zip(rims, halos, strict=True)):
        raise ValueError(
            f"{name} returned shape {_batch_of(output.shape)}{place(output.path)} for "
            f"{_batch_of(given)}, with tile={tile} and halo={halos}. Its last axes must be those "
            "that it was given, less at most the halo on each side: deepen the halo, or resize "
            "the result in the function"
        )
    left = tuple(h - int(rim) for h, rim in zip(halos, rims, strict=True))
    channels = output.shape[0] if len(output.shape) > ndim else None
    if blend and any(left):
        return Cut(channels, (0,) * ndim, left, np.promote_types(dtype, "f4"))
    return Cut(channels, left, (0,) * ndim, dtype)


def _batch_of(shape: Shape) -> str:
    return f"(batch, {', '.join(map(str, shape))})" if shape else "(batch,)"


class _Blocks:
    """Chooses what a task covers: a number of images, and of tiles along each spatial axis."""

    def __init__(self, x: Lazy, tilings: Sequence[Tiling], cuts: Sequence[Cut]) -> None:
        self._x, self._tilings, self._cuts = x, tilings, cuts
        self._copies = 1 + max(vars(get_buffer_copies(x.spec)).values())
        self._has_images = x.ndim == len(tilings) + 2
        self._most = [x.shape[0] if self._has_images else 1, *(t.count for t in tilings)]
        # A margin may reach into the next block, and no further.
        margins = np.max([each.margins for each in cuts], axis=0).tolist()
        pairs = zip(tilings, margins, strict=True)
        self.least = [1, *(min(max(1, -(-margin // t.step)), t.count) for t, margin in pairs)]

    def bytes_for(self, counts: Sequence[int]) -> int:
        def pixels(rims: Sequence[int]) -> int:
            along = zip(counts[1:], self._tilings, rims, strict=True)
            return counts[0] * math.prod(n * t.step + rim for n, t, rim in along)

        x, ndim = self._x, len(self._tilings)
        given = pixels([t.width - t.step for t in self._tilings]) * x.dtype.itemsize
        total = (self._copies + 2) * given * math.prod(x.shape[-ndim - 1 : -ndim])
        for cut in self._cuts:
            made = pixels([4 * each for each in cut.margins]) * (cut.channels or 1)
            total += self._copies * (4 if any(cut.margins) else 1) * made * cut.dtype.itemsize
        return total

    def chosen(self, fewest: int, room: int) -> list[int]:
        """About a chunk of the input, but at least so many tiles, if that fits."""
        chunks = chunk_shape(self._x)
        pairs = zip(chunks[-len(self._tilings) :], self._tilings, strict=True)
        own = [chunks[0] if self._has_images else 1, *(-(-n // t.step) for n, t in pairs)]
        counts = np.clip(own, self.least, self._most).tolist()
        axes = range(len(counts))
        while math.prod(counts) < fewest:
            growing = [axis for axis in axes if counts[axis] < self._most[axis]]
            axis = min(growing, key=lambda a: (a == 0, counts[a], -a))
            counts[axis] = min(2 * counts[axis], self._most[axis])
        room -= min(self._copies * chunk_bytes(self._x), room // 2)
        while self.bytes_for(counts) > room and counts != self.least:
            cuttable = [axis for axis in axes if counts[axis] > self.least[axis]]
            axis = max(cuttable, key=lambda a: (a == 0, counts[a]))
            counts[axis] = max(-(-counts[axis] // 2), self.least[axis])
        return counts


def _blocks(name: str, x: Lazy, images: int, tilings: Sequence[Tiling], mode: Any) -> Lazy:
    """An array with a chunk for each task: all the channels of its tiles and their halos."""
    lead, boundary = x.shape[: -len(tilings)], mode
    shifts = [0] * len(tilings)
    if mode in ("constant", "empty"):
        boundary = filled_with(0, 0, x.dtype)
    elif mode not in RULES:  # its values depend on whole rows, or on the depth of the halo
        shifts, boundary = [t.halo for t in tilings], "edge"
        x = pad(x, [(0, 0)] * len(lead) + [(each, each) for each in shifts], mode)
    steps = [images, *lead[1:]] if len(lead) == 2 else list(lead)
    wanted = [*steps, *(t.block for t in tilings)]
    if not can_read_in(x, wanted):
        x = rechunked(x, wanted)
    extents = {a: _extent(n, steps[a], n, 0, 0, "edge") for a, n in enumerate(lead)}
    for axis, (t, shift) in enumerate(zip(tilings, shifts, strict=True), len(lead)):
        before = t.halo - shift
        after = t.width - t.step - before
        extents[axis] = _extent(x.shape[axis], t.block, t.count * t.step, before, after, boundary)
    return blocks_of(name, x, extents)


def _extent(size: int, step: int, length: int, before: int, after: int, rule: Boundary) -> Extent:
    return Extent(size, step, length, before, after, rule, 1)


def _mapped(
    batched: Batched,
    function: Callable[..., Any],
    source: Lazy,
    tilings: Sequence[Tiling],
    cuts: Sequence[Cut],
    reserved: int,
) -> Sequence[Lazy]:
    ndim, shapes, chunks = len(tilings), [], []
    first = int(source.ndim == ndim + 2)  # the axis of the results' channels
    for cut in cuts:
        space = [t.length for t in tilings]
        steps = [t.block + 2 * margin for t, margin in zip(tilings, cut.margins, strict=True)]
        if any(cut.margins):
            space = [-(-t.count // t.per_block) * n for t, n in zip(tilings, steps, strict=True)]
        shapes.append((*source.shape[:first], cut.channels or 1, *space))
        chunks.append((*chunk_shape(source)[:first], cut.channels or 1, *steps))
    return operation(  # type: ignore[return-value]  # with lists, it gives a tuple
        batched.name,
        function,
        Chunk(source, range(first + 1 + ndim)[-source.ndim :]),
        shape=shapes,
        chunks=chunks,
        dtype=[each.dtype for each in cuts],
        traits=USERS,
        block_id=True,
        extra_bytes=reserved,
    )

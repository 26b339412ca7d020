"""`map_tiles`: a model over an image of any size, a tile and its halo at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Literal

import numpy as np

from torchcubed.compat.internals import get_buffer_copies
from torchcubed.lazy.build import Chunk, Lazy, Shape, chunk_bytes, chunk_shape, operation
from torchcubed.lazy.chunking import can_read_in, rechunked
from torchcubed.lazy.elements.dtypes import astype
from torchcubed.lazy.pytorch.arguments import as_lazy_arrays, batched_function, is_text, lengths
from torchcubed.lazy.pytorch.batches import FEWEST_IN_A_BATCH
from torchcubed.lazy.pytorch.labels import aligned_by_name, labelled_image
from torchcubed.lazy.pytorch.tile_layout import laid_out
from torchcubed.lazy.pytorch.tile_trials import TileTrials
from torchcubed.lazy.pytorch.tiling import (
    BLENDS,
    Cut,
    Tiling,
    folded,
    on_tiles,
    prefers_channels_last,
)
from torchcubed.lazy.pytorch.trials import Budget, Row
from torchcubed.lazy.shapes.broadcasting import broadcast_to
from torchcubed.lazy.shapes.finer_forms import with_finer_form
from torchcubed.lazy.shapes.views import rearranged, viewed
from torchcubed.lazy.windows.boundaries import RULES, Boundary, Extent
from torchcubed.lazy.windows.halos import blocks_of, filled_with
from torchcubed.lazy.windows.padding import pad
from torchcubed.lazy.write_through import snapshot
from torchcubed.models.results import Path, nested, place
from torchcubed.plan.declared import USERS


def map_tiles(
    f: Callable[..., Any],
    *arrays: Any,
    tile: Sequence[int],
    halo: int | Sequence[int] | Literal["auto"] = 0,
    where: Any = None,
    fill_value: Any = 0,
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

    The last `len(tile)` axes of each array are spatial, the one before them holds channels, and
    any others broadcast. For each array `f` gets `(batch, C, *space)`: a tile and its halo,
    extended at its end to `multiple_of`. It may return the halo or not, a finer or a coarser
    resolution, any number of channels, and a tuple or a dict. With no blending and a halo as deep
    as it sees, the result is `f` of the whole padded image.

    Args:
        halo: "auto" measures how far `f` sees, and at which multiples its tiles must start.
        where: A mask over the space. A tile in which it is all false is `fill_value`, and not run.
        pad_mode: The mode of `np.pad` for what lies beyond the image, or one for each axis.
        blend: None cuts the halo off. "linear" and "gaussian" average where tiles overlap.
        batch_size: The most tiles in a call. By default it is chosen to fit `allowed_mem`.
        autocast: `torch.bfloat16` or `torch.float16`, for `torch.autocast`.
    """
    batched, batch_size = batched_function("map_tiles", f, batch_size, autocast)
    tile = lengths("tile", tile, 1)
    ndim, name = len(tile), batched.name
    if isinstance(halo, str) and halo != "auto":
        raise ValueError(f"halo={halo!r} must be 'auto', a length, or one for each spatial axis")
    halos = None if isinstance(halo, str) else lengths("halo", halo, 0, ndim)
    units, modes = lengths("multiple_of", multiple_of, 1, ndim), _pad_modes(pad_mode, ndim)
    if blend not in BLENDS:
        raise ValueError(f"blend={blend!r} must be one of {BLENDS}")
    arrays, where = aligned_by_name(name, arrays, where, ndim)
    images, mask, lead = _images_and_mask(name, arrays, where, tile)
    space, has_channels = images[0].shape[-ndim:], any(x.ndim > ndim for x in images)

    pixels = [Row(x.shape[-ndim - 1 : -ndim] or (1,), x.dtype) for x in images]
    budget = Budget.of(batched, images[0])
    trials = TileTrials(batched, pixels, budget, units, batch_size or 2)
    found, tilings, cuts = laid_out(trials, space, tile, halos, blend)
    batched, nesting, activations, meter = found
    channels_last = ndim == 2 and prefers_channels_last(meter.operations, [c.dtype for c in cuts])
    if mask is not None:
        fills = [
            _fill(fill_value, y.path, cut.dtype)
            for y, cut in zip(batched.outputs, cuts, strict=True)
        ]
        cuts = [cut._replace(fill=fill) for cut, fill in zip(cuts, fills, strict=True)]

    blocks = _Blocks(images if mask is None else [*images, mask], lead, tilings, cuts)
    tiles = math.prod(lead) * math.prod(t.count for t in tilings)
    size = min(batch_size or budget.batch_size(activations, blocks.bytes_for(blocks.least)), tiles)
    what = f"a batch of {size} tiles of shape {trials.shapes([t.width for t in tilings])}"
    needed = activations.bytes_for(size) + blocks.bytes_for(blocks.least)
    budget.check(needed, what, "lower batch_size or tile, or allow more memory")
    fewest = size if batch_size else min(size, FEWEST_IN_A_BATCH)
    # malloc keeps freed activations, and oneDNN its own buffers: about as much again.
    chosen = blocks.chosen(fewest, budget.room - 2 * activations.bytes_for(size))

    def in_blocks(*counts: int) -> list[Lazy]:
        steps, batch = counts[:-ndim], min(size, math.prod(counts))
        grouped = [t._replace(per_block=n) for t, n in zip(tilings, counts[-ndim:], strict=True)]
        sources = [_haloed_blocks(name, x, steps, grouped, modes) for x in images]
        if mask is not None:
            extents = [_extent(t.length, t.block) for t in grouped]
            sources.append(_blocks(name, mask, steps, extents))
        function = partial(on_tiles, batched, batch, grouped, cuts, blend, channels_last)
        shapes, chunks = zip(*(_made(cut, grouped) for cut in cuts), strict=True)
        made = operation(
            name,
            function,
            *(Chunk(x, range(len(counts) + 1)[-x.ndim :]) for x in sources),
            shape=[(*lead, *each) for each in shapes],
            chunks=[(*steps, *each) for each in chunks],
            dtype=[each.dtype for each in cuts],
            traits=USERS,
            block_id=True,
            extra_bytes=activations.bytes_for(batch),
        )
        finish = partial(_finished, name, tilings, has_channels)
        return list(map(finish, made, cuts))

    # A small slice of a result takes it from blocks of the fewest tiles.
    finest = cache(partial(in_blocks, *blocks.least))
    results = {}
    for index, y in enumerate(in_blocks(*chosen)):
        y, path = with_finer_form(y, partial(_nth, finest, index)), batched.outputs[index].path
        results[path] = labelled_image(y, arrays, len(lead), cuts[index].scales, path)
    return nested(nesting, results.__getitem__)


def _nth(build: Callable[[], list[Lazy]], index: int) -> Lazy:
    return build()[index]


def _pad_modes(pad_mode: Any, ndim: int) -> list[Any]:
    modes = list(pad_mode) if isinstance(pad_mode, tuple | list) else [pad_mode] * ndim
    if len(modes) != ndim:
        raise ValueError(f"pad_mode={pad_mode!r} must be one mode, or one for each of {ndim} axes")
    for mode in modes:
        np.pad(np.ones(2), 1, mode)  # NumPy knows which modes there are
    return modes


def _images_and_mask(
    name: str, arrays: Sequence[Any], where: Any, tile: Shape
) -> tuple[list[Lazy], Lazy | None, Shape]:
    """The arrays, the mask with an axis of channels, and the broadcast shape of leading axes."""
    ndim, masks = len(tile), [where] if where is not None and arrays else []
    lazies = list(map(snapshot, as_lazy_arrays(name, [*arrays, *masks])))
    images = lazies[: len(arrays)]
    given = " and ".join(f"{x.dtype} of shape {x.shape}" for x in images)
    if any(x.ndim < ndim or not x.size or is_text(x) for x in images):
        raise ValueError(
            f"{name} with tile={tile} needs numbers of shape (*space) or (..., C, *space), with "
            f"{ndim} spatial axes and none empty. It was given {given}"
        )
    leads, space = [x.shape[: -ndim - 1] for x in images], images[0].shape[-ndim:]
    padded = [_left_padded(each, max(map(len, leads))) for each in leads]
    lead = tuple(map(max, zip(*padded, strict=True)))
    if any(x.shape[-ndim:] != space for x in images) or not all(_fits(n, lead) for n in leads):
        raise ValueError(
            f"{name} needs arrays of shape (..., C, *space) with the same last {ndim} axes, and "
            f"with axes before C that broadcast. It was given {given}"
        )
    if not masks:
        return images, None, lead
    return images, _as_mask(name, lazies[-1], lead, space), lead


def _as_mask(name: str, mask: Lazy, lead: Shape, space: Shape) -> Lazy:
    """With the whole space, and an axis of channels before it."""
    if mask.dtype.kind not in "biu":
        raise TypeError(f"where= must be a mask, not {mask.dtype}: compare it, as in where=x > 0")
    ndim = len(space)
    before = mask.shape[:-ndim]
    has_channels = not _fits(before, lead)
    if not (
        mask.size
        and _fits(mask.shape[-ndim:], space)
        and _fits(before[:-1] if has_channels else (), lead)
    ):
        raise ValueError(
            f"where= has shape {mask.shape}, but {name} needs one that broadcasts to {space}, "
            "with or without the arrays' other axes before that"
        )
    mask = broadcast_to(astype(mask, np.dtype(bool), copy=False), (*before, *space))
    layout = [*range(len(before)), *[None] * (not has_channels), *range(len(before), mask.ndim)]
    return rearranged(name, mask, layout)


def _left_padded(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + shape


def _fits(shape: Shape, lead: Shape) -> bool:
    """Whether `shape` broadcasts to `lead`."""
    pairs = zip(reversed(shape), reversed(lead), strict=False)
    return len(shape) <= len(lead) and all(n in (1, length) for n, length in pairs)


def _fill(fill_value: Any, path: Path, dtype: np.dtype[Any]) -> Any:
    """The number for one output. `fill_value` may be nested as the function's result is."""
    value = fill_value
    for key in path:
        if isinstance(value, Mapping | tuple | list):
            value = dict(value if isinstance(value, Mapping) else enumerate(value)).get(key)
    if not isinstance(value, int | float | complex | np.number | np.bool_):
        raise TypeError(f"fill_value={fill_value!r} must give a number for the result{place(path)}")
    with np.errstate(all="ignore"):
        cast = np.array(value).astype(dtype)
    if cast != value and (dtype.kind in "biu" or np.isfinite(value) != np.isfinite(cast)):
        raise ValueError(
            f"fill_value={value!r} does not fit the result{place(path)}, which is {dtype}: choose "
            "another value, or convert the result in the function"
        )
    return cast.item()


def _made(cut: Cut, tilings: Sequence[Tiling]) -> tuple[Shape, Shape]:
    """The shape and the chunks of what the tasks make of one output, from its channels on."""
    space, blocks = cut.scaled(t.length for t in tilings), cut.scaled(t.block for t in tilings)
    steps = [n + 2 * margin for n, margin in zip(blocks, cut.margins, strict=True)]
    if cut.is_blended:
        space = tuple(-(-t.count // t.per_block) * n for t, n in zip(tilings, steps, strict=True))
    return (cut.depth, *space), (cut.depth, *steps)


def _finished(name: str, tilings: Sequence[Tiling], has_channels: bool, y: Lazy, cut: Cut) -> Lazy:
    """One output, blended, and without an axis of channels that the user would not expect."""
    if cut.is_blended:
        y = folded(name, y, cut.scaled(t.length for t in tilings), cut.margins, cut.fill)
    layout, first = list(range(y.ndim)), y.ndim - len(tilings)
    if cut.channels is None or (cut.channels == 1 and not has_channels):
        del layout[first - 1]
    return viewed(name, y, list(map(range, (*y.shape[:first], *cut.space))), layout)


class _Blocks:
    """Chooses what a task covers: a length along each leading axis, and tiles along the others."""

    def __init__(
        self, arrays: Sequence[Lazy], lead: Shape, tilings: Sequence[Tiling], cuts: Sequence[Cut]
    ) -> None:
        self._arrays, self._tilings, self._cuts = arrays, tilings, cuts
        self._copies = 1 + max(vars(get_buffer_copies(arrays[0].spec)).values())
        self._most = [*lead, *(t.count for t in tilings)]
        # A margin may reach into the next block, and no further.
        steps = np.array([cut.scaled(t.step for t in tilings) for cut in cuts])
        needed = -(-np.array([cut.margins for cut in cuts]) // steps)
        self.least = np.clip([*[1] * len(lead), *needed.max(0)], 1, self._most).tolist()

    def bytes_for(self, counts: Sequence[int]) -> int:
        ndim, total = len(self._tilings), 0
        images, along = (
            math.prod(counts[:-ndim]),
            list(zip(counts[-ndim:], self._tilings, strict=True)),
        )
        given = images * math.prod((n - 1) * t.step + t.width for n, t in along)
        for x in self._arrays:
            total += (
                (self._copies + 2)
                * given
                * math.prod(x.shape[-ndim - 1 : -ndim])
                * x.dtype.itemsize
            )
        for cut in self._cuts:
            sides = zip(cut.scaled(n * t.step for n, t in along), cut.margins, strict=True)
            made = images * cut.depth * math.prod(n + 4 * margin for n, margin in sides)
            total += self._copies * (4 if cut.is_blended else 1) * made * cut.dtype.itemsize
        return total

    def chosen(self, fewest: int, room: int) -> list[int]:
        """About a chunk of the largest input, but at least so many tiles, if that fits."""
        ndim, axes = len(self._tilings), range(len(self._most))
        leading, chunks = len(axes) - ndim, chunk_shape(max(self._arrays, key=lambda x: x.nbytes))
        own = [-(-n // t.step) for n, t in zip(chunks[-ndim:], self._tilings, strict=True)]
        own = [*_left_padded(chunks[: -ndim - 1], leading), *own]
        counts = np.clip(own, self.least, self._most).tolist()
        while math.prod(counts) < fewest:
            growing = [axis for axis in axes if counts[axis] < self._most[axis]]
            axis = min(growing, key=lambda a: (a < leading, counts[a], -a))
            counts[axis] = min(2 * counts[axis], self._most[axis])
        room -= min(self._copies * sum(map(chunk_bytes, self._arrays)), room // 2)
        while self.bytes_for(counts) > room and counts != self.least:
            cuttable = [axis for axis in axes if counts[axis] > self.least[axis]]
            axis = max(cuttable, key=lambda a: (a < leading, counts[a]))
            counts[axis] = max(-(-counts[axis] // 2), self.least[axis])
        return counts


def _haloed_blocks(
    name: str, x: Lazy, steps: Shape, tilings: Sequence[Tiling], modes: Sequence[Any]
) -> Lazy:
    """An array with a chunk for each task: all the channels of its tiles and their halos."""
    rules: dict[Any, Boundary] = {mode: mode for mode in RULES}
    rules |= dict.fromkeys(["constant", "empty"], filled_with(0, 0, x.dtype))
    # The values of any other mode depend on whole rows, or on the depth of the halo.
    for mode in dict.fromkeys(each for each in modes if each not in rules):
        depths = [t.halo * (each == mode) for t, each in zip(tilings, modes, strict=True)]
        x = pad(x, [(n, n) for n in [0] * (x.ndim - len(depths)) + depths], mode)
    extents = []
    for t, mode, size in zip(tilings, modes, x.shape[-len(tilings) :], strict=True):
        before = t.halo if mode in rules else 0
        boundary = rules.get(mode, "edge")
        after = t.width - t.step - before
        extents.append(Extent(size, t.block, t.count * t.step, before, after, boundary, 1))
    return _blocks(name, x, steps, extents)


def _blocks(name: str, x: Lazy, steps: Shape, spatial: Sequence[Extent]) -> Lazy:
    """`steps` are the lengths of a block along the leading axes, of which `x` may lack some."""
    lead = x.shape[: -len(spatial)]
    steps = (*steps, *lead[-1:])[-len(lead) :] if lead else ()
    extents = [*(_extent(n, min(n, step)) for n, step in zip(lead, steps, strict=True)), *spatial]
    wanted = [each.step for each in extents]
    x = x if can_read_in(x, wanted) else rechunked(x, wanted)
    return blocks_of(name, x, dict(enumerate(extents)))


def _extent(size: int, step: int) -> Extent:
    """Blocks with no halo."""
    return Extent(size, step, size, 0, 0, "edge", 1)

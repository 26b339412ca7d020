"""The one operation behind slices, flips, transposes, and axes that come and go."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed.lazy.build import (
    Along,
    Block,
    Lazy,
    Shape,
    Spans,
    chunk_shape,
    cuts_of,
    fitted_grid,
    grid_of,
    is_uneven,
    with_even_form,
)
from torchcubed.lazy.chunking import can_read_in, chunk_room, rechunked
from torchcubed.lazy.grids import cut_at
from torchcubed.lazy.networks.fusing import traced
from torchcubed.lazy.networks.layers import Layer, Slice, Use
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.recipes import has_recipe, snapshot, with_recipe
from torchcubed.lazy.shapes.moves import moved, without_elements
from torchcubed.plan.grid import Cut, replaced
from torchcubed.plan.options import options_of
from torchcubed.plan.picking import Picking
from torchcubed.plan.reads import Read

# For each axis of a result, the axis of the source that it is, or None for a new one of length one.
Layout = Sequence[int | None]


class Selection(NamedTuple):
    ranges: tuple[range, ...]
    layout: tuple[int | None, ...]


def selection_of(x: Lazy, result: Lazy) -> Selection | None:
    """What `viewed` was given, if one call of it made `result` from `x`."""
    if result.name == x.name:
        return Selection(tuple(map(range, x.shape)), tuple(range(x.ndim)))
    source, selection = vars(result).get("_selected_from", (None, None))
    return selection if source == x.name else None


def rearranged(label: str, x: Lazy, layout: Layout) -> Lazy:
    """`x` with its axes as `layout` says. Those that it leaves out have length one."""
    return viewed(label, x, [range(n) for n in x.shape], layout)


def in_order(x: Lazy, names: Sequence[Hashable], wanted: Sequence[Hashable]) -> Lazy:
    """`x`, whose axes have these names, with those that are wanted. The rest have length one."""
    places = {name: axis for axis, name in enumerate(names) if name is not None}
    return rearranged("index", x, [places.get(name) for name in wanted])


def viewed(label: str, x: Lazy, ranges: Sequence[range], layout: Layout | None = None) -> Lazy:
    """A range of each axis of `x`, rearranged."""
    x, layout = snapshot(x), tuple(range(x.ndim) if layout is None else layout)
    ranges = [range(r[0], r[0] + 1) if len(r) == 1 else r for r in ranges]
    if not all(ranges):
        return without_elements(x, _laid_out(list(map(len, ranges)), layout))
    if ranges == [range(n) for n in x.shape] and layout == tuple(range(x.ndim)):
        return x
    build = partial(_selected, label, x, ranges, layout)
    if any(r.step < 0 for r in ranges):
        return build()
    return traced(build, partial(_as_layer, label, x, ranges, layout), x)


def _as_layer(label: str, x: Lazy, ranges: Sequence[range], layout: Layout) -> Layer:
    uses = [
        Use(layout.index(axis) if axis in layout else None, Slice(r.start, r.step))
        for axis, r in enumerate(ranges)
    ]
    function = _View(tuple(r.step for r in ranges), tuple(layout))
    return Layer(label, _laid_out(list(map(len, ranges)), layout), x.dtype, function, [uses])


def _selected(label: str, x: Lazy, ranges: Sequence[range], layout: tuple[int | None, ...]) -> Lazy:
    is_whole = ranges == [range(n) for n in x.shape]
    lengths: list[Any] = [-(-n // abs(r.step)) for n, r in zip(chunk_shape(x), ranges, strict=True)]

    def rebuild(chunks: Shape) -> Lazy | None:
        wanted = [chunks[layout.index(a)] if a in layout else 1 for a in range(x.ndim)]
        if is_whole and has_recipe(x):
            return _view(label, rechunked(x, wanted), ranges, layout, wanted)
        spans = [n * abs(r.step) for n, r in zip(wanted, ranges, strict=True)]
        # An axis that stays in one chunk is read just once, however little of it is selected.
        read = [spans[a] if len(r) > wanted[a] else x.shape[a] for a, r in enumerate(ranges)]
        fits = math.prod(spans) <= chunk_room(x) and can_read_in(x, read)
        return _view(label, x, ranges, layout, wanted) if fits else None

    if options_of(x.spec):
        lengths = [_selected_cut(x, axis, chosen) for axis, chosen in enumerate(ranges)]
    result = _view(label, x, ranges, layout, lengths)
    if not is_uneven(x):
        longest = [max(cut) if isinstance(cut, tuple) else cut for cut in lengths]
        with_even_form(result, partial(_view, label, x, ranges, layout, longest))
    vars(result)["_selected_from"] = x.name, Selection(tuple(ranges), layout)
    if is_whole and not has_recipe(x):
        return result
    return with_recipe(result, rebuild, *([x] if is_whole else []))


def _selected_cut(x: Lazy, axis: int, chosen: range) -> Cut:
    """As on Dask, what is selected from each chunk is a chunk of the result."""
    own, stride = cuts_of(x)[axis], abs(chosen.step)
    if chosen == range(x.shape[axis]) or own == 1:
        return own
    rising = chosen[:: chosen.step // stride]
    before = np.clip(-((rising.start - grid_of(x).edges_along(axis)) // stride), 0, len(chosen))
    return cut_at(before if chosen.step > 0 else len(chosen) - before[::-1])


def _view(
    label: str, x: Lazy, ranges: Sequence[range], layout: Layout, lengths: Sequence[Cut]
) -> Lazy:
    """`lengths` are those of the result's chunks, for each axis of `x`."""
    reads: list[Along] = []
    grid = fitted_grid(lengths, list(map(len, ranges)))
    for axis, chosen in enumerate(ranges):
        follows = layout.index(axis) if axis in layout else None
        if chosen == range(x.shape[axis]) and grid.edges[axis] == grid_of(x).edges[axis]:
            reads.append(follows)
            continue
        edges = grid.edges_along(axis)
        ends = chosen.start + chosen.step * np.stack([edges[:-1], edges[1:] - 1])
        reads.append(Spans(follows, ends.min(0), ends.max(0) + 1))
    return moved(
        label,
        _View(tuple(r.step for r in ranges), tuple(layout)),
        Block(x, reads),
        shape=_laid_out(list(map(len, ranges)), layout),
        chunks=_laid_out(lengths, layout),
        lanes=[at for at, axis in enumerate(layout) if axis is not None and ranges[axis].step == 1],
        by_edges=True,
    )


def _laid_out(lengths: Sequence[Any], layout: Layout) -> tuple[Any, ...]:
    return tuple(1 if axis is None else lengths[axis] for axis in layout)


@dataclass(frozen=True)
class _View(Picking):
    """Takes every so many elements of a block, which begins and ends with one, and moves axes."""

    steps: Shape
    layout: tuple[int | None, ...]

    def __call__(self, block: ChunkArray) -> Any:
        if any(step != 1 for step in self.steps):
            block = block[tuple(slice(None, None, step) for step in self.steps)]
        kept = [axis for axis in self.layout if axis is not None]
        order = kept + [axis for axis in range(block.ndim) if axis not in kept]
        return block.transpose(order).reshape(_laid_out(block.shape, self.layout))

    def used(self, read: Read, axis: int, most: int) -> np.ndarray | None:
        stride = abs(self.steps[axis])
        if stride == 1 or not (span := read.spans[axis]) or not span.table:
            return None
        start, stop = int(span.table.starts.min()), int(span.table.stops.max())
        return np.arange(start, stop, stride) if stop - start <= most * stride else None

    def narrowed(self, axis: int, kept: np.ndarray) -> "_View":
        return _View(replaced(self.steps, axis, 1 if self.steps[axis] > 0 else -1), self.layout)

"""Adding an operation to a plan, with an exact statement of what it reads.

A chunk function gets `torchcubed.Array`s, or NumPy's arrays for a dtype that torch lacks, or a dict
of either for a structured dtype. The planner merges operations whose functions and operands are
equal, so give it a module's function, with any parameters bound by `functools.partial`.

An array may have any chunks. An operation that says so works by their edges. Any other may take
its operands to be regular, in chunks of `chunk_shape`: it is given them so, and along the axes that
it keeps, its result gets the operands' boundaries back. Both are copies that fuse.
"""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from torchcubed.compat.functions import unchanged
from torchcubed.compat.internals import (
    CoreArray,
    VirtualEmptyArray,
    VirtualFullArray,
    check_array_specs,
    general_blockwise,
    get_buffer_copies,
    offsets_virtual_array,
    storage_of,
)
from torchcubed.compat.stores import SlottedArray, show_slotted_grid
from torchcubed.lazy.networks.traces import spend
from torchcubed.lazy.protocol import Lazy, Shape
from torchcubed.lazy.write_through import snapshot
from torchcubed.plan.declared import COPY, PURE, Declared, Source, Traits
from torchcubed.plan.grid import Cut, Grid
from torchcubed.plan.options import options_of
from torchcubed.plan.reads import Axis, Form, Lane, Read, Table, chunks_of_spans
from torchcubed.plan.reduction import Reduction
from torchcubed.plan.scan import Scan

Cuts = tuple[Cut, ...]

# By the storage of an array with uneven chunks: how to build its values in regular ones.
_EVEN_FORMS: WeakKeyDictionary[SlottedArray, Callable[[], Lazy]] = WeakKeyDictionary()


class Picks(NamedTuple):
    """For each chunk along an axis of the output, the indices of the chunks that it reads.

    With None for `axis` there is one row, which every chunk reads.
    """

    axis: int | None
    rows: Sequence[Sequence[int]] | np.ndarray | Table


class Spans(NamedTuple):
    """For each chunk along an axis of the output, the range of elements that it reads.

    With None for `axis` there is one range. A range lies within the array, and may be empty.
    """

    axis: int | None
    starts: Any
    stops: Any


# For each axis of an operand. An integer is the axis of the output whose chunk index it shares,
# or from -1 down a loop of a reduction, the last first. None is the whole axis.
Along = int | Picks | Spans | None


class Chunk(NamedTuple):
    """An operand of which the function gets one chunk."""

    array: Lazy
    axes: Sequence[Along]


class Stream(Chunk):
    """An operand of which the function gets an iterator over chunks, in C order.

    The function must be done with each chunk, or copy what it keeps, before it takes the next.
    """


class Block(Chunk):
    """An operand of which the function gets one array of the chosen elements."""


def operation(
    label: str,
    function: Callable[..., Any] | Reduction | Scan,
    *operands: Chunk,
    shape: Any,
    chunks: Any,
    dtype: Any,
    traits: Traits = PURE,
    block_id: bool = False,
    extra_bytes: int = 0,
    fixed_bytes: int = 0,
    operand_bytes: int | None = None,
    loops: Sequence[Picks] = (),
    split_every: int | None = None,
    by_edges: bool = False,
    selectable: Collection[int] = (),
    **cubeds: Any,
) -> Lazy:
    """The array whose every chunk is `function` of what that chunk reads from the operands.

    Args:
        label: The name under which the user knows it, for reports and errors.
        function: Or a `Reduction`, whose state the array then holds: see `blockwise.reduce`.
            Or a `Scan`, which makes the chunks along an axis in order.
        shape, chunks, dtype: Of the result, with a `Cut` for each axis. With a list for
            each, the function returns a tuple and so does this. Their chunk counts must agree.
        block_id: Whether the function takes its position as `block_id=`: the coordinates of the
            output chunk, and then the index of each loop.
        extra_bytes: What the function holds at its peak beside its operands and its results.
        fixed_bytes: More of that, which would not shrink with the result's chunks.
        operand_bytes: What the operands hold together, where no task reads all of them.
        loops: For a reduction, the indices that it goes through for each output chunk.
        by_edges: Whether the function and the reads suit the operands' own chunks, however uneven.
            Otherwise that holds only for the axes whose `chunks` list every length.
        selectable: The axes of the result along which the function treats each position alone,
            so that the planner may give it only those that are used: see `plan.narrowing`.
        cubeds: For `general_blockwise`, such as `target_stores` or `target_chunks_`.
    """
    several = isinstance(chunks, list)
    shapes, chunkss, dtypes = (each if several else [each] for each in (shape, chunks, dtype))
    dtypes = list(map(np.dtype, dtypes))
    listed = {axis for each in chunkss for axis, cut in enumerate(each) if isinstance(cut, tuple)}
    grids = list(map(fitted_grid, chunkss, shapes))
    given = () if by_edges else operands
    operands = operands if by_edges else tuple(_as_regular(each, listed) for each in operands)
    counts, chunkss = grids[0].counts, [tuple(max(n, 1) for n in each.largest) for each in grids]
    arrays = [operand.array for operand in operands]
    spec = check_array_specs(arrays)
    spend(arrays)
    if not (options_of(spec) or all(each.is_regular for each in grids)):
        raise ValueError(
            f"{label} gives chunks of uneven lengths, which plain Cubed cannot store: make its "
            "operands with Spec(array_namespace=torchcubed)"
        )
    sources = tuple(Source(grid_of(x), np.dtype(x.dtype)) for x in arrays)
    reads = tuple(
        replace(_read(each, source.grid), lanes=_lanes(each, selectable, grids[0]))
        for each, source in zip(operands, sources, strict=True)
    )
    offsets = None
    if block_id or loops or any(read.form is not Form.CHUNK or read.is_streamed for read in reads):
        offsets = offsets_virtual_array(counts, spec)
    declared = Declared(
        label,
        function,
        reads,
        sources,
        counts,
        traits,
        block_id,
        tuple(map(_picked, loops)),
        split_every,
        offsets.name if offsets is not None else None,
        fixed_bytes,
    )

    copies = get_buffer_copies(spec)
    if operand_bytes is None:
        operand_bytes = sum(map(_held_bytes, arrays, reads, sources, [copies.read] * len(reads)))
    results = [math.prod(c) * d.itemsize for c, d in zip(chunkss, dtypes, strict=True)]
    needed = operand_bytes + extra_bytes + fixed_bytes + sum(results) + copies.write * max(results)
    if offsets is not None:
        arrays.append(offsets)
    counted = (1 + copies.read) * sum(map(_as_cubed_counts, arrays)) + (1 + copies.write) * max(
        results
    )
    made = general_blockwise(
        declared,
        declared.keys,
        *arrays,
        shapes=list(map(_shown_to_cubed, grids, shapes)),
        dtypes=dtypes,
        chunkss=chunkss,
        extra_projected_mem=needed - counted,
        num_input_blocks=(*(max(read.fan_in, 1) for read in reads), 1)[: len(arrays)],
        **({"target_stores": [None] * len(shapes)} if len(shapes) > 1 else {}) | cubeds,
    )
    made = list(made) if len(shapes) > 1 else [made]
    for x, grid in zip(made, grids, strict=True):
        if not grid.is_regular:
            SlottedArray.made_of(storage_of(x), grid)
            show_slotted_grid(x)
    if not (cubeds or isinstance(function, Reduction)):
        made = [_with_boundaries_of(given, x) for x in made]
    return tuple(made) if several else made[0]  # type: ignore[return-value]


def grid_of(x: CoreArray) -> Grid:
    storage = storage_of(x)
    return storage.grid if isinstance(storage, SlottedArray) else Grid.of(storage.chunks, x.shape)


def cuts_of(x: CoreArray) -> Cuts:
    return grid_of(x).cuts


def is_uneven(x: Any) -> bool:
    return isinstance(x, CoreArray) and isinstance(storage_of(x), SlottedArray)


def is_only_uneven(x: CoreArray) -> bool:
    """Whether regular chunks of it would have to be copied together, as those of files would."""
    return is_uneven(x) and storage_of(x) not in _EVEN_FORMS


def fitted_grid(cuts: Sequence[Cut], shape: Sequence[int]) -> Grid:
    """The grid of these cuts, without any chunks that they list as empty."""
    return Grid.of(
        [
            tuple(map(int, filter(None, cut))) or 1
            if isinstance(cut, tuple)
            else max(1, min(int(cut), length))
            for cut, length in zip(cuts, shape, strict=True)
        ],
        shape,
    )


def reblocked(x: Lazy, cuts: Sequence[Cut]) -> Lazy:
    """The same values in these chunks, each put together from those of `x` that hold it."""
    old, new = grid_of(x), fitted_grid(cuts, x.shape)
    if new == old:
        return x
    if is_uneven(x) and storage_of(x) in _EVEN_FORMS and new.cuts == old.largest:
        return _EVEN_FORMS[storage_of(x)]()
    axes = [
        axis if ours == theirs else Spans(axis, *sliding_window_view(new.edges_along(axis), 2).T)
        for axis, (ours, theirs) in enumerate(zip(old.edges, new.edges, strict=True))
    ]
    result = operation(
        "rechunk",
        unchanged,
        Block(x, axes),
        shape=x.shape,
        chunks=new.cuts,
        dtype=x.dtype,
        traits=COPY,
        # The block is the result.
        operand_bytes=(1 + get_buffer_copies(x.spec).read) * chunk_bytes(x),
        by_edges=True,
        selectable=range(x.ndim),
    )
    return (
        with_even_form(result, partial(snapshot, snapshot(x)))
        if old.cuts == new.largest
        else result
    )


def evened(x: Lazy) -> Lazy:
    """`x` in regular chunks of its `chunk_shape`."""
    return reblocked(x, chunk_shape(x)) if is_uneven(x) else x


def with_even_form(x: Lazy, build: Callable[[], Lazy]) -> Lazy:
    """Record a way to what `evened` gives that costs less than a copy of `x`."""
    if is_uneven(x):
        _EVEN_FORMS[storage_of(x)] = build
    return x


def _as_regular(operand: Chunk, listed: set[int]) -> Chunk:
    """With regular chunks along the axes on which the function may rely on them."""
    x = operand.array
    if not is_uneven(x):
        return operand
    if storage_of(x) in _EVEN_FORMS and not listed:
        return operand._replace(array=evened(x))
    cuts = []
    for along, cut, largest in zip(operand.axes, cuts_of(x), chunk_shape(x), strict=True):
        by_elements = isinstance(operand, Block) and isinstance(along, Spans | None)
        cuts.append(cut if by_elements or (isinstance(along, int) and along in listed) else largest)
    return operand._replace(array=reblocked(x, cuts))


def _with_boundaries_of(operands: Sequence[Chunk], result: Lazy) -> Lazy:
    """Cut as the operands were, along each axis that has kept their length and longest chunk."""
    uneven = [each for each in operands if is_uneven(each.array)]
    if not uneven:
        return result
    cuts = list(cuts_of(result))
    for x, axes in uneven:
        for along, cut in zip(axes, cuts_of(x), strict=True):
            axis = along.axis if isinstance(along, Spans) else along
            if not (isinstance(axis, int) and isinstance(cut, tuple)):
                continue
            if (sum(cut), max(cut)) == (result.shape[axis], cuts[axis]):
                cuts[axis] = cut
    return reblocked(result, cuts)


def _shown_to_cubed(grid: Grid, shape: Shape) -> Shape:
    """Cubed accepts only regular chunks, so it is shown as many of the largest."""
    return shape if grid.is_regular else tuple(map(operator.mul, grid.counts, grid.largest))


def _as_cubed_counts(x: CoreArray) -> int:
    """The bytes of one chunk by Cubed's reckoning, which goes by the chunks in Zarr."""
    return math.prod(storage_of(x).chunks) * x.dtype.itemsize if is_uneven(x) else chunk_bytes(x)


def chunk_shape(x: CoreArray) -> Shape:
    """The shape of the largest chunk. `x.chunksize` would look at every chunk's length."""
    return grid_of(x).largest


def chunk_bytes(x: CoreArray) -> int:
    return math.prod(chunk_shape(x)) * np.dtype(x.dtype).itemsize


def fitted_chunks(chunks: Sequence[int], shape: Sequence[int]) -> Shape:
    """Chunk lengths that are at least one, and no longer than their axes."""
    return tuple(max(1, min(int(c), int(n))) for c, n in zip(chunks, shape, strict=True))


def chunk_ranges(length: int, chunk: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each chunk along an axis starts, and where it stops."""
    starts = np.arange(0, max(length, 1), max(chunk, 1))
    return starts, np.minimum(starts + max(chunk, 1), length)


def task_memory(x: CoreArray) -> int:
    """The bytes of data that a task of this array's Spec may hold, on the host and on a device."""
    return memory_of_task(x.spec)


def memory_of_task(spec: Any) -> int:
    host = spec.allowed_mem - spec.reserved_mem
    return int(min(host, getattr(spec, "allowed_device_mem", None) or host))


def _read(operand: Chunk, grid: Grid) -> Read:
    form = {Chunk: Form.CHUNK, Stream: Form.STREAM, Block: Form.BLOCK}[type(operand)]
    axes: list[Axis] = []
    spans: list[Axis | None] = []
    for axis, (along, count) in enumerate(zip(operand.axes, grid.counts, strict=True)):
        if along is None and count > 1:
            whole = Spans(None, [0], [grid.edges[axis][-1]])
            along = whole if form is Form.BLOCK else Picks(None, Table.of_ranges([0], [count]))
        span = None
        if isinstance(along, Spans):
            span = Axis(along.axis, Table.of_ranges(along.starts, along.stops))
            axes.append(chunks_of_spans(span, grid.edges_along(axis)))
        elif isinstance(along, Picks):
            axes.append(_picked(along))
        else:
            axes.append(Axis(along if count > 1 else None))
        spans.append(span)
    if form is Form.BLOCK and not any(spans):
        form = Form.CHUNK
    read = Read(operand.array.name, tuple(axes), form, tuple(spans) if form is Form.BLOCK else ())
    assert form is not Form.CHUNK or not read.is_streamed, "a Chunk reads exactly one chunk"
    return read


def _lanes(operand: Chunk, selectable: Collection[int], result: Grid) -> tuple[Lane | None, ...]:
    lanes: list[Lane | None] = []
    for along, length in zip(operand.axes, operand.array.shape, strict=True):
        axis, offset = along.axis if isinstance(along, tuple) else along, 0
        if axis is None or axis not in selectable or length == 1:
            lanes.append(None)
            continue
        if isinstance(along, Spans):
            offset = int(along.starts[0])
        elif isinstance(along, Picks):  # its chunks are a run of the result's, as in a join
            assert isinstance(along.rows, Table)
            offset = -result.edges[axis][int((along.rows.stops > along.rows.starts).argmax())]
        lanes.append(Lane(axis, offset))
    return tuple(lanes)


def _picked(picks: Picks) -> Axis:
    rows = picks.rows
    return Axis.of(picks.axis, rows if isinstance(rows, Table) else Table.of_rows(rows))


def _held_bytes(x: CoreArray, read: Read, source: Source, read_copies: int) -> int:
    is_constant = isinstance(storage_of(x), VirtualEmptyArray | VirtualFullArray)
    held = 0 if is_constant else (1 + read_copies) * math.prod(source.grid.largest)
    if read.form is Form.BLOCK:
        pairs = zip(read.spans, source.grid.largest, strict=True)
        held += math.prod(span.longest if span else length for span, length in pairs)
    return held * source.dtype.itemsize

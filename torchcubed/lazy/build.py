"""Adding an operation to a plan, with an exact statement of what it reads.

A chunk function gets `torchcubed.Array`s, or NumPy's arrays for a dtype that torch lacks, or a dict
of either for a structured dtype. The planner merges operations whose functions and operands are
equal, so give it a module's function, with any parameters bound by `functools.partial`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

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
from torchcubed.plan.declared import PURE, Declared, Source, Traits
from torchcubed.plan.grid import Grid
from torchcubed.plan.reads import Axis, Form, Read, Table, chunks_of_spans
from torchcubed.plan.reduction import Reduction
from torchcubed.plan.scan import Scan

Lazy = Any  # an array of a torchcubed Spec
Shape = tuple[int, ...]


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
    operand_bytes: int | None = None,
    loops: Sequence[Picks] = (),
    split_every: int | None = None,
    **cubeds: Any,
) -> Lazy:
    """The array whose every chunk is `function` of what that chunk reads from the operands.

    Args:
        label: The name under which the user knows it, for reports and errors.
        function: Or a `Reduction`, whose state the array then holds: see `blockwise.reduce`.
            Or a `Scan`, which makes the chunks along an axis in order.
        shape, chunks, dtype: Of the result, with one chunk length for each axis. With a list for
            each, the function returns a tuple and so does this. Their chunk counts must agree.
        block_id: Whether the function takes its position as `block_id=`: the coordinates of the
            output chunk, and then the index of each loop.
        extra_bytes: What the function holds at its peak beside its operands and its results.
        operand_bytes: What the operands hold together, where no task reads all of them.
        loops: For a reduction, the indices that it goes through for each output chunk.
        cubeds: For `general_blockwise`, such as `target_stores` or `target_chunks_`.
    """
    several = isinstance(chunks, list)
    shapes, chunkss, dtypes = (each if several else [each] for each in (shape, chunks, dtype))
    dtypes = list(map(np.dtype, dtypes))
    chunkss = list(map(fitted_chunks, chunkss, shapes))
    counts = Grid.of(chunkss[0], shapes[0]).counts
    arrays = [operand.array for operand in operands]
    spec = check_array_specs(arrays)
    sources = tuple(Source(grid_of(x), np.dtype(x.dtype)) for x in arrays)
    reads = tuple(
        _read(operand, source.grid) for operand, source in zip(operands, sources, strict=True)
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
    )

    copies = get_buffer_copies(spec)
    if operand_bytes is None:
        operand_bytes = sum(map(_held_bytes, arrays, reads, sources, [copies.read] * len(reads)))
    results = [math.prod(c) * d.itemsize for c, d in zip(chunkss, dtypes, strict=True)]
    needed = operand_bytes + extra_bytes + sum(results) + copies.write * max(results)
    if offsets is not None:
        arrays.append(offsets)
    counted = (1 + copies.read) * sum(map(chunk_bytes, arrays)) + (1 + copies.write) * max(results)
    made = general_blockwise(
        declared,
        declared.keys,
        *arrays,
        shapes=shapes,
        dtypes=dtypes,
        chunkss=chunkss,
        extra_projected_mem=needed - counted,
        num_input_blocks=(*(max(read.fan_in, 1) for read in reads), 1)[: len(arrays)],
        **({"target_stores": [None] * len(shapes)} if len(shapes) > 1 else {}) | cubeds,
    )
    return (made,) if several and len(shapes) == 1 else made


def grid_of(x: CoreArray) -> Grid:
    return Grid.of(storage_of(x).chunks, x.shape)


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

"""An operation that says what it reads and what it is like, so that the planner need not guess."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torchcubed import array_api
from torchcubed._task import current_task
from torchcubed.array_api.indexing import copy_part
from torchcubed.chunks.packed_records import is_split
from torchcubed.chunks.regions import shape_of
from torchcubed.compat.internals import ChunkKey, FunctionArgs
from torchcubed.devices.dtypes import torch_holds
from torchcubed.plan.grid import Coords, Grid, Region, relative_to
from torchcubed.plan.reads import Axis, Form, Read
from torchcubed.plan.reduction import Reduction
from torchcubed.plan.scan import Scan


class Traits(NamedTuple):
    # It has no side effects and is not random, and it takes torchcubed's arrays.
    pure: bool = False
    # It costs about as little as reading its result from memory would.
    cheap: bool = False
    # Each element depends only on the operands' elements at its place, with NumPy's broadcasting.
    pointwise: bool = False
    # It only moves elements, so a device would not make it quicker.
    copies: bool = False
    # It is written for NumPy's arrays of strings, so the report lists no fallback for those.
    takes_text: bool = False
    # Computing it again takes longer than storing it, however large it is.
    costly: bool = False
    # Each of its chunks is the one chunk that it reads there, as in a concatenation.
    picks: bool = False


USERS = Traits()
PURE = Traits(pure=True)
COSTLY = Traits(pure=True, costly=True)
CHEAP = Traits(pure=True, cheap=True)
POINTWISE = Traits(pure=True, cheap=True, pointwise=True)
COPY = Traits(pure=True, cheap=True, copies=True)


class Source(NamedTuple):
    """What is known of the array behind an operand."""

    grid: Grid
    dtype: np.dtype[Any]


@dataclass(frozen=True, eq=False)
class Declared:
    """An operation's function, with its reads and traits.

    It is also an ordinary chunk function with a key function, for Cubed's own optimisers.
    """

    label: str
    function: Callable[..., Any] | Reduction | Scan
    reads: tuple[Read, ...]
    sources: tuple[Source, ...]
    counts: tuple[int, ...]  # of the output's chunks
    traits: Traits
    takes_block_id: bool = False
    # For a reduction: the indices that each of its loops goes through, for an output chunk.
    loops: tuple[Axis, ...] = ()
    split_every: int | None = None
    # Cubed's array of chunk numbers, if the function must know where it is.
    offsets: str | None = None
    fixed_bytes: int = 0

    def keys(self, key: ChunkKey) -> FunctionArgs[Any]:
        positions = list(positions_of(self.loops, key.coords))
        arguments: list[Any] = []
        for read in self.reads:
            keys = [ChunkKey(read.name, at) for each in positions for at in read.chunks(each)]
            arguments.append(keys[0] if read.form is Form.CHUNK and not self.loops else iter(keys))
        if self.offsets:
            arguments.append(ChunkKey(self.offsets, key.coords))
        return FunctionArgs(*arguments, output_name=key.name)

    def __call__(self, *arguments: Any) -> Any:
        assert not isinstance(self.function, Scan), "only torchcubed's tasks hold a carry"
        coords: Coords = ()
        if self.offsets:
            coords = tuple(map(int, np.unravel_index(int(arguments[-1]), self.counts)))
        result = None
        for position in positions_of(self.loops, coords):
            operands = [
                self._operand(read, source, given, position)
                for read, source, given in zip(self.reads, self.sources, arguments, strict=False)
            ]
            where = {"block_id": position} if self.takes_block_id else {}
            if isinstance(self.function, Reduction):
                result = self.function.added(result, *operands, **where)
            else:
                result = self.function(*operands, **where)
        return self.function.closed(result) if isinstance(self.function, Reduction) else result

    def _operand(self, read: Read, source: Source, given: Any, position: Coords) -> Any:
        if read.form is Form.CHUNK:
            return next(given) if self.loops else given
        chunks = itertools.islice(given, len(list(read.chunks(position))))
        return chunks if read.form is Form.STREAM else assemble(read, source, position, chunks)


def positions_of(loops: tuple[Axis, ...], coords: Coords) -> Iterator[Coords]:
    """The positions that one task goes through: just its own, unless it is a reduction."""
    return (coords + each for each in itertools.product(*[loop.at(coords) for loop in loops]))


def assemble(read: Read, source: Source, position: Coords, chunks: Iterator[Any]) -> Any:
    """A block, from the chunks that hold it. No chunk is kept once its part has been copied."""
    region, places = read.region(position, source.grid), list(read.chunks(position))
    shape = shape_of(region)
    # A view keeps its whole chunk alive, so a smaller part is copied.
    if len(places) == 1 and 3 * math.prod(shape) > 2 * math.prod(source.grid.shape(places[0])):
        whole = source.grid.region(places[0])
        return next(chunks) if whole == region else _part(next(chunks), relative_to(whole, region))
    block = _empty(shape, source.dtype)
    for coords in places:
        whole = source.grid.region(coords)
        common = tuple(
            slice(max(a.start, b.start), min(a.stop, b.stop))
            for a, b in zip(whole, region, strict=True)
        )
        _put(block, relative_to(region, common), next(chunks), relative_to(whole, common))
    return block


def _empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    if is_split(dtype):
        return {field: _empty(shape, dtype[field]) for field in dtype.names or ()}
    is_ours = torch_holds(dtype) and current_task() is not None
    return array_api.empty(shape, dtype=dtype) if is_ours else np.empty(shape, dtype)


def _part(chunk: Any, region: Region) -> Any:
    if isinstance(chunk, dict):
        return {field: each[region] for field, each in chunk.items()}
    return chunk[region]


def _put(block: Any, region: Region, chunk: Any, part: Region) -> None:
    if isinstance(block, dict):
        for field, each in block.items():
            _put(each, region, chunk[field], part)
    elif type(block) is type(chunk) is array_api.Array:
        copy_part(block, region, chunk, part)
    else:
        block[region] = chunk[part]

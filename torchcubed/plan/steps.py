"""A Cubed plan in torchcubed's own terms: arrays, the operations between them, and steps."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
from cubed.primitive.blockwise import ChunkKey, FunctionArgs

from torchcubed.plan.declared import Traits, positions_of
from torchcubed.plan.grid import Coords, Grid
from torchcubed.plan.options import Options
from torchcubed.plan.reads import Axis, Read

Key = tuple[str, Coords]
# The chunks that tasks compute, along each axis: all of them, or those in a region of a target.
Tasks = tuple[range, ...]


class Role(Enum):
    VIRTUAL = "virtual"  # made from nothing, such as a scalar
    EXTERNAL = "external"  # the user's own store, read or written
    RESULT = "result"  # in the work directory, for somebody to read afterwards
    INTERMEDIATE = "intermediate"  # for later steps alone, so it may stay in memory
    BLOCK = "block"  # a part of an external array, read as if it were a chunk


@dataclass(frozen=True)
class Variable:
    """An array of the plan."""

    name: str
    target: Any  # Cubed's object for where it is stored
    dtype: np.dtype[Any]
    grid: Grid  # as it is read
    role: Role
    # Whether reading a part of a chunk costs only that part, as with uncompressed local chunks.
    is_sliceable: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis[-1] for axis in self.grid.edges)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def chunk_bytes(self) -> int:
        return math.prod(self.grid.largest) * self.dtype.itemsize


@dataclass(frozen=True)
class Opaque:
    """The reads of an operation that declares none: only its key function knows them."""

    key_function: Callable[[ChunkKey], FunctionArgs[Any]]
    arrays: dict[str, str]  # the key function's name for each input, and the array behind it
    most_chunks: int  # that a task reads of one input, as Cubed states it

    def arguments(self, coords: Coords) -> tuple[Any, ...]:
        """Chunk keys, alone or in lists and iterators."""
        return self.key_function(ChunkKey("out", coords)).args

    def keys(self, coords: Coords) -> Iterator[tuple[Key, bool]]:
        """Each chunk of one task in order, and whether it comes through an iterator."""

        def walk(argument: Any, is_streamed: bool) -> Iterator[tuple[Key, bool]]:
            if isinstance(argument, ChunkKey):
                yield (self.arrays[argument.name], argument.coords), is_streamed
                return
            for each in argument.args if isinstance(argument, FunctionArgs) else argument:
                yield from walk(each, is_streamed or isinstance(argument, Iterator))

        return walk(self.arguments(coords), False)


@dataclass(frozen=True, eq=False)
class Op:
    """An operation: which chunks it reads for each chunk of its outputs, and what it does."""

    name: str
    label: str  # as the user knows it, such as "mean"
    line: str  # the user's line that built it
    function: Any  # a chunk function, or a `Reduction`
    reads: tuple[Read, ...]
    outputs: tuple[str, ...]
    grids: tuple[Grid, ...]  # of the outputs, as they are written
    tasks: Tasks
    devices: tuple[str, ...]
    traits: Traits
    task_bytes: int  # the data that a task holds if it runs this operation alone
    takes_block_id: bool = False
    loops: tuple[Axis, ...] = ()  # of a reduction
    split_every: int | None = None
    opaque: Opaque | None = None  # in place of `reads`
    loads: bool = False  # it only reads an array that Cubed was given
    side_inputs: tuple[str, ...] = ()  # arrays that its function opens for itself
    fuses_with_inputs: bool = True
    fuses_with_readers: bool = True
    returns_stores: bool = False
    weight_bytes: int = 0  # of the models in its function
    origin: str = ""  # the operation of Cubed's DAG that it came from

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The array behind each operand."""
        if self.opaque:
            return tuple(self.opaque.arrays.values())
        return tuple(read.name for read in self.reads)

    @cached_property
    def run_length(self) -> int:
        """The most positions that it goes through for one chunk of its output."""
        return math.prod(loop.longest for loop in self.loops)

    @cached_property
    def is_looping(self) -> bool:
        return any(not loop.shortest == loop.longest == 1 for loop in self.loops)

    def keys(self, coords: Coords) -> Iterator[list[Key]]:
        """The chunks that it reads for one chunk of its output, position by position."""
        if self.opaque:
            yield [key for key, _ in self.opaque.keys(coords)]
            return
        for position in positions_of(self.loops, coords):
            yield [(read.name, at) for read in self.reads for at in read.chunks(position)]


@dataclass(frozen=True, eq=False)
class Step:
    """Operations that run together: a task computes one chunk of each output."""

    name: str
    ops: tuple[Op, ...]  # each after its inputs
    outputs: tuple[str, ...]
    variables: dict[str, Variable]  # all that it reads, computes or writes
    options: Options
    tasks: Tasks
    task_bytes: int  # the data that a task may hold at once
    # For each stored or loaded input, how many times the step reads each chunk on average.
    rereads: dict[str, float] = field(default_factory=dict)
    # For each reduction's output, all the reductions that share its pass over the chunks.
    passes: dict[str, tuple[Op, ...]] = field(default_factory=dict)
    # Why each output is not fused into whatever reads it.
    reasons: dict[str, str] = field(default_factory=dict)
    join_limit: int = 1  # how many small chunks a task may work on at once
    # As Cubed gives them for the last operation, for tools that inspect a plan.
    num_input_blocks: tuple[int, ...] = ()
    num_output_blocks: tuple[int, ...] = ()
    on_host: bool = False  # whichever devices its operations name

    @cached_property
    def num_tasks(self) -> int:
        return math.prod(map(len, self.tasks))

    @property
    def devices(self) -> tuple[str, ...]:
        return ("cpu",) if self.on_host else self.ops[-1].devices

    @cached_property
    def only_copies(self) -> bool:
        return all(op.loads or op.traits.copies for op in self.ops)

    @cached_property
    def producers(self) -> dict[str, Op]:
        return {name: op for op in self.ops for name in op.outputs}

    @cached_property
    def uses(self) -> Counter[str]:
        return Counter([*self.outputs, *(name for op in self.ops for name in op.inputs)])

    @cached_property
    def run_length(self) -> int:
        """How many chunks in a row a task reduces."""
        return max(op.run_length for op in self.ops)

    def grid_of(self, output: str) -> Grid:
        op = self.producers[output]
        return op.grids[op.outputs.index(output)]

    def reads(self, coords: Coords) -> list[Key]:
        """The stored and loaded chunks of one task, in about the order in which it needs them."""
        seen: dict[Key, bool] = {}

        def visit(key: Key) -> None:
            if key not in seen:
                op = self.producers.get(key[0])
                seen[key] = op.loads if op else self.variables[key[0]].role is not Role.VIRTUAL
                if op:
                    sharing = [each.keys(key[1]) for each in self.passes.get(key[0], [op])]
                    for at_one_position in zip(*sharing, strict=True):
                        for source in itertools.chain(*at_one_position):
                            visit(source)

        for output in self.outputs:
            visit((output, coords))
        return [key for key, is_read in seen.items() if is_read]

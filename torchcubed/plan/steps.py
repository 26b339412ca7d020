"""A Cubed plan in torchcubed's own terms: arrays, the operations between them, and steps."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from cubed.primitive.blockwise import ChunkKey, FunctionArgs

from torchcubed.plan.grid import Coords, Grid
from torchcubed.plan.options import Options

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

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis[-1] for axis in self.grid.edges)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def chunk_bytes(self) -> int:
        return math.prod(self.grid.largest) * self.dtype.itemsize


class Fold(NamedTuple):
    """A reduction over a stream of chunks, taken apart so that several can share the stream."""

    initial: Callable[..., Any] | None
    combine: Callable[..., Any]
    axis: tuple[int, ...]
    ignores_chunking: bool  # it gives the same for chunks that were joined first

    def add(self, total: Any, chunk: Any) -> Any:
        """One round of Cubed's own loop. `total` is None in the first."""
        initial, combine, axis, _ = self
        result = combine(initial(chunk) if initial else chunk, axis=axis, keepdims=True)
        if total is None:
            return result
        if isinstance(total, dict):
            both: Any = {key: np.concat([total[key], result[key]], axis=axis[0]) for key in total}
        else:
            both = np.concat([total, result], axis=axis[0])
        return combine(both, axis=axis, keepdims=True)


@dataclass(frozen=True, eq=False)
class Op:
    """One of Cubed's operations: which chunks it reads for each task, and what it does to them."""

    name: str
    label: str  # as the user knows it, such as "mean"
    line: str  # the user's line that built it
    function: Callable[..., Any]
    key_function: Callable[[ChunkKey], FunctionArgs[Any]]
    # The key function's name for each input, and the array that stands for it.
    inputs: tuple[tuple[str, str], ...]
    outputs: tuple[str, ...]
    grids: tuple[Grid, ...]  # of the outputs, as they are written
    tasks: Tasks
    devices: tuple[str, ...]
    fold: Fold | None = None
    loads: bool = False  # it only reads an array that Cubed was given
    trusted: bool = False  # it is Cubed's or NumPy's own, and so has no side effects
    returns_stores: bool = False
    weight_bytes: int = 0  # of the models in its function
    # What each task selects from the first input, if reading just that is cheaper than its chunks.
    selection: Callable[[ChunkKey], tuple[Any, ...]] | None = None
    pointwise: bool = False

    @cached_property
    def sources(self) -> dict[str, str]:
        return dict(self.inputs)

    @cached_property
    def fan_in(self) -> int:
        """How many chunks its first task reads."""
        return len(list(self.reads(tuple(axis.start for axis in self.tasks))))

    def arguments(self, coords: Coords) -> tuple[Any, ...]:
        """Chunk keys, alone or in lists and iterators."""
        return self.key_function(ChunkKey("out", coords)).args

    def reads(self, coords: Coords, *, at_once: bool = False) -> Iterator[Key]:
        """The chunks of one task in order, or only as many of a stream as it holds `at_once`."""

        def walk(argument: Any) -> Iterator[Key]:
            if isinstance(argument, ChunkKey):
                yield self.sources[argument.name], argument.coords
                return
            for each in argument.args if isinstance(argument, FunctionArgs) else argument:
                yield from walk(each)
                if at_once and isinstance(argument, Iterator):
                    return

        return walk(self.arguments(coords))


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
    # For each fold's output, all the folds that walk their streams in step with it.
    lockstep: dict[str, tuple[Op, ...]] = field(default_factory=dict)
    # Why each output is not fused into whatever reads it.
    reasons: dict[str, str] = field(default_factory=dict)
    join_limit: int = 1  # how many small chunks a task may work on at once
    # As Cubed gives them for the last operation, for tools that inspect a plan.
    num_input_blocks: tuple[int, ...] = ()
    num_output_blocks: tuple[int, ...] = ()

    @cached_property
    def num_tasks(self) -> int:
        return math.prod(map(len, self.tasks))

    @property
    def devices(self) -> tuple[str, ...]:
        return self.ops[-1].devices

    @cached_property
    def producers(self) -> dict[str, Op]:
        return {name: op for op in self.ops for name in op.outputs}

    @cached_property
    def uses(self) -> Counter[str]:
        return Counter([*self.outputs, *(name for op in self.ops for _, name in op.inputs)])

    @cached_property
    def stream_length(self) -> int:
        """How many chunks in a row a task reduces."""
        return max((self.producers[name].fan_in for name in self.lockstep), default=1)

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
                    streams = [list(each.reads(key[1])) for each in self.lockstep.get(key[0], [op])]
                    for position in range(max(map(len, streams))):
                        for stream in streams:
                            if position < len(stream):
                                visit(stream[position])

        for output in self.outputs:
            visit((output, coords))
        return [key for key, is_read in seen.items() if is_read]

"""A Cubed plan in torchcubed's own terms: arrays, the operations between them, and steps."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from torchcubed.chunks.regions import Selection, simplest
from torchcubed.compat.internals import ChunkKey, FunctionArgs
from torchcubed.plan.declared import Traits, positions_of
from torchcubed.plan.grid import Coords, Grid
from torchcubed.plan.options import Options
from torchcubed.plan.reads import Axis, Read
from torchcubed.plan.scan import Scan

Key = tuple[str, Coords]
# The chunks that tasks compute, along each axis: all of them, or those in a region of a target.
Tasks = tuple[range, ...]
# The most bytes of a chunk that is joined, and of a join. More would save no calls that matter.
_LARGEST_JOINED, _LARGEST_JOIN = 8 << 20, 32 << 20


class Role(Enum):
    VIRTUAL = "virtual"  # made from nothing, such as a scalar
    EXTERNAL = "external"  # the user's own store, read or written
    RESULT = "result"  # in the work directory, for somebody to read afterwards
    INTERMEDIATE = "intermediate"  # for later steps alone, so it may stay in memory
    BLOCK = "block"  # a part of an external array, read as if it were a chunk


@dataclass(frozen=True, eq=False)
class Part:
    """How a source is read, when the plan takes less than a stored chunk at a time."""

    positions: dict[int, np.ndarray]  # in the source, for each axis that has been narrowed
    source_bytes: int
    decoding_bytes: int  # what a read holds for a while, beside what it gives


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
    part: Part | None = None

    def selection(self, coords: Coords, last: Coords = ()) -> Selection:
        """Where a chunk is in the source or the target, or all from there to the `last`."""
        region = list(self.grid.spanned(coords, last) if last else self.grid.region(coords))
        for axis, positions in self.part.positions.items() if self.part else ():
            if len(own := positions[region[axis]]):
                region[axis] = simplest(own)
        return tuple(region)

    @property
    def source_bytes(self) -> int:
        """How many bytes may be decoded to read all of it."""
        return self.part.source_bytes if self.part else self.nbytes

    @property
    def decoding_bytes(self) -> int:
        return self.part.decoding_bytes if self.part else 0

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
    function: Any  # a chunk function, a `Reduction` or a `Scan`
    reads: tuple[Read, ...]
    outputs: tuple[str, ...]
    grids: tuple[Grid, ...]  # of the outputs, as they are written
    tasks: Tasks
    devices: tuple[str, ...]
    traits: Traits
    task_bytes: int  # the data that a task holds if it runs this operation alone
    fixed_bytes: int = 0  # the part of that which smaller chunks would need too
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

    @property
    def scan(self) -> Scan | None:
        return self.function if isinstance(self.function, Scan) else None

    @cached_property
    def visited(self) -> Tasks:
        """The chunks that it computes: those of its tasks, and any that a scan passes first."""
        if not (scan := self.scan):
            return self.tasks
        return tuple(scan.visited(x) if i == scan.axis else x for i, x in enumerate(self.tasks))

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


class Kept(NamedTuple):
    """The latest chunks of an array, which a task keeps because it will want them again."""

    axis: int  # along which they slide
    chunks: int
    # How many are made together, in order, even if the last is wanted first. A scan needs that.
    width: int
    backward: bool


class Carries(NamedTuple):
    """How many carries of one scan a task holds."""

    count: int  # type: ignore[assignment]
    # For a scan that is wanted from its end: into how many parts each sweep cuts its stretch.
    fan: int = 0


@dataclass(frozen=True, eq=False)
class Walk:
    """The order in which a task makes its chunks, and what it holds from each to the next."""

    axis: int | None = None  # with None a task makes one chunk
    backward: bool = False
    length: int = 1  # of a task's run along that axis
    kept: Mapping[str, Kept] = field(default_factory=dict)
    carries: Mapping[str, Carries] = field(default_factory=dict)  # by the output of each scan
    held_bytes: Mapping[str, int] = field(default_factory=dict)
    # While it is planned: what each array adds to a run that begins at each place, in chunks.
    warm_ups: Mapping[str, np.ndarray] = field(default_factory=dict)

    def holding(self, name: str, nbytes: int) -> "Walk":
        return replace(self, held_bytes={**self.held_bytes, name: nbytes})

    def merged(self, other: "Walk") -> "Walk | None":
        """One walk that holds what both do. None if their axes or directions differ."""
        ways = {(each.axis, each.backward) for each in (self, other) if each.axis is not None}
        if len(ways) > 1:
            return None
        tables = ("kept", "carries", "held_bytes", "warm_ups")
        both: Any = {name: {**getattr(self, name), **getattr(other, name)} for name in tables}
        return replace(other if self.axis is None else self, **both)


@dataclass(frozen=True, eq=False)
class Step:
    """Operations that run together: a task computes one chunk of each output, or a run of them."""

    name: str
    ops: tuple[Op, ...]  # each after its inputs
    outputs: tuple[str, ...]
    variables: dict[str, Variable]  # all that it reads, computes or writes
    options: Options
    chunks: Tasks  # which chunks of its outputs it computes
    task_bytes: int  # the data that a task may hold at once
    # For each stored or loaded input, how many times the step reads each chunk on average.
    rereads: dict[str, float] = field(default_factory=dict)
    # For each reduction's output, all the reductions that share its pass over the chunks.
    passes: dict[str, tuple[Op, ...]] = field(default_factory=dict)
    # Why each output is not fused into whatever reads it.
    reasons: dict[str, str] = field(default_factory=dict)
    join_room: int = 0  # the bytes that a task may use beside those, to work on chunks together
    # As Cubed gives them for the last operation, for tools that inspect a plan.
    num_input_blocks: tuple[int, ...] = ()
    num_output_blocks: tuple[int, ...] = ()
    on_host: bool = False  # it runs on the CPU, whichever devices its operations name
    walk: Walk = field(default_factory=Walk)
    finished: np.ndarray | None = None  # which of its chunks a resumed computation has already

    @cached_property
    def tasks(self) -> Tasks:
        """The tasks' coordinates. A task that makes a run has those of its lowest chunk."""
        axis, length = self.walk.axis, self.walk.length
        return tuple(x[::length] if i == axis else x for i, x in enumerate(self.chunks))

    def places(self, task: Coords) -> list[Coords]:
        """The chunks of one task, in the order in which it makes them."""
        places = [task]
        if (axis := self.walk.axis) is not None:
            run = range(task[axis], min(task[axis] + self.walk.length, self.chunks[axis].stop))
            order = reversed(run) if self.walk.backward else run
            places = [(*task[:axis], index, *task[axis + 1 :]) for index in order]
        if self.finished is None:
            return places
        firsts = [each.start for each in self.chunks]
        return [each for each in places if not self.finished[tuple(np.subtract(each, firsts))]]

    @cached_property
    def num_tasks(self) -> int:
        return math.prod(map(len, self.tasks))

    @property
    def devices(self) -> tuple[str, ...]:
        return ("cpu",) if self.on_host else self.ops[-1].devices

    def join_limit(self, *names: str) -> int:
        """How many chunks of these arrays a task may make as one."""
        if names not in self._join_limits:
            made_of = set[str]().union(*(self._made_of.get(name, [name]) for name in names))
            sizes = [self.variables[name].chunk_bytes for name in made_of]
            ops = [self.producers[name] for name in made_of if name in self.producers]
            largest = max(1, *sizes)
            each = sum(sizes) + max([largest, *(op.task_bytes for op in ops)])
            worthwhile = _LARGEST_JOIN // largest if largest <= _LARGEST_JOINED else 1
            self._join_limits[names] = max(1, min(self.join_room // each, worthwhile))
        return self._join_limits[names]

    @cached_property
    def _made_of(self) -> dict[str, set[str]]:
        """The arrays behind one chunk of each that it computes, and that array itself."""
        found: dict[str, set[str]] = {}
        for op in self.ops:
            inputs = [found.get(name, {name}) for name in op.inputs]
            if op.traits.picks:  # only one of them, so the costliest
                inputs = [max(inputs, key=lambda x: sum(self.variables[n].chunk_bytes for n in x))]
            found |= dict.fromkeys(op.outputs, set(op.outputs).union(*inputs))
        return found

    @cached_property
    def _join_limits(self) -> dict[tuple[str, ...], int]:
        return {}

    @cached_property
    def only_copies(self) -> bool:
        return all(op.loads or op.traits.copies for op in self.ops)

    @cached_property
    def producers(self) -> dict[str, Op]:
        return {name: op for op in self.ops for name in op.outputs}

    @cached_property
    def with_halos(self) -> set[str]:
        """The arrays that neighbouring runs both need: the kept ones, and what they are made of."""
        names = set(self.walk.kept)
        for op in reversed(self.ops):
            if not names.isdisjoint(op.outputs):
                names.update(op.inputs)
        return names

    @cached_property
    def uses(self) -> Counter[str]:
        return Counter([*self.outputs, *(name for op in self.ops for name in op.inputs)])

    @cached_property
    def run_length(self) -> int:
        """How many chunks in a row a task reduces or makes."""
        return self.walk.length * max(op.run_length for op in self.ops)

    @property
    def has_runs(self) -> bool:
        """Whether its tasks were cut to suit the number of workers."""
        return self.walk.axis is not None or any(op.loops or op.scan for op in self.ops)

    def grid_of(self, output: str) -> Grid:
        op = self.producers[output]
        return op.grids[op.outputs.index(output)]

    def reads(self, task: Coords) -> Iterator[Key]:
        """The stored and loaded chunks of one task, in about the order in which it needs them."""
        seen: set[Key] = set()

        def visit(key: Key) -> Iterator[Key]:
            name, coords = key
            op = self.producers.get(name)
            if op is None or op.loads:
                seen.add(key)
                yield from [key] if op or self.variables[name].role is not Role.VIRTUAL else []
                return
            positions = [coords]
            if scan := op.scan:
                for _ in range(scan.warm_up(coords[scan.axis])):
                    earlier = list(positions[-1])
                    earlier[scan.axis] -= scan.direction
                    if (name, tuple(earlier)) in seen:
                        break
                    positions.append(tuple(earlier))
            for position in reversed(positions):
                seen.add((name, position))
                sharing = [each.keys(position) for each in self.passes.get(name, [op])]
                for at_one_position in zip(*sharing, strict=True):
                    for source in itertools.chain(*at_one_position):
                        if source not in seen:
                            yield from visit(source)

        for place in self.places(task):
            for output in self.outputs:
                if (output, place) not in seen:
                    yield from visit((output, place))

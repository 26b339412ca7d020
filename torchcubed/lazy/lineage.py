"""What a large array knows of the operations that make it, which will run in its readers' tasks.

A large array is never stored if the planner can help it. So `x.cumsum(0).std(0)` is one task that
holds a decoded chunk of x, the carry of the sum and the state of the deviation. The `Load` of the
sum tells the deviation how much memory is left. If that is too little, the `Lineage` of the sum
lets it be built again on narrower pieces of x.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torchcubed.compat.internals import CoreArray, storage_of

# Building an array again recurses through its operands, and no step fuses a longer chain.
_DEEPEST = 96


class Held(NamedTuple):
    """What an operation keeps while the operations before it run: a carry, a window or a state."""

    nbytes: float
    direction: int = 0  # in which it must go along its axis: 1, -1, or 0 for either
    is_reversible: bool = False  # by keeping many carries, as `plan.walks` does for a scan


class Stored(NamedTuple):
    chunk_bytes: int  # which a cut makes no smaller, if each piece is taken from a whole chunk
    nbytes: int
    storage: Any


class Load(NamedTuple):
    """What a task holds to make one chunk of an array from stored ones."""

    sources: Mapping[str, Stored] = {}  # by name
    # By the operation's origin, so that one that is reached in two ways counts once.
    held: Mapping[str, Held] = {}
    peak: float = 0  # the most that any one operation works with
    # For each axis along which something is carried, the rows that a task must go through first.
    warm_ups: Mapping[Any, float] = {}
    rereads: float = 1  # how many pieces each stored chunk has been cut into

    def scaled(self, share: float) -> "Load":
        """For chunks that have this share of the lanes."""
        held = {name: each._replace(nbytes=share * each.nbytes) for name, each in self.held.items()}
        return self._replace(held=held, peak=share * self.peak, rereads=self.rereads / share)

    def renamed(self, names: Sequence[Any]) -> "Load":
        """With another name for each axis, or None for one that is gone."""
        found = {names[axis]: rows for axis, rows in self.warm_ups.items()}
        return self._replace(warm_ups={a: rows for a, rows in found.items() if a is not None})

    def again(self) -> "Load":
        """For a second reading at another place, which shares no chunk or state with the first."""
        sources = {f"{name} again": each for name, each in self.sources.items()}
        return self._replace(sources=sources, held={f"{n} again": x for n, x in self.held.items()})

    @property
    def largest_source(self) -> int:
        return max((each.chunk_bytes for each in self.sources.values()), default=0)

    @property
    def fixes_chunks(self) -> bool:
        """Whether larger chunks would make a task hold more than its operations allowed for."""
        return self.rereads > 1 or any(each.direction for each in self.held.values())


def together(loads: Sequence[Load]) -> Load:
    axes = {axis for each in loads for axis in each.warm_ups}
    return Load(
        {name: source for each in loads for name, source in each.sources.items()},
        {name: held for each in loads for name, held in each.held.items()},
        max((each.peak for each in loads), default=0),
        {axis: max(each.warm_ups.get(axis, 0) for each in loads) for axis in axes},
        max((each.rereads for each in loads), default=1),
    )


class Lineage(NamedTuple):
    origin: str  # the name of the array that was built first, before any cut
    # The axes along which each element is made from the operands' elements at the same index.
    lanes: frozenset[int]
    # Makes the same values in other chunks along the lanes. It is given their lengths, and a
    # function from an operand and chunk lengths to that operand in those.
    rebuild: Callable[[tuple[int, ...], Callable[..., Any]], Any]
    load: Load
    depth: int


# By the array's storage, because item assignment gives the array object other values.
_LINEAGES: WeakKeyDictionary[Any, Lineage] = WeakKeyDictionary()


def record(x: Any, lineage: Lineage) -> None:
    if lineage.depth <= _DEEPEST and _can_be_key(x):
        _LINEAGES[storage_of(x)] = lineage


def lineage_of(x: Any) -> Lineage | None:
    """How `x` is made. None if it is stored or small, or if its operation cannot be cut."""
    return _LINEAGES.get(storage_of(x)) if _can_be_key(x) else None


def lanes_of(x: Any) -> frozenset[int]:
    return lineage.lanes if (lineage := lineage_of(x)) else frozenset()


def warm_up_of(x: Any, axis: int) -> float:
    """How many earlier rows along an axis a task goes through to make one. Infinite for a scan."""
    return lineage.load.warm_ups.get(axis, 0) if (lineage := lineage_of(x)) else 0


def _can_be_key(x: Any) -> bool:
    # Zarr's own arrays cannot be hashed.
    return isinstance(x, CoreArray) and type(storage_of(x)).__hash__ is object.__hash__


def share_of(new: Sequence[int], old: Sequence[int]) -> float:
    """How much of a chunk of the old lengths lies in one of the new."""
    return math.prod(min(a, b) / b for a, b in zip(new, old, strict=True) if b)

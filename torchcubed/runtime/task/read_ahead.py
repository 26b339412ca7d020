"""Reading a step's chunks before its tasks ask for them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchcubed.chunks.prefetch import Allowance
from torchcubed.plan.grid import Coords
from torchcubed.plan.steps import Key, Step

# Starts reading a chunk, or declines with None.
Begin = Callable[[Key], Future[Any] | None]
# The most tasks that are remembered as having overtaken one that is yet to start.
_MOST_OVERTAKING = 4096


def in_order(tasks: Sequence[Sequence[int]]) -> Iterator[Coords]:
    """The order in which local executors start tasks. `itertools.product` would list each axis."""
    if not tasks:
        return iter([()])
    return ((*outer, index) for outer in in_order(tasks[:-1]) for index in tasks[-1])


class Window(NamedTuple):
    """How far to read ahead."""

    reads: int
    bytes_each: int
    tasks: int  # that share it


@dataclass(eq=False)
class Reader:
    """One task, running or next in line."""

    coords: Coords
    asked: set[Key] = field(default_factory=set)
    remaining: Iterator[Key] | None = None  # listed only once there is a reason to read ahead
    next: Key | None = None
    begun: set[Key] = field(default_factory=set)


class _Read(NamedTuple):
    future: Future[Any]
    owner: Reader
    nbytes: int


class ReadAhead:
    """The running tasks' next chunks come first, then those of the tasks that will start next."""

    def __init__(self, step: Step, allowance: Allowance, *, runs_all_tasks: bool) -> None:
        self._step = step
        self._allowance = allowance
        self._order = in_order(step.tasks) if runs_all_tasks else iter(())
        self._next = next(self._order, None)  # the first task that is neither started nor waiting
        self._overtaking: set[Coords] = set()  # tasks after that one which have started
        self._running: set[Reader] = set()
        self._waiting: dict[Coords, Reader] = {}
        self._reads: dict[Key, _Read] = {}
        self._closed = False
        self._lock = threading.Lock()

    def start(self, coords: Coords) -> Reader:
        with self._lock:
            if self._next is not None and coords >= self._next:
                self._overtaking.add(coords)
                if coords == self._next or len(self._overtaking) > _MOST_OVERTAKING:
                    self._pass_next()
            self._running.add(reader := self._waiting.pop(coords, None) or Reader(coords))
        return reader

    def take(self, reader: Reader, key: Key) -> Future[Any] | None:
        """The read of a chunk that a task needs now, if it has begun."""
        with self._lock:
            reader.asked.add(key)
            if (read := self._reads.pop(key, None)) is None:
                return None
            read.owner.begun.discard(key)
        self._allowance.give_back(read.nbytes)  # the chunk now counts as the task's memory
        return read.future

    def refill(self, reader: Reader, window: Window, begin: Begin) -> None:
        with self._lock:
            if self._closed or not self._advance(reader, window, begin):
                return
            if not all(self._advance(each, window, begin) for each in self._waiting.values()):
                return
            while len(self._waiting) < window.reads:
                if (coords := self._next) is None:
                    return
                self._pass_next()
                self._waiting[coords] = upcoming = Reader(coords)
                if not self._advance(upcoming, window, begin):
                    return

    def finish(self, reader: Reader) -> None:
        with self._lock:
            self._running.discard(reader)
            self._drop(list(reader.begun))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._drop(list(self._reads))

    def _pass_next(self) -> None:
        while self._next is not None:
            self._overtaking.discard(self._next)
            self._next = next(self._order, None)
            if self._next not in self._overtaking:
                return

    def _advance(self, reader: Reader, window: Window, begin: Begin) -> bool:
        """Begin as many of a task's reads as there is room for. True if none is left."""
        if reader.remaining is None:
            reader.remaining = self._step.reads(reader.coords)
            reader.next = next(reader.remaining, None)
        while key := reader.next:
            if key not in self._reads and all(key not in each.asked for each in self._running):
                has_its_share = len(reader.begun) >= max(1, window.reads // window.tasks)
                is_full = has_its_share or len(self._reads) >= window.reads
                if is_full or not self._begin(reader, key, window.bytes_each, begin):
                    return False
            reader.next = next(reader.remaining, None)
        return True

    def _begin(self, reader: Reader, key: Key, nbytes: int, begin: Begin) -> bool:
        if not self._allowance.take(nbytes):
            return False
        try:
            future = begin(key)
        except Exception as error:  # it belongs to the task that needs the chunk
            future = Future()
            future.set_exception(error)
        if future is None:
            self._allowance.give_back(nbytes)
        else:
            self._reads[key] = _Read(future, reader, nbytes)
            reader.begun.add(key)
        return True

    def _drop(self, keys: list[Key]) -> None:
        for key in keys:
            future, owner, nbytes = self._reads.pop(key)
            owner.begun.discard(key)
            future.cancel()
            future.add_done_callback(lambda _, n=nbytes: self._allowance.give_back(n))  # type: ignore[misc]

"""Handing out tasks, in place of the loop in Cubed's local, Dask and Ray executors.

Cubed's loop keeps every task of a step, and runs under asyncio, where Ctrl-C cannot reach it from a
notebook. This one has the same options and events, and knows only the tasks that are in flight.
Steps begin in order. The next one begins early if workers would be idle and its inputs are ready.
"""

import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

import networkx as nx

from torchcubed.compat.internals import (
    Callback,
    CubedPipeline,
    OperationEndEvent,
    OperationStartEvent,
    handle_callbacks,
    visit_nodes,
)
from torchcubed.runtime.event_loops import is_loop_running
from torchcubed.runtime.pools import Outcome, Pool, Processes, Submit, Threads, run_here

# The main thread sleeps no longer than this, as a signal may be delivered to another thread.
_POLL_SECONDS = 0.1
# A straggler has taken three times as long as is usual, and at least a second.
_STRAGGLER_FACTOR = 3
_STRAGGLER_SECONDS = 1.0


@dataclass(eq=False)
class _Step:
    name: str
    pipeline: CubedPipeline
    needs: set[str]  # the steps that must end before it begins
    waiting: Iterator[Any] | None = None  # its tasks, until the last has been handed out
    submit: Submit | None = None
    unreported: int = 0
    recent_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=99))


@dataclass(eq=False)
class _Flight:
    """A task or a batch that has been handed out, perhaps with a backup."""

    step: _Step
    item: Any
    created: float = field(default_factory=time.time)
    copies: int = 0  # that are still running
    is_backed_up: bool = False
    is_reported: bool = False

    def is_straggling(self, least_samples: int, queued_until: float) -> bool:
        if self.is_backed_up or len(self.step.recent_seconds) < least_samples:
            return False
        limit = _STRAGGLER_FACTOR * statistics.median(self.step.recent_seconds)
        return time.time() - max(self.created, queued_until) > max(limit, _STRAGGLER_SECONDS)


class TaskLoop:
    """An executor for one computation. `stop` tells the running tasks that nobody waits."""

    def __init__(self, pool: Pool, options: dict[str, Any], stop: Callable[[], None]) -> None:
        self.name = pool.name
        self._pool = pool
        self._options = {**pool.defaults, **{k: v for k, v in options.items() if v is not None}}
        self._stop = stop
        self._use_backups = bool(self._options.get("use_backups"))
        # Threads can see each other's use of the cores, and so share them among several steps.
        by_default = isinstance(pool, Threads) and not self._use_backups
        self._overlaps = self._options.get("compute_arrays_in_parallel", by_default)
        self._upcoming: deque[_Step] = deque()
        self._begun: dict[str, _Step] = {}  # and not yet ended
        self._flights: dict[Future[Outcome], _Flight] = {}
        self._landed: SimpleQueue[Future[Outcome]] = SimpleQueue()

    def execute_dag(
        self, dag: nx.MultiDiGraph, callbacks: Sequence[Callback], compute_id: str, spec: Any
    ) -> None:
        self._callbacks = callbacks
        if isinstance(self._pool, Processes):
            self._pool.compute_id = compute_id
        for name, node in visit_nodes(dag):
            needs = {maker for array in dag.pred[name] for maker in (array, *dag.pred[array])}
            self._upcoming.append(_Step(name, node["pipeline"], needs))
        try:
            while self._upcoming:
                step = self._begin_next()
                if self._may_run_here(step):
                    self._run_here(step)
                else:
                    self._run_in_pool()
                    # These are the copies that lost to their backups, or the other way round.
                    self._abandon(grace=False)
                for each in list(self._begun.values()):
                    self._end(each)
        except BaseException:
            self._stop()
            self._abandon(grace=True)
            raise
        finally:
            self._pool.close()

    def _begin_next(self) -> _Step:
        step = self._upcoming.popleft()
        self._begun[step.name] = step
        for callback in self._callbacks:
            callback.on_operation_start(OperationStartEvent(step.name))
        step.waiting = iter(step.pipeline.mappable)
        return step

    def _may_begin_early(self) -> bool:
        if not (self._overlaps and self._upcoming):
            return False
        return self._upcoming[0].needs.isdisjoint(self._begun)

    def _end(self, step: _Step) -> None:
        del self._begun[step.name]
        for callback in self._callbacks:
            callback.on_operation_end(OperationEndEvent(step.name))

    def _may_run_here(self, step: _Step) -> bool:
        if self.name != "threads":
            return self.name == "single-threaded"
        assert step.waiting is not None
        first = list(itertools.islice(step.waiting, 2))
        step.waiting = itertools.chain(first, step.waiting)
        is_lone_task = len(first) < 2 and not self._may_begin_early()
        # A chunk function may want an event loop of its own.
        return (is_lone_task or self._pool.workers == 1) and not is_loop_running()

    def _run_here(self, step: _Step) -> None:
        for item in step.waiting or ():
            created = time.time()
            if self.name == "threads":  # whose tasks never see the caller's context variables
                outcome = Context().run(run_here, step.pipeline, item)
            else:
                outcome = run_here(step.pipeline, item)
            self._report(step.name, created, outcome)

    def _next_flights(self, most: int) -> list[_Flight]:
        flights: list[_Flight] = []
        step = next(reversed(self._begun.values()), None)
        while step is not None and len(flights) < most:
            items = list(itertools.islice(step.waiting or (), most - len(flights)))
            step.unreported += len(items)
            flights += [_Flight(step, item) for item in items]
            if len(flights) < most:
                step.waiting = None
                self._end_if_done(step)
                step = self._begin_next() if self._begun and self._may_begin_early() else None
        return flights

    def _end_if_done(self, step: _Step) -> None:
        """With backups, a step ends only after `_abandon`, which stops every task in flight."""
        if not (step.waiting or step.unreported or self._use_backups):
            self._end(step)

    def _run_in_pool(self) -> None:
        """Run the step that has begun, and those that can join it, until no task is left."""
        pool, use_backups = self._pool, self._use_backups
        room = pool.room(use_backups=use_backups)
        room = min(room, self._options.get("batch_size") or room)
        unreported: set[_Flight] = set()
        queued_until = 0.0  # until when a task may have been waiting for a worker
        while True:
            if (free := room - len(self._flights)) >= pool.least_launch(room):
                unreported.update(flights := self._next_flights(free))
                self._launch(flights)
            if not unreported:
                return
            if len(self._flights) > pool.workers:
                queued_until = math.inf
            elif use_backups:
                queued_until = min(queued_until, time.time())
                slow = (f for f in unreported if f.is_straggling(pool.least_samples, queued_until))
                idle = min(room, pool.workers) - len(self._flights)
                self._launch(list(itertools.islice(slow, idle)))
            if (future := self._next_landed()) and (flight := self._land(future)):
                unreported.remove(flight)
                flight.step.unreported -= 1
                self._end_if_done(flight.step)

    def _launch(self, flights: list[_Flight]) -> None:
        for step, run in itertools.groupby(flights, lambda flight: flight.step):
            alike = list(run)
            step.submit = step.submit or self._pool.submitter(step.name, step.pipeline)
            for flight, future in zip(alike, step.submit([f.item for f in alike]), strict=True):
                self._flights[future] = flight
                flight.is_backed_up = flight.copies > 0
                flight.copies += 1
                future.add_done_callback(self._landed.put)

    def _next_landed(self) -> Future[Outcome] | None:
        with suppress(Empty):
            return self._landed.get(timeout=_POLL_SECONDS)
        return None

    def _land(self, future: Future[Outcome]) -> _Flight | None:
        """Report a task, unless its other copy has been reported or may yet succeed."""
        flight = self._flights.pop(future)
        flight.copies -= 1
        if flight.is_reported or (flight.copies and future.exception()):
            return None
        outcome = future.result()
        flight.is_reported = True
        times = outcome[1]
        seconds = times["function_end_tstamp"] - times["function_start_tstamp"]
        flight.step.recent_seconds.append(seconds)
        self._report(flight.step.name, flight.created, outcome)
        return flight

    def _report(self, name: str, created: float, outcome: Outcome) -> None:
        result, measures = outcome
        measures |= {"name": name, "task_create_tstamp": created}
        handle_callbacks(self._callbacks, result, measures)

    def _abandon(self, *, grace: bool) -> None:
        futures, self._flights, self._landed = list(self._flights), {}, SimpleQueue()
        if futures:
            self._pool.abandon(futures, grace=grace)

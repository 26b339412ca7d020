"""Handing out tasks, in place of the loop in Cubed's local, Dask and Ray executors.

Cubed's loop keeps every task of a step, and runs under asyncio, where Ctrl-C cannot reach it from a
notebook. This one has the same options and events, and knows only the tasks that are in flight.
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
    visit_node_generations,
    visit_nodes,
)
from torchcubed.runtime.event_loops import is_loop_running
from torchcubed.runtime.pools import Outcome, Pool, Processes, Submit, run_here

# The main thread sleeps no longer than this, as a signal may be delivered to another thread.
_POLL_SECONDS = 0.1
# A straggler has taken three times as long as is usual, and at least a second.
_STRAGGLER_FACTOR = 3
_STRAGGLER_SECONDS = 1.0


@dataclass(eq=False)
class _Step:
    name: str
    submit: Submit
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
        self._flights: dict[Future[Outcome], _Flight] = {}
        self._landed: SimpleQueue[Future[Outcome]] = SimpleQueue()

    def execute_dag(
        self, dag: nx.MultiDiGraph, callbacks: Sequence[Callback], compute_id: str, spec: Any
    ) -> None:
        self._callbacks = callbacks
        if isinstance(self._pool, Processes):
            self._pool.compute_id = compute_id
        in_parallel = self._options.get("compute_arrays_in_parallel")
        stages = visit_node_generations(dag) if in_parallel else ([n] for n in visit_nodes(dag))
        try:
            for stage in stages:
                for (name, _), callback in itertools.product(stage, callbacks):
                    callback.on_operation_start(OperationStartEvent(name))
                self._run({name: node["pipeline"] for name, node in stage})
                for (name, _), callback in itertools.product(stage, callbacks):
                    callback.on_operation_end(OperationEndEvent(name))
        except BaseException:
            self._stop()
            self._abandon(grace=True)
            raise
        finally:
            self._pool.close()

    def _run(self, pipelines: dict[str, CubedPipeline]) -> None:
        tasks = ((name, item) for name, each in pipelines.items() for item in each.mappable)
        first = list(itertools.islice(tasks, 2))
        remaining = itertools.chain(first, tasks)
        if self._may_run_here(is_lone_task=len(first) < 2):
            for name, item in remaining:
                created = time.time()
                if self.name == "threads":  # whose tasks never see the caller's context variables
                    outcome = Context().run(run_here, pipelines[name], item)
                else:
                    outcome = run_here(pipelines[name], item)
                self._report(name, created, outcome)
            return
        steps = {name: _Step(name, self._pool.submitter(name, p)) for name, p in pipelines.items()}
        self._run_in_pool(_Flight(steps[name], item) for name, item in remaining)
        self._abandon(grace=False)  # the copies that lost to their backups, or the other way round

    def _may_run_here(self, *, is_lone_task: bool) -> bool:
        if self.name == "threads":  # a chunk function may want an event loop of its own
            return (is_lone_task or self._pool.workers == 1) and not is_loop_running()
        return self.name == "single-threaded"

    def _run_in_pool(self, waiting: Iterator[_Flight]) -> None:
        pool, use_backups = self._pool, bool(self._options.get("use_backups"))
        room = pool.room(use_backups=use_backups)
        room = min(room, self._options.get("batch_size") or room)
        unreported: set[_Flight] = set()
        queued_until = 0.0  # until when a task may have been waiting for a worker
        while True:
            if (free := room - len(self._flights)) >= pool.least_launch(room):
                unreported.update(flights := list(itertools.islice(waiting, free)))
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

    def _launch(self, flights: list[_Flight]) -> None:
        for step, run in itertools.groupby(flights, lambda flight: flight.step):
            alike = list(run)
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

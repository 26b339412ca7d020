"""A step's tasks, listed lazily, and in batches if handing one out costs as much as running it."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torchcubed._task import TaskLog
from torchcubed.devices.driver import CPU
from torchcubed.plan.grid import Coords
from torchcubed.plan.steps import Role, Step
from torchcubed.runtime.pools import Pool
from torchcubed.runtime.task.entry import Assignment, run_task, run_tasks
from torchcubed.runtime.task.exchange import is_lazy, reads_file
from torchcubed.runtime.task.function_calls import summary
from torchcubed.runtime.task.joins import Join, join_of_tasks, most_joined, stretches
from torchcubed.runtime.task.read_ahead import in_order

_SMALL_TASK_BYTES = 4 << 20
_SMALLEST_BATCH, _BATCHES_FOR_EACH_WORKER = 4, 8


class Finished(NamedTuple):
    """One task of a batch."""

    result: Any
    start: float
    end: float


class Handouts:
    """A step's tasks as workers are given them, singly or in batches, in the order of the tasks."""

    def __init__(self, step: Step, workers: int, largest: int) -> None:
        self._tasks, self._workers = step.tasks, workers
        # Batches take turns, to follow the order of reading ahead. A file's are read in one go.
        self._takes_turns = not any(map(reads_file, step.ops))
        self._size = min(largest, step.num_tasks // (workers * _BATCHES_FOR_EACH_WORKER))
        self.are_batches = self._size >= _SMALLEST_BATCH and (
            step.task_bytes <= _SMALL_TASK_BYTES or _gains_from_joins(step)
        )

    def __iter__(self) -> Iterator[list[Any]]:
        tasks, workers = in_order(self._tasks), self._workers if self._takes_turns else 1
        if not self.are_batches:
            yield from map(list, tasks)
        while stretch := list(itertools.islice(tasks, self._size * workers)):
            yield from (stretch[first::workers] for first in range(min(workers, len(stretch))))


def _gains_from_joins(step: Step) -> bool:
    is_plain = all((op.traits.pure or op.loads) and not op.is_looping for op in step.ops)
    return is_plain and step.walk.axis is None and step.join_limit(*step.outputs) >= _SMALLEST_BATCH


def run_batch(batch: Sequence[Coords], *, config: Assignment) -> list[Finished]:
    """Each task has its own tries, so the failure of one never repeats another that has ended."""
    finished, is_plain = [], config.step.walk.axis is None and config.step.finished is None
    for places in _alike(batch, config.step):
        may_join = len(places) > 1 and is_plain and _never_waits(config)
        if may_join and (join := join_of_tasks(config.step, places)):
            finished += _joined(places, join, config)
        else:
            finished += [_alone(coords, config) for coords in places]
    return finished


def first_join(step: Step, workers: int) -> Join | None:
    """How the step's first tasks would be joined, on threads that read a local store."""
    handouts = Handouts(step, workers, Pool.largest_batch)
    if not handouts.are_batches or step.walk.axis is not None:
        return None
    places = next(_alike(next(iter(handouts)), step))
    return join_of_tasks(step, places) if len(places) > 1 else None


def _alike(batch: Sequence[Coords], step: Step) -> Iterator[Sequence[Coords]]:
    for _, places in itertools.groupby(batch, step.grid_of(step.outputs[0]).shape):
        yield from stretches(list(places), most_joined(step, step.outputs))


def _joined(places: Sequence[Coords], join: Join, config: Assignment) -> list[Finished]:
    """Run several tasks as one. If that fails, each is retried alone, and the report says why."""
    start = time.time()
    try:
        first = run_tasks(places, join, config)
    except Exception as error:
        if not config.computation.retries.allow(error):
            raise
        cause = summary(error)
    else:
        results = [first, *[first and replace(first, log=TaskLog())] * (len(places) - 1)]
        each = (time.time() - start) / len(places)
        return [
            Finished(r, start + i * each, start + (i + 1) * each) for i, r in enumerate(results)
        ]
    finished = [_alone(coords, config) for coords in places]
    if result := finished[0].result:
        reason = f"joined chunks failed ({cause}), so each was retried alone"
        result.log.fallbacks[config.step.ops[-1].label, reason] += 1
    return finished


def _never_waits(config: Assignment) -> bool:
    """Whether the step waits for no device and no slow store, and so gains from joining tasks.

    A task that runs alone overlaps such waits with its work, which is worth more than a join.
    """
    step, computation = config.step, config.computation
    exchange = computation.exchange
    if computation.devices(step.devices) != (CPU,):
        return False
    for name, variable in step.variables.items():
        op = step.producers.get(name)
        is_stored = name in step.outputs or (op is None and variable.role is not Role.VIRTUAL)
        # `is_slow` opens the array, which can fail like any read, so it is retried.
        if is_stored and computation.retries.run(partial(exchange.is_slow, variable)):
            return False
        is_known_quick = exchange.wraps_zarr(variable) and not exchange.loads_slowly(variable)
        if op and op.loads and is_lazy(step, variable) and not (is_known_quick or reads_file(op)):
            return False
    return True


def _alone(coords: Coords, config: Assignment) -> Finished:
    start = time.time()
    return Finished(run_task(coords, config=config), start, time.time())

"""Running very short tasks in batches, as handing one out costs about as much as running it."""

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from torchcubed._task import TaskLog
from torchcubed.devices.driver import CPU
from torchcubed.plan.grid import Coords
from torchcubed.plan.steps import Role, Step
from torchcubed.runtime.computation import Computation
from torchcubed.runtime.task.entry import Assignment, run_task, run_tasks
from torchcubed.runtime.task.exchange import is_lazy
from torchcubed.runtime.task.joins import join_of_tasks, stretches

_SMALL_TASK_BYTES = 4 << 20
_LARGEST_BATCH = 16
_BATCHES_FOR_EACH_WORKER = 8
# A longer task than this cannot be spending most of its time in Python.
_SHORT_TASK_SECONDS = 0.005


class Finished(NamedTuple):
    """One task of a batch."""

    result: Any
    start: float
    end: float


class Batching(Assignment):
    def __init__(self, step: Step, computation: Computation) -> None:
        super().__init__(step, computation)
        self.turns = _Turns(
            computation.workers if computation.is_shared and computation.workers else 1
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Batching, (self.step, self.computation)


def batches_of(step: Step, workers: int) -> list[list[Coords]] | None:
    """None for a step whose tasks are few or large. Together, workers take the tasks in order."""
    size = min(_LARGEST_BATCH, step.num_tasks // (workers * _BATCHES_FOR_EACH_WORKER))
    if size < 4 or step.task_bytes > _SMALL_TASK_BYTES:
        return None
    tasks, batches = itertools.product(*step.tasks), []
    while stretch := list(itertools.islice(tasks, size * workers)):
        batches += [stretch[first::workers] for first in range(min(workers, len(stretch)))]
    return batches


def run_batch(batch: Sequence[Coords], *, config: Batching) -> list[Finished]:
    finished = []
    with config.turns.taking(len(batch)):
        for places in _alike(batch, config.step):
            finished += _joined(places, config) or [_alone(coords, config) for coords in places]
    return finished


def _alike(batch: Sequence[Coords], step: Step) -> Iterator[Sequence[Coords]]:
    for _, places in itertools.groupby(batch, step.grid_of(step.outputs[0]).shape):
        yield from stretches(list(places), step.join_limit)


def _joined(places: Sequence[Coords], config: Batching) -> list[Finished] | None:
    """Run several tasks as one, if they can be. After an error each is left to run alone."""
    if len(places) < 2:
        return None
    start = time.time()
    try:
        join = join_of_tasks(config.step, places) if _never_waits(config) else None
        if not (join and (first := run_tasks(places, join, config))):
            return None
    except Exception:
        return None
    results = [first, *[replace(first, log=TaskLog())] * (len(places) - 1)]
    each = (time.time() - start) / len(places)
    return [Finished(r, start + i * each, start + (i + 1) * each) for i, r in enumerate(results)]


def _never_waits(config: Batching) -> bool:
    """A lone task hides the wait for a device or a slow store, which is worth more."""
    step, exchange = config.step, config.computation.exchange
    if config.computation.devices(step.devices) != (CPU,):
        return False
    for name, variable in step.variables.items():
        op = step.producers.get(name)
        is_stored = name in step.outputs or (op is None and variable.role is not Role.VIRTUAL)
        if is_stored and exchange.is_slow(variable):
            return False
        is_known_quick = exchange.wraps_zarr(variable) and not exchange.loads_slowly(variable)
        if op and op.loads and is_lazy(step, variable) and not is_known_quick:
            return False
    return True


def _alone(coords: Coords, config: Batching) -> Finished:
    start = time.time()
    return Finished(_with_retries(coords, config), start, time.time())


def _with_retries(coords: Coords, config: Batching) -> Any:
    """Each task has the tries that it would have had alone."""
    for _ in range(config.computation.write_tries - 1):
        try:
            return run_task(coords, config=config)
        except Exception:
            continue
    return run_task(coords, config=config)


class _Turns:
    """Finds out by trying whether threads get on faster side by side or one at a time.

    A short task lets go of the GIL dozens of times, and with several threads each is a handover.
    """

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._lock = threading.Lock()
        self._together: list[float] = []  # seconds for each task, in each batch so far
        self._alone: list[float] = []

    @contextmanager
    def taking(self, tasks: int) -> Iterator[None]:
        alone = self._goes_alone()
        with self._lock if alone else nullcontext():
            start = time.perf_counter()
            yield
            seconds = (time.perf_counter() - start) / tasks
        times, enough = (self._alone, 3) if alone else (self._together, 2 * self._workers)
        if len(times) < enough:
            times.append(seconds)

    def _goes_alone(self) -> bool:
        if self._workers == 1 or len(self._together) < 2 * self._workers:
            return False
        together = sorted(self._together)[self._workers] / self._workers
        if len(self._alone) < 3:
            return together < _SHORT_TASK_SECONDS
        return min(self._alone) < together

"""Running very short tasks in batches, as handing one out costs about as much as running it."""

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from torchcubed.backend.grid import Coords
from torchcubed.backend.run import Run
from torchcubed.backend.runner import Assignment, run_task
from torchcubed.backend.steps import Step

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
    def __init__(self, step: Step, run: Run) -> None:
        super().__init__(step, run)
        self.turns = _Turns(run.workers if run.is_shared and run.workers else 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return Batching, (self.step, self.run)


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
        for coords in batch:
            start = time.time()
            finished.append(Finished(_with_retries(coords, config), start, time.time()))
    return finished


def _with_retries(coords: Coords, config: Batching) -> Any:
    """Each task has the tries that it would have had alone."""
    for _ in range(config.run.write_tries - 1):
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

"""Where tasks run. The pools of this machine, threads and processes, start on demand."""

import multiprocessing
import signal
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from functools import partial
from types import MappingProxyType
from typing import Any

import cloudpickle

from torchcubed.compat.internals import (
    CubedPipeline,
    run_func_processes,
    run_func_threads,
    unpickle_and_call,
)

# A task's result, and the times and memory that go into its event.
Outcome = tuple[Any, dict[str, Any]]
Submit = Callable[[Sequence[Any]], list[Future[Outcome]]]

# How long the tasks that are running get to end by themselves, when a computation stops.
_GRACE_SECONDS = 2


def run_here(pipeline: CubedPipeline, item: Any) -> Outcome:
    return run_func_threads(item, func=pipeline.function, config=pipeline.config)


def pickled_call(pipeline: CubedPipeline, **more: Any) -> Callable[[bytes], Outcome]:
    """A function that runs a pickled task. A scheduler needs only Cubed to pass it on."""
    shared = {"func": pipeline.function, "config": pipeline.config, **more}
    pickled = {key: cloudpickle.dumps(value) for key, value in shared.items()}
    return partial(unpickle_and_call, cloudpickle.dumps(run_func_processes), **pickled)


class Pool:
    name: str  # of the executor that it stands for
    workers: int
    defaults: Mapping[str, Any] = MappingProxyType({})  # of the executor's options
    least_samples = 1  # the tasks of a step that must have ended before one counts as slow
    largest_batch = 16

    def room(self, *, use_backups: bool) -> int:
        """How many tasks may be in flight."""
        return self.workers

    def least_launch(self, room: int) -> int:
        """How much of the room must be free before more tasks are handed out."""
        return 1

    def submitter(self, name: str, pipeline: CubedPipeline) -> Submit:
        raise NotImplementedError

    def abandon(self, futures: Collection[Future[Outcome]], *, grace: bool) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass


class Threads(Pool):
    def __init__(self, name: str, workers: int) -> None:
        self.name, self.workers = name, workers
        self._pool: ThreadPoolExecutor | None = None
        self._has_stragglers = False

    def room(self, *, use_backups: bool) -> int:
        """Each thread has a task in reserve, so that no thread waits while the callbacks run."""
        return self.workers * (1 if use_backups else 2)

    def submitter(self, name: str, pipeline: CubedPipeline) -> Submit:
        return partial(self._submit, pipeline)

    def abandon(self, futures: Collection[Future[Outcome]], *, grace: bool) -> None:
        """A thread cannot be ended, but the `Computation` lets no late task write."""
        started = [future for future in futures if not future.cancel()]
        self._has_stragglers = True
        if grace:
            wait(started, _GRACE_SECONDS)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=not self._has_stragglers, cancel_futures=True)

    def _submit(self, pipeline: CubedPipeline, items: Sequence[Any]) -> list[Future[Outcome]]:
        self._pool = self._pool or ThreadPoolExecutor(self.workers)
        return [self._pool.submit(run_here, pipeline, item) for item in items]


class Processes(Pool):
    """Worker processes. No task waits in their queue, as it could not be taken back from there."""

    name = "processes"

    def __init__(self, workers: int, options: dict[str, Any]) -> None:
        self.workers = workers
        self.compute_id: str | None = None  # Cubed names memray's files after it
        method = options.get("use_processes")
        self._new_pool = partial(
            ProcessPoolExecutor,
            workers,
            multiprocessing.get_context(method if isinstance(method, str) else "spawn"),
            # A terminal sends Ctrl-C to the workers too, and each would print a traceback.
            signal.signal,
            (signal.SIGINT, signal.SIG_IGN),
            max_tasks_per_child=options.get("max_tasks_per_child"),
        )
        self._pool: ProcessPoolExecutor | None = None

    def submitter(self, name: str, pipeline: CubedPipeline) -> Submit:
        return partial(self._submit, pickled_call(pipeline, name=name, compute_id=self.compute_id))

    def abandon(self, futures: Collection[Future[Outcome]], *, grace: bool) -> None:
        """Ends the workers if any is still busy, as nothing else stops it from writing later."""
        try:
            wait(futures, _GRACE_SECONDS if grace else 0)
        finally:
            if self._pool is not None and not all(future.done() for future in futures):
                workers = list(self._pool._processes.values())  # `kill_workers` needs Python 3.14
                for worker in workers:
                    worker.kill()
                for worker in workers:
                    worker.join()
                self.close()

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.shutdown(wait=False)

    def _submit(self, call: Callable[..., Outcome], items: Sequence[Any]) -> list[Future[Outcome]]:
        self._pool = self._pool or self._new_pool()
        return [self._pool.submit(call, cloudpickle.dumps(item)) for item in items]

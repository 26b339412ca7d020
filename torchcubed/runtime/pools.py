"""Where the tasks of a local executor run: on threads, or in processes. Both start on demand."""

import multiprocessing
import signal
from collections.abc import Callable, Collection
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import cloudpickle
from cubed.runtime.executors.local import run_func_processes, run_func_threads, unpickle_and_call
from cubed.runtime.types import CubedPipeline

# A task's result, and the times and memory that go into its event.
Outcome = tuple[Any, dict[str, Any]]
Submit = Callable[[Any], Future[Outcome]]

# How long the tasks that are running get to end by themselves, when a computation stops.
_GRACE_SECONDS = 2


def run_here(pipeline: CubedPipeline, item: Any) -> Outcome:
    return run_func_threads(item, func=pipeline.function, config=pipeline.config)


class Threads:
    # With a task in reserve for each thread, none waits while the callbacks run.
    tasks_per_worker = 2

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._pool: ThreadPoolExecutor | None = None
        self._has_stragglers = False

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

    def _submit(self, pipeline: CubedPipeline, item: Any) -> Future[Outcome]:
        self._pool = self._pool or ThreadPoolExecutor(self._workers)
        return self._pool.submit(run_here, pipeline, item)


class Processes:
    # A task in a process pool's queue cannot be taken back.
    tasks_per_worker = 1

    def __init__(self, workers: int, options: dict[str, Any], compute_id: str | None) -> None:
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
        self._compute_id = compute_id
        self._pool: ProcessPoolExecutor | None = None

    def submitter(self, name: str, pipeline: CubedPipeline) -> Submit:
        shared = {"func": pipeline.function, "config": pipeline.config, "name": name}
        shared["compute_id"] = self._compute_id
        pickled = {key: cloudpickle.dumps(value) for key, value in shared.items()}
        call = partial(unpickle_and_call, cloudpickle.dumps(run_func_processes), **pickled)
        return partial(self._submit, call)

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

    def _submit(self, call: Callable[[bytes], Outcome], item: Any) -> Future[Outcome]:
        self._pool = self._pool or self._new_pool()
        return self._pool.submit(call, cloudpickle.dumps(item))

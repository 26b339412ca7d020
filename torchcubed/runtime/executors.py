"""What torchcubed needs to know about the executor that runs a plan."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cubed.runtime.backup import use_backups_default
from cubed.runtime.executors.local import ProcessesExecutor, SingleThreadedExecutor, ThreadsExecutor
from cubed.spec import Spec

from torchcubed.plan.steps import Step
from torchcubed.runtime.placement import check_start_method

_BATCH_SIZE = 128
_SECONDS_FOR_A_DASK_WORKER = 30


def is_in_process(executor: Any) -> bool:
    return isinstance(executor, SingleThreadedExecutor | ThreadsExecutor)


def local_workers(executor: Any, options: dict[str, Any]) -> int | None:
    """How many tasks run at once on this machine, or None if they run elsewhere."""
    if isinstance(executor, SingleThreadedExecutor):
        return 1
    if isinstance(executor, ThreadsExecutor | ProcessesExecutor):
        return (executor.kwargs | options).get("max_workers") or os.cpu_count() or 1
    return None


def tries(executor: Any, options: dict[str, Any]) -> int:
    """How often an executor within this process runs a task before it gives up."""
    if isinstance(executor, ThreadsExecutor):
        return 1 + int((executor.kwargs | options).get("retries", 2))
    return 1


def check_fork(executor: Any, options: dict[str, Any], steps: Iterable[Step]) -> None:
    if isinstance(executor, ProcessesExecutor):
        check_start_method((executor.kwargs | options).get("use_processes"), steps)


@contextmanager
def seeing_dask_workers(executor: Any) -> Iterator[None]:
    """Cubed checks the memory of Dask's workers, which a recent client lists only once asked."""
    module: Any = sys.modules.get("cubed.runtime.executors.dask")
    if module is None or not isinstance(executor, module.DaskExecutor):
        yield
        return
    plain = sys.modules["dask.distributed"].Client

    class Client(plain):  # type: ignore[misc, valid-type]
        async def __aenter__(self) -> "Client":
            await super().__aenter__()
            with suppress(TimeoutError):  # Cubed then says that there are none
                await self.wait_for_workers(1, timeout=_SECONDS_FOR_A_DASK_WORKER)
            return self

    before, module.Client = module.Client, Client
    try:
        yield
    finally:
        module.Client = before


def tuned(
    executor: Any, options: dict[str, Any], spec: Spec, steps: Iterable[Step]
) -> dict[str, Any]:
    """The options of `compute`, with better defaults."""
    if not isinstance(executor, ThreadsExecutor | ProcessesExecutor):
        return options
    chosen = executor.kwargs | options
    # Cubed looks at every pending task whenever one ends, which is quadratic unless it submits them
    # in batches. Its batches work neither with backups nor with a step that has no tasks.
    if chosen.get("use_backups", use_backups_default(spec)) or not all(s.num_tasks for s in steps):
        return options
    workers = local_workers(executor, options) or 1
    return options | {"batch_size": chosen.get("batch_size") or max(_BATCH_SIZE, 4 * workers)}

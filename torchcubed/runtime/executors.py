"""What torchcubed needs to know about the executor that runs a plan."""

from collections.abc import Callable, Iterable
from typing import Any

import psutil

from torchcubed.compat.internals import (
    ProcessesExecutor,
    SingleThreadedExecutor,
    Spec,
    ThreadsExecutor,
    check_runtime_memory,
    memory_repr,
    use_backups_default,
)
from torchcubed.devices.limits import core_count, total_memory
from torchcubed.plan.options import parse_executor_options
from torchcubed.plan.steps import Step
from torchcubed.runtime import budget
from torchcubed.runtime.placement import check_start_method
from torchcubed.runtime.pools import Pool, Processes, Threads
from torchcubed.runtime.task_loop import TaskLoop

_LOCAL = {
    "single-threaded": SingleThreadedExecutor,
    "threads": ThreadsExecutor,
    "processes": ProcessesExecutor,
}
_LOOP_OPTIONS = ("batch_size", "compute_arrays_in_parallel", "retries", "use_backups")
_OPTIONS = {
    "threads": (*_LOOP_OPTIONS, "max_workers"),
    "processes": (*_LOOP_OPTIONS, "max_workers", "max_tasks_per_child", "use_processes"),
    "dask": (*_LOOP_OPTIONS, "compute_kwargs"),
    "ray": (*_LOOP_OPTIONS, "num_gpus", "ray_init"),
}
_WITH_BACKUPS = (*_OPTIONS, "lithops", "modal")
# By default the workers get this share of a container's memory. The rest is for the program.
_WORKERS_SHARE = 0.9
_IMPORTS_BYTES = 400_000_000  # torch, in each worker process


def is_in_process(executor: Any) -> bool:
    return isinstance(executor, SingleThreadedExecutor | ThreadsExecutor)


def chosen_options(executor: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The executor's options, overridden by those of `compute`. Text such as "false" is parsed."""
    return parse_executor_options(getattr(executor, "kwargs", {}) | options)


def local_workers(executor: Any, options: dict[str, Any], spec: Spec | None = None) -> int | None:
    """How many tasks run at once on this machine, or None if they run elsewhere.

    Given the Spec, the default also fits the container's memory.
    """
    if isinstance(executor, SingleThreadedExecutor):
        return 1
    if not isinstance(executor, ThreadsExecutor | ProcessesExecutor):
        return None
    if workers := chosen_options(executor, options).get("max_workers"):
        return workers
    if spec is not None and budget.is_default(spec):
        return budget.default_workers(spec)
    if spec is None or (limit := total_memory()) == psutil.virtual_memory().total:
        return core_count()
    each = spec.allowed_mem
    if isinstance(executor, ProcessesExecutor):
        each += max(0, _IMPORTS_BYTES - spec.reserved_mem)
    return max(1, min(core_count(), int(limit * _WORKERS_SHARE) // max(each, 1)))


def workers_of(spec: Spec) -> int | None:
    """How many tasks share this machine's memory on the executor of a Spec with no allowed_mem."""
    if spec._executor is None and spec.executor_name not in (None, *_LOCAL):
        return None  # without making the executor, as that imports the cluster's library
    executor = spec.executor or ThreadsExecutor(**spec.executor_options or {})
    if not isinstance(executor, ThreadsExecutor | ProcessesExecutor):
        return local_workers(executor, {})
    return chosen_options(executor, {}).get("max_workers") or budget.default_workers(spec)


def check_memory(executor: Any, spec: Spec, workers: int | None) -> None:
    """Cubed's check against the machine's memory, and the same against the container's."""
    if workers is None or isinstance(executor, SingleThreadedExecutor):
        return
    check_runtime_memory(spec, workers)
    if (limit := total_memory()) < spec.allowed_mem * workers:
        raise ValueError(
            f"This container's memory limit ({memory_repr(limit)}) is less than allowed_mem * "
            f"max_workers ({memory_repr(spec.allowed_mem)} * {workers}): lower either of them"
        )


def tries(executor: Any, options: dict[str, Any]) -> int:
    """How often torchcubed tries a task. The executors for clusters do their own retrying."""
    if not isinstance(executor, tuple(_LOCAL.values())):
        return 1
    retries = chosen_options(executor, options).get("retries")
    return 1 + ((2 if isinstance(executor, ThreadsExecutor) else 0) if retries is None else retries)


def without_backups(executor: Any, options: dict[str, Any], spec: Spec) -> dict[str, Any]:
    """Turn backups off for an executor with its own loop, where a late one could still write.

    Beam and Coiled have no backups, and would hand the option on to their libraries.
    """
    default = getattr(executor, "name", None) in _WITH_BACKUPS and use_backups_default(spec)
    has_backups = chosen_options(executor, options).get("use_backups", default)
    return options | {"use_backups": False} if has_backups else options


def check_fork(executor: Any, options: dict[str, Any], steps: Iterable[Step]) -> None:
    if isinstance(executor, ProcessesExecutor):
        check_start_method(chosen_options(executor, options).get("use_processes"), steps)


def local_pool(executor: Any, options: dict[str, Any], workers: int | None) -> Pool | None:
    """Where the tasks of Cubed's own local executors run. None for any other."""
    for name, kind in _LOCAL.items():
        if workers and type(executor).execute_dag is kind.execute_dag:
            if kind is ProcessesExecutor:
                return Processes(workers, chosen_options(executor, options))
            return Threads(name, workers)
    return None


def prepared(
    executor: Any,
    options: dict[str, Any],
    workers: int | None,
    pool: Pool | None,
    stop: Callable[[], None],
) -> tuple[Any, dict[str, Any]]:
    """What runs the plan, and its options: torchcubed's loop wherever there is a pool."""
    chosen = chosen_options(executor, options)
    if pool is not None:
        if unknown := chosen.keys() - _OPTIONS.get(pool.name, chosen):
            raise TypeError(
                f"The {pool.name} executor has no option {min(unknown)!r}. "
                f"Its options are: {', '.join(sorted(_OPTIONS[pool.name]))}"
            )
        return TaskLoop(pool, chosen, stop), {}
    own = getattr(executor, "kwargs", {})
    options = {k: v for k, v in chosen.items() if k in options or v is not own[k]}
    if isinstance(executor, ThreadsExecutor | ProcessesExecutor):  # a subclass with its own loop
        options["max_workers"] = workers
    if isinstance(executor, ThreadsExecutor):
        options["retries"] = 0  # tasks retry by themselves
    return executor, options

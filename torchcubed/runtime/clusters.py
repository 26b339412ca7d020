"""A Dask or Ray cluster as a pool for torchcubed's loop, in place of Cubed's executors for them.

Cubed's submit all the tasks of a step at once, and look through those that remain whenever one
ends. Dask and Ray are only ever found among the loaded modules, where those executors put them.
"""

import asyncio
import importlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle

from torchcubed.compat.internals import CubedPipeline, Spec, execute_with_stats, use_backups_default
from torchcubed.runtime.pools import Outcome, Pool, Submit, pickled_call

_SECONDS_FOR_A_DASK_WORKER = 30
# A cluster that grows on demand does so for the tasks that wait in its scheduler.
_LEAST_IN_FLIGHT = 512


class Cluster(Pool):
    # Half of the ten tasks below which Cubed runs no backup.
    least_samples = 5
    largest_batch = 128
    computation: str  # the name of the computation whose tasks it runs

    def __init__(self, workers: int, spec: Spec, options: dict[str, Any]) -> None:
        self.workers = max(workers, 1)
        self.defaults = {
            "use_backups": use_backups_default(spec),
            "compute_arrays_in_parallel": True,
        }
        self._retries = 2 if options.get("retries") is None else options["retries"]

    def room(self, *, use_backups: bool) -> int:
        return max(_LEAST_IN_FLIGHT, 4 * self.workers)

    def least_launch(self, room: int) -> int:
        """Dask's scheduler takes in many tasks at once for little more than one."""
        return max(1, room // 4)


class _Dask(Cluster):
    name = "dask"

    def __init__(self, module: Any, spec: Spec, options: dict[str, Any], stack: ExitStack) -> None:
        arguments = options.get("compute_kwargs") or {}
        self._client = _open_client(arguments) or stack.enter_context(
            module.Client(**{"set_as_default": False} | arguments)
        )
        with suppress(TimeoutError):  # Cubed's check then says that there are none
            self._client.wait_for_workers(1, timeout=_SECONDS_FOR_A_DASK_WORKER)
        module.check_runtime_memory(spec, self._client)
        super().__init__(sum(self._client.nthreads().values()), spec, options)
        self._steps: list[str] = []

    def submitter(self, name: str, pipeline: CubedPipeline) -> Submit:
        call = pickled_call(pipeline)
        self._steps.append(name)
        key = name.replace("-", "_")  # Dask's dashboard would cut the name at a dash

        def submit(items: Sequence[Any]) -> list[Future[Outcome]]:
            pickled = list(map(cloudpickle.dumps, items))
            tasks = self._client.map(call, pickled, key=key, pure=False, retries=self._retries)
            return list(map(self._follow, tasks))

        return submit

    def abandon(self, futures: Collection[Future[Outcome]], *, grace: bool) -> None:
        """Dask can't end a task that has started, so every worker is told to refuse its writes."""
        for future in futures:
            future.cancel()

        # A local function is pickled by value, so it runs even on a worker without torchcubed.
        async def call_off(computation: str, steps: list[str]) -> None:
            name = "torchcubed.runtime.computation"
            await asyncio.to_thread(importlib.import_module, "torchcubed")
            await asyncio.to_thread(sys.modules[name].call_off, computation, steps)

        steps, self._steps = self._steps, []
        if self._client.status == "running":
            self._client.run(call_off, self.computation, steps, on_error="ignore")

    def _follow(self, task: Any) -> Future[Outcome]:
        async def outcome() -> Outcome:
            return await task

        future = asyncio.run_coroutine_threadsafe(outcome(), self._client.loop.asyncio_loop)
        future.add_done_callback(lambda _: task.release())
        return future


def _open_client(arguments: dict[str, Any]) -> Any:
    """The program's own client, if it is connected to the scheduler that the executor names."""
    try:
        client = sys.modules["distributed"].default_client()
    except ValueError:
        return None
    address = getattr(arguments.get("address"), "scheduler_address", arguments.get("address"))
    is_usable = client.status == "running" and not client.asynchronous and len(arguments) == 1
    return client if is_usable and client.scheduler.address == address else None


class _Ray(Cluster):
    name = "ray"
    _last_init: dict[str, Any] | None = None

    def __init__(self, module: Any, spec: Spec, options: dict[str, Any], stack: ExitStack) -> None:
        self._module, self._memory = module, spec.allowed_mem
        ray, arguments = module.ray, options.get("ray_init")
        if not ray.is_initialized() or arguments not in (None, _Ray._last_init):
            ray.init(**arguments or {})
            _Ray._last_init = arguments
        resources = ray.cluster_resources()
        workers = min(resources.get("CPU", 0), resources.get("memory", 0) // max(self._memory, 1))
        super().__init__(int(workers), spec, options)
        self._function: Any = None
        self._references: WeakKeyDictionary[Future[Outcome], Any] = WeakKeyDictionary()

    def submitter(self, name: str, pipeline: CubedPipeline) -> Submit:
        # Ray is reached through Cubed's module, where `ray_gpus` makes tasks ask for a GPU.
        self._function = self._function or self._module.ray.remote(
            memory=self._memory, max_retries=self._retries, retry_exceptions=True
        )(_by_value())
        start = partial(self._function.remote, function=pipeline.function, config=pipeline.config)
        return lambda items: [self._follow(start(item)) for item in items]

    def abandon(self, futures: Collection[Future[Outcome]], *, grace: bool) -> None:
        """Ray carries no message to a running task, so the worker that has one is ended."""
        ray = self._module.ray
        references = [self._references[each] for each in futures if not each.done()]
        for reference in references:
            ray.cancel(reference, force=True)
        if references:
            ray.wait(references, num_returns=len(references), fetch_local=False)

    def _follow(self, reference: Any) -> Future[Outcome]:
        self._references[future := reference.future()] = reference
        return future


def _by_value() -> Callable[..., Outcome]:
    # Pickled by value, as it is local, so that a worker without torchcubed can say so.
    def run_task(item: Any, *, function: Callable[..., Any], config: Any) -> Any:
        return execute_with_stats(function, item, config=config)

    return run_task


@contextmanager
def connected(executor: Any, options: dict[str, Any], spec: Spec) -> Iterator[Cluster | None]:
    """The cluster of Cubed's Dask or Ray executor. None for any other, or one with its own loop."""
    with ExitStack() as stack:
        cluster = None
        for kind, name in (_Dask, "DaskExecutor"), (_Ray, "RayExecutor"):
            module = sys.modules.get(f"cubed.runtime.executors.{kind.name}")
            if module and _runs_as(executor, getattr(module, name)):
                cluster = kind(module, spec, options, stack)
        yield cluster


def _runs_as(executor: Any, cubeds: type) -> bool:
    methods = "execute_dag", "_async_execute_dag"
    return isinstance(executor, cubeds) and all(
        getattr(type(executor), name, None) is getattr(cubeds, name, None) for name in methods
    )


@contextmanager
def seeing_dask_workers(executor: Any) -> Iterator[None]:
    """Cubed's own loop checks Dask's workers, which a recent client lists only once asked."""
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

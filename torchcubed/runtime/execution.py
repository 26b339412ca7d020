"""Running a finalized plan on one of Cubed's executors."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import networkx as nx

from torchcubed._task import TaskLog
from torchcubed.compat.internals import (
    Callback,
    ComputeStartEvent,
    FinalizedPlan,
    LazyZarrArray,
    TaskEndEvent,
)
from torchcubed.compat.stores import key_in_work_dir
from torchcubed.devices.cpu import BLAS_LIMIT
from torchcubed.devices.driver import CPU
from torchcubed.devices.precision import TORCH_DEFAULTS
from torchcubed.devices.registry import driver
from torchcubed.kernels.tiers import computation_ended
from torchcubed.plan.steps import Role, Step, Variable
from torchcubed.runtime import event_loops, executors, ray_gpus, small_results
from torchcubed.runtime.batches import Handouts, run_batch
from torchcubed.runtime.budget import (
    check_device_fits,
    check_host_fits,
    check_scratch_fits,
    processes_for_devices,
    share_memory,
    spare_bytes,
    with_refitted_memory,
)
from torchcubed.runtime.clusters import Cluster, seeing_dask_workers
from torchcubed.runtime.computation import CREATE_ARRAYS, Computation
from torchcubed.runtime.donation import donating_chunks
from torchcubed.runtime.packing import Packer
from torchcubed.runtime.pools import Pool
from torchcubed.runtime.resume import OldChunks, unfinished_steps
from torchcubed.runtime.schedule import Schedule
from torchcubed.runtime.scratch import Scratch
from torchcubed.runtime.task.entry import Assignment, Creation, TaskResult, create_array, is_written
from torchcubed.runtime.task.exchange import Exchange


class Started(NamedTuple):
    """A computation that is about to run its first task."""

    schedule: Schedule
    steps: dict[str, Step]  # without those that a resumed computation skips
    workers_here: int | None  # that share this process, or None if each has its own
    callbacks: list[Callback]  # one that is added gets the events of this computation alone
    ending: ExitStack  # closed when the computation ends, however it ends


def start_of(event: ComputeStartEvent) -> Started | None:
    return getattr(event, "_torchcubed", None)


def log_of(event: TaskEndEvent) -> TaskLog | None:
    return getattr(event, "_torchcubed", None)


def execute(
    plan: FinalizedPlan,
    schedule: Schedule,
    cubed_execute: Callable[..., None],
    executor: Any,
    cluster: Cluster | None,
    callbacks: Sequence[Callback] | None,
    resume: bool | None,
    options: dict[str, Any],
) -> None:
    check_host_fits(schedule.steps.values(), schedule.spec)
    spec, in_process = schedule.spec, executors.is_in_process(executor)
    resident = _resident_arrays(schedule) if in_process and schedule.owns_storage else {}
    steps, old_chunks = schedule.steps, OldChunks(schedule.steps.values(), resume=bool(resume))
    if resume:
        lost = {*resident, *old_chunks.may_be_old}
        steps = unfinished_steps(schedule, lost, old_chunks.begun_blank)
    steps = {name: donating_chunks(step) for name, step in steps.items()}
    workers = executors.local_workers(executor, options, spec)
    spec = with_refitted_memory(spec, workers, schedule.steps.values())
    executors.check_memory(executor, spec, workers)
    tries = executors.tries(executor, options)
    devices = [CPU]
    if in_process:
        budget = share_memory(steps.values(), spec, workers or 1)
        devices = list(budget.resident_bytes) or devices
        results = small_results.allocate(schedule) if schedule.owns_storage and not resume else {}
        exchange = Exchange(budget.resident_bytes, resident, tuple(steps.values()), results)
        computation = Computation(workers, exchange, budget, tries=tries)
    else:
        executors.check_fork(executor, options, steps.values())
        workers = workers and processes_for_devices(steps.values(), workers)
        computation = Computation(
            workers, spare_bytes=spare_bytes(steps.values(), spec), tries=tries
        )
        for step in steps.values():
            if (allowed := step.options.allowed_device_mem) and step.devices != ("cpu",):
                check_device_fits(step, ",".join(step.devices), allowed)

    in_memory = sum(budget.resident_bytes.values()) if in_process else 0
    unwritten = [step for step in steps.values() if step.finished is None]
    check_scratch_fits(unwritten, spec, resident, in_memory)
    executor, options, ask_for_gpus = ray_gpus.prepare(executor, options)
    packer = Packer(spec, ask_for_gpus)
    pool = cluster or executors.local_pool(executor, options, workers)
    if cluster:
        cluster.computation = computation.name
    elif pool is None and _writes_users_arrays(schedule):
        options = executors.without_backups(executor, options, spec)
        if not in_process:
            computation.notice = key_in_work_dir(spec, f"failed-{computation.name}")
    runnable = copy.copy(plan)
    runnable.dag = _runnable_dag(plan.dag, schedule, steps, computation, packer, pool)
    executor, options = executors.prepared(executor, options, workers, pool, computation.stop)
    with ExitStack() as stack:
        here = workers if in_process else None
        scratch = Scratch(schedule, steps.values(), computation.exchange.unstored)
        stack.enter_context(scratch)
        started = Started(schedule, steps, here, [*(callbacks or ())], stack)
        relay = _Relay(started, computation, scratch, old_chunks)
        for device in devices:
            stack.enter_context(driver(device.type).computation_scope(device))
        for device_type in {device.type for device in devices}:
            stack.callback(driver(device_type).release)
        if in_process:  # once, rather than whenever one task follows another
            stack.enter_context(TORCH_DEFAULTS.held())
            stack.enter_context(BLAS_LIMIT.held(computation.least_threads))
        stack.callback(computation_ended)
        stack.callback(packer.close)
        stack.callback(computation.close)
        stack.enter_context(computation.giving_notice())
        old_chunks.flag(steps.values())
        with seeing_dask_workers(executor), event_loops.interruptible():
            cubed_execute(runnable, executor=executor, callbacks=[relay], spec=spec, **options)
        old_chunks.finished(steps)  # not every executor says when a step ends


def is_ours(callbacks: Sequence[Callback]) -> bool:
    """Whether an executor that was given `callbacks` is running one of torchcubed's plans."""
    return any(isinstance(each, _Relay) for each in callbacks)


def _writes_users_arrays(schedule: Schedule) -> bool:
    outputs = (step.variables[name] for step in schedule.steps.values() for name in step.outputs)
    return any(each.role is Role.EXTERNAL for each in outputs)


def _resident_arrays(schedule: Schedule) -> dict[str, Variable]:
    return {
        name: variable
        for step in schedule.steps.values()
        for name in step.outputs
        if (variable := step.variables[name]).role is Role.INTERMEDIATE
        and variable.nbytes
        and variable.grid.refines(step.grid_of(name))
    }


def _runnable_dag(
    planned: nx.MultiDiGraph,
    schedule: Schedule,
    steps: dict[str, Step],
    computation: Computation,
    packer: Packer,
    pool: Pool | None,
) -> nx.MultiDiGraph:
    dag = planned.copy()
    for name in schedule.steps:
        node = dag.nodes[name]
        if name in steps:
            pipeline = replace(node["pipeline"], config=Assignment(steps[name], computation))
            if workers := pool.workers if pool else computation.workers:
                handouts = Handouts(steps[name], workers, (pool or Pool).largest_batch)
                function = run_batch if handouts.are_batches else pipeline.function
                pipeline = replace(pipeline, function=function, mappable=handouts)
            # Icechunk takes a task's changes from the store that it returns, so each has its own.
            is_kept = not any(op.returns_stores for op in steps[name].ops)
            node["pipeline"] = packer.pack(pipeline, {steps[name].devices}, is_kept=is_kept)
        else:
            node["computed"] = True
    if CREATE_ARRAYS in dag:
        variables = schedule.variables.values()
        scratch = {v.name for v in variables if v.role is not Role.EXTERNAL}
        node = dag.nodes[CREATE_ARRAYS]
        devices = {step.devices for step in steps.values()}
        pipeline = replace(
            node["pipeline"],
            function=create_array,
            mappable=[(v.name, v.target) for v in variables if isinstance(v.target, LazyZarrArray)],
            config=Creation(computation, devices, scratch, not schedule.owns_storage),
        )
        node["pipeline"] = packer.pack(pipeline, devices)
    return dag


class _Relay(Callback):
    """Passes events on as Cubed's own tasks would have caused them, with each task's log beside."""

    def __init__(
        self, started: Started, computation: Computation, scratch: Scratch, old_chunks: OldChunks
    ) -> None:
        self._old_chunks = old_chunks
        self._started = started
        self._scratch = scratch
        self._callbacks = started.callbacks
        self._steps = started.steps
        self._computation = computation
        self._unreported: deque[Any] = deque()  # tasks whose chunks may still be being written

    def on_compute_start(self, event: Any) -> None:
        event._torchcubed = self._started
        for callback in list(self._callbacks):
            callback.on_compute_start(event)
        del event._torchcubed  # a callback may keep the event, or pickle it

    def on_compute_end(self, event: Any) -> None:
        for callback in self._callbacks:
            callback.on_compute_end(event)

    def on_operation_start(self, event: Any) -> None:
        for callback in self._callbacks:
            callback.on_operation_start(event)

    def on_operation_end(self, event: Any) -> None:
        self._report(wait=True)
        if event.name in self._steps:
            self._computation.step_ended(self._steps[event.name])
            self._scratch.step_ended(self._steps[event.name])
            self._old_chunks.finished([event.name])
        for callback in self._callbacks:
            callback.on_operation_end(event)

    def on_task_end(self, event: Any) -> None:
        self._scratch.task_ended()
        if isinstance(event.result, list):
            for result, start, end in event.result:
                times = {"function_start_tstamp": start, "function_end_tstamp": end}
                self._unreported.append(replace(event, result=result, **times))
        else:
            self._unreported.append(event)
        self._report(wait=False)

    def _report(self, *, wait: bool) -> None:
        while self._unreported and is_written(self._unreported[0].result, wait=wait):
            event = self._unreported.popleft()
            if isinstance(event.result, TaskResult):
                event._torchcubed, event.result = event.result.log, event.result.value
            for callback in self._callbacks:
                callback.on_task_end(event)

"""The functions that executors call. Pickled by reference, they bring torchcubed to any worker."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torchcubed._task import Chunk, Task, TaskLog, running, span
from torchcubed.chunks import values
from torchcubed.chunks.values import Value
from torchcubed.compat.internals import LazyZarrArray
from torchcubed.devices.cpu import BLAS_LIMIT, use_threads
from torchcubed.devices.driver import CPU
from torchcubed.devices.limits import peak_memory
from torchcubed.devices.precision import default_modes
from torchcubed.devices.registry import driver
from torchcubed.plan.grid import Coords
from torchcubed.plan.steps import Op, Step, Variable
from torchcubed.runtime.computation import Computation, Unwanted
from torchcubed.runtime.placement import choose_device
from torchcubed.runtime.task import storage
from torchcubed.runtime.task.evaluation import Evaluation
from torchcubed.runtime.task.exchange import Fill
from torchcubed.runtime.task.joins import Join, joins_of_walk
from torchcubed.runtime.task.overlapped_io import OverlappedIO

_SMALLEST_PENDING_LIMIT = 8 << 20

Writes = list[Future[None]]


# What is sent to tasks is in plain classes, as Dask would take dataclasses or tuples apart.
class Assignment:
    def __init__(self, step: Step, computation: Computation) -> None:
        self.step = step
        self.computation = computation


class Creation:
    def __init__(
        self,
        computation: Computation,
        devices: set[tuple[str, ...]],
        scratch: set[str],
        as_cubed_would: bool,
    ) -> None:
        self.as_cubed_would = as_cubed_would
        self.computation = computation
        self.devices = devices
        self.scratch = scratch


@dataclass
class TaskResult:
    value: Any  # what Cubed's own task would have returned
    log: TaskLog
    writes: Writes  # that may still be going on, on an in-process executor


def is_written(result: Any, *, wait: bool) -> bool:
    """Whether a task may be reported as done. Raises the error of a write that failed."""
    writes = result.writes if isinstance(result, TaskResult) else ()
    if not (wait or all(write.done() for write in writes)):
        return False
    for write in writes:
        write.result()
    return True


def create_array(item: tuple[str, LazyZarrArray], *, config: Creation) -> None:
    name, target = item
    for names in config.devices:  # a worker that lacks one says so before anything is written
        config.computation.devices(names)
    if name not in config.computation.exchange.unstored:
        create = partial(
            storage.create,
            target,
            scratch=name in config.scratch,
            as_cubed_would=config.as_cubed_would,
        )
        with suppress(Unwanted), config.computation.writing_for(None):
            config.computation.retries.run(create)


def run_task(out_coords: Sequence[int], *, config: Assignment) -> TaskResult | None:
    return config.computation.retries.run(partial(run_tasks, [tuple(out_coords)], None, config))


def run_tasks(places: Sequence[Coords], join: Join | None, config: Assignment) -> TaskResult | None:
    """Try one task, or several as one by their `join`. None if nobody waits for the result."""
    step, computation = config.step, config.computation
    if not computation.wants(step):
        return None
    device = choose_device(
        step, places[0], computation.devices(step.devices), computation.exchange.table
    )
    task = new_task(step, device, computation.tasks_ahead(step))
    task.threads = lambda: computation.threads(step)
    task.all_threads = computation.cores if computation.is_shared else None
    with (
        computation.working(step, task, len(places)),
        running(task),
        default_modes(),
        BLAS_LIMIT.held(computation.least_threads),
    ):
        threads_before = use_threads(task.threads())
        try:
            with driver(device.type).task_scope(device):
                writes = _with_eviction(
                    partial(_compute, step, places, join, computation, task), computation, task
                )
        except (Unwanted, Exception):
            if computation.wants(step):
                raise
            return None  # its inputs may have been freed under it
        finally:
            use_threads(threads_before)
            computation.task_ended(task)
    if not computation.is_shared:
        task.log.peak_bytes = peak_memory()
    wanted = [name for name in step.outputs if step.producers[name].returns_stores]
    stores = [computation.exchange.open(step.variables[name]).array.store for name in wanted]
    return TaskResult(stores or None, task.log, writes)


def new_task(step: Step, device: torch.device, tasks_ahead: float) -> Task:
    return Task(
        device,
        step.options.compile,
        step.options.debug,
        # The rest of the task's memory is for evaluating what is pending.
        pending_limit=max(step.task_bytes * 2 // 3, _SMALLEST_PENDING_LIMIT),
        repeats_ahead=tasks_ahead * step.run_length,
    )


def _with_eviction(compute: Callable[[], Writes], computation: Computation, task: Task) -> Writes:
    kind = driver(task.device.type)
    try:
        return compute()
    except Exception as error:
        if task.device == CPU or not kind.is_out_of_memory(error):
            raise
    # Outside the handler, whose traceback keeps the failed try's tensors alive.
    computation.exchange.table.evict(task.device)
    kind.release()
    return compute()


def _compute(
    step: Step, places: Sequence[Coords], join: Join | None, computation: Computation, task: Task
) -> Writes:
    exchange, io = computation.exchange, OverlappedIO(step, places, task.device, computation)

    at_fault, stretches = places[0], _stretches(step, places, join, task.device)

    def reading(variable: Variable, read: Callable[..., Any], at: Coords, *more: Any) -> Any:
        nonlocal at_fault
        if not computation.wants(step):
            raise Unwanted
        try:
            return read(at, *more)
        except Exception:
            for source in join.sources if join else ():
                is_alike = source.name == variable.name and len(source.places) == len(places)
                if is_alike and at in source.places:
                    at_fault = places[source.places.index(at)]
            raise

    def fetch(variable: Variable, at: Coords, load: Callable[[], Value] | None) -> Value:
        read = partial(exchange.fetch, step, variable)
        return reading(variable, read, at, task.device, load, io.early)

    def filler(variable: Variable) -> Fill | None:
        fill = exchange.filler(step, variable, io.early)
        return fill and partial(reading, variable, fill)

    def write(variable: Variable, coords: Coords, data: Any) -> None:  # perhaps on another thread
        try:
            with running(task), span("write"):
                region = step.grid_of(variable.name).region(coords)
                exchange.write(variable, region, data, computation.threads(step))
        except Exception as error:
            say_where(error, step, coords, task, None)
            raise

    def put(name: str, coords: Coords, value: Any) -> None:
        variable = step.variables[name]
        chunks.append(Chunk(name, coords, str(values.device_of(value)), task.mode))
        with computation.writing_for(step):
            if name in exchange.resident:
                value = values.from_host(value, CPU, copy=True) if join else value
                exchange.keep(variable, step.grid_of(name), coords, value)
            else:
                io.write(variable, partial(write, variable, coords, values.to_host(value)))

    evaluation, failed, chunks = Evaluation(step, fetch, filler), True, list[Chunk]()
    try:
        for places, join in stretches:  # `reading` and `put` see these
            at_fault = places[0]
            if join:
                for name, parts in evaluation.joined_outputs(join).items():
                    for coords, part in zip(places, parts, strict=True):
                        put(name, coords, part)
            else:
                results = evaluation.outputs(at_fault)
                for name in step.outputs:
                    put(name, at_fault, results.pop(name))
        task.log.chunks += chunks
        failed = False
    except Exception as error:
        say_where(error, step, at_fault, task, evaluation.failed)
        raise
    finally:
        io.finish(failed=failed)
    return io.writes


def _stretches(
    step: Step, places: Sequence[Coords], join: Join | None, device: torch.device
) -> Iterable[tuple[Sequence[Coords], Join | None]]:
    """The chunks to make, in turns of one, or of several and their join."""
    if join:
        return [(places, join)]
    walked = step.places(places[0])
    return joins_of_walk(step, walked) if device == CPU else (([at], None) for at in walked)


def say_where(error: Exception, step: Step, coords: Coords, task: Task, op: Op | None) -> None:
    whose = f"of {', '.join(step.outputs)} on {task.device}"
    if any(whose in text for text in (str(error), *getattr(error, "__notes__", ()))):
        return
    where = f"While computing chunk {coords} {whose}"
    if op is not None:
        where += f", in {op.label}" + (f", built at {op.line}" if op.line else "")
    where += (
        "."
        if task.debug
        else ". Spec(debug=True) runs each operation at once, to find the one at fault."
    )
    # Add to the message itself where that is safe: not every executor or logger shows notes.
    if len(error.args) == 1 and str(error) == error.args[0]:
        error.args = (f"{error.args[0]}\n{where}",)
    if where not in str(error):
        error.add_note(where)

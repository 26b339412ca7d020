"""Finding a plan's graphs without reading its data, by running sample tasks on made-up chunks."""

import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from torchcubed._task import Task, running
from torchcubed.chunks import values
from torchcubed.chunks.packed_records import is_split
from torchcubed.chunks.values import Value
from torchcubed.compat.internals import CoreArray, cubed_plan
from torchcubed.devices.cpu import core_count, use_threads
from torchcubed.devices.driver import CPU
from torchcubed.devices.names import resolve_devices
from torchcubed.devices.registry import driver
from torchcubed.kernels import record
from torchcubed.kernels.node import Kind, Node
from torchcubed.kernels.tiers import CompilationError
from torchcubed.plan.grid import Coords
from torchcubed.plan.steps import Op, Role, Step, Variable
from torchcubed.runtime.batches import first_join
from torchcubed.runtime.schedule import Schedule, schedule_of
from torchcubed.runtime.task.entry import new_task
from torchcubed.runtime.task.evaluation import Evaluation
from torchcubed.runtime.task.joins import joins_of_walk
from torchcubed.runtime.task.storage import virtual_chunk

_MAX_CANDIDATES = 4096
_CHUNKS_OF_A_WALK = 64


def precompile(*arrays: Any) -> None:
    """Compile the kernels that computing these arrays needs, and keep them in the kernel cache.

    >>> spec = cubed.Spec(allowed_mem="1GB", array_namespace=torchcubed)
    >>> torchcubed.precompile(cubed.tanh(cubed.arange(1000.0, chunks=300, spec=spec) / 500))

    No data is read. Chunk functions, the user's too, are called on chunks of made-up values.
    """
    schedule = plan_of("precompile", arrays)
    if schedule.options.compile is False or schedule.options.debug:
        raise ValueError(
            "precompile has nothing to do for a Spec with compile=False or debug=True, which "
            "never runs a kernel: use compile='auto' or compile=True"
        )

    def prepare(task: Task) -> None:
        task.compile = True

    # A chunk that stays in memory may be laid out differently from one that went through Zarr.
    for keep_results in (True, False):
        for step, _, error in rehearse(schedule, prepare, keep_results=keep_results):
            if isinstance(error, CompilationError):
                raise error
            if error and keep_results:
                warnings.warn(
                    f"{step.ops[-1].label} ({step.name}) failed on made-up values, so some of its "
                    f"kernels will be compiled when it runs: {error!r}",
                    stacklevel=2,
                )


def plan_of(caller: str, arrays: tuple[Any, ...]) -> Schedule:
    """The schedule of Cubed arrays, or of the xarray objects that hold them."""
    found = [each for array in arrays for each in _cubed_arrays(array)]
    if not found:
        given = ", ".join(type(array).__name__ for array in arrays) or "nothing"
        raise TypeError(f"{caller} takes Cubed arrays, or xarray objects of them, and got {given}")
    schedule = schedule_of(cubed_plan(*found))
    if schedule is None:
        raise ValueError(f"{caller} needs arrays whose Spec has array_namespace=torchcubed")
    return schedule


def rehearse(
    schedule: Schedule, prepare: Callable[[Task], None], *, keep_results: bool, brief: bool = False
) -> Iterator[tuple[Step, Task, Exception | None]]:
    """Run one task of each kind in each step, on each of the step's devices.

    If `brief`, a reduction skips chunks, and with them any graph that only those would need.
    """
    evaluation = _BriefEvaluation if brief else Evaluation
    kept: dict[tuple[str, tuple[int, ...]], Value] = {}

    def fetch(variable: Variable, coords: Coords, load: object) -> Value:
        if variable.role is Role.VIRTUAL:
            return virtual_chunk(variable, coords, task.device)
        shape = variable.grid.shape(coords)
        if (variable.name, shape) in kept:
            return values.on_device(
                values.map_fields(_alike, kept[variable.name, shape]), task.device
            )
        made_up = _made_up(shape, variable.dtype)
        return values.map_fields(lambda array: values.from_host(array, task.device), made_up)

    steps = list(schedule.steps.values())
    last_reader = {name: step for step in steps for name in step.rereads}
    for step in steps:
        for device, coords in itertools.product(
            resolve_devices(step.devices), _kinds_of_task(step, brief)
        ):
            prepare(task := new_task(step, device, step.num_tasks / core_count()))
            failure = None
            # Use a worker's threads, as a graph's time here decides whether it would be compiled.
            threads_before = use_threads(max(core_count() // max(step.num_tasks, 1), 1))
            try:
                with running(task), torch.no_grad(), driver(device.type).task_scope(device):
                    results = _first_chunks(evaluation(step, fetch), step, coords, brief)
            except Exception as error:
                results, failure = {}, error
            finally:
                use_threads(threads_before)
            for name, value in results.items():
                if keep_results and step.variables[name].role is Role.INTERMEDIATE:
                    kept[name, step.grid_of(name).shape(coords)] = value
            yield step, task, failure
        for name, shape in list(kept):
            if last_reader.get(name) is step:
                del kept[name, shape]
    driver("cpu").release()


def _first_chunks(
    evaluation: Evaluation, step: Step, task: Coords, brief: bool
) -> dict[str, Value]:
    """The task's own chunk. A walk's first chunks meet its graphs, and its last may be shorter."""
    places = step.places(task)
    results: dict[Any, Any] = {}
    if len(places) > (count := 3 if brief else _CHUNKS_OF_A_WALK):
        places = places[:count] if brief else [*places[:count], places[-1]]
    for place in places:
        found = evaluation.outputs(place)
        results = found if place == task else results
    if not brief and record.default_device() == CPU:
        walked = (join for _, join in joins_of_walk(step, step.places(task)) if join)
        if join := first_join(step, core_count()) or next(walked, None):
            evaluation.joined_outputs(join)
    return results


class _BriefEvaluation(Evaluation):
    """A few tasks may be most of a job, as each reduces a long run of chunks."""

    def _runs(self, ops: tuple[Op, ...], coords: Coords) -> list[Sequence[Coords]]:
        """The first, which starts the states, and then one for each shape of the chunks."""
        runs, variables = super()._runs(ops, coords), self._step.variables
        kinds: dict[Hashable, Sequence[Coords]] = {}
        for run in runs[1:]:
            shapes = (
                variables[read.name].grid.shape(at)
                for op in ops
                for read in op.reads
                for at in read.chunks(run[-1])
            )
            kinds.setdefault(tuple(shapes), run)
        return [*runs[:1], *kinds.values()]


def _kinds_of_task(step: Step, brief: bool) -> list[Coords]:
    """Tasks that differ in the shapes that they read or write. Only those near an edge can."""
    grid = step.grid_of(step.outputs[0])
    axes = [sorted({*axis[:2], *axis[-2:]}) for axis in step.tasks]
    if math.prod(map(len, axes)) > _MAX_CANDIDATES:
        axes = [sorted({*axis[:1], *axis[-1:]}) for axis in axes]
    kinds: dict[Hashable, Coords] = {}
    for coords in itertools.product(*axes):
        keys = itertools.islice(step.reads(coords), _MAX_CANDIDATES)
        read = tuple(step.variables[name].grid.shape(at) for name, at in keys)
        if brief and step.run_length > 1:
            read = tuple(dict.fromkeys(read))
        ends = tuple((at == 0, at == n - 1) for at, n in zip(coords, grid.counts, strict=True))
        # A step that reads its neighbours, such as a stencil, treats each boundary differently.
        overlaps = any(times > 1 for times in step.rereads.values())
        kinds.setdefault((grid.shape(coords), read, overlaps and ends), coords)
    return list(kinds.values())


def _alike(part: Any) -> Any:
    """Another chunk with the same layout. A graph that met one chunk twice would read it once."""
    if not isinstance(part, Node):
        return part
    if part.kind is Kind.BROADCAST:
        return record.broadcast(_alike(part.inputs[0]), part.shape)
    if part.constant is not None:
        return record.constant(part.constant, part.device)
    return record.leaf(record.tensor_of(part), part.dtype, view_of=part)


def _made_up(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    if is_split(dtype):
        return {field: _made_up(shape, dtype[field]) for field in dtype.names or ()}
    # Integers may be used as indices.
    return np.ones(shape, dtype) if dtype.kind in "fc" else np.zeros(shape, dtype)


def _cubed_arrays(array: Any) -> list[CoreArray]:
    if isinstance(array, CoreArray):
        return [array]
    if type(array).__module__.partition(".")[0] != "xarray":
        return []
    parts = array.data_vars.values() if hasattr(array, "data_vars") else [array]
    return [part.data for part in parts if part.chunks and isinstance(part.data, CoreArray)]

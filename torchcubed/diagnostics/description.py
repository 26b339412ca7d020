"""A plan as plain facts, for `explain` and `Report` to show."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cubed.runtime.types import ComputeStartEvent

from torchcubed._task import Fallback, GraphNote, Mode, Task
from torchcubed.devices.names import resolve_devices
from torchcubed.diagnostics.rehearsal import plan_of, rehearse
from torchcubed.plan.steps import Role, Step
from torchcubed.runtime.schedule import schedule_of


class ArrayFacts(NamedTuple):
    operation: str  # the one that makes it
    tasks: tuple[range, ...]  # the chunks that are computed, along each axis


class Read(NamedTuple):
    array: str
    nbytes: int


class Write(NamedTuple):
    array: str
    nbytes: int
    stays: bool  # in memory, where it can
    reason: str  # why it is not fused into whatever reads it


@dataclass
class StepFacts:
    name: str
    operations: list[str]
    tasks: int
    grid: tuple[int, ...]  # the number of tasks along each axis
    devices: list[str]
    task_bytes: int
    reads: list[Read]
    writes: list[Write]
    # The rest is found by running sample tasks.
    modes: set[Mode] = field(default_factory=set)
    graphs: list[GraphNote] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)  # counted within one task
    failures: list[str] = field(default_factory=list)


def arrays_ahead(event: ComputeStartEvent) -> dict[str, ArrayFacts]:
    """The arrays that a computation will produce. None, unless it is torchcubed's."""
    schedule = schedule_of(event.plan)  # type: ignore[attr-defined]
    return {
        name: ArrayFacts(step.producers[name].label, step.tasks)
        for step in (schedule.steps.values() if schedule else ())
        for name in step.outputs
    }


def describe(arrays: tuple[Any, ...]) -> list[StepFacts]:
    schedule = plan_of("explain", arrays)
    steps = {name: _facts(step, schedule.owns_storage) for name, step in schedule.steps.items()}

    def prepare(task: Task) -> None:
        task.graphs = []

    for step, task, error in rehearse(schedule, prepare, keep_results=True):
        facts = steps[step.name]
        facts.modes.add(task.mode)
        for graph in task.graphs or ():
            if all(graph.text != known.text for known in facts.graphs):
                facts.graphs.append(graph)
        for cause, count in task.log.fallbacks.items():
            if all(cause != known[:2] for known in facts.fallbacks):
                facts.fallbacks.append(Fallback(*cause, count))
        if error is not None and repr(error) not in facts.failures:
            facts.failures.append(repr(error))
    return list(steps.values())


def _facts(step: Step, owns_storage: bool) -> StepFacts:
    def written(name: str) -> Write:
        variable, grid = step.variables[name], step.grid_of(name)
        nbytes = variable.nbytes * step.num_tasks // max(grid.size, 1)
        stays = owns_storage and variable.role is Role.INTERMEDIATE
        return Write(name, nbytes, stays, step.reasons[name])

    return StepFacts(
        step.name,
        [op.label for op in step.ops],
        step.num_tasks,
        tuple(map(len, step.tasks)),
        list(map(str, resolve_devices(step.devices))),
        step.task_bytes,
        [
            Read(name, int(step.variables[name].nbytes * times))
            for name, times in step.rereads.items()
        ],
        list(map(written, step.outputs)),
    )

"""A plan as plain facts, for `explain` and `Report` to show."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchcubed._task import Fallback, GraphNote, Mode, Task
from torchcubed.devices.names import resolve_devices
from torchcubed.diagnostics.naming import Names
from torchcubed.diagnostics.rehearsal import plan_of, rehearse
from torchcubed.plan.steps import Role, Step
from torchcubed.runtime.schedule import Schedule


class ArrayFacts(NamedTuple):
    title: str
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
    number: int
    title: str
    operations: int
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


def arrays_ahead(schedule: Schedule, names: Names) -> dict[str, ArrayFacts]:
    """The arrays that a computation will produce."""
    found = {}
    for step in schedule.steps.values():
        for name in step.outputs:
            call, calls = names.call(step.producers[name]), names.calls(step)
            words = [names.given(name), call if call in calls else calls[-1]]
            found[name] = ArrayFacts(": ".join(filter(None, words)), step.chunks)
    return found


def bytes_read(step: Step) -> dict[str, int]:
    return {name: int(step.variables[name].nbytes * times) for name, times in step.rereads.items()}


def bytes_written(step: Step) -> dict[str, int]:
    chunks = math.prod(map(len, step.chunks))
    return {
        name: step.variables[name].nbytes * chunks // max(step.grid_of(name).size, 1)
        for name in step.outputs
    }


def describe(arrays: tuple[Any, ...]) -> list[StepFacts]:
    schedule = plan_of("explain", arrays)
    names = Names(schedule)
    steps = {
        name: _facts(number, step, names, schedule.owns_storage)
        for number, (name, step) in enumerate(schedule.steps.items(), 1)
    }

    def prepare(task: Task) -> None:
        task.graphs = []

    for step, task, error in rehearse(schedule, prepare, keep_results=True, brief=True):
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


def _facts(number: int, step: Step, names: Names, owns_storage: bool) -> StepFacts:
    def written(name: str, nbytes: int) -> Write:
        stays = owns_storage and step.variables[name].role is Role.INTERMEDIATE
        return Write(names.of_array(name), nbytes, stays, step.reasons[name])

    return StepFacts(
        number,
        names.of_step(step),
        len(step.ops),
        step.num_tasks,
        tuple(map(len, step.tasks)),
        list(map(str, resolve_devices(step.devices))),
        step.task_bytes,
        [Read(names.of_array(name), nbytes) for name, nbytes in bytes_read(step).items()],
        [written(name, nbytes) for name, nbytes in bytes_written(step).items()],
    )

"""A plan as plain facts, for `explain` to show."""

from typing import Any, NamedTuple

from torchcubed._task import GraphNote, Task
from torchcubed.backend.rehearsal import plan_of, rehearse
from torchcubed.backend.steps import Role, Step
from torchcubed.devices.names import resolve_devices


class Traffic(NamedTuple):
    array: str
    nbytes: int
    note: str  # for an output: where it goes, and why it is not fused


class StepFacts(NamedTuple):
    name: str
    operations: list[str]
    tasks: int
    devices: list[str]
    task_bytes: int
    reads: list[Traffic]
    writes: list[Traffic]
    graphs: list[GraphNote]
    remarks: list[str]


def describe(arrays: tuple[Any, ...]) -> list[StepFacts]:
    schedule = plan_of("explain", arrays)
    facts = {name: _facts(step) for name, step in schedule.steps.items()}

    def prepare(task: Task) -> None:
        task.graphs = []

    for step, task, error in rehearse(schedule, prepare, keep_results=True):
        graphs, remarks = facts[step.name].graphs, facts[step.name].remarks
        for graph in task.graphs or ():
            if all(graph.text != known.text for known in graphs):
                graphs.append(graph)
        found = [f"{function}: {reason}" for function, reason in task.log.fallbacks]
        if error is not None:
            found.append(f"It failed on made-up values, so graphs may be missing: {error!r}")
        remarks += [remark for remark in found if remark not in remarks]
    return list(facts.values())


def _facts(step: Step) -> StepFacts:
    def written(name: str) -> Traffic:
        variable, grid = step.variables[name], step.grid_of(name)
        stays = variable.role is Role.INTERMEDIATE
        where = "kept in memory while it fits, on an in-process executor" if stays else "to Zarr"
        nbytes = variable.nbytes * step.num_tasks // max(grid.size, 1)
        return Traffic(name, nbytes, f"{where}; not fused further because {step.reasons[name]}")

    return StepFacts(
        step.name,
        [op.label for op in step.ops],
        step.num_tasks,
        list(map(str, resolve_devices(step.devices))),
        step.task_bytes,
        [
            Traffic(name, int(step.variables[name].nbytes * times), "")
            for name, times in step.rereads.items()
        ],
        list(map(written, step.outputs)),
        [],
        [],
    )

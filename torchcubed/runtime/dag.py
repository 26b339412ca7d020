"""The planned steps as a DAG in Cubed's form, for its executors, callbacks and `visualize`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import networkx as nx

from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.planner import Planned
from torchcubed.plan.steps import Step, Tasks
from torchcubed.runtime.task.entry import run_task


@dataclass(frozen=True)
class _TaskList:
    """The coordinates of a step's tasks, made as they are asked for."""

    tasks: Tasks

    def __iter__(self) -> Iterator[list[int]]:
        return map(list, itertools.product(*self.tasks))

    def __len__(self) -> int:
        return math.prod(map(len, self.tasks))

    def range(self, start: int, stop: int | None = None) -> Iterator[list[int]]:
        """As on Cubed's own list, for the executors that share out tasks by their numbers."""
        return itertools.islice(self, start, stop)


def dag_of(planned: Planned, old: nx.MultiDiGraph, requested: tuple[str, ...]) -> nx.MultiDiGraph:
    flow, dag = planned.flow, nx.MultiDiGraph()
    stored = {name for step in planned.steps for name in step.outputs}

    def add_array(name: str) -> None:
        if name not in dag:
            attributes = old.nodes.get(name) or {"name": name, "type": "array", "hidden": False}
            dag.add_node(name, **attributes | {"target": flow.variables[name].target})
            if name not in stored:
                (source,) = old.pred[name]
                dag.add_node(source, **old.nodes[source])
                dag.add_edge(source, name)

    for step in sorted(planned.steps, key=lambda step: (len(step.name), step.name)):
        inputs = [name for op in step.ops for name in op.inputs if name not in step.producers]
        inputs = list(dict.fromkeys(inputs))
        root = next(op for op in step.ops if op.name == step.name)
        dag.add_node(step.name, **_attributes(step, old.nodes[root.origin], inputs, flow))
        for name in [*inputs, *(name for op in step.ops for name in op.side_inputs)]:
            add_array(name)
            dag.add_edge(name, step.name)
        for name in step.outputs:
            add_array(name)
            dag.add_edge(step.name, name)
    for name in requested:
        add_array(name)
    _write_last(dag, planned)
    return dag


def _attributes(
    step: Step, cubeds: dict[str, Any], inputs: list[str], flow: Dataflow
) -> dict[str, Any]:
    primitive, targets = cubeds["primitive_op"], [step.variables[n].target for n in step.outputs]
    blockwise = primitive.pipeline.config
    shown = replace(
        step,
        num_input_blocks=blockwise.num_input_blocks,
        num_output_blocks=blockwise.num_output_blocks,
    )
    tasks = _TaskList(step.tasks)
    pipeline = replace(primitive.pipeline, function=run_task, mappable=tasks, config=shown)
    primitive = replace(
        primitive,
        pipeline=pipeline,
        source_array_names=inputs,
        target_array=targets if len(targets) > 1 else targets[0],
        projected_mem=flow.spec.reserved_mem + step.task_bytes,
        allowed_mem=flow.spec.allowed_mem,
        reserved_mem=flow.spec.reserved_mem,
        num_tasks=step.num_tasks,
    )
    return cubeds | {"name": step.name, "primitive_op": primitive, "pipeline": pipeline}


def _write_last(dag: nx.MultiDiGraph, planned: Planned) -> None:
    """Make each step that writes over an input wait for every step that reads it."""
    for target, sources in planned.overwrites.items():
        (writer,) = dag.pred[target]
        for step in planned.steps:
            read = {*step.variables, *(name for op in step.ops for name in op.side_inputs)}
            if not read.isdisjoint(sources):
                dag.add_edge(step.outputs[0], writer)
    if planned.overwrites and not nx.is_directed_acyclic_graph(dag):
        raise ValueError(
            "This plan needs an array's old values after it has stored new ones there. "
            "Store the result in a new array instead"
        )

"""From the plan that Cubed built to the plan that runs, whose operations are steps."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import networkx as nx

from torchcubed.compat.internals import FinalizedPlan, Plan, Spec
from torchcubed.devices.cpu import core_count
from torchcubed.devices.names import resolve_devices
from torchcubed.plan.dataflow import Dataflow, array_devices, read_dataflow
from torchcubed.plan.declared import USERS
from torchcubed.plan.options import Options, options_of
from torchcubed.plan.overwrites import Overwrites
from torchcubed.plan.planner import Planned, lone_steps, plan_steps
from torchcubed.plan.steps import Step, Tasks, Variable
from torchcubed.runtime.executors import local_workers
from torchcubed.runtime.task import function_calls
from torchcubed.runtime.task.entry import run_task

CubedFinalize = Callable[..., FinalizedPlan]


@dataclass(frozen=True)
class Schedule:
    """What torchcubed adds to a finalized plan."""

    spec: Spec
    options: Options
    steps: dict[str, Step]  # each after its inputs
    variables: dict[str, Variable]  # those that are stored or virtual
    # False if the user chose Cubed's own optimisation: intermediates are then stored as in Cubed.
    owns_storage: bool
    overwrites: Overwrites
    workers: int | None  # that it was planned for, or None for a cluster of unknown size
    replan: Callable[[int | None, int], FinalizedPlan]
    built: nx.MultiDiGraph  # the operations as the user's program made them


def schedule_of(plan: FinalizedPlan) -> Schedule | None:
    return getattr(plan, "_torchcubed", None)


def finalize(
    plan: Plan,
    spec: Spec,
    cubed_finalize: CubedFinalize,
    optimize_graph: bool,
    optimize_function: Callable[..., nx.MultiDiGraph] | None,
    compile_function: Callable[..., Any] | None,
) -> FinalizedPlan:
    options, requested = options_of(spec), plan.array_names
    assert options is not None
    dag = plan.dag
    names = array_devices(dag, options)
    flow = read_dataflow(dag, requested, spec, names)
    ours = optimize_graph and optimize_function is None and compile_function is None
    if not ours and (optimize_graph or compile_function is not None):
        if optimize_graph:
            dag = Plan(_with_boundaries(dag, flow), requested).optimize(optimize_function).dag
        if compile_function is not None:
            scans = {op.name: dict(dag.nodes[op.name]) for op in flow.ops if op.scan}
            dag = plan._compile_blockwise(dag.copy(), compile_function)
            nx.set_node_attributes(dag, scans)
        flow = read_dataflow(dag, requested, spec, names)
        # What Cubed fused may hold a user's function.
        ops = [op if op.scan else replace(op, traits=USERS) for op in flow.ops]
        flow = replace(flow, ops=ops)

    def for_workers(workers: int | None, devices: int = 1) -> FinalizedPlan:
        planned = (plan_steps if ours else lone_steps)(flow, options, workers, devices)
        shown = dag_of(planned, dag, requested)
        finalized = cubed_finalize(Plan(shown, requested), optimize_graph=False)
        finalized.optimized = optimize_graph
        by_name = {step.name: step for step in planned.steps}
        finalized._torchcubed = Schedule(  # type: ignore[attr-defined]
            spec,
            options,
            {name: by_name[name] for name in nx.topological_sort(shown) if name in by_name},
            {name: each for name, each in planned.flow.variables.items() if name in shown},
            ours,
            planned.overwrites,
            workers,
            for_workers,
            plan.dag,
        )
        return finalized

    return for_workers(core_count() if spec.executor is None else local_workers(spec.executor, {}))


def fitted_to(
    plan: FinalizedPlan, schedule: Schedule, workers: int | None, in_process: bool
) -> FinalizedPlan:
    """The plan for this number of workers, made again if it was planned for another.

    Cubed finalizes a plan before it knows the executor of `compute`, or a cluster's size.
    """
    named = {op.devices for step in schedule.steps.values() for op in step.ops}
    if not any(step.has_runs for step in schedule.steps.values()):
        return plan
    # One thread can keep several devices busy, and each of them has memory for resident chunks.
    devices = max(len(resolve_devices(names)) for names in named) if in_process else 1
    fits = workers == schedule.workers and devices <= (workers or 1)
    return plan if fits else schedule.replan(workers, devices)


def _with_boundaries(dag: nx.MultiDiGraph, flow: Dataflow) -> nx.MultiDiGraph:
    """Make each function return torchcubed's arrays, before Cubed hides it inside another."""
    dag = dag.copy()
    for op in flow.ops:
        node, dtype = dag.nodes[op.name], flow.variables[op.outputs[0]].dtype
        if op.scan:  # Cubed's tasks hold no carry
            apart = {"fusable_with_predecessors": False, "fusable_with_successors": False}
            node["primitive_op"] = replace(node["primitive_op"], **apart)
        elif len(op.outputs) == 1:
            config = node["pipeline"].config
            function = function_calls.returning_arrays(replace(op, function=config.function), dtype)
            node["pipeline"] = replace(node["pipeline"], config=replace(config, function=function))
            node["primitive_op"] = replace(node["primitive_op"], pipeline=node["pipeline"])
            # Once Cubed has fused an operation with its inputs, it forgets that it must be stored.
            if not op.fuses_with_readers and dag.out_degree(op.outputs[0]):
                node["primitive_op"] = replace(
                    node["primitive_op"], fusable_with_predecessors=False
                )
    return dag


# The planned steps as a DAG in Cubed's form, for its executors, callbacks and `visualize`.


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

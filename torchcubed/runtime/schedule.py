"""From the plan that Cubed built to the plan that runs, whose operations are steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import networkx as nx
from cubed.core.plan import FinalizedPlan, Plan
from cubed.spec import Spec

from torchcubed.devices.cpu import core_count
from torchcubed.plan.dataflow import Dataflow, array_devices, read_dataflow
from torchcubed.plan.duplicates import merge_duplicates
from torchcubed.plan.fusion import Fusion
from torchcubed.plan.options import Options, options_of
from torchcubed.plan.overwrites import is_safe_to_retry, overwritten_inputs, write_last
from torchcubed.plan.planner import fused_step, lone_step
from torchcubed.plan.reduction_trees import reshape_trees
from torchcubed.plan.steps import Step, Variable
from torchcubed.runtime.executors import local_workers
from torchcubed.runtime.task import boundary
from torchcubed.runtime.task.entry import run_task

CubedFinalize = Callable[..., FinalizedPlan]


@dataclass(frozen=True)
class Schedule:
    """What torchcubed adds to a finalized plan."""

    spec: Spec
    options: Options
    steps: dict[str, Step]  # each after its inputs
    variables: dict[str, Variable]  # those that are stored or virtual
    # False if the user chose Cubed's own optimisation, and so its use of storage too.
    owns_storage: bool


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
    options = options_of(spec)
    assert options is not None
    dag, devices = plan.dag, array_devices(plan.dag, options)
    flow = read_dataflow(dag, plan.array_names, spec, devices)
    ours = optimize_graph and optimize_function is None and compile_function is None
    if ours:
        flow, steps, dag = _fuse(flow, dag, plan.array_names, spec, options)
    else:
        if optimize_graph:
            wrapped = Plan(_with_boundaries(dag, flow), plan.array_names)
            dag = wrapped.optimize(optimize_function).dag
        if compile_function is not None:
            dag = plan._compile_blockwise(dag.copy(), compile_function)
        flow = read_dataflow(dag, plan.array_names, spec, devices)
        # What Cubed fused may hold a user's function.
        ops = [replace(op, trusted=False) if optimize_graph else op for op in flow.ops]
        steps = [lone_step(op, flow, options) for op in ops]
        dag = _dag_of(steps, flow, dag, plan.array_names, spec)

    finalized = cubed_finalize(Plan(dag, plan.array_names), optimize_graph=False)
    finalized.optimized = optimize_graph
    by_name = {step.name: step for step in steps}
    finalized._torchcubed = Schedule(  # type: ignore[attr-defined]
        spec,
        options,
        {name: by_name[name] for name in nx.topological_sort(dag) if name in by_name},
        {name: variable for name, variable in flow.variables.items() if name in dag},
        ours,
    )
    return finalized


def _fuse(
    flow: Dataflow, old: nx.MultiDiGraph, requested: tuple[str, ...], spec: Spec, options: Options
) -> tuple[Dataflow, list[Step], nx.MultiDiGraph]:
    flow = merge_duplicates(flow)
    # Twice as many tasks as cores, so that a slow one does not leave the others waiting.
    least_tasks = 2 * core_count()
    if spec.executor is None or local_workers(spec.executor, {}):
        flow = reshape_trees(flow, least_tasks)
    overwrites, host_bytes = overwritten_inputs(flow), spec.allowed_mem - spec.reserved_mem
    for is_last_try in (False, True):
        fusion = Fusion(flow, least_tasks, host_bytes, options.allowed_device_mem)
        steps = [fused_step(draft, fusion, options, host_bytes) for draft in fusion.drafts]
        if overwrites:  # joined tasks run again alone if any of their writes fails
            steps = [replace(step, join_limit=1) for step in steps]
        dag = _dag_of(steps, flow, old, requested, spec)
        is_safe = is_last_try or is_safe_to_retry(steps, overwrites)
        if is_safe and write_last(dag, steps, overwrites):
            return flow, steps, dag
        # Compute all that is to be written first, and then write it in steps of its own.
        for op, _ in overwrites:
            flow.primitives[op.name] = replace(
                flow.primitives[op.name], fusable_with_predecessors=False
            )
    raise ValueError(
        "This plan copies over an array while it still has to read from it. "
        "Store the result in a new array instead"
    )


def _with_boundaries(dag: nx.MultiDiGraph, flow: Dataflow) -> nx.MultiDiGraph:
    """Make each function return torchcubed's arrays, before Cubed hides it inside another."""
    dag = dag.copy()
    for op in flow.ops:
        if len(op.outputs) == 1:
            node = dag.nodes[op.name]
            function = boundary.returning_arrays(op, flow.variables[op.outputs[0]].dtype)
            config = replace(node["pipeline"].config, function=function)
            node["pipeline"] = replace(node["pipeline"], config=config)
            node["primitive_op"] = replace(node["primitive_op"], pipeline=node["pipeline"])
    return dag


def _dag_of(
    steps: list[Step], flow: Dataflow, old: nx.MultiDiGraph, requested: tuple[str, ...], spec: Spec
) -> nx.MultiDiGraph:
    """A DAG in Cubed's form, for its executors, callbacks and `visualize`."""
    dag = nx.MultiDiGraph()
    stored = {name for step in steps for name in step.outputs}

    def add_array(name: str) -> None:
        if name not in dag:
            dag.add_node(name, **old.nodes[name] | {"target": flow.variables[name].target})
            if name not in stored:
                (source,) = old.pred[name]
                dag.add_node(source, **old.nodes[source])
                dag.add_edge(source, name)

    for step in sorted(steps, key=lambda step: (len(step.name), step.name)):
        inputs = [name for op in step.ops for name in op.sources.values()]
        inputs = [name for name in dict.fromkeys(inputs) if name not in step.producers]
        targets = [flow.variables[name].target for name in step.outputs]
        primitive = flow.primitives[step.name]
        cubeds = primitive.pipeline.config
        shown = replace(
            step,
            num_input_blocks=cubeds.num_input_blocks,
            num_output_blocks=cubeds.num_output_blocks,
        )
        pipeline = replace(primitive.pipeline, function=run_task, config=shown)
        primitive = replace(
            primitive,
            pipeline=pipeline,
            source_array_names=inputs,
            target_array=targets if len(targets) > 1 else targets[0],
            projected_mem=spec.reserved_mem + step.task_bytes,
            allowed_mem=spec.allowed_mem,
            reserved_mem=spec.reserved_mem,
        )
        attributes = old.nodes[step.name] | {"primitive_op": primitive, "pipeline": pipeline}
        dag.add_node(step.name, **attributes)
        for name in [*inputs, *(name for op in step.ops for name in flow.side_inputs[op.name])]:
            add_array(name)
            dag.add_edge(name, step.name)
        for name in step.outputs:
            add_array(name)
            dag.add_edge(step.name, name)
    for name in requested:
        add_array(name)
    return dag

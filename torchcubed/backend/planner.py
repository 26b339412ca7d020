"""From the plan that Cubed built to the plan that runs, whose operations are steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import networkx as nx
from cubed.core.plan import FinalizedPlan, Plan
from cubed.spec import Spec

from torchcubed.backend import boundary
from torchcubed.backend.duplicates import merge_duplicates
from torchcubed.backend.executors import local_workers
from torchcubed.backend.fusion import Fusion
from torchcubed.backend.graph import Graph, array_devices, read_graph
from torchcubed.backend.group import Group
from torchcubed.backend.joins import join_limit
from torchcubed.backend.options import Options, options_of
from torchcubed.backend.overwrites import is_safe_to_retry, overwritten_inputs, write_last
from torchcubed.backend.regrouping import regroup_reductions
from torchcubed.backend.runner import run_task
from torchcubed.backend.steps import Op, Role, Step, Variable
from torchcubed.devices.cpu import core_count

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
    graph = read_graph(dag, plan.array_names, spec, devices)
    ours = optimize_graph and optimize_function is None and compile_function is None
    if ours:
        graph, steps, dag = _fuse(graph, dag, plan.array_names, spec, options)
    else:
        if optimize_graph:
            wrapped = Plan(_with_boundaries(dag, graph), plan.array_names)
            dag = wrapped.optimize(optimize_function).dag
        if compile_function is not None:
            dag = plan._compile_blockwise(dag.copy(), compile_function)
        graph = read_graph(dag, plan.array_names, spec, devices)
        # What Cubed fused may hold a user's function.
        ops = [replace(op, trusted=False) if optimize_graph else op for op in graph.ops]
        steps = [_lone_step(op, graph, options) for op in ops]
        dag = _dag_of(steps, graph, dag, plan.array_names, spec)

    finalized = cubed_finalize(Plan(dag, plan.array_names), optimize_graph=False)
    finalized.optimized = optimize_graph
    by_name = {step.name: step for step in steps}
    finalized._torchcubed = Schedule(  # type: ignore[attr-defined]
        spec,
        options,
        {name: by_name[name] for name in nx.topological_sort(dag) if name in by_name},
        {name: variable for name, variable in graph.variables.items() if name in dag},
        ours,
    )
    return finalized


def _fuse(
    graph: Graph, old: nx.MultiDiGraph, requested: tuple[str, ...], spec: Spec, options: Options
) -> tuple[Graph, list[Step], nx.MultiDiGraph]:
    graph = merge_duplicates(graph)
    # Twice as many tasks as cores, so that a slow one does not leave the others waiting.
    least_tasks = 2 * core_count()
    if spec.executor is None or local_workers(spec.executor, {}):
        graph = regroup_reductions(graph, least_tasks)
    overwrites, host_bytes = overwritten_inputs(graph), spec.allowed_mem - spec.reserved_mem
    for is_last_try in (False, True):
        fusion = Fusion(graph, least_tasks, host_bytes, options.allowed_device_mem)
        steps = [_fused_step(group, fusion, options, host_bytes) for group in fusion.groups]
        if overwrites:  # joined tasks run again alone if any of their writes fails
            steps = [replace(step, join_limit=1) for step in steps]
        dag = _dag_of(steps, graph, old, requested, spec)
        is_safe = is_last_try or is_safe_to_retry(steps, overwrites)
        if is_safe and write_last(dag, steps, overwrites):
            return graph, steps, dag
        # Compute all that is to be written first, and then write it in steps of its own.
        for op, _ in overwrites:
            graph.primitives[op.name] = replace(
                graph.primitives[op.name], fusable_with_predecessors=False
            )
    raise ValueError(
        "This plan copies over an array while it still has to read from it. "
        "Store the result in a new array instead"
    )


def _fused_step(group: Group, fusion: Fusion, options: Options, host_bytes: int) -> Step:
    graph = fusion.graph
    ops = sorted(group.ops, key=lambda op: fusion.order[op.name])
    roots = sorted(group.roots, key=lambda op: fusion.order[op.name])
    outputs = tuple(
        name
        for op in roots
        for name in op.outputs
        if len(op.outputs) > 1
        or graph.variables[name].role is not Role.INTERMEDIATE
        or fusion.readers[name] != [group]
    )
    computed = {name for op in ops if not op.loads for name in op.outputs}
    inputs = [name for op in ops for name in op.sources.values() if name not in computed]

    streams: dict[Any, list[Op]] = {}
    for op in ops:
        if op.fold and op.fan_in > 1:
            streams.setdefault((group.needs[op.outputs[0]], op.tasks), []).append(op)
    in_step = [folds for alike in streams.values() for folds in _unrelated(alike, ops)]
    task_bytes = group.task_bytes(fusion.order)
    return Step(
        roots[-1].name,
        # A step runs where its last operation does. A loaded input follows it there.
        tuple(replace(op, devices=roots[-1].devices) if op.loads else op for op in ops),
        outputs,
        {name: graph.variables[name] for name in group.needs},
        options,
        group.tasks,
        task_bytes,
        {
            name: group.reads_per_chunk(name)
            for name in inputs
            if graph.variables[name].role is not Role.VIRTUAL
        },
        {op.outputs[0]: folds for folds in in_step for op in folds},
        {name: fusion.reasons[name] for name in outputs},
        1 if options.debug else join_limit(task_bytes, host_bytes),
    )


def _unrelated(folds: list[Op], ops: list[Op]) -> list[tuple[Op, ...]]:
    """Split folds into sets in which none needs the result of another."""
    depth: dict[str, int] = {}
    levels: dict[int, list[Op]] = {}
    for op in ops:
        level = max((depth.get(name, 0) for name in op.sources.values()), default=0)
        depth.update(dict.fromkeys(op.outputs, level + (op in folds)))
        if op in folds:
            levels.setdefault(level, []).append(op)
    return list(map(tuple, levels.values()))


def _lone_step(op: Op, graph: Graph, options: Options) -> Step:
    primitive = graph.primitives[op.name]
    inputs = [graph.variables[name] for name in op.sources.values()]
    return Step(
        op.name,
        (op,),
        op.outputs,
        {name: graph.variables[name] for name in (*op.sources.values(), *op.outputs)},
        options,
        op.tasks,
        primitive.projected_mem - primitive.reserved_mem + op.weight_bytes,
        {variable.name: 1 for variable in inputs if variable.role is not Role.VIRTUAL},
        reasons=dict.fromkeys(op.outputs, "the caller chose how the plan is optimised"),
    )


def _with_boundaries(dag: nx.MultiDiGraph, graph: Graph) -> nx.MultiDiGraph:
    """Make each function return torchcubed's arrays, before Cubed hides it inside another."""
    dag = dag.copy()
    for op in graph.ops:
        if len(op.outputs) == 1:
            node = dag.nodes[op.name]
            function = boundary.returning_arrays(op, graph.variables[op.outputs[0]].dtype)
            config = replace(node["pipeline"].config, function=function)
            node["pipeline"] = replace(node["pipeline"], config=config)
            node["primitive_op"] = replace(node["primitive_op"], pipeline=node["pipeline"])
    return dag


def _dag_of(
    steps: list[Step], graph: Graph, old: nx.MultiDiGraph, requested: tuple[str, ...], spec: Spec
) -> nx.MultiDiGraph:
    """A DAG in Cubed's form, for its executors, callbacks and `visualize`."""
    dag = nx.MultiDiGraph()
    stored = {name for step in steps for name in step.outputs}

    def add_array(name: str) -> None:
        if name not in dag:
            dag.add_node(name, **old.nodes[name] | {"target": graph.variables[name].target})
            if name not in stored:
                (source,) = old.pred[name]
                dag.add_node(source, **old.nodes[source])
                dag.add_edge(source, name)

    for step in sorted(steps, key=lambda step: (len(step.name), step.name)):
        inputs = [name for op in step.ops for name in op.sources.values()]
        inputs = [name for name in dict.fromkeys(inputs) if name not in step.producers]
        targets = [graph.variables[name].target for name in step.outputs]
        primitive = graph.primitives[step.name]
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
        for name in [*inputs, *(name for op in step.ops for name in graph.side_inputs[op.name])]:
            add_array(name)
            dag.add_edge(name, step.name)
        for name in step.outputs:
            add_array(name)
            dag.add_edge(step.name, name)
    for name in requested:
        add_array(name)
    return dag

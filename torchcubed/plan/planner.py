"""Turning operations into the steps that run.

Each pass has a module, which begins with a worked example. In their order they are `duplicates`,
`overwrites`, `narrowing`, `source_parts`, `culling`, `checkpoints`, `reduction_trees` and `fusion`.
Fusion asks `footprint` what a step would hold, and `walks` what its tasks could keep from one chunk
to the next.
"""

from dataclasses import replace
from typing import NamedTuple

from torchcubed.plan.checkpoints import add_checkpoints
from torchcubed.plan.culling import cull
from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.draft import Draft
from torchcubed.plan.duplicates import merge_duplicates
from torchcubed.plan.footprint import task_bytes
from torchcubed.plan.fusion import Fusion
from torchcubed.plan.narrowing import narrow
from torchcubed.plan.needed_chunks import Scope, loop_scope
from torchcubed.plan.options import Options
from torchcubed.plan.overwrites import Overwrites, find_overwrites, staged
from torchcubed.plan.read_counts import count_reads
from torchcubed.plan.reduction_trees import WORKERS_OF_A_CLUSTER, split_reductions
from torchcubed.plan.source_parts import split_sources
from torchcubed.plan.steps import Op, Role, Step, Walk
from torchcubed.plan.walks import with_runs

# The share of spare memory for joined chunks. The budget leaves a quarter of it free.
_FOR_JOINS = 1 / 8


class Planned(NamedTuple):
    flow: Dataflow
    steps: list[Step]
    overwrites: Overwrites


def plan_steps(flow: Dataflow, options: Options, workers: int | None, devices: int = 1) -> Planned:
    """Run every pass. `workers` is how many tasks run at once, or None if that is not known."""
    flow = merge_duplicates(flow)
    overwrites = find_overwrites(flow)
    least_tasks = max(workers or WORKERS_OF_A_CLUSTER, devices)
    flow = split_sources(narrow(staged(flow, overwrites)))
    flow = add_checkpoints(cull(flow), least_tasks)
    flow = split_reductions(flow, workers, devices)
    host_bytes = flow.spec.allowed_mem - flow.spec.reserved_mem
    fusion = Fusion(flow, least_tasks, host_bytes, options.allowed_device_mem)
    steps = [_fused_step(draft, fusion, options, host_bytes) for draft in fusion.drafts]
    return Planned(flow, _copies_on_host(steps, flow), overwrites)


def lone_steps(flow: Dataflow, options: Options, workers: int | None, devices: int = 1) -> Planned:
    """A step for each operation, when the caller has chosen how the plan is optimised."""
    overwrites = find_overwrites(flow)
    least_tasks = max(workers or WORKERS_OF_A_CLUSTER, devices)
    flow = split_reductions(
        add_checkpoints(staged(flow, overwrites), least_tasks), workers, devices
    )
    steps = [_lone_step(op, flow, options, least_tasks) for op in flow.ops]
    return Planned(flow, _copies_on_host(steps, flow), overwrites)


def _copies_on_host(steps: list[Step], flow: Dataflow) -> list[Step]:
    """A step that only moves elements goes to a device only if an input may be waiting there."""
    makers = {name: step for step in steps for name in step.outputs}
    on_device: set[Step] = set()
    for name in (name for op in flow.ops for name in op.outputs if name in makers):
        step = makers[name]
        may_follow = any(
            makers.get(each) in on_device and flow.variables[each].role is Role.INTERMEDIATE
            for each in step.rereads
        )
        fits = step.task_bytes <= (step.options.allowed_device_mem or step.task_bytes)
        if step.devices != ("cpu",) and (not step.only_copies or (may_follow and fits)):
            on_device.add(step)
    return [step if step in on_device else replace(step, on_host=True) for step in steps]


def _fused_step(draft: Draft, fusion: Fusion, options: Options, host_bytes: int) -> Step:
    flow = fusion.flow
    ops = sorted(draft.ops, key=lambda op: fusion.order[op.name])
    roots = sorted(draft.roots, key=lambda op: fusion.order[op.name])
    outputs = tuple(
        name
        for op in roots
        for name in op.outputs
        if len(op.outputs) > 1
        or flow.variables[name].role is not Role.INTERMEDIATE
        or fusion.readers[name] != [draft]
    )
    computed = {name for op in ops if not op.loads for name in op.outputs}
    inputs = [name for op in ops for name in op.inputs if name not in computed]
    passes: dict[Scope, list[Op]] = {}
    for op in ops:
        if op.is_looping:
            (need,) = draft.needs[op.outputs[0]]
            passes.setdefault(loop_scope(op, need), []).append(op)
    step = Step(
        roots[-1].name,
        # A step runs where its last operation does. A loaded input follows it there.
        tuple(replace(op, devices=roots[-1].devices) if op.loads else op for op in ops),
        outputs,
        {name: flow.variables[name] for name in draft.needs},
        options,
        draft.tasks,
        task_bytes(draft, fusion.order),
        {
            name: draft.reads_per_chunk(name)
            for name in inputs
            if flow.variables[name].role is not Role.VIRTUAL
        },
        {op.outputs[0]: tuple(sharing) for sharing in passes.values() for op in sharing},
        {name: fusion.reasons[name] for name in outputs},
        walk=draft.walk_in_runs(fusion.least_tasks),
    )
    spare = 0 if options.debug else max(host_bytes - step.task_bytes, 0)
    return replace(step, join_room=int(_FOR_JOINS * spare))


def _lone_step(op: Op, flow: Dataflow, options: Options, workers: int) -> Step:
    walk = Draft.rooted_at(op, count_reads(op), flow).walk if op.scan else Walk()
    return Step(
        op.name,
        (op,),
        op.outputs,
        {name: flow.variables[name] for name in (*op.inputs, *op.outputs)},
        options,
        op.tasks,
        op.task_bytes + op.weight_bytes + sum(walk.held_bytes.values()),
        {name: 1 for name in op.inputs if flow.variables[name].role is not Role.VIRTUAL},
        reasons=dict.fromkeys(op.outputs, "the caller chose how the plan is optimised"),
        walk=with_runs(walk, op.tasks, workers),
    )

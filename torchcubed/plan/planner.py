"""Turning operations into the steps that run."""

from dataclasses import replace
from typing import Any

from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.draft import Draft
from torchcubed.plan.fusion import Fusion
from torchcubed.plan.options import Options
from torchcubed.plan.steps import Op, Role, Step

_MOST_CHUNKS = 16
# Beyond this, copying chunks together costs more than the calls that it saves.
_MOST_BYTES = 8 << 20
# It comes out of the quarter of the memory that the budget leaves free.
_SHARE_OF_MEMORY = 1 / 16


def join_limit(task_bytes: int, allowed_bytes: int) -> int:
    """How many chunks a task may join."""
    room = min(_MOST_BYTES, int(allowed_bytes * _SHARE_OF_MEMORY))
    return max(1, min(_MOST_CHUNKS, room // max(task_bytes, 1)))


def fused_step(draft: Draft, fusion: Fusion, options: Options, host_bytes: int) -> Step:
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
    inputs = [name for op in ops for name in op.sources.values() if name not in computed]

    streams: dict[Any, list[Op]] = {}
    for op in ops:
        if op.fold and op.fan_in > 1:
            streams.setdefault((draft.needs[op.outputs[0]], op.tasks), []).append(op)
    in_step = [folds for alike in streams.values() for folds in _unrelated(alike, ops)]
    task_bytes = draft.task_bytes(fusion.order)
    return Step(
        roots[-1].name,
        # A step runs where its last operation does. A loaded input follows it there.
        tuple(replace(op, devices=roots[-1].devices) if op.loads else op for op in ops),
        outputs,
        {name: flow.variables[name] for name in draft.needs},
        options,
        draft.tasks,
        task_bytes,
        {
            name: draft.reads_per_chunk(name)
            for name in inputs
            if flow.variables[name].role is not Role.VIRTUAL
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


def lone_step(op: Op, flow: Dataflow, options: Options) -> Step:
    primitive = flow.primitives[op.name]
    inputs = [flow.variables[name] for name in op.sources.values()]
    return Step(
        op.name,
        (op,),
        op.outputs,
        {name: flow.variables[name] for name in (*op.sources.values(), *op.outputs)},
        options,
        op.tasks,
        primitive.projected_mem - primitive.reserved_mem + op.weight_bytes,
        {variable.name: 1 for variable in inputs if variable.role is not Role.VIRTUAL},
        reasons=dict.fromkeys(op.outputs, "the caller chose how the plan is optimised"),
    )

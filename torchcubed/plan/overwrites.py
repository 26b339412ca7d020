"""Plans that store into an array that they also read.

Take `x[::-1]`, stored over the two chunks of `x`. The task that writes chunk 0 would destroy what
the task for chunk 1 has yet to read. So the one operation becomes two:

    flip  reads x, and writes a temporary array, x-staged
    copy  writes x-staged over x, once every reader of the old values has finished

The copy reads nothing that it changes, so it may be run again.
"""

from dataclasses import replace

from torchcubed.compat.functions import loaded_array, unchanged
from torchcubed.compat.stores import StorageComparison
from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.declared import POINTWISE
from torchcubed.plan.reads import Axis, Read
from torchcubed.plan.steps import Op, Role

# For each array that is written over an input, the names under which the plan reads that input.
Overwrites = dict[str, list[str]]


def find_overwrites(flow: Dataflow) -> Overwrites:
    written = {name for op in flow.ops for name in op.outputs}
    targets = [name for name in written if flow.variables[name].role is Role.EXTERNAL]
    sources = {op.outputs[0]: loaded_array(op.function) for op in flow.ops if op.loads}
    for name, variable in flow.variables.items():
        if name not in written and variable.role is not Role.VIRTUAL:
            sources[name] = variable.target
    comparison = StorageComparison()
    found = {
        target: [
            name
            for name, source in sources.items()
            if comparison.may_share(source, flow.variables[target].target)
        ]
        for target in targets
    }
    return {target: names for target, names in found.items() if names}


def staged(flow: Dataflow, overwrites: Overwrites) -> Dataflow:
    flow = replace(flow, variables=dict(flow.variables))
    return replace(flow, ops=[each for op in flow.ops for each in _staged(op, flow, overwrites)])


def _staged(op: Op, flow: Dataflow, overwrites: Overwrites) -> list[Op]:
    outputs, copies = list(op.outputs), []
    for index, (name, grid) in enumerate(zip(op.outputs, op.grids, strict=True)):
        if name in overwrites:
            temporary = flow.temporary(f"{name}-staged", flow.variables[name].dtype, grid)
            outputs[index] = temporary.name
            axes = tuple(Axis(axis if n > 1 else None) for axis, n in enumerate(grid.counts))
            copy = Op(
                f"{op.name}-copy-{index}",
                op.label,
                op.line,
                unchanged,
                (Read(temporary.name, axes),),
                (name,),
                (grid,),
                op.tasks,
                op.devices,
                POINTWISE._replace(copies=True),
                min(op.task_bytes, 4 * temporary.chunk_bytes),
                fuses_with_inputs=False,
                fuses_with_readers=False,
                returns_stores=op.returns_stores,
                origin=op.origin,
            )
            copies.append(copy)
    if not copies:
        return [op]
    returns_stores = op.returns_stores and len(copies) < len(outputs)
    return [replace(op, outputs=tuple(outputs), returns_stores=returns_stores), *copies]

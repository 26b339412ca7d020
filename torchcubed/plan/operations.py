"""Reading an operation of Cubed's DAG: what it declares, or what is known of Cubed's own."""

import linecache
from functools import partial
from typing import Any

import numpy as np

from torchcubed.compat import functions
from torchcubed.compat.frames import is_users_module
from torchcubed.compat.internals import ChunkKeys
from torchcubed.models.function import weight_bytes
from torchcubed.plan.declared import Declared, Traits
from torchcubed.plan.grid import Coords, Grid
from torchcubed.plan.reads import Axis, Read, Table
from torchcubed.plan.reduction import Reduction
from torchcubed.plan.steps import Op, Opaque, Tasks


def function_of(node: dict[str, Any]) -> Any:
    declared = _declared(node)
    return declared.function if declared else node["pipeline"].config.function


def read_op(
    node: dict[str, Any],
    written: dict[str, Grid],
    grids: dict[str, Grid],
    devices: dict[str, tuple[str, ...]],
    side_inputs: tuple[str, ...],
) -> Op:
    primitive, declared, function = node["primitive_op"], _declared(node), function_of(node)
    first, grid = next(iter(written.items()))
    fields: dict[str, Any]
    if functions.cubed_name(function) == "_from_array":
        load = partial(_load, grid, input_array=functions.loaded_array(function))
        fields = {"function": load, "reads": (), "takes_block_id": True, "loads": True}
    elif declared:
        fields = _as_declared(declared)
    else:
        fields = _as_cubeds(node, grid, grids)
    traits = declared.traits if declared and declared.traits.pure else _traits_of(function)
    return Op(
        name=node["name"],
        origin=node["name"],
        label=declared.label if declared else _label(node),
        line=_users_line(node),
        outputs=tuple(written),
        grids=tuple(written.values()),
        tasks=_tasks_of(primitive.pipeline.mappable),
        devices=devices[first],
        traits=traits,
        task_bytes=int(primitive.projected_mem - primitive.reserved_mem),
        side_inputs=side_inputs,
        fuses_with_inputs=primitive.fusable_with_predecessors,
        fuses_with_readers=primitive.fusable_with_successors,
        returns_stores=node["pipeline"].config.return_writes_stores,
        weight_bytes=0 if traits.pure else weight_bytes(function),
        **fields,
    )


def _declared(node: dict[str, Any]) -> Declared | None:
    inner = getattr(node["pipeline"].config.function, "func", None)
    return inner if isinstance(inner, Declared) else None


def _as_declared(declared: Declared) -> dict[str, Any]:
    function = declared.function
    if isinstance(function, Reduction):  # the operation that follows finishes it
        function = Reduction(**vars(function) | {"finish": None})  # type: ignore[arg-type]
    names = ("reads", "takes_block_id", "loops", "split_every", "fixed_bytes")
    return {"function": function} | {name: getattr(declared, name) for name in names}


def _as_cubeds(node: dict[str, Any], grid: Grid, grids: dict[str, Grid]) -> dict[str, Any]:
    blockwise, names = node["pipeline"].config, node["primitive_op"].source_array_names
    function, key_function = blockwise.function, blockwise.back_key_function
    if operands := functions.blockwise_axes(key_function, len(grid.counts)):
        reads = tuple(Read(name, tuple(map(Axis, axes))) for name, axes in operands)
        return {"function": function, "reads": reads}
    if found := functions.partial_reduction(function, key_function):
        start, merge, runs = found
        loops, axes = [], []
        for axis, count in enumerate(grids[names[0]].counts):
            if axis in runs:
                starts = np.arange(0, count, runs[axis])
                stops = np.minimum(starts + runs[axis], count)
                loops.append(Axis.of(axis, Table.of_ranges(starts, stops)))
            follows = len(loops) - 1 - len(runs) if axis in runs else axis
            axes.append(Axis(follows if count > 1 else None))
        return {
            "function": Reduction(start, merge),
            "reads": (Read(names[0], tuple(axes)),),
            "loops": tuple(loops),
            "split_every": max(1, int(np.prod([loop.longest for loop in loops]))),
        }
    opaque = Opaque(key_function, {name: name for name in names}, max(blockwise.num_input_blocks))
    return {"function": function, "reads": (), "opaque": opaque}


def _load(grid: Grid, input_array: Any, block_id: Coords, last: Coords = ()) -> np.ndarray:
    """Read a chunk of a `from_array`, or all from there to the `last`.

    Cubed's function would add up all the lengths each time.
    """
    return np.asarray(input_array[grid.spanned(block_id, last or block_id)])


def _traits_of(function: Any) -> Traits:
    inner = functions.innermost(function)
    moves = isinstance(inner, functions.Move) or inner is functions.unchanged
    return Traits(
        pure=moves or functions.is_trusted(function),
        cheap=functions.is_cheap(function),
        pointwise=functions.is_pointwise(function),
    )


def _tasks_of(mappable: Any) -> Tasks:
    if isinstance(mappable, ChunkKeys):
        return tuple(range(len(axis)) for axis in mappable.chunks_normal)
    listed = list(mappable)
    if not listed:
        return (range(0),)
    return tuple(range(min(axis), max(axis) + 1) for axis in zip(*listed, strict=True))


def _label(node: dict[str, Any]) -> str:
    inner = functions.innermost(node["pipeline"].config.function)
    if isinstance(inner, functions.Move):
        return "to_device"
    if isinstance(inner, np.ufunc):
        return inner.__name__
    label = str(node["func_name"])
    if label in ("map_blocks", "apply_gufunc", "blockwise"):
        return f"{label}({getattr(inner, '__name__', type(inner).__name__)})"
    return label


def _users_line(node: dict[str, Any]) -> str:
    for frame in reversed(node.get("stack_summaries") or []):
        if is_users_module(frame.module or ""):
            text = linecache.getline(frame.filename, frame.lineno).strip()
            return f"{frame.filename}, line {frame.lineno}" + (f": `{text}`" if text else "")
    return ""

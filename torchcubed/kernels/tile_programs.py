"""Rewriting a program so that its tiles take fewer passes. Kernels need none of this."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from torchcubed.kernels.node import Kind
from torchcubed.kernels.operations.reductions import absorbing
from torchcubed.kernels.program import Instruction, Program

Shape = tuple[int, ...]


def aligned(program: Program, shapes: tuple[Shape, ...]) -> tuple[Program, list[Shape]]:
    """With leading axes of length one added, until all the program's arrays have as many axes.

    A loop ends at a rearrangement. Those that only add or drop such axes, as where a chunk of one
    map joins a running total, then have nothing to do and are left out.
    """
    ndim = max(map(len, shapes))
    added = [ndim - len(shape) if shape else 0 for shape in shapes]  # scalars stay scalars
    longer = [(1,) * count + shape for count, shape in zip(added, shapes, strict=True)]
    instructions, same_as = [], list(range(len(shapes)))
    for slot, each in enumerate(program.instructions):
        shift = added[each.operands[0]] if each.axes else 0
        axes = tuple(None if axis is None else axis + shift for axis in each.axes)
        operands = tuple(same_as[used] for used in each.operands)
        if each.kind is Kind.REARRANGE:
            axes = (None,) * added[slot] + axes
            stays = all(n == 1 or axes[axis] == axis for axis, n in enumerate(longer[slot]))
            if stays and longer[slot] == longer[operands[0]]:
                same_as[slot] = operands[0]
        instructions.append(each._replace(ndim=len(longer[slot]), operands=operands, axes=axes))
    return Program(tuple(instructions), tuple(same_as[slot] for slot in program.outputs)), longer


def memory_order(inputs: Sequence[torch.Tensor]) -> Shape:
    """The axes of the largest inputs from the outermost in memory, if that is not their own order.

    xarray moves the axis that it works along to the end. Tiles in that order would transpose.
    """
    size, orders = max(map(torch.numel, inputs)), set()
    for tensor in (each for each in inputs if each.numel() == size):
        if tensor.is_contiguous():
            return ()
        strides = tensor.stride()
        moving = [axis for axis, n in enumerate(tensor.shape) if n > 1 and strides[axis]]
        by_stride = iter(sorted(moving, key=lambda axis: -strides[axis]))
        orders.add(tuple(next(by_stride) if a in moving else a for a in range(tensor.ndim)))
    return orders.pop() if len(orders) == 1 else ()


def transposed(program: Program, shapes: list[Shape], order: Shape) -> tuple[Program, list[Shape]]:
    """An `aligned` program and its shapes, for arrays whose axes are all put in this order."""
    instructions = []
    for each in program.instructions:
        axes: Any = [None if axis is None else order.index(axis) for axis in each.axes]
        is_placed = each.kind is Kind.REARRANGE and axes
        axes = [axes[axis] for axis in order] if is_placed else sorted(axes)
        instructions.append(each._replace(axes=tuple(axes)))
    moved = [shape and tuple(shape[axis] for axis in order) for shape in shapes]
    return Program(tuple(instructions), program.outputs), moved


def fused(program: Program) -> Program:
    """A loop whose reductions do the pointwise work that only they read, where one call can."""
    steps = list(program.instructions)
    uses = Counter([*program.outputs, *(used for each in steps for used in set(each.operands))])
    absorbed = set()
    for slot in program.outputs:
        while (each := steps[slot]).kind is Kind.REDUCE and uses[each.operands[0]] == 1:
            inner = steps[each.operands[0]]
            if not (both := absorbing(each.operation, inner.operation)):
                break
            absorbed.add(each.operands[0])
            steps[slot] = each._replace(operation=both, operands=inner.operands)
    kept = [slot for slot in range(len(steps)) if slot not in absorbed]
    return renumbered({slot: steps[slot] for slot in kept}, list(program.outputs))


def renumbered(instructions: dict[int, Instruction], outputs: list[int]) -> Program:
    """A program of some instructions, which are given in order under their old slots."""
    position = {slot: index for index, slot in enumerate(instructions)}
    steps = (
        each._replace(operands=tuple(position[used] for used in each.operands))
        for each in instructions.values()
    )
    return Program(tuple(steps), tuple(position[slot] for slot in outputs))

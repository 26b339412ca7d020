"""The shapes and strides for which one compiled kernel is right.

Sizes are symbols, so that edge chunks and other chunk sizes need no kernel of their own.
"""

import math
from collections.abc import Sequence
from functools import cache
from types import CodeType
from typing import NamedTuple

import torch

from torchcubed.devices.torch_internals.inductor import Dimension
from torchcubed.kernels.node import Kind
from torchcubed.kernels.program import Call

# Inductor does not vectorise along an axis that was short when it compiled.
_SHORT_AXIS, _LONG_AXIS = 16, 256
# It unrolls a shorter axis than this if its length is fixed, which repays a kernel for large data.
_UNROLLED_AXIS, _LARGE_INPUT = 8, 1 << 18


class Signature(NamedTuple):
    sizes: Sequence[Sequence[Dimension]]  # for each input
    strides: Sequence[Sequence[Dimension] | None]  # None for a contiguous input
    conditions: Sequence[str]  # Python expressions of the symbols

    def accepts(self, inputs: Sequence[torch.Tensor]) -> bool:
        values: dict[str, int] = {}

        def agree(expected: Sequence[Dimension], actual: Sequence[int]) -> bool:
            return all(
                value == (values.setdefault(each, value) if isinstance(each, str) else each)
                for each, value in zip(expected, actual, strict=True)
            )

        for tensor, sizes, strides in zip(inputs, self.sizes, self.strides, strict=True):
            laid_out = agree(strides, tensor.stride()) if strides else tensor.is_contiguous()
            if not (laid_out and agree(sizes, tensor.shape)):
                return False
        functions = {"math": math, "torch": torch}
        return all(eval(_parsed(condition), functions, values) for condition in self.conditions)


def signature_of(call: Call) -> tuple[Signature, dict[str, int]]:
    """The most general signature for a call, and the values of its symbols in that call."""
    hints: dict[str, int] = {}
    names: dict[object, str] = {}

    def symbol(identity: object, value: int) -> Dimension:
        if value < 2:
            return value
        name = names.setdefault(identity, f"n{len(names)}")
        hints[name] = value
        return name

    shapes = [
        list(zip(axes, tensor.shape, strict=True))
        for tensor, axes in zip(call.inputs, _matched_axes(call), strict=True)
    ]
    # The first axis is left out, as that is where ragged chunks and joins differ most.
    unrolled = {
        axis
        for tensor, shape in zip(call.inputs, shapes, strict=True)
        for axis, size in shape[1:]
        if size < _UNROLLED_AXIS and tensor.numel() >= _LARGE_INPUT
    }
    sizes = [[n if axis in unrolled else symbol(axis, n) for axis, n in each] for each in shapes]
    conditions = [f"{name} < {_LONG_AXIS}" for name, size in hints.items() if size < _SHORT_AXIS]
    strides = [
        None
        if tensor.is_contiguous()
        else [symbol((index, axis, "stride"), step) for axis, step in enumerate(tensor.stride())]
        for index, tensor in enumerate(call.inputs)
    ]
    return Signature(sizes, strides, conditions), hints


def _matched_axes(call: Call) -> list[list[object]]:
    """Label the axes of each input. Those that the program lines up get the same label."""
    merged: dict[object, object] = {}

    def root(label: object) -> object:
        while label in merged:
            label = merged[label]
        return label

    labels: list[list[object]] = []  # None for an axis of length one
    for slot, each in enumerate(call.program.instructions):
        shape = call.shapes[slot]
        if each.kind is Kind.LEAF:
            axes: list[object] = [(slot, axis) for axis in range(len(shape))]
        elif each.kind is Kind.REARRANGE:
            axes = [None if axis is None else labels[each.operands[0]][axis] for axis in each.axes]
        else:
            axes = [None] * len(shape)
            for operand in each.operands:
                for axis, label in enumerate(labels[operand], len(shape) - len(labels[operand])):
                    if axes[axis] is None:
                        axes[axis] = label
                    elif label is not None and root(label) != root(axes[axis]):
                        merged[root(label)] = root(axes[axis])
        labels.append([label if n != 1 else None for label, n in zip(axes, shape, strict=True)])
    return [[root(label) for label in labels[slot]] for slot in call.program.input_slots]


@cache
def _parsed(condition: str) -> CodeType:
    return compile(condition, "<kernel condition>", "eval")

"""A graph without its data and sizes: the unit that is evaluated, compiled and cached."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcubed.kernels.node import Kind, Node, Operation, rearranged

Runner = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class Instruction(NamedTuple):
    kind: Kind
    dtype: np.dtype[Any]
    ndim: int
    operation: Operation | None = None
    operands: tuple[int, ...] = ()
    axes: tuple[Any, ...] = ()

    def function(self, *, traced: bool = False) -> Callable[..., torch.Tensor]:
        """The instruction as a function of its operands' tensors."""
        if self.operation is None:
            return lambda tensor: rearranged(tensor, self.axes)
        function = self.operation.traced if traced else self.operation.eager
        assert function is not None
        if self.kind is Kind.REDUCE:
            return lambda tensor: function(tensor, self.axes)
        return function


class Program(NamedTuple):
    """Instructions in order. An instruction's position, its slot, names its result."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    @property
    def input_slots(self) -> list[int]:
        return [slot for slot, each in enumerate(self.instructions) if each.kind is Kind.LEAF]

    @property
    def operations(self) -> list[Operation]:
        return [each.operation for each in self.instructions if each.operation]

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return self.runner()(inputs)

    def runner(self, *, traced: bool = False) -> Runner:
        """A function that evaluates on whole tensors, dropping each result after its last use."""
        last_use = {
            used: slot for slot, each in enumerate(self.instructions) for used in each.operands
        }
        input_slots, outputs = self.input_slots, self.outputs
        steps = [
            (
                slot,
                each.function(traced=traced),
                each.operands,
                {used for used in each.operands if last_use[used] == slot and used not in outputs},
            )
            for slot, each in enumerate(self.instructions)
            if each.kind is not Kind.LEAF
        ]

        def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            values = dict(zip(input_slots, inputs, strict=True))
            for slot, function, operands, finished in steps:
                values[slot] = function(*[values[used] for used in operands])
                for used in finished:
                    del values[used]
            return [values[slot] for slot in outputs]

        return run

    def text(self) -> str:
        lines = []
        for slot, each in enumerate(self.instructions):
            arguments = [f"v{used}" for used in each.operands]
            if each.kind is Kind.LEAF:
                name, arguments = f"input[{each.dtype}]", [f"ndim={each.ndim}"]
            else:
                name = each.operation.name if each.operation else each.kind.value
            if each.kind in (Kind.REDUCE, Kind.REARRANGE):
                arguments.append(f"axes={each.axes}")
            lines.append(f"v{slot} = {name}({', '.join(arguments)})")
        return "\n".join([*lines, "return " + ", ".join(f"v{slot}" for slot in self.outputs)])


class Call(NamedTuple):
    """A program with the data of one evaluation."""

    program: Program
    inputs: list[torch.Tensor]
    shapes: list[tuple[int, ...]]  # of every slot


def extract(order: Sequence[Node], outputs: Sequence[Node]) -> tuple[Call, list[int]]:
    """Turn pending nodes into a call in which equal subexpressions appear once.

    Also returns which of the program's outputs each of `outputs` is.
    """
    instructions: list[Instruction] = []
    inputs: list[torch.Tensor] = []
    shapes: list[tuple[int, ...]] = []
    slots: dict[Node, int] = {}
    known: dict[Hashable, int] = {}

    def add(node: Node, instruction: Instruction) -> int:
        instructions.append(instruction)
        shapes.append(node.shape)
        return len(instructions) - 1

    def identity(node: Node) -> Hashable:
        # Equal scalars make equal subexpressions, but keep their own slots: otherwise the
        # program would change whenever two of its scalars happened to be equal.
        if node.constant is not None:
            return node.dtype, node.constant.tobytes()
        return slots[node] if node.tensor is None else node

    for node in order:
        expression = (node.operation, node.axes, *map(identity, node.inputs))
        if expression not in known:
            for source in node.inputs:
                if source not in slots:
                    assert source.tensor is not None
                    inputs.append(source.tensor)
                    leaf = Instruction(Kind.LEAF, source.dtype, len(source.shape))
                    slots[source] = add(source, leaf)
            operands = tuple(slots[source] for source in node.inputs)
            known[expression] = add(
                node,
                Instruction(
                    node.kind, node.dtype, len(node.shape), node.operation, operands, node.axes
                ),
            )
        slots[node] = known[expression]

    distinct = tuple(dict.fromkeys(slots[node] for node in outputs))
    call = Call(Program(tuple(instructions), distinct), inputs, shapes)
    return call, [distinct.index(slots[node]) for node in outputs]

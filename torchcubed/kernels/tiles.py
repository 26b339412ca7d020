"""Eager evaluation in tiles that fit the CPU's cache, so that temporaries never reach memory."""

import itertools
import math
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType
from typing import Any

import torch

from torchcubed.devices.buffers import empty_tensor
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import STORAGE_DTYPES
from torchcubed.kernels.node import Kind
from torchcubed.kernels.program import Call, Instruction, Program

# Elements in a tile, for each thread. Smaller tiles spend their time in Python.
TILE_SIZE = 1 << 17
# A tile is not cut into contiguous runs shorter than this for the sake of a reduction.
_SHORTEST_RUN = 1024

Shape = tuple[int, ...]
Tensors = Sequence[torch.Tensor]


def run_tiled(call: Call) -> list[torch.Tensor]:
    tile_size = TILE_SIZE * torch.get_num_threads()
    if max(map(math.prod, call.shapes)) <= tile_size:
        return call.program.run(call.inputs)
    tiling = _Tiling(call, tile_size)
    tiling.materialise(list(call.program.outputs))
    return [tiling.values[slot] for slot in call.program.outputs]


class _Tiling:
    """Splits a program into loops, each over one shape: pointwise work, then any reductions."""

    def __init__(self, call: Call, tile_size: int) -> None:
        self.instructions = call.program.instructions
        self.shapes = call.shapes
        self.tile_size = tile_size
        self.values = dict(zip(call.program.input_slots, call.inputs, strict=True))

    def materialise(self, slots: list[int]) -> None:
        loops: dict[Shape, list[int]] = {}
        for slot in sorted(set(slots) - self.values.keys()):
            each = self.instructions[slot]
            if each.kind is Kind.REARRANGE:
                self.materialise([each.operands[0]])
                self.values[slot] = each.function()(self.values[each.operands[0]])
            else:
                looped = each.operands[0] if each.kind is Kind.REDUCE else slot
                loops.setdefault(self.shapes[looped], []).append(slot)
        for shape, wanted in loops.items():
            self.materialise(self._body(shape, wanted)[1])
            if wanted := [slot for slot in wanted if slot not in self.values]:
                self._loop(shape, wanted)

    def _body(self, shape: Shape, wanted: list[int]) -> tuple[list[int], list[int]]:
        """The slots that a loop computes, and those that must be whole before it starts."""
        body, operands = set(wanted), set[int]()
        for slot in range(max(wanted), -1, -1):
            if slot in body and slot not in self.values:
                for used in self.instructions[slot].operands:
                    inside = self.instructions[used].kind is Kind.POINTWISE
                    inside = inside and self.shapes[used] == shape and used not in self.values
                    (body if inside else operands).add(used)
        return sorted(body - self.values.keys()), sorted(operands)

    def _loop(self, shape: Shape, wanted: list[int]) -> None:
        body, operands = self._body(shape, wanted)
        program = self._subprogram(body, operands, wanted)
        inputs = [self.values[slot] for slot in operands]
        if math.prod(shape) <= self.tile_size:
            self.values.update(zip(wanted, program.run(inputs), strict=True))
            return

        reduced = [self._reduced_axes(slot) for slot in wanted]
        tile = _tile_shape(shape, set().union(*reduced), self.tile_size)
        counts = [-(-n // step) for n, step in zip(shape, tile, strict=True)]
        # A reduction leaves one partial result for each tile along its axes.
        results = [
            empty_tensor(
                tuple(counts[axis] if axis in axes else n for axis, n in enumerate(shape)),
                STORAGE_DTYPES[self.instructions[slot].dtype],
                CPU,
            )
            for slot, axes in zip(wanted, reduced, strict=True)
        ]
        input_tiles = [
            _split(tensor.expand(shape), tile) if tensor.ndim else itertools.repeat(tensor)
            for tensor in inputs
        ]
        result_tiles = [
            _split(result, tuple(1 if axis in axes else n for axis, n in enumerate(tile)))
            for result, axes in zip(results, reduced, strict=True)
        ]
        run = _tile_runner(program)
        tiles = zip(*input_tiles, strict=False), zip(*result_tiles, strict=True)
        for sources, targets in zip(*tiles, strict=False):
            run(sources, targets)
        for slot, result in zip(wanted, results, strict=True):
            complete = result.shape == self.shapes[slot]
            self.values[slot] = result if complete else self.instructions[slot].function()(result)

    def _reduced_axes(self, slot: int) -> tuple[int, ...]:
        each = self.instructions[slot]
        return each.axes if each.kind is Kind.REDUCE else ()

    def _subprogram(self, body: list[int], operands: list[int], wanted: list[int]) -> Program:
        position = {slot: index for index, slot in enumerate(operands + body)}
        old = self.instructions
        leaves = [Instruction(Kind.LEAF, old[slot].dtype, old[slot].ndim) for slot in operands]
        steps = [
            old[slot]._replace(operands=tuple(position[used] for used in old[slot].operands))
            for slot in body
        ]
        return Program((*leaves, *steps), tuple(position[slot] for slot in wanted))


def _tile_runner(program: Program) -> Callable[[Tensors, Tensors], None]:
    """Like `Program.runner`, for operands of one shape, with its results put into given tensors.

    torch's own functions take `out=`. Each writes to its target or over an operand that is no
    longer needed, so that few tiles are alive at a time and they stay in the cache.
    """
    instructions, size = program.instructions, len(program.instructions)
    last_use = {used: slot for slot, each in enumerate(instructions) for used in each.operands}
    target_of = {slot: size + index for index, slot in enumerate(program.outputs)}
    functions = {s: each.function() for s, each in enumerate(instructions) if each.operation}
    takes_out = {slot for slot, each in functions.items() if isinstance(each, BuiltinFunctionType)}
    # Any other function may return its operand, or a view of it.
    aliased = {used for slot in functions.keys() - takes_out for used in instructions[slot].operands}
    steps = []
    for slot, function in functions.items():
        each = instructions[slot]
        finished = {used for used in each.operands if last_use[used] == slot} - target_of.keys()
        spare = (u for u in finished & takes_out - aliased if instructions[u].dtype == each.dtype)
        out = target_of.get(slot, next(spare, None)) if slot in takes_out else None
        steps.append((slot, function, each.operands, out, finished))
    copies = [(slot, target) for slot, target in target_of.items() if slot not in takes_out]
    unset = [None] * len(functions)

    def run(sources: Tensors, targets: Tensors) -> None:
        values: list[Any] = [*sources, *unset, *targets]
        for slot, function, operands, out, finished in steps:
            given = [values[used] for used in operands]
            values[slot] = function(*given) if out is None else function(*given, out=values[out])
            for used in finished:
                values[used] = None
        for slot, target in copies:
            values[target].copy_(values[slot])

    return run


def _tile_shape(shape: Shape, reduced: set[int], tile_size: int) -> Shape:
    """Cut outer axes first, and those that are reduced last, so that partial results are few."""
    tile = list(shape)
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    for axes, shortest_run in ((kept, _SHORTEST_RUN), (range(len(shape)), 1)):
        for axis in axes:
            fitting = tile_size // (math.prod(tile) // tile[axis])
            least = -(-shortest_run // math.prod(tile[axis + 1 :]))
            tile[axis] = min(tile[axis], max(fitting, least))
    return tuple(tile)


def _split(tensor: torch.Tensor, tile: Shape) -> list[torch.Tensor]:
    parts = [tensor]
    for axis, step in enumerate(tile):
        if step < tensor.shape[axis]:
            parts = [piece for part in parts for piece in part.split(step, axis)]
    return parts

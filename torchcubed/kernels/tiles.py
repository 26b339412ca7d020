"""Eager evaluation in tiles, whose temporaries fit the CPU's cache or a device's workspace."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from torchcubed._task import workspace
from torchcubed.devices.buffers import empty_tensor
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import STORAGE_DTYPES
from torchcubed.kernels.node import Kind
from torchcubed.kernels.operations.cpu_tiles import is_quicker_form
from torchcubed.kernels.program import Call, Instruction, Program
from torchcubed.kernels.tile_programs import aligned, fused, renumbered, with_shape

# Elements in a tile, for each thread. Smaller tiles spend their time in Python.
TILE_SIZE = 1 << 16
# An operation alone has no results to keep in the cache for the next.
_LONE_OPERATION_FACTOR = 4
# A tile is not cut into contiguous runs shorter than this for the sake of a reduction.
_SHORTEST_RUN = 1024
# For each element, what an operation that is made of several of torch's may hold at once.
_TEMPORARY_BYTES = 56
_SMALLEST_TILE = 1024
# Planning a loop takes as long as a slow operation on this many elements.
_SMALLEST_QUICKER = 1 << 15

Shape = tuple[int, ...]
Tensors = Sequence[torch.Tensor]


def run_tiled(call: Call) -> list[torch.Tensor]:
    on_cpu = call.inputs[0].device == CPU
    size = max(map(math.prod, call.shapes))
    tile_size = _cached_tile(size) if on_cpu else _fitting_tile(call.program)
    if size <= tile_size and not (on_cpu and _has_quicker_forms(call.program, size)):
        return call.program.run(call.inputs)
    tiling = _Tiling(looped := aligned(call), tile_size)
    tiling.materialise(list(looped.program.outputs))
    pairs = zip(looped.program.outputs, call.program.outputs, strict=True)
    return [with_shape(tiling.values[slot], call.shapes[own]) for slot, own in pairs]


def _cached_tile(size: int) -> int:
    """The CPU's tile size. It is doubled, a tenth quicker, if that is small beside the chunk."""
    return TILE_SIZE * torch.get_num_threads() * (2 if size >= 32 * TILE_SIZE else 1)


def _has_quicker_forms(program: Program, size: int) -> bool:
    """Whether even a single tile repays a loop, as only loops use the forms of `cpu_tiles`."""
    return size >= _SMALLEST_QUICKER and any(
        is_quicker_form(each.into) for each in program.operations
    )


def _fitting_tile(program: Program) -> int:
    """On an accelerator, tiles are as large as the task's workspace lets their temporaries be."""
    live = most = 0
    for each, finished in zip(program.instructions, _finished_by(program), strict=True):
        if each.kind is not Kind.LEAF:
            live += each.dtype.itemsize
            has_temporaries = each.operation and not each.operation.into
            most = max(most, live + (_TEMPORARY_BYTES if has_temporaries else 0))
        done = (program.instructions[slot] for slot in finished)
        live -= sum(slot.dtype.itemsize for slot in done if slot.kind is not Kind.LEAF)
    return max(_SMALLEST_TILE, workspace() // max(most, 1))


class _Tiling:
    """Splits a program into loops, each over one shape: pointwise work, then any reductions."""

    def __init__(self, call: Call, tile_size: int) -> None:
        self.instructions = call.program.instructions
        self.shapes = call.shapes
        self.tile_size = tile_size
        self.device = call.inputs[0].device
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
                self._loop(shape, [*wanted, *self._companions(shape, wanted)])

    def _companions(self, shape: Shape, wanted: list[int]) -> list[int]:
        """Other reductions that are ready to run, and can share a loop's pass over its operands."""
        reduced = set(filter(None, map(self._reduced_axes, wanted)))
        return [
            slot
            for slot, each in enumerate(self.instructions)
            if self._reduced_axes(slot) in reduced
            and self.shapes[each.operands[0]] == shape
            and not (slot in self.values or slot in wanted)
            and self.values.keys() >= set(self._body(shape, [slot])[1])
        ]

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
        on_cpu, size = self.device == CPU, math.prod(shape)
        if size <= self.tile_size and not (on_cpu and _has_quicker_forms(program, size)):
            self.values.update(zip(wanted, program.run(inputs), strict=True))
            return

        reduced = [self._reduced_axes(slot) for slot in wanted]
        size = self.tile_size * (_LONE_OPERATION_FACTOR if len(body) == 1 and on_cpu else 1)
        tile = _tile_shape(shape, set().union(*reduced), size, _SHORTEST_RUN if on_cpu else 1)
        counts = [-(-n // step) for n, step in zip(shape, tile, strict=True)]
        # A reduction leaves one partial result for each tile along its axes.
        results = [
            empty_tensor(
                tuple(counts[axis] if axis in axes else n for axis, n in enumerate(shape)),
                STORAGE_DTYPES[self.instructions[slot].dtype],
                self.device,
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
        run = _tile_runner(fused(program) if on_cpu else program, on_cpu)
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
        old = self.instructions
        leaves = {at: Instruction(Kind.LEAF, old[at].dtype, old[at].ndim) for at in operands}
        return renumbered(leaves | {at: old[at] for at in body}, wanted)


def _tile_runner(program: Program, on_cpu: bool) -> Callable[[Tensors, Tensors], None]:
    """Like `Program.runner`, for operands of one shape, with its results put into given tensors.

    Where it can, an operation writes to its target or to one of a few scratch tiles, which stay in
    the cache. Fresh temporaries do not, and took twice as long.
    """
    instructions = program.instructions
    # Values are kept in one list: the slots, then the targets, then the scratch tiles.
    places = {slot: len(instructions) + index for index, slot in enumerate(program.outputs)}
    first_scratch = len(instructions) + len(places)
    scratch_dtypes: list[torch.dtype] = []
    free: dict[np.dtype[Any], list[int]] = defaultdict(list)
    steps, copies = [], []
    for (slot, each), finished in zip(enumerate(instructions), _finished_by(program), strict=True):
        for used in finished & places.keys():
            free[instructions[used].dtype].append(places[used])
        if on_cpu and each.operation and each.operation.into:
            if slot not in places and not free[each.dtype]:
                places[slot] = first_scratch + len(scratch_dtypes)
                scratch_dtypes.append(STORAGE_DTYPES[each.dtype])
            elif slot not in places:
                places[slot] = free[each.dtype].pop()
            into = each.operation.into
            into = partial(into, axes=each.axes) if each.kind is Kind.REDUCE else into
            steps.append((slot, into, each.operands, places[slot], finished))
        elif each.operation:
            copies += [(slot, places[slot])] if slot in places else []
            steps.append((slot, each.function(), each.operands, -1, finished))

    unset = [None] * len(steps)
    widest = max(program.input_slots, key=lambda slot: instructions[slot].ndim)
    scratch: dict[torch.Size, list[torch.Tensor]] = {}

    def run(sources: Tensors, targets: Tensors) -> None:
        shape = sources[widest].shape
        if not scratch:  # the first tile is the largest
            scratch[shape] = [torch.empty(shape, dtype=d, device=CPU) for d in scratch_dtypes]
        elif shape not in scratch:
            largest = next(iter(scratch.values()))
            scratch[shape] = [tile.view(-1)[: shape.numel()].view(shape) for tile in largest]
        values: list[Any] = [*sources, *unset, *targets, *scratch[shape]]
        value_of = values.__getitem__
        for slot, function, operands, out, finished in steps:
            if out < 0:
                values[slot] = function(*map(value_of, operands))
            else:
                function(*map(value_of, operands), out=values[out])
                values[slot] = values[out]
            for used in finished:
                values[used] = None
        for slot, target in copies:
            values[target].copy_(values[slot])

    return run


def _finished_by(program: Program) -> list[set[int]]:
    """For each slot, those whose memory nothing later needs."""
    never = len(program.instructions)
    needed_until = dict.fromkeys(program.outputs, never)
    for slot, each in reversed(list(enumerate(program.instructions))):
        # An operation with no `into` may return its operand, which must then outlive its result.
        until = slot if each.operation and each.operation.into else needed_until.get(slot, slot)
        for used in each.operands:
            needed_until[used] = max(until, needed_until.get(used, 0))
    finished: list[set[int]] = [set() for _ in range(never + 1)]
    for used, slot in needed_until.items():
        finished[slot].add(used)
    return finished[:never]


def _tile_shape(shape: Shape, reduced: set[int], tile_size: int, kept_run: int) -> Shape:
    """Cut outer axes first, and those that are reduced last, so that partial results are few."""
    tile = list(shape)
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    for axes, shortest_run in ((kept, kept_run), (range(len(shape)), 1)):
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

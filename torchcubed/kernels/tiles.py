"""Eager evaluation in tiles, whose temporaries fit the CPU's cache or a device's workspace."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcubed._task import workspace
from torchcubed.devices.buffers import empty_tensor
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import STORAGE_DTYPES
from torchcubed.kernels.node import Kind, Operation
from torchcubed.kernels.operations.cpu_tiles import is_quicker_form
from torchcubed.kernels.program import Call, Instruction, Program, Runner
from torchcubed.kernels.tile_programs import aligned, fused, memory_order, renumbered, transposed

# Elements in a tile, for each thread. Smaller tiles spend their time in Python.
TILE_SIZE = 1 << 16
# An operation alone has no results to keep in the cache for the next.
_LONE_OPERATION_FACTOR = 4
# A tile is not cut into contiguous runs shorter than this for the sake of a reduction.
_SHORTEST_RUN = 1024
# For each element, what an operation that is made of several of torch's may hold at once.
_TEMPORARY_BYTES = 56
_SMALLEST_TILE = 1024
# Setting up a loop takes as long as a slow operation on this many elements.
_SMALLEST_QUICKER = 1 << 15

Shape = tuple[int, ...]
Tensors = Sequence[torch.Tensor]
Scratch = dict[torch.Size, list[torch.Tensor]]  # one loop's spare tiles, by shape
TileRunner = Callable[[Tensors, Tensors, Scratch], None]


def run_tiled(call: Call) -> list[torch.Tensor]:
    device, size = call.inputs[0].device, max(map(math.prod, call.shapes))
    tile_size = _cached_tile(size) if device == CPU else _fitting_tile(call.program)
    order = memory_order(call.inputs) if device == CPU and size > tile_size else ()
    return _runner(call.program, tuple(call.shapes), order, tile_size, device)(call.inputs)


@lru_cache(256)
def _runner(
    program: Program, shapes: tuple[Shape, ...], order: Shape, tile_size: int, device: torch.device
) -> Runner:
    """Planning the loops takes as long as running them on a few MB, so chunks share a plan."""
    size = max(map(math.prod, shapes))
    if size <= tile_size and not (device == CPU and _has_quicker_forms(program, size)):
        return program.runner()
    looped, longer = aligned(program, shapes)
    order = (*range(added := max(map(len, longer)) - len(order)), *(added + a for a in order))
    back = tuple(map(order.index, range(len(order))))
    tiling = _Tiling(*transposed(looped, longer, order), tile_size, device)
    tiling.materialise(list(looped.outputs))
    slots, outputs = looped.input_slots, list(zip(looped.outputs, program.outputs, strict=True))

    def run(inputs: Tensors) -> list[torch.Tensor]:
        pairs = zip(slots, inputs, strict=True)
        values = {at: _permuted(_with_shape(x, longer[at]), order) for at, x in pairs}
        for operands, stage, results in tiling.stages:
            values.update(zip(results, stage([values[at] for at in operands]), strict=True))
        return [_with_shape(_permuted(values[slot], back), shapes[own]) for slot, own in outputs]

    return run


def _with_shape(tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    return tensor if tensor.shape == shape else tensor.view(shape)


def _permuted(tensor: torch.Tensor, order: Shape) -> torch.Tensor:
    return tensor.permute(order) if tensor.ndim and list(order) != sorted(order) else tensor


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
            has_temporaries = each.operation and _is_several_calls(each.operation)
            most = max(most, live + (_TEMPORARY_BYTES if has_temporaries else 0))
        done = (program.instructions[slot] for slot in finished)
        live -= sum(slot.dtype.itemsize for slot in done if slot.kind is not Kind.LEAF)
    return max(_SMALLEST_TILE, workspace() // max(most, 1))


def _is_several_calls(operation: Operation) -> bool:
    """A form with `out=` shows that it is one of torch's, unless that form is the CPU's own."""
    if is_quicker_form(operation.into):
        return not isinstance(operation.eager, BuiltinFunctionType)
    return not operation.into


class _Tiling:
    """Splits a program into loops, each over one shape: pointwise work, then any reductions."""

    def __init__(
        self, program: Program, shapes: list[Shape], tile_size: int, device: torch.device
    ) -> None:
        self.instructions = program.instructions
        self.shapes = shapes
        self.tile_size = tile_size
        self.device = device
        self.whole = set(program.input_slots)  # the slots whose values the stages so far give
        self.stages: list[tuple[list[int], Runner, list[int]]] = []  # operands, function, results

    def materialise(self, slots: list[int]) -> None:
        loops: dict[Shape, list[int]] = {}
        for slot in sorted(set(slots) - self.whole):
            each = self.instructions[slot]
            if each.kind is Kind.REARRANGE:
                self.materialise(operands := list(each.operands))
                self._add(operands, self._subprogram([slot], operands, [slot]).runner(), [slot])
            else:
                looped = each.operands[0] if each.kind is Kind.REDUCE else slot
                loops.setdefault(self.shapes[looped], []).append(slot)
        for shape, wanted in loops.items():
            self.materialise(self._body(shape, wanted)[1])
            if wanted := [slot for slot in wanted if slot not in self.whole]:
                self._loop(shape, [*wanted, *self._companions(shape, wanted)])

    def _add(self, operands: list[int], stage: Runner, results: list[int]) -> None:
        self.stages.append((operands, stage, results))
        self.whole.update(results)

    def _companions(self, shape: Shape, wanted: list[int]) -> list[int]:
        """Other reductions that are ready to run, and can share a loop's pass over its operands."""
        reduced = set(filter(None, map(self._reduced_axes, wanted)))
        return [
            slot
            for slot, each in enumerate(self.instructions)
            if self._reduced_axes(slot) in reduced
            and self.shapes[each.operands[0]] == shape
            and not (slot in self.whole or slot in wanted)
            and self.whole >= set(self._body(shape, [slot])[1])
        ]

    def _body(self, shape: Shape, wanted: list[int]) -> tuple[list[int], list[int]]:
        """The slots that a loop computes, and those that must be whole before it starts."""
        body, operands = set(wanted), set[int]()
        for slot in range(max(wanted), -1, -1):
            if slot in body and slot not in self.whole:
                for used in self.instructions[slot].operands:
                    inside = self.instructions[used].kind is Kind.POINTWISE
                    inside = inside and self.shapes[used] == shape and used not in self.whole
                    (body if inside else operands).add(used)
        return sorted(body - self.whole), sorted(operands)

    def _loop(self, shape: Shape, wanted: list[int]) -> None:
        body, operands = self._body(shape, wanted)
        program = self._subprogram(body, operands, wanted)
        on_cpu, size = self.device == CPU, math.prod(shape)
        if size <= self.tile_size and not (on_cpu and _has_quicker_forms(program, size)):
            self._add(operands, program.runner(), wanted)
            return

        reduced = [self._reduced_axes(slot) for slot in wanted]
        size = self.tile_size * (_LONE_OPERATION_FACTOR if len(body) == 1 and on_cpu else 1)
        tile = _tile_shape(shape, set().union(*reduced), size, _SHORTEST_RUN if on_cpu else 1)
        counts = [-(-n // step) for n, step in zip(shape, tile, strict=True)]
        results = []
        for slot, axes in zip(wanted, reduced, strict=True):
            each = self.instructions[slot]
            parts = tuple(counts[axis] if axis in axes else n for axis, n in enumerate(shape))
            own = tuple(1 if axis in axes else n for axis, n in enumerate(tile))
            merge = None if parts == self.shapes[slot] else each.function()
            results.append(_Result(parts, STORAGE_DTYPES[each.dtype], own, merge))
        run = _tile_runner(fused(program) if on_cpu else program, on_cpu)
        self._add(operands, partial(_run_loop, run, shape, tile, results, self.device), wanted)

    def _reduced_axes(self, slot: int) -> tuple[int, ...]:
        each = self.instructions[slot]
        return each.axes if each.kind is Kind.REDUCE else ()

    def _subprogram(self, body: list[int], operands: list[int], wanted: list[int]) -> Program:
        old = self.instructions
        leaves = {at: Instruction(Kind.LEAF, old[at].dtype, old[at].ndim) for at in operands}
        return renumbered(leaves | {at: old[at] for at in body}, wanted)


class _Result(NamedTuple):
    """Of a loop. A reduction leaves one partial result for each tile along its axes."""

    shape: Shape
    dtype: torch.dtype
    tile: Shape
    merge: Callable[[torch.Tensor], torch.Tensor] | None  # of the partial results


def _run_loop(
    run: TileRunner,
    shape: Shape,
    tile: Shape,
    results: list[_Result],
    device: torch.device,
    inputs: Tensors,
) -> list[torch.Tensor]:
    made = [empty_tensor(each.shape, each.dtype, device) for each in results]
    sources = [_split(x.expand(shape), tile) if x.ndim else itertools.repeat(x) for x in inputs]
    targets = [_split(x, each.tile) for x, each in zip(made, results, strict=True)]
    scratch: Scratch = {}
    for pair in zip(zip(*sources, strict=False), zip(*targets, strict=True), strict=False):
        run(*pair, scratch)
    return [each.merge(x) if each.merge else x for x, each in zip(made, results, strict=True)]


def _tile_runner(program: Program, on_cpu: bool) -> TileRunner:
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

    def run(sources: Tensors, targets: Tensors, scratch: Scratch) -> None:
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

"""Running a step's operations for one task, each as its result is asked for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from torchcubed._task import Task, current_task, span
from torchcubed.array_api.array import Array, node_of, wrap
from torchcubed.array_api.rules.keys import along
from torchcubed.chunks import values
from torchcubed.chunks.values import Value
from torchcubed.compat.functions import unchanged
from torchcubed.compat.internals import ChunkKey, FunctionArgs
from torchcubed.devices.buffers import host_array
from torchcubed.devices.driver import CPU
from torchcubed.devices.torch_internals import tree_leaves
from torchcubed.kernels.evaluate import evaluate
from torchcubed.kernels.node import Node
from torchcubed.kernels.record import concat, default_device
from torchcubed.plan.declared import Source, assemble, positions_of
from torchcubed.plan.grid import Coords, Grid, Region, replaced
from torchcubed.plan.reads import Form, Read
from torchcubed.plan.reduction import Reduction
from torchcubed.plan.scan import Carry
from torchcubed.plan.steps import Kept, Key, Op, Role, Step, Variable
from torchcubed.runtime.task import function_calls
from torchcubed.runtime.task.exchange import Fill, reads_rows
from torchcubed.runtime.task.joins import (
    Join,
    Joined,
    join_of_block,
    join_of_run,
    most_joined,
    stretches,
)
from torchcubed.runtime.task.walk_state import Held

# The chunks that have been computed or read, and how many more uses each awaits.
Scope = dict[Key, list[Any]]
# Gives a chunk that the step does not compute. For a loaded one it is also told how to load it.
Fetch = Callable[[Variable, Coords, Callable[[], Value] | None], Value]
# Says how a stored array's chunks are decoded in place, if they can be.
Filler = Callable[[Variable], Fill | None]


class Evaluation:
    def __init__(self, step: Step, fetch: Fetch, filler: Filler = lambda _: None) -> None:
        self._step = step
        self._fetch = fetch
        self._filler = filler
        self.failed: Op | None = None  # the operation in which an error first arose
        self._task = current_task() or Task(CPU)
        self._repeats_ahead = self._task.repeats_ahead
        self._pending_limit = self._task.pending_limit
        self._held = Held()
        self._carried: list[Node] = []  # since the last evaluation

    def outputs(self, coords: Coords) -> dict[str, Value]:
        """One chunk of each output. Ask in the walk's order, or kept chunks are made again."""
        step, scope = self._step, Scope()
        results = {}
        for name in step.outputs:
            value = self._pull((name, coords), scope)
            shape = step.grid_of(name).shape(coords)
            results[name] = function_calls.fitted(value, shape, step.producers[name])
        del scope, value
        self._settle(values.nodes_of(results))
        return results

    def _settle(self, nodes: Iterable[Node]) -> None:
        """Evaluate `nodes` together with any new carries, so that one kernel updates them all."""
        carried, self._carried = self._carried, []
        evaluate([*nodes, *carried])

    def joined_outputs(self, join: Join) -> dict[str, list[np.ndarray]]:
        """The chunks of several tasks, as views of one array for each output."""
        results = self.joined(join)
        evaluate(results)
        return {
            joined.name: np.split(values.to_host(result), join.count, joined.axis)
            for joined, result in zip(join.wanted, results, strict=True)
            if isinstance(joined, Joined)
        }

    def joined(self, join: Join) -> list[Any]:
        """What a join of tasks, or of a loop's turns, wants. It is still pending."""
        self._task.repeats_ahead = self._repeats_ahead / join.count
        return self._wanted_by(join)

    def _wanted_by(self, join: Join) -> list[Any]:
        step = self._step
        nbytes = sum(len(x.places) * step.variables[x.name].chunk_bytes for x in join.sources)
        # Otherwise each operation on the joined chunks would be evaluated at once, and alone.
        self._task.pending_limit = max(self._task.pending_limit, self._pending_limit + nbytes)
        found: dict[Joined | Key, Any] = {x: self._read_at_once(x, join) for x in join.sources}
        chunks: dict[Joined, list[Node]] = {x: [] for x in join.sources if found[x] is None}
        for position in range(join.count):  # the order in which they are read ahead
            for source in chunks:
                for at in source.places[position : position + 1]:
                    chunks[source].append(self._pull((source.name, at), {}))
        for source in list(chunks):
            found[source] = concat(chunks.pop(source), source.axis)
            evaluate([found[source]])
        for key in join.broadcast:
            found[key] = self._pull(key, {})
        for joined, (op, operands) in join.calls.items():
            inputs = [_part_of(found[each], part) for each, part in operands]
            found[joined] = (
                self._call(op, joined, inputs, join) if op else concat(inputs, joined.axis)
            )
        return [found[each] for each in join.wanted]

    def _call(self, op: Op, joined: Joined, inputs: list[Any], join: Join) -> Value:
        with self._blaming(op):
            function = op.function.whole if isinstance(op.function, Reduction) else op.function
            function = _at(op, function, next(positions_of(op.loops, joined.places[0])))
            inputs = [
                function_calls.Stream([each], unchanged) if read.form is Form.STREAM else each
                for read, each in zip(op.reads, inputs, strict=True)
            ]
            result = function_calls.call(op, function, inputs)
            result = function_calls.to_value(result, op, self._step.variables[joined.name].dtype)
            return function_calls.fitted(result, join.shapes[joined], op)

    def _read_at_once(self, source: Joined, join: Join) -> Value | None:
        """Joined chunks of a store or a file, if they can be read with no copy."""
        step, (name, places, axis) = self._step, source
        variable, op = step.variables[name], step.producers.get(name)
        if name in step.walk.kept:
            return None
        if op:
            return self._load_row(op, source) if reads_rows(step, op) else None
        if not (fill := self._filler(variable)):
            return None
        whole, start = host_array(join.shapes[source], variable.dtype), 0
        with span("read"):
            for at in places:
                stop = start + variable.grid.shape(at)[axis]
                fill(at, whole[along(axis, slice(start, stop))])
                start = stop
        return values.from_host(whole, CPU)

    def _load_row(self, op: Op, source: Joined) -> Value | None:
        """One read of a file's array, if the chunks are neighbours there."""
        variable, (_, places, axis) = self._step.variables[source.name], source
        first, last = places[0], places[-1]
        if places != tuple(replaced(first, axis, n) for n in range(first[axis], last[axis] + 1)):
            return None

        def load() -> Value:
            with self._blaming(op):
                row = op.function(block_id=first, last=last)
                return function_calls.to_value(row, op, variable.dtype)

        return self._fetch_block(variable, variable.grid.spanned(first, last), load)

    def _pull(self, key: Key, scope: Scope) -> Any:
        name, coords = key
        if kept := self._step.walk.kept.get(name):
            is_read = name not in self._step.producers or self._step.producers[name].loads
            kept = kept._replace(width=1) if is_read else kept
            return self._held.kept_chunk(name, kept, coords, partial(self._to_keep, name, kept))
        if key not in scope:
            for each, value in self._make(name, coords, scope).items():
                scope[each, coords] = [value, self._step.uses[each]]
        entry = scope[key]
        entry[1] -= 1
        if entry[1] <= 0:
            del scope[key]
        return entry[0]

    def _make(self, name: str, coords: Coords, scope: Scope) -> dict[str, Any]:
        """A chunk, and those of any other arrays that are made with it."""
        op = self._step.producers.get(name)
        if op is None or op.loads:
            load = None if op is None else self._loader(op, coords)
            return {name: self._fetch(self._step.variables[name], coords, load)}
        if isinstance(op.function, Reduction):
            return self._reduce(self._step.passes.get(name, (op,)), coords, scope)
        return self._scan(op, coords, scope) if op.scan else self._apply(op, coords, scope)

    def _to_keep(self, name: str, kept: Kept, coords: Coords) -> Any:
        """Make a chunk for the walk to keep. None for one that the plan has left out."""
        op = self._step.producers.get(name)
        if op and coords[kept.axis] not in op.tasks[kept.axis]:
            return None
        value = self._make(name, coords, {})[name]
        self._settle(values.nodes_of(value))  # or it would keep all that it is made from
        return value

    def _scan(self, op: Op, coords: Coords, scope: Scope) -> dict[str, Any]:
        name, scan = op.outputs[0], op.function

        def advance(carry: Carry, position: Coords) -> tuple[Any, Carry]:
            operands = self._operands(op, position, scope if position == coords else {})
            if any(node.tensor is None for node in _nodes_in(carry)):
                self._settle(())
            with self._blaming(op):
                function = _at(op, partial(scan.advance, carry), position)
                chunk, carry = function_calls.call(op, function, operands)
            self._carried += _nodes_in(carry)
            return chunk, carry

        chunk = self._held.scanned(name, scan, self._step.walk.carries[name], coords, advance)
        with self._blaming(op):
            return {name: function_calls.to_value(chunk, op, self._step.variables[name].dtype)}

    def _loader(self, op: Op, coords: Coords) -> Callable[[], Value]:
        return lambda: self._apply(op, coords, {})[op.outputs[0]]

    def _apply(self, op: Op, coords: Coords, scope: Scope) -> dict[str, Any]:
        function, inputs = _at(op, op.function, coords), self._operands(op, coords, scope)
        with self._blaming(op):
            results = function_calls.call(op, function, inputs)
            if isinstance(results, tuple) and len(results) > len(op.outputs) and not op.opaque:
                raise ValueError(
                    f"{op.label} returned a tuple of {len(results)} for {len(op.outputs)} output. "
                    "For several, use apply_gufunc with a signature such as '()->(),()'"
                )
            is_fused = op.outputs[0] not in self._step.outputs and len(op.outputs) == 1
            if is_fused or not isinstance(results, tuple):
                results = (results,)
            if len(results) < len(op.outputs):
                raise ValueError(f"{op.label} gave {len(results)} of its {len(op.outputs)} outputs")
            found = {
                name: function_calls.to_value(result, op, self._step.variables[name].dtype)
                for name, result in zip(op.outputs, results, strict=False)
            }
        if is_fused and not op.traits.pure:
            # Give the value its stored shape. If it has none, its reader gets it as it is.
            with suppress(TypeError, ValueError):
                return function_calls.fitted(found, op.grids[0].shape(coords), op)  # type: ignore[return-value]
        return found

    def _operands(self, op: Op, position: Coords, scope: Scope) -> list[Any]:
        operands = []  # filled by loops, as a comprehension would deepen the stack
        for keys in op.opaque.arguments(position) if op.opaque else ():
            operands.append(self._opaque_operand(keys, op, scope))
        for read in op.reads:
            if read.form is Form.CHUNK:
                operands.append(self._pull((read.name, next(read.chunks(position))), scope))
            elif read.form is Form.STREAM:
                operands.append(self._stream(read, position, scope))
            else:
                operands.append(self._block(op, read, position, scope))
        return operands

    def _stream(self, read: Read, position: Coords, scope: Scope) -> function_calls.Stream:
        keys = [(read.name, coords) for coords in read.chunks(position)]
        if not read.is_streamed:
            return function_calls.Stream([self._pull(keys[0], scope)], unchanged)
        # Each chunk of a stream has a scope of its own, so that nothing outlives its turn.
        return function_calls.Stream(keys, lambda key: self._pull(key, {}))

    def _block(self, op: Op, read: Read, position: Coords, scope: Scope) -> Any:
        variable = self._step.variables[read.name]
        # An accelerator keeps whole chunks, so that it uploads each just once.
        if variable.is_sliceable and default_device() == CPU and self._reads_apart(read):
            return self._fetch_block(variable, read.region(position, variable.grid), None)
        if default_device() == CPU and (join := join_of_block(self._step, read, position)):
            return self._wanted_by(join)[0]
        keys, value_of = self._stream(read, position, scope)
        chunks = (values.map_fields(_as_array, value_of(key)) for key in keys)
        block = assemble(read, Source(variable.grid, variable.dtype), position, chunks)
        return values.map_fields(_as_value, block)

    def _fetch_block(
        self, variable: Variable, region: Region, load: Callable[[], Value] | None
    ) -> Value:
        role = Role.VIRTUAL if variable.role is Role.VIRTUAL else Role.BLOCK
        block = replace(variable, grid=Grid(tuple((r.start, r.stop) for r in region)), role=role)
        return self._fetch(block, (0,) * len(region), load)

    def _reads_apart(self, read: Read) -> bool:
        """Whether no other operand of the task could have shared the chunks of this one."""
        return read.is_streamed or self._step.uses[read.name] == 1

    def _opaque_operand(self, keys: Any, op: Op, scope: Scope) -> Any:
        assert op.opaque is not None
        if isinstance(keys, ChunkKey):
            return self._pull((op.opaque.arrays[keys.name], keys.coords), scope)
        if isinstance(keys, FunctionArgs):  # fused by Cubed
            parts = [self._opaque_operand(each, op, scope) for each in keys.args]
            return FunctionArgs(*parts, output_name=keys.output_name)
        if isinstance(keys, Iterator):
            return function_calls.Stream(
                list(keys), lambda each: self._opaque_operand(each, op, {})
            )
        return [self._opaque_operand(each, op, scope) for each in keys]

    def _reduce(self, ops: tuple[Op, ...], coords: Coords, outer: Scope) -> dict[str, Any]:
        """Go through the positions once for all of these reductions, which share what they read."""
        states: dict[Op, Any] = {}

        def settle() -> None:
            self._settle(_nodes_in([*states.values()]))

        def add(op: Op, position: Coords, operands: list[Any]) -> None:
            with self._blaming(op):
                added = _at(op, partial(op.function.added, states.pop(op, None)), position)
                states[op] = function_calls.call(op, added, operands)

        outside = self._held
        self._held = outside.inside(ops[0]) if ops[0].is_looping else outside
        for run in self._runs(ops, coords):
            if join := join_of_run(self._step, ops, run):
                settle()
                found = self.joined(join)
                for op in ops:
                    add(op, run[0], [found.pop(0) for _ in op.reads])
                continue
            for position in run:
                settle()
                scope = Scope() if ops[0].is_looping else outer
                for op in ops:
                    add(op, position, self._operands(op, position, scope))
        self._held = outside
        results = {}
        for op in ops:
            with self._blaming(op):
                state = op.function.finished(states.pop(op))
                dtype = self._step.variables[op.outputs[0]].dtype
                results[op.outputs[0]] = function_calls.to_value(state, op, dtype)
        return results

    def _runs(self, ops: tuple[Op, ...], coords: Coords) -> list[Sequence[Coords]]:
        """The loop's positions, in runs that are likely to be joined, or else one by one."""
        step, positions = self._step, list(positions_of(ops[0].loops, coords))
        limit = most_joined(step, (name for op in ops for name in op.inputs))
        joins = limit > 1 and default_device() == CPU and join_of_run(step, ops, positions[:2])
        return stretches(positions, limit if joins else 1)

    @contextmanager
    def _blaming(self, op: Op) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.failed = self.failed or op
            raise


def _at(op: Op, function: Callable[..., Any], position: Coords) -> Callable[..., Any]:
    return partial(function, block_id=position) if op.takes_block_id else function


def _nodes_in(state: Any) -> list[Node]:
    return [node_of(part) for part in tree_leaves(state) if isinstance(part, Array)]


def _part_of(value: Any, region: Region | None) -> Any:
    if region is None:
        return value
    return values.map_fields(lambda field: node_of(wrap(field)[region]), value)


def _as_array(part: Any) -> Any:
    return wrap(part) if isinstance(part, Node) else part


def _as_value(part: Any) -> Any:
    return node_of(part) if isinstance(part, Array) else part

"""Running a step's operations for one task, each as its result is asked for."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from cubed.primitive.blockwise import ChunkKey, FunctionArgs

from torchcubed._task import current_task
from torchcubed.chunks import values
from torchcubed.chunks.values import Value
from torchcubed.compat.functions import unchanged
from torchcubed.devices.driver import CPU
from torchcubed.kernels.evaluate import evaluate
from torchcubed.kernels.record import concat, default_device
from torchcubed.plan.grid import Coords
from torchcubed.plan.steps import Key, Op, Step, Variable
from torchcubed.runtime.task import boundary
from torchcubed.runtime.task.joins import Join, Joined, join_of_streams, stretches
from torchcubed.runtime.task.selections import selected_block

# The chunks that have been computed or read, and how many more uses each awaits.
Scope = dict[Key, list[Any]]
# Gives a chunk that the step does not compute. For a loaded one it is also told how to load it.
Fetch = Callable[[Variable, Coords, Callable[[], Value] | None], Value]


class Evaluation:
    def __init__(self, step: Step, fetch: Fetch) -> None:
        self._step = step
        self._fetch = fetch
        self.failed: Op | None = None  # the operation in which an error first arose
        self._repeats_ahead = task.repeats_ahead if (task := current_task()) else 0

    def outputs(self, coords: Coords) -> dict[str, Value]:
        step, scope = self._step, Scope()
        results = {}
        for name in step.outputs:
            value = self._pull((name, coords), scope)
            shape = step.grid_of(name).shape(coords)
            results[name] = boundary.fitted(value, shape, step.producers[name])
        del scope, value
        evaluate(values.nodes_of(results))
        return results

    def joined_outputs(self, join: Join) -> dict[str, list[np.ndarray]]:
        """The chunks of several tasks, as views of one array for each output."""
        results = self._joined(join)
        evaluate(results)
        return {
            name: np.split(values.to_host(result), len(places), axis)
            for (name, places, axis), result in zip(join.wanted, results, strict=True)
        }

    def _joined(self, join: Join) -> list[Any]:
        count = len(join.wanted[0].places)
        if task := current_task():
            task.repeats_ahead = self._repeats_ahead / count
        found: dict[Joined | Key, Any] = {source: [] for source in join.sources}
        for position in range(count):  # the order in which they are read ahead
            for source in join.sources:
                found[source].append(self._pull((source.name, source.places[position]), {}))
        for source in join.sources:
            found[source] = concat(found[source], source.axis)
            evaluate([found[source]])
        for joined, (op, operands) in join.calls.items():
            for operand in operands:
                if operand not in found:
                    found[operand] = self._pull(operand, {})  # type: ignore[arg-type]
            with self._blaming(op):
                result = boundary.call(op, op.function, [found[each] for each in operands])
                result = boundary.to_value(result, op, self._step.variables[joined.name].dtype)
                found[joined] = boundary.fitted(result, join.shapes[joined], op)
        return [found[each] for each in join.wanted]

    def _pull(self, key: Key, scope: Scope) -> Any:
        if key not in scope:
            name, coords = key
            op = self._step.producers.get(name)
            if op is None:
                found = {name: self._fetch(self._step.variables[name], coords, None)}
            elif op.loads:
                found = {
                    name: self._fetch(self._step.variables[name], coords, self._loader(op, coords))
                }
            elif name in self._step.lockstep:
                found = self._fold(self._step.lockstep[name], coords)
            else:
                found = self._apply(op, coords, scope)
            for each, value in found.items():
                scope[each, coords] = [value, self._step.uses[each]]
        entry = scope[key]
        entry[1] -= 1
        if entry[1] <= 0:
            del scope[key]
        return entry[0]

    def _loader(self, op: Op, coords: Coords) -> Callable[[], Value]:
        return lambda: self._apply(op, coords, {})[op.outputs[0]]

    def _apply(self, op: Op, coords: Coords, scope: Scope) -> dict[str, Any]:
        function, inputs = self._read_selection(op, coords) or (op.function, [])
        if not inputs:
            for keys in op.arguments(coords):  # not a comprehension, which would deepen the stack
                inputs.append(self._input(keys, op, scope))
        with self._blaming(op):
            results = boundary.call(op, function, inputs)
            is_fused = op.outputs[0] not in self._step.outputs and len(op.outputs) == 1
            if is_fused or not isinstance(results, tuple):
                results = (results,)
            if len(results) < len(op.outputs):
                raise ValueError(f"{op.label} gave {len(results)} of its {len(op.outputs)} outputs")
            found = {
                name: boundary.to_value(result, op, self._step.variables[name].dtype)
                for name, result in zip(op.outputs, results, strict=False)
            }
        if is_fused and not op.trusted:
            # As if it had been stored. What could not have been is left to its reader.
            with suppress(TypeError, ValueError):
                return boundary.fitted(found, op.grids[0].shape(coords), op)  # type: ignore[return-value]
        return found

    def _read_selection(self, op: Op, coords: Coords) -> tuple[Any, list[Any]] | None:
        # An accelerator keeps whole chunks, so that it uploads each just once.
        if op.selection is None or default_device() != CPU:
            return None
        source, offsets = (self._step.variables[name] for _, name in op.inputs)
        if (found := selected_block(op, coords, source)) is None:
            return None
        block, function = found
        chunk = self._fetch(block, (0,) * len(source.shape), None)
        return function, [boundary.Stream([chunk], unchanged), self._fetch(offsets, coords, None)]

    def _input(self, keys: Any, op: Op, scope: Scope) -> Any:
        if isinstance(keys, ChunkKey):
            return self._pull((op.sources[keys.name], keys.coords), scope)
        if isinstance(keys, FunctionArgs):  # fused by Cubed
            parts = [self._input(each, op, scope) for each in keys.args]
            return FunctionArgs(*parts, output_name=keys.output_name)
        if not isinstance(keys, Iterator):
            return [self._input(each, op, scope) for each in keys]
        listed = list(keys)
        if len(listed) == 1:
            return boundary.Stream([self._input(listed[0], op, scope)], unchanged)
        # Each chunk of a stream has a scope of its own, so that nothing outlives its turn.
        return boundary.Stream(listed, lambda each: self._input(each, op, {}))

    def _fold(self, folds: tuple[Op, ...], coords: Coords) -> dict[str, Any]:
        """Reduce several streams side by side, so that they share what they read."""
        totals: dict[Op, Any] = {}

        def settle() -> None:
            evaluate(node for total in totals.values() for node in values.nodes_of(total))

        rounds = list(itertools.zip_longest(*(op.arguments(coords)[0] for op in folds)))
        for stretch in stretches(rounds, self._step.join_limit):
            if default_device() == CPU and (join := join_of_streams(self._step, folds, stretch)):
                settle()
                for op, chunk in zip(folds, self._joined(join), strict=True):
                    totals[op] = self._add(op, totals.get(op), chunk)
                continue
            for keys in stretch:
                settle()
                scope = Scope()
                for op, key in zip(folds, keys, strict=True):
                    if key is not None:
                        totals[op] = self._add(op, totals.get(op), self._input(key, op, scope))
        return {
            op.outputs[0]: boundary.to_value(
                boundary.to_argument(total, op), op, self._step.variables[op.outputs[0]].dtype
            )
            for op, total in totals.items()
        }

    def _add(self, op: Op, total: Any, chunk: Any) -> Any:
        assert op.fold is not None
        with self._blaming(op):
            return boundary.to_value(boundary.call(op, op.fold.add, [total, chunk]), op, None)

    @contextmanager
    def _blaming(self, op: Op) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.failed = self.failed or op
            raise

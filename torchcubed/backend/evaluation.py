"""Running a step's operations for one task, each as its result is asked for."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cubed.primitive.blockwise import ChunkKey, FunctionArgs

from torchcubed.backend import boundary
from torchcubed.backend.functions import unchanged
from torchcubed.backend.grid import Coords
from torchcubed.backend.selections import selected_block
from torchcubed.backend.steps import Key, Op, Step, Variable
from torchcubed.chunks import values
from torchcubed.chunks.values import Value
from torchcubed.devices.driver import CPU
from torchcubed.kernels.evaluate import evaluate
from torchcubed.kernels.record import default_device

# The chunks that have been computed or read, and how many more uses each awaits.
Scope = dict[Key, list[Any]]
# Gives a chunk that the step does not compute. For a loaded one it is also told how to load it.
Fetch = Callable[[Variable, Coords, Callable[[], Value] | None], Value]


class Evaluation:
    def __init__(self, step: Step, fetch: Fetch) -> None:
        self._step = step
        self._fetch = fetch
        self.failed: Op | None = None  # the operation in which an error first arose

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
        for keys in itertools.zip_longest(*(op.arguments(coords)[0] for op in folds)):
            evaluate(node for total in totals.values() for node in values.nodes_of(total))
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
